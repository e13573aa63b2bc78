"""Our own GPU kernels for Hopper, in Pallas Mosaic GPU. See docs/kernels.md.

Start reading at `backend.py`, which decides what they serve. `casts.py` and `products.py` adapt the
library's types to the GPU kernels in `cast_kernel.py`, `matmul_kernel.py` and `pipeline.py`.
`first_use.py` checks them against XLA before a model may use them.
"""

from nnx_fp8.backends.hopper.first_use import checked

__all__ = ["checked"]
