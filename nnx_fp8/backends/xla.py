"""The back end for XLA's own FP8 matmuls, on a GPU or a TPU that has FP8 instructions.

It extends `Emulated`, and falls back to it for products that the device lacks. The code is written
in the forms that XLA compiles to FP8 matmuls and fused casts. Forms that are mathematically equal
silently become 16-bit matmuls or extra passes over memory, so the comments say what each avoids.
"""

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
    """The back end that hands FP8 operands to XLA's matmuls, for a device with FP8 instructions."""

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
        """Casts as `Emulated` does, with a fused form for plain casts with one scale per tensor.

        That form serves a one-pass record, where the values and the amax come from one read of `x`,
        and a `Computed` matrix, which is never stored in high precision.
        """
        cast, one_pass = casts[0], record is not None and record.one_pass
        single_scale = cast and cast.per_tensor and cast.is_plain and cast == casts[1]
        if not (single_scale and (one_pass or isinstance(x, Computed))):
            return super().cast(x, role, casts, record, find_amax, seed)
        assert cast is not None
        find_amax = find_amax or self.amax

        def runs(x: jax.Array | Computed) -> tuple[jax.Array, ...]:
            """Returns the column ranges of `x`, like the halves of a gated activation's gradient.

            Each is cast by itself. If they were joined first, XLA would store them in float32.
            """
            return x.runs() if isinstance(x, Computed) else (x,)

        def largest(parts: Sequence[jax.Array]) -> jax.Array:
            amaxes = (find_amax(part, None) for part in parts)
            return checkpoint_name(functools.reduce(jnp.maximum, amaxes), AMAX)

        amax = largest(runs(x))  # A one-pass cast needs only its shape, so XLA drops this.
        if not one_pass:  # The barrier makes XLA compute the runs twice, and not store them.
            x, amax = lax.optimization_barrier((x, amax))
        scaled_by = amax if record is None else record.amax_to_scale_by(amax, cast.margin)
        # `x` is pinned to row-major order. Otherwise XLA casts it in the shape of what made it, and
        # finds the amax in a pass of its own.
        parts = x.runs() if isinstance(x, Computed) else (row_major(x),)
        quantized = [quantize_by(part, cast, scaled_by) for part in parts]
        # In one pass, partial amaxes (`peaks`) are taken along one axis beside the cast. Only
        # reductions along the same axis share a pass, so a gradient follows its bias's column sums.
        # Otherwise, reductions of rows fuse the best.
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
        """Quantizes in scale blocks, with a faster form for NVFP4's native rotated cast."""
        rotates_columns = cast.hadamard and axis == -2 and cast.block == (1, 16)
        if rotates_columns and not cast.outer_by_row and self.device.multiplies(cast, cast):
            return quantize_rotated(x, cast.stochastic, find_amax, seed)
        return super().quantize_blocks(x, cast, axis, find_amax, seed)

    def product(
        self, a: Matrix, b: Matrix, contract: Contraction, fast: bool, dtype: DTypeLike
    ) -> jax.Array:
        """Multiplies with FP8 or FP4 instructions where the device has them, and else emulates."""
        if not (
            isinstance(a, Quantized)
            and isinstance(b, Quantized)
            and self.device.multiplies(_cast_of(a, contract[0]), _cast_of(b, contract[1]))
        ):
            return super().product(a, b, contract, fast, dtype)
        # For a bfloat16 result, the dot itself returns bfloat16 and is scaled in that. Otherwise
        # XLA leaves the scale and the bias out of the cuBLAS call. Other results go through
        # float32, since unscaled sums overflow float16.
        result = jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32
        if a.block:
            out = _block_scaled_dot(a, b, contract, result)
            return apply_tensor_scales(out, a, b).astype(dtype)

        # The bare FP8 values are multiplied, and the result is scaled. If the operands were
        # dequantized first, XLA would silently run the dot in BF16.
        if fast or self.device.platform == "tpu":  # A TPU always accumulates in float32.
            dims = dimensions(a.data, contract)
            out = lax.dot_general(a.data, b.data, dims, lax.Precision.DEFAULT, result)
        else:
            out = _fully_accumulated_dot(a.data, b.data, contract, result)
        # Two per-tensor scales become one factor, which cuBLAS folds into the matmul. The test is
        # on the rank of a's scale, so that a lone row with its own scale rounds as in a batch.
        if a.scale.ndim == 0 and b.scale.size == 1:
            return (out * (a.scale * b.scale).astype(result)).astype(dtype)
        return apply_scales(out, a, b, contract).astype(dtype)


def _cast_of(q: Quantized, axis: int) -> Cast:
    """Reconstructs the format, scale block and scale format of `q`, for `Hardware.multiplies`."""
    (name,) = (name for name, fmt in FORMATS.items() if fmt.dtype == q.data.dtype)
    if q.block is None:
        return Cast(name)
    scale_format: ScaleFormat = "e8m0" if q.scale.dtype == jnp.float8_e8m0fnu else "float32"
    scale_format = scale_format if q.tensor_scale is None else "e4m3"
    return Cast(name, (math.prod(q.block) // q.block[axis], q.block[axis]), scale_format)


def _fully_accumulated_dot(
    a: jax.Array, b: jax.Array, contract: Contraction, dtype: DTypeLike
) -> jax.Array:
    """Multiplies bare FP8 matrices with full float32 accumulation, on any supported jax."""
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
    """Multiplies two MXFP8 or NVFP4 matrices by `lax.scaled_dot`, which applies their block scales.

    NVFP4's tensor scales are left to the caller.
    """
    assert a.block is not None
    size, scale_dtype = a.block[contract[0]], a.scale.dtype

    def whole_blocks(q: Quantized, summed: int) -> tuple[jax.Array, jax.Array]:
        """Returns the values padded to whole scale blocks, and each row's scales as uint8."""
        assert q.block is not None
        kept, codes = -3 - summed, q.scale.view(jnp.uint8)
        if q.block[kept] > 1:
            codes = codes.repeat(q.block[kept], kept)
            codes = lax.slice_in_dim(codes, 0, q.data.shape[kept], axis=kept)
        return _pad_axis(q.data, summed, size), codes

    def on_one_device(
        lhs: jax.Array, rhs: jax.Array, lhs_codes: jax.Array, rhs_codes: jax.Array
    ) -> jax.Array:
        # The contracted axis is padded to a multiple of four scale blocks, 128 values for MXFP8.
        # Otherwise XLA finds no Blackwell GPU kernel for some shapes.
        return lax.scaled_dot(
            _pad_axis(lhs, contract[0], 4 * size),
            _pad_axis(rhs, contract[1], 4 * size),
            lhs_scale=_pad_axis(lhs_codes, contract[0], 4).view(scale_dtype),
            rhs_scale=_pad_axis(rhs_codes, contract[1], 4).view(scale_dtype),
            dimension_numbers=dimensions(lhs, contract),
            preferred_element_type=dtype,
        )

    (lhs, lhs_codes), (rhs, rhs_codes) = whole_blocks(a, contract[0]), whole_blocks(b, contract[1])
    # We partition the product ourselves, since XLA's own partitioning of it crashes on a mesh.
    return partitioned_dot(on_one_device, contract, lhs, rhs, lhs_codes, rhs_codes)


def _pad_axis(x: jax.Array, axis: int, multiple: int) -> jax.Array:
    """Pads one axis of `x`, given as a negative index, with zeros to a multiple."""
    return pad_to_multiple(x, [multiple if i == axis else 1 for i in range(-x.ndim, 0)])
