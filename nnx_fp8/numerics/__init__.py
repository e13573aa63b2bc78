"""Numbers in FP8: the formats, how an array is scaled into them, and what each device runs."""

from nnx_fp8.numerics import hardware as hardware
