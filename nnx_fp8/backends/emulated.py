"""FP8 values, multiplied in a wider dtype. Every device can, and the other back ends extend it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.interpreters import mlir
from jax.typing import DTypeLike

from nnx_fp8.backends import tiles
from nnx_fp8.backends.base import AMAX, KERNEL_GRAD, Contraction, FindAmax
from nnx_fp8.errors import UserError
from nnx_fp8.numerics.quantization import (
    Computed,
    Matrix,
    Operand,
    Quantized,
    amax_of,
    quantize_along,
    quantize_by,
)
from nnx_fp8.recipes import Cast, Role
from nnx_fp8.scaling.records import Record
from nnx_fp8.scaling.transforms import identity_primitive


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Emulated:
    """For an accelerator without FP8. It stores FP8, and multiplies in bfloat16."""

    as_float32: ClassVar[bool] = False

    def cast(
        self,
        x: jax.Array | Computed,
        role: Role,
        casts: tuple[Cast | None, Cast | None],
        record: Record | None,
        find_amax: FindAmax | None = None,
        seed: jax.Array | None = None,
    ) -> Operand:
        """`find_amax(x, axes)` replaces `amax`, where scales reach less far or further."""
        x = x.value() if isinstance(x, Computed) else x
        find_amax = find_amax or self.amax
        per_tensor = any(cast and cast.per_tensor for cast in casts)
        amax = checkpoint_name(find_amax(x, None), AMAX) if per_tensor else None

        def quantize(cast: Cast, axis: int) -> Quantized:
            if cast.blocked:
                return self.quantize_blocks(x, cast, axis, find_amax, seed)
            if cast.hadamard or not cast.per_tensor:
                return quantize_along(x, cast, axis, self.as_float32, find_amax, seed)
            assert amax is not None
            scaled_by = amax if record is None else record.amax_to_scale_by(amax, cast.margin)
            q = quantize_by(x, cast, scaled_by, self.as_float32, seed, axis)
            return q if record is None else Quantized(q.data, record.checked(q.scale, amax))

        rows, columns = casts
        # One scale for the tensor, or square blocks, look the same from both sides.
        if rows and rows == columns and rows.block[0] == rows.block[1] and not rows.hadamard:
            both = self.materialize({-1: quantize(rows, -1)})[-1]
            return Operand(both, both, amax)
        wanted = {-1: rows, -2: columns}
        done = self.materialize({axis: quantize(c, axis) for axis, c in wanted.items() if c})
        return Operand(done.get(-1, x), done.get(-2, x), amax)

    def quantize_blocks(
        self, x: jax.Array, cast: Cast, axis: int, find_amax: FindAmax, seed: jax.Array | None
    ) -> Quantized:
        """One of the two casts of `x`, for a recipe whose scales change along `axis`."""
        return quantize_along(x, cast, axis, self.as_float32, find_amax, seed)

    def amax(self, x: jax.Array, axes: Sequence[int] | None) -> jax.Array:
        return amax_of(x, axes)

    def materialize(self, by_axis: dict[int, Quantized]) -> dict[int, Quantized]:
        """Stops XLA from moving the cast to the backward pass, and keeping x itself until then."""
        data = lax.optimization_barrier({axis: q.data for axis, q in by_axis.items()})
        return {axis: dataclasses.replace(q, data=data[axis]) for axis, q in by_axis.items()}

    def product(
        self, a: Matrix, b: Matrix, contract: Contraction, fast: bool, dtype: DTypeLike
    ) -> jax.Array:
        if not (isinstance(a, Quantized) and isinstance(b, Quantized)):
            assert isinstance(a, jax.Array) and isinstance(b, jax.Array)
            return lax.dot_general(a, b, dimensions(a, contract), preferred_element_type=dtype)
        # FP8 values are exact in bfloat16. Their unscaled sums would overflow float16.
        wide = jnp.float32 if self.as_float32 else jnp.bfloat16
        dims = dimensions(a.data, contract)
        if a.block or b.block:
            lhs, rhs = (dataclasses.replace(q, tensor_scale=None).dequantize(wide) for q in (a, b))
            out = lax.dot_general(lhs, rhs, dims, preferred_element_type=jnp.float32)
            return apply_tensor_scales(out, a, b).astype(dtype)
        lhs, rhs = a.data.astype(wide), b.data.astype(wide)
        out = lax.dot_general(lhs, rhs, dims, preferred_element_type=jnp.float32)
        return apply_scales(out, a, b, contract).astype(dtype)

    def grouped_product(
        self,
        a: Matrix,
        b: Matrix,
        contract: Contraction,
        fast: bool,
        dtype: DTypeLike,
        groups: jax.Array,
        count: int,
    ) -> jax.Array:
        """The same where tile `i` of the rows belongs to kernel `groups[i]`, of `count` kernels."""
        if contract != KERNEL_GRAD:
            return tiles.times_kernels(
                lambda a, b: self.product(a, b, contract, fast, dtype), a, b, groups
            )
        sums = tiles.sum_by_group(
            lambda a, b: self.product(a, b, contract, fast, jnp.float32), a, b, groups, count
        )
        return sums.astype(dtype)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Cpu(Emulated):
    """A CPU multiplies in float32 anyway, so it holds the FP8 values in float32 too."""

    as_float32 = True

    def amax(self, x: jax.Array, axes: Sequence[int] | None) -> jax.Array:
        # A CPU finds a tensor's amax up to three times faster by way of its rows' amaxes.
        by_rows = axes is None or len(axes) > 1
        return amax_of(amax_of(x, [-1]) if by_rows else x, axes)

    def materialize(self, by_axis: dict[int, Quantized]) -> dict[int, Quantized]:
        return by_axis

    def product(
        self, a: Matrix, b: Matrix, contract: Contraction, fast: bool, dtype: DTypeLike
    ) -> jax.Array:
        if isinstance(a, Quantized):
            a = dataclasses.replace(a, scale=_only_on_a_cpu.bind(a.scale))
        return super().product(a, b, contract, fast, dtype)


def _refuse_another_device(*_: Any) -> NoReturn:
    raise UserError(
        "An FP8 layer was traced for the CPU, where it is only emulated, and is now being compiled "
        "or exported for another device. Name that device while tracing, as in: "
        'with fp8.hardware.target("h100"): jax.export.export(f, platforms=["cuda"])(...)'
    )


# A layer chooses its back end while it is traced. `jax.export(platforms=...)` names the device only
# afterwards, so without this a GPU would silently get float32 matmuls.
_only_on_a_cpu = identity_primitive("fp8_emulated_on_a_cpu", "cpu")
mlir.register_lowering(_only_on_a_cpu, _refuse_another_device)


def dimensions(a: jax.Array, contract: Contraction) -> lax.DotDimensionNumbers:
    batch = tuple(range(a.ndim - 2))
    return ((a.ndim + contract[0],), (a.ndim + contract[1],)), (batch, batch)


def apply_tensor_scales(out: jax.Array, a: Quantized, b: Quantized) -> jax.Array:
    """NVFP4's second level of scales. Without it, its values times their scales fit bfloat16."""
    for q in (a, b):
        out = out if q.tensor_scale is None else out.astype(jnp.float32) * q.tensor_scale
    return out


def apply_scales(out: jax.Array, a: Quantized, b: Quantized, contract: Contraction) -> jax.Array:
    """Scales a product of bare FP8 values, in float32."""
    rows = a.scale.mT if a.scale.ndim and contract[0] == -2 else a.scale
    columns = b.scale.mT if b.scale.ndim and contract[1] == -1 else b.scale
    # One at a time, since the product of two tiny scales underflows.
    return out.astype(jnp.float32) * rows * columns
