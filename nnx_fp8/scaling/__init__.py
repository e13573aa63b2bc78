"""The state of delayed scaling, and how it stays right under JAX's transforms.

Start reading at `meta.py`, which has the amax histories. `records.py` says how a cast uses one,
`max_dtype.py` and `transforms.py` carry the amaxes out of a gradient, `shared_inputs.py` lets
layers share a cast, and `seeds.py` has the seeds of stochastic rounding.
"""
