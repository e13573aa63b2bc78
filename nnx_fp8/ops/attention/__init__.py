"""Attention, in three implementations that give the same result, and the choice among them.

Start with `plain.py`, which is the definition. `blockwise.py` and `cudnn.py` never hold all the
scores. `choice.py` says which one a call gets, and `dispatch.py` runs it on each device.
"""

from nnx_fp8.ops.attention import blockwise, plain
from nnx_fp8.ops.attention.choice import Call, Choice, choose
from nnx_fp8.ops.attention.dispatch import attention, is_result
from nnx_fp8.ops.attention.masks import Mask, Window

SCOPES = blockwise.SCOPE, plain.SCOPE
"""The named scopes by which a compiled program shows the GPU kernels of our own attention."""

__all__ = ["SCOPES", "Call", "Choice", "Mask", "Window", "attention", "choose", "is_result"]
