"""The Hopper back end, which decides what goes to our GPU kernels and what stays with XLA.

`backends.choose` returns it after `fp8.hardware.use_kernels()`. It calls `casts.py` and
`products.py`, and falls back to `Xla`.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnx_fp8.backends import partitioning
from nnx_fp8.backends.base import KERNEL_GRAD, Contraction, FindAmax
from nnx_fp8.backends.hopper import casts as kernel_casts
from nnx_fp8.backends.hopper import products, shares
from nnx_fp8.backends.xla import Xla
from nnx_fp8.errors import warn_once
from nnx_fp8.numerics.quantization import Computed, Matrix, Operand, Quantized
from nnx_fp8.recipes import Cast, Role
from nnx_fp8.scaling.records import Record

_READABLE = (jnp.float32, jnp.bfloat16, jnp.float16)
_EMULATED = (
    "A block-scaled matmul is only emulated, in bfloat16, which is slower than plain bfloat16. The "
    "Hopper kernels need matrices with no batch axis and no vmap, and a multiple of 128 rows and "
    "columns on each device."
)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Hopper(Xla):
    """The back end that runs our own GPU kernels on sm_90.

    It leaves to `Xla` whatever they do not serve, or XLA does with less memory traffic.
    """

    def cast(
        self,
        x: jax.Array | Computed,
        role: Role,
        casts: tuple[Cast | None, Cast | None],
        record: Record | None,
        find_amax: FindAmax | None = None,
        seed: jax.Array | None = None,
    ) -> Operand:
        """Casts `x` for both of its products, by the cast kernel where that serves, else by XLA."""

        def by_xla(x: jax.Array | Computed, record: Record | None) -> Operand:
            return Xla(self.device).cast(x, role, casts, record, find_amax, seed)

        rows, columns = casts
        cast = rows or columns
        if cast is None or (rows and columns and rows != columns) or not _can_cast(x, role, cast):
            return by_xla(x, record)
        # An input's per-tensor cast stays with XLA, which fuses it into what makes the input, such
        # as a norm. Experts, which pass a `find_amax`, need the cast kernel's two layouts instead.
        if cast.per_tensor and role == "input" and not (isinstance(x, Computed) or find_amax):
            return by_xla(x, record)

        source = kernel_casts.as_computed(x)
        layouts = rows is not None, columns is not None
        # A sharded weight is written in one layout, which each device transposes after the gather.
        # Two layouts would take two gathers.
        symmetric = cast.block[0] == cast.block[1]
        one_layout = role == "kernel" and symmetric and shares.shards_kernels(source.arrays[0])
        if one_layout:
            layouts = True, False

        def by_kernel(x: jax.Array | Computed, record: Record | None) -> Operand:
            source = kernel_casts.as_computed(x)
            if cast.per_tensor:
                out = kernel_casts.per_tensor(source, cast, layouts, record, find_amax or self.amax)
            else:
                out = kernel_casts.per_block(source, cast, layouts)
            plain = x.value() if isinstance(x, Computed) else x
            return Operand(
                out.along_rows if rows else plain, out.along_columns if columns else plain, out.amax
            )

        operand = partitioning.unless_vmapped(by_kernel, by_xla, x, record)
        if one_layout and rows and columns:
            return dataclasses.replace(operand, along_columns=operand.along_rows)
        return operand

    def product(
        self, a: Matrix, b: Matrix, contract: Contraction, fast: bool, dtype: DTypeLike
    ) -> jax.Array:
        """Multiplies block-scaled matrices by our GPU kernel where it serves, and others by XLA."""

        def by_xla(a: Matrix, b: Matrix) -> jax.Array:
            _warn_if_emulated(a, contract)
            return Xla(self.device).product(a, b, contract, fast, dtype)

        # Where the scales can be applied after the sum, cuBLAS has the product already.
        if not (isinstance(a, Quantized) and isinstance(b, Quantized) and (a.block or b.block)):
            return by_xla(a, b)
        if a.data.ndim == b.data.ndim == 2 and _can_multiply(a, b, contract):
            by_kernel = functools.partial(products.dense, contract=contract, dtype=dtype)
            return partitioning.unless_vmapped(by_kernel, by_xla, a, b)
        return by_xla(a, b)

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
        """Runs a product of all experts in one launch where it can, and else in XLA's loop."""

        def by_xla(a: Matrix, b: Matrix, groups: jax.Array) -> jax.Array:
            _warn_if_emulated(a, contract)
            return Xla(self.device).grouped_product(a, b, contract, fast, dtype, groups, count)

        def by_kernel(a: Quantized, b: Quantized, groups: jax.Array) -> jax.Array:
            if contract == KERNEL_GRAD:
                return products.sum_by_group(a, b, dtype, groups, count)
            return products.times_kernels(a, b, contract, dtype, groups)

        if isinstance(a, Quantized) and isinstance(b, Quantized) and _can_multiply(a, b, contract):
            return partitioning.unless_vmapped(by_kernel, by_xla, a, b, groups)
        return by_xla(a, b, groups)


def _can_cast(x: jax.Array | Computed, role: Role, cast: Cast) -> bool:
    """Whether the cast kernel serves this cast, and the dtype, rank and shard shape of `x`."""
    source = kernel_casts.as_computed(x)
    first = source.arrays[0]
    run_shape = (*first.shape[:-1], source.width)
    return (
        kernel_casts.scaling_of(cast) is not None
        and first.ndim in (2, 3)
        and all(array.dtype in _READABLE for array in source.arrays)
        and shares.shares_are_whole_blocks(first, run_shape, role == "kernel")
    )


def _can_multiply(a: Quantized, b: Quantized, contract: Contraction) -> bool:
    """Whether the matmul kernel serves both operands' formats, scales and shard shapes."""

    def served(q: Quantized, axis: int, is_kernel: bool) -> bool:
        whole_blocks = shares.shares_are_whole_blocks(q.data, q.data.shape, is_kernel)
        return whole_blocks and products.can_read(q, axis)

    return served(a, contract[0], False) and served(b, contract[1], contract != KERNEL_GRAD)


def _warn_if_emulated(a: Matrix, contract: Contraction) -> None:
    """Warns that a product fell back to XLA, if `a` has scale blocks that our GPU kernels serve.

    The layer has not warned, since it knows only that the recipe is native, and not at what shapes.
    """
    if isinstance(a, Quantized) and a.block and products.can_read(a, contract[0]):
        warn_once(_EMULATED)
