"""The product of two quantized matrices, in the form that each kind of device runs best."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from nnx_fp8.quantization import Quantized, pad_to_multiple

# Which of the last two axes each operand contracts. The axes before those are batch axes.
Contraction = tuple[int, int]


def product(
    a: Quantized,
    b: Quantized,
    contract: Contraction,
    *,
    dtype: DTypeLike,
    fast: bool,
    native: bool,
) -> jax.Array:
    batch = tuple(range(a.data.ndim - 2))
    axes = [a.data.ndim + axis for axis in contract]
    dims = (((axes[0],), (axes[1],)), (batch, batch))
    # Unscaled sums overflow float16. bfloat16 has float32's range, and only when the dot
    # itself returns it does cuBLAS take over the scale and the bias.
    result = jnp.bfloat16 if native and dtype == jnp.bfloat16 else jnp.float32
    # FP8 values are exact in bfloat16. A CPU holds them in float32 already.
    emulated = jnp.float32 if a.data.dtype == jnp.float32 else jnp.bfloat16

    if a.block is not None and native:
        return _block_scaled_dot(a, b, dims, result).astype(dtype)
    if a.block is not None:
        lhs, rhs = a.dequantize(emulated), b.dequantize(emulated)
        return lax.dot_general(lhs, rhs, dims, preferred_element_type=result).astype(dtype)

    # Scale afterwards: XLA silently runs dequantize-then-dot in BF16.
    lhs, rhs = (q.data if native else q.data.astype(emulated) for q in (a, b))
    precision = lax.Precision.HIGHEST if native and not fast else lax.Precision.DEFAULT
    out = lax.dot_general(lhs, rhs, dims, precision, preferred_element_type=result)
    rows = a.scale.mT if a.scale.ndim and contract[0] == -2 else a.scale
    columns = b.scale.mT if b.scale.ndim and contract[1] == -1 else b.scale
    if native and rows.size == columns.size == 1:
        return (out * (rows * columns).astype(result)).astype(dtype)
    # One at a time, since the product of two tiny scales underflows.
    return (out.astype(jnp.float32) * rows * columns).astype(dtype)


def _block_scaled_dot(
    a: Quantized, b: Quantized, dims: lax.DotDimensionNumbers, dtype: DTypeLike
) -> jax.Array:
    def padded(q: Quantized) -> tuple[jax.Array, jax.Array]:
        # XLA finds no kernel for some shapes unless the scales come in whole fours.
        assert q.block is not None
        fours = [1 if size == 1 else 4 for size in q.block]
        codes = pad_to_multiple(q.scale.view(jnp.uint8), fours)
        data = pad_to_multiple(q.data, [n * size for n, size in zip(fours, q.block, strict=True)])
        return data, codes.view(q.scale.dtype)

    (lhs, lhs_scale), (rhs, rhs_scale) = padded(a), padded(b)
    return lax.scaled_dot(
        lhs,
        rhs,
        lhs_scale=lhs_scale,
        rhs_scale=rhs_scale,
        dimension_numbers=dims,
        preferred_element_type=dtype,
    )
