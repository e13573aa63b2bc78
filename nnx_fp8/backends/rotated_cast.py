"""NVFP4's cast for the kernel's gradient, in a form that XLA compiles to two passes on a GPU.

`xla.py` uses it in place of `quantize_along`, the plain form of the same arithmetic, for which XLA
stores each stage of the rotation in float32. Here each of a scale block's 16 rows is an array of
its own, so the rotation is elementwise and a thread does it in registers: once for the amaxes, and
once more for the values.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnx_fp8.backends.base import FindAmax
from nnx_fp8.backends.layouts import row_major
from nnx_fp8.numerics import nvfp4
from nnx_fp8.numerics.hashing import flat_indices
from nnx_fp8.numerics.quantization import Quantized, pad_to_multiple

_FP4 = jnp.float4_e2m1fn
_PER_WORD = 8  # FP4 values in a uint32


def quantize_rotated(
    x: jax.Array, stochastic: bool, find_amax: FindAmax, seed: jax.Array | None
) -> Quantized:
    """Rotates each run of 16 rows of `x`, `(..., rows, columns)`, and quantizes it to NVFP4.

    The rows are padded to a multiple of 16, and each scale block is 16 rows of one column.
    """
    block = (1,) * (x.ndim - 2) + (16, 1)
    x = pad_to_multiple(x, block)
    *stack, rows, columns = x.shape

    amaxes = functools.reduce(jnp.maximum, map(nvfp4.magnitudes, _rotated(_signed_rows(x))))
    amaxes = row_major(amaxes.squeeze(-2))
    amax = find_amax(amaxes, None)
    # The barrier makes XLA rotate the rows again for the values, and not store them.
    x, amaxes = lax.optimization_barrier((x, amaxes))
    scales = nvfp4.scales_for(amaxes[..., None, :], amax, stochastic)

    # A scale block's 16 values are packed into two uint32 words. XLA keeps the rotation in
    # registers only for a GPU kernel with one result. So the two words lie along an axis of one
    # array, which the first stage of the rotation makes.
    signed, plus_minus = _signed_rows(x), lax.broadcast_to_rank(np.float32([[1], [-1]]), x.ndim + 1)
    halves = [a + plus_minus * b for a, b in zip(signed[:8], signed[8:], strict=True)]
    words = jnp.zeros(halves[0].shape, jnp.uint32)
    word_rows = flat_indices((*words.shape[:-1], 1))
    first = word_rows * jnp.uint32(_PER_WORD * columns) + flat_indices((1,) * x.ndim + (columns,))
    for i, row in enumerate(_rotated(halves)):
        indices = first + jnp.uint32(i * columns)
        offsets = nvfp4.offsets(indices, seed, amax, x.ndim - 2) if stochastic else None
        values = nvfp4.rounded(row, scales.factors, offsets).astype(_FP4)
        words |= lax.bitcast_convert_type(values, jnp.uint4).astype(jnp.uint32) << 4 * i

    # The tensor cores read the summed axis contiguously. Left to choose, XLA would transpose each
    # of the 16 rows instead of the packed words.
    words = row_major(row_major(words.reshape(*stack, rows // _PER_WORD, columns)).mT)
    data = lax.bitcast_convert_type(words, _FP4).reshape(*stack, columns, rows).mT
    return Quantized(data, scales.blocks.squeeze(-2), block, scales.tensor)


def _signed_rows(x: jax.Array) -> list[jax.Array]:
    """Returns 16 arrays `(..., blocks, 1, columns)`: row `i` of every run, times its sign / 4."""
    blocks = x.reshape(*x.shape[:-2], x.shape[-2] // 16, 16, x.shape[-1])
    signs = enumerate(nvfp4.SIGNS / 4)
    return [blocks[..., i : i + 1, :].astype(jnp.float32) * sign for i, sign in signs]


def _rotated(rows: list[jax.Array]) -> list[jax.Array]:
    """Multiplies a list of rows by a Hadamard matrix, by sums and differences of its two halves."""
    if len(rows) == 1:
        return rows
    half = len(rows) // 2
    pairs = list(zip(rows[:half], rows[half:], strict=True))
    return _rotated([a + b for a, b in pairs]) + _rotated([a - b for a, b in pairs])
