"""Numbers in FP8: the formats, how an array is scaled into them, and what each device runs.

Start reading at `quantization.py`, which builds on `formats.py` and `nvfp4.py`. `hardware.py` is
the public `fp8.hardware`. The back ends and the ops are built on this folder.
"""

from nnx_fp8.numerics import hardware as hardware
