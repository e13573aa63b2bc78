"""The back ends that round to FP8 but multiply in a wider dtype, which every device can do.

`Emulated` is the plain definition of casts and products, on top of `numerics/quantization.py`.
`Cpu` here, `Xla` and `Hopper` extend it, and fall back to it.
"""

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
    """The back end for an accelerator without FP8: it stores FP8, and multiplies in bfloat16."""

    as_float32: ClassVar[bool] = False  # whether a cast holds its FP8 values in float32

    def cast(
        self,
        x: jax.Array | Computed,
        role: Role,
        casts: tuple[Cast | None, Cast | None],
        record: Record | None,
        find_amax: FindAmax | None = None,
        seed: jax.Array | None = None,
    ) -> Operand:
        """Casts `x` for the product that sums along its rows, and the one along its columns.

        `find_amax(x, axes)` replaces `self.amax`. Experts pass one, to take amaxes by group.
        """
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
        # With one scale for the tensor, or with square scale blocks, one cast serves both products.
        if rows and rows == columns and rows.block[0] == rows.block[1] and not rows.hadamard:
            both = self.materialize({-1: quantize(rows, -1)})[-1]
            return Operand(both, both, amax)
        wanted = {-1: rows, -2: columns}
        done = self.materialize({axis: quantize(c, axis) for axis, c in wanted.items() if c})
        return Operand(done.get(-1, x), done.get(-2, x), amax)

    def quantize_blocks(
        self, x: jax.Array, cast: Cast, axis: int, find_amax: FindAmax, seed: jax.Array | None
    ) -> Quantized:
        """Quantizes `x` in scale blocks along `axis`. A subclass may have a faster form."""
        return quantize_along(x, cast, axis, self.as_float32, find_amax, seed)

    def amax(self, x: jax.Array, axes: Sequence[int] | None) -> jax.Array:
        """Returns the largest magnitude of `x` in float32: over `axes`, or with None a scalar."""
        return amax_of(x, axes)

    def materialize(self, by_axis: dict[int, Quantized]) -> dict[int, Quantized]:
        """Returns a matrix's casts, which are keyed by contracted axis, behind a barrier.

        Without it, XLA may keep the high-precision matrix for the backward pass, and cast it there.
        """
        data = lax.optimization_barrier({axis: q.data for axis, q in by_axis.items()})
        return {axis: dataclasses.replace(q, data=data[axis]) for axis, q in by_axis.items()}

    def product(
        self, a: Matrix, b: Matrix, contract: Contraction, fast: bool, dtype: DTypeLike
    ) -> jax.Array:
        """Multiplies two matrices by an ordinary matmul, with FP8 values widened and scaled."""
        if not (isinstance(a, Quantized) and isinstance(b, Quantized)):
            assert isinstance(a, jax.Array) and isinstance(b, jax.Array)
            return lax.dot_general(a, b, dimensions(a, contract), preferred_element_type=dtype)
        # bfloat16 holds FP8 values exactly. Their unscaled sums would overflow float16.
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
        """Runs a product of experts, in a loop over tiles. Tile `i` belongs to group `groups[i]`.

        `a` is a stack of tiles, and `b` the `count` kernels. For the kernels' gradient, `b` holds
        tiles too, and the products are summed by group to `(count, in, out)`.
        """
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
    """The back end for a CPU. That multiplies in float32 anyway, so FP8 values stay in float32."""

    as_float32 = True

    def amax(self, x: jax.Array, axes: Sequence[int] | None) -> jax.Array:
        # The rows' amaxes come first. On a CPU, XLA takes up to three times as long to reduce the
        # whole tensor at once.
        by_rows = axes is None or len(axes) > 1
        return amax_of(amax_of(x, [-1]) if by_rows else x, axes)

    def materialize(self, by_axis: dict[int, Quantized]) -> dict[int, Quantized]:
        """Returns the casts without a barrier. Held in float32, they would save no memory."""
        return by_axis

    def product(
        self, a: Matrix, b: Matrix, contract: Contraction, fast: bool, dtype: DTypeLike
    ) -> jax.Array:
        """Multiplies in float32, and marks the program so that it compiles only for a CPU."""
        if isinstance(a, Quantized):
            a = dataclasses.replace(a, scale=_only_on_a_cpu.bind(a.scale))
        return super().product(a, b, contract, fast, dtype)


def _refuse_another_device(*_: Any) -> NoReturn:
    """Raises `UserError` when a layer that was traced for a CPU is lowered for another device."""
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
    """Returns `dot_general`'s dimension numbers for `contract`, with a's leading axes as batch."""
    batch = tuple(range(a.ndim - 2))
    return ((a.ndim + contract[0],), (a.ndim + contract[1],)), (batch, batch)


def apply_tensor_scales(out: jax.Array, a: Quantized, b: Quantized) -> jax.Array:
    """Multiplies a product by its operands' `tensor_scale`s, which only NVFP4 has.

    They come after the matmul, since values times block scales alone are exact in bfloat16.
    """
    for q in (a, b):
        out = out if q.tensor_scale is None else out.astype(jnp.float32) * q.tensor_scale
    return out


def apply_scales(out: jax.Array, a: Quantized, b: Quantized, contract: Contraction) -> jax.Array:
    """Multiplies a product of bare FP8 values by both operands' tensor or vector scales."""
    rows = a.scale.mT if a.scale.ndim and contract[0] == -2 else a.scale
    columns = b.scale.mT if b.scale.ndim and contract[1] == -1 else b.scale
    # The scales are applied one at a time, since the product of two tiny ones underflows.
    return out.astype(jnp.float32) * rows * columns
