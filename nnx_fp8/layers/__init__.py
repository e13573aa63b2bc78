"""The FP8 layers, and the machinery that gives stock Flax layers the same behaviour.

Start with `linear.py`, and then `site.py`, which every layer builds on. `hooks.py` and `kinds.py`
serve converted Flax layers, and `own_params.py` modules that multiply by hand. `nnx_fp8` itself
exports the public names.
"""
