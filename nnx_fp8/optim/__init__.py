"""An optimizer that needs less than half of AdamW's memory."""

from nnx_fp8.optim.adam import adamw

__all__ = ["adamw"]
