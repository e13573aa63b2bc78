"""The tile sizes and the shared-memory layout that the kernels have in common."""

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

BLOCK = 128
"""The side of a scaling block, and of the tile that one thread block works on."""
HALF = 64
"""The rows of one wgmma instruction, and so those of one warpgroup."""
WGMMA = plgpu.Layout.WGMMA


def swizzled(dtype: DTypeLike, row_bytes: int = 128) -> tuple:
    """The layout of shared memory that wgmma reads, and that has no bank conflicts."""
    tiling = 8, row_bytes // jnp.dtype(dtype).itemsize
    return plgpu.TilingTransform(tiling), plgpu.SwizzleTransform(row_bytes)  # type: ignore[abstract]


def require_whole_blocks(*sizes: int) -> None:
    """A grid of whole tiles would silently leave out the rest of a matrix."""
    if not all(size > 0 and size % BLOCK == 0 for size in sizes):
        raise ValueError(f"The kernels need positive multiples of {BLOCK}, not {sizes}.")
