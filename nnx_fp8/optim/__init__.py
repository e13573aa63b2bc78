"""Optimizers for Optax. The public one is `adamw`, which keeps its moments in 8 bits.

Start with `adam.py`. `codes.py` has the moments' format, `remainder.py` keeps small updates to
bfloat16 weights, and `muon.py` has the Muon of the training scripts.
"""

from nnx_fp8.optim.adam import adamw

__all__ = ["adamw"]
