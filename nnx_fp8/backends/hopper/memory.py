"""The tile sizes and the shared-memory layout that the cast and matmul kernels have in common.

A warpgroup is 128 GPU threads, and wgmma is the tensor-core instruction by which one multiplies.
"""

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

BLOCK = 128
"""The side of a scale block, and of the tile that one thread block works on."""
HALF = 64
"""The rows of one wgmma instruction, and so those of one warpgroup."""
WGMMA = plgpu.Layout.WGMMA


def swizzled(dtype: DTypeLike, row_bytes: int = 128) -> tuple:
    """Returns the transforms that lay shared memory out for wgmma, with no bank conflicts."""
    tiling = 8, row_bytes // jnp.dtype(dtype).itemsize
    return plgpu.TilingTransform(tiling), plgpu.SwizzleTransform(row_bytes)  # type: ignore[abstract]


def require_whole_blocks(*sizes: int) -> None:
    """Raises `ValueError` unless every size is a positive multiple of 128.

    A grid of whole tiles would silently leave out the rest of a matrix.
    """
    if not all(size > 0 and size % BLOCK == 0 for size in sizes):
        raise ValueError(f"The kernels need positive multiples of {BLOCK}, not {sizes}.")
