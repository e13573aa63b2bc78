"""Gradients of a whole model. Start reading at `gradients.py`, which has `fp8.value_and_grad`.

`microbatching.py` accumulates gradients, `hoisting.py` moves the kernels' casts out of that loop,
and `one_pass.py` redoes a gradient whose casts missed their records.
"""
