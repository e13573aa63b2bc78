"""XLA's own FP8 matmuls, written in the forms that it does not turn into 16-bit ones."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from nnx_fp8.backends.base import AMAX, Contraction, FindAmax
from nnx_fp8.backends.emulated import Emulated, apply_scales, apply_tensor_scales, dimensions
from nnx_fp8.backends.layouts import row_major
from nnx_fp8.backends.partitioning import partitioned_dot
from nnx_fp8.backends.rotated_cast import quantize_rotated
from nnx_fp8.numerics.formats import FORMATS
from nnx_fp8.numerics.hardware import Hardware
from nnx_fp8.numerics.quantization import (
    Computed,
    Matrix,
    Operand,
    Quantized,
    pad_to_multiple,
    quantize_by,
)
from nnx_fp8.recipes import Cast, Role, ScaleFormat
from nnx_fp8.scaling.records import Record


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Xla(Emulated):
    """For a GPU or a TPU with FP8 instructions."""

    device: Hardware
    sums_grad: bool = True
    """Whether the layer may have a bias, whose gradient sums the columns of the output's."""

    def cast(
        self,
        x: jax.Array | Computed,
        role: Role,
        casts: tuple[Cast | None, Cast | None],
        record: Record | None,
        find_amax: FindAmax | None = None,
        seed: jax.Array | None = None,
    ) -> Operand:
        cast, one_pass = casts[0], record is not None and record.one_pass
        single_scale = cast and cast.per_tensor and cast.is_plain and cast == casts[1]
        if not (single_scale and (one_pass or isinstance(x, Computed))):
            return super().cast(x, role, casts, record, find_amax, seed)
        assert cast is not None
        find_amax = find_amax or self.amax

        def runs(x: jax.Array | Computed) -> tuple[jax.Array, ...]:
            """The column ranges of `x`, to cast apart. XLA would join them in float32."""
            return x.runs() if isinstance(x, Computed) else (x,)

        def largest(parts: Sequence[jax.Array]) -> jax.Array:
            amaxes = (find_amax(part, None) for part in parts)
            return checkpoint_name(functools.reduce(jnp.maximum, amaxes), AMAX)

        amax = largest(runs(x))  # A one-pass cast needs only its shape, so XLA drops this.
        if not one_pass:  # It is cheaper to compute the runs twice than to store them.
            x, amax = lax.optimization_barrier((x, amax))
        scaled_by = amax if record is None else record.amax_to_scale_by(amax, cast.margin)
        # Without the layout, XLA casts in the shape of what made `x`, and finds the amax apart.
        parts = x.runs() if isinstance(x, Computed) else (row_major(x),)
        quantized = [quantize_by(part, cast, scaled_by) for part in parts]
        # Only reductions along the same axis share a pass. Those of rows fuse the best.
        axis = -2 if role == "grad" and self.sums_grad else -1
        peaks = [jnp.abs(part).max(axis, keepdims=True, initial=0) for part in parts if one_pass]
        # XLA makes the values and their partial amaxes in one pass only if one barrier holds both,
        # and if the transposed copy that cuBLAS needs is made afterwards.
        data, peaks = lax.optimization_barrier(([row_major(q.data) for q in quantized], peaks))
        amax, scale = largest(peaks) if one_pass else amax, quantized[0].scale
        scale = scale if record is None else record.checked(scale, amax)
        both = Quantized(row_major(jnp.concatenate(data, axis=-1)), scale)
        return Operand(both, both, amax)

    def quantize_blocks(
        self, x: jax.Array, cast: Cast, axis: int, find_amax: FindAmax, seed: jax.Array | None
    ) -> Quantized:
        rotates_columns = cast.hadamard and axis == -2 and cast.block == (1, 16)
        if rotates_columns and not cast.outer_by_row and self.device.multiplies(cast, cast):
            return quantize_rotated(x, cast.stochastic, find_amax, seed)
        return super().quantize_blocks(x, cast, axis, find_amax, seed)

    def product(
        self, a: Matrix, b: Matrix, contract: Contraction, fast: bool, dtype: DTypeLike
    ) -> jax.Array:
        if not (
            isinstance(a, Quantized)
            and isinstance(b, Quantized)
            and self.device.multiplies(_cast_of(a, contract[0]), _cast_of(b, contract[1]))
        ):
            return super().product(a, b, contract, fast, dtype)
        # Unscaled sums overflow float16. bfloat16 has float32's range, and only when the dot
        # itself returns it does cuBLAS take over the scale and the bias.
        result = jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32
        if a.block:
            out = _block_scaled_dot(a, b, contract, result)
            return apply_tensor_scales(out, a, b).astype(dtype)

        # The scales come afterwards: XLA silently runs dequantize-then-dot in BF16.
        if fast or self.device.platform == "tpu":  # A TPU always accumulates in float32.
            dims = dimensions(a.data, contract)
            out = lax.dot_general(a.data, b.data, dims, lax.Precision.DEFAULT, result)
        else:
            out = _fully_accumulated_dot(a.data, b.data, contract, result)
        # By rank, so that a row with a scale of its own is rounded alone as it is in a batch.
        if a.scale.ndim == 0 and b.scale.size == 1:
            return (out * (a.scale * b.scale).astype(result)).astype(dtype)
        return apply_scales(out, a, b, contract).astype(dtype)


def _cast_of(q: Quantized, axis: int) -> Cast:
    """How a matrix was cast, as far as that decides which instructions can multiply it."""
    (name,) = (name for name, fmt in FORMATS.items() if fmt.dtype == q.data.dtype)
    if q.block is None:
        return Cast(name)
    scale_format: ScaleFormat = "e8m0" if q.scale.dtype == jnp.float8_e8m0fnu else "float32"
    scale_format = scale_format if q.tensor_scale is None else "e4m3"
    return Cast(name, (math.prod(q.block) // q.block[axis], q.block[axis]), scale_format)


def _fully_accumulated_dot(
    a: jax.Array, b: jax.Array, contract: Contraction, dtype: DTypeLike
) -> jax.Array:
    if jax.__version_info__ >= (0, 12):
        return lax.dot_general(a, b, dimensions(a, contract), lax.Precision.HIGHEST, dtype)
    # Before jax 0.12, XLA's Triton matmul ignores HIGHEST on FP8 operands, and accumulates fast.
    # Naming the algorithm leaves the product to cuBLAS. Only CUDA knows this one.
    if contract == (-1, -2):  # On a mesh, XLA drops the algorithm of a plain `a @ b`.
        b, contract = b.mT, (-1, -1)

    def dot(precision: lax.PrecisionLike) -> Callable[[jax.Array, jax.Array], jax.Array]:
        return lambda a, b: lax.dot_general(a, b, dimensions(a, contract), precision, dtype)

    named, highest = lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32, lax.Precision.HIGHEST
    return lax.platform_dependent(a, b, cuda=dot(named), default=dot(highest))


def _block_scaled_dot(
    a: Quantized, b: Quantized, contract: Contraction, dtype: DTypeLike
) -> jax.Array:
    """The product of the values times their block scales, which the tensor cores apply."""
    assert a.block is not None
    size, scale_dtype = a.block[contract[0]], a.scale.dtype

    def whole_blocks(q: Quantized, summed: int) -> tuple[jax.Array, jax.Array]:
        """The values in whole blocks, and the bits of a scale for every row of every block."""
        assert q.block is not None
        kept, codes = -3 - summed, q.scale.view(jnp.uint8)
        if q.block[kept] > 1:
            codes = codes.repeat(q.block[kept], kept)
            codes = lax.slice_in_dim(codes, 0, q.data.shape[kept], axis=kept)
        return _pad_axis(q.data, summed, size), codes

    def on_one_device(
        lhs: jax.Array, rhs: jax.Array, lhs_codes: jax.Array, rhs_codes: jax.Array
    ) -> jax.Array:
        # XLA finds no kernel for some shapes unless the scales come in whole fours.
        return lax.scaled_dot(
            _pad_axis(lhs, contract[0], 4 * size),
            _pad_axis(rhs, contract[1], 4 * size),
            lhs_scale=_pad_axis(lhs_codes, contract[0], 4).view(scale_dtype),
            rhs_scale=_pad_axis(rhs_codes, contract[1], 4).view(scale_dtype),
            dimension_numbers=dimensions(lhs, contract),
            preferred_element_type=dtype,
        )

    (lhs, lhs_codes), (rhs, rhs_codes) = whole_blocks(a, contract[0]), whole_blocks(b, contract[1])
    return partitioned_dot(on_one_device, contract, lhs, rhs, lhs_codes, rhs_codes)


def _pad_axis(x: jax.Array, axis: int, multiple: int) -> jax.Array:
    return pad_to_multiple(x, [multiple if i == axis else 1 for i in range(-x.ndim, 0)])
