"""The matmul of a mixture of experts: rows sorted into groups, and a kernel for each group."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnx_fp8.backends import tiles
from nnx_fp8.backends.base import Contraction
from nnx_fp8.backends.emulated import Emulated
from nnx_fp8.backends.xla import Xla
from nnx_fp8.errors import UserError
from nnx_fp8.numerics.quantization import Computed, Matrix, Operand
from nnx_fp8.numerics.stored import StoredKernel
from nnx_fp8.ops.derivatives import StraightThrough
from nnx_fp8.ops.dots import Kernel
from nnx_fp8.ops.matmul import Matmul, Request
from nnx_fp8.recipes import Cast, Role
from nnx_fp8.scaling.records import Record
from nnx_fp8.scaling.transforms import sharded_like
from nnx_fp8.sharding import splits


@functools.partial(jax.jit, static_argnums=(4, 5))
def grouped_dot(
    x: jax.Array, w: Kernel, sizes: jax.Array, matmul: Matmul | None, request: Request, tile: int
) -> jax.Array:
    """`lax.ragged_dot(x, w, sizes)`: in FP8, or without a `matmul` in x's dtype.

    A `tile` of 0 is chosen from the number of rows.
    """
    count = w.shape[0]
    # Our kernels take all tiles in one launch, so a larger tile would only add padding.
    in_one_launch = matmul is not None and _has_kernels(matmul, w)
    size = tile or (tiles.SMALLEST if in_one_launch else tiles.size_for(len(x), count))

    def one_group(x: jax.Array, w: Kernel, *_: object) -> jax.Array:
        return jnp.zeros_like(x[:, :1], shape=(len(x), w.shape[-1]))

    def tiled(x: jax.Array, w: Kernel, sizes: jax.Array, matmul: Matmul | None) -> jax.Array:
        layout = tiles.Layout.of(sizes, len(x), size, splits("batch") if in_one_launch else 1)
        one_gradient = matmul is not None and not isinstance(matmul, StraightThrough)
        layout = dataclasses.replace(layout, reverse_mode_only=one_gradient)
        padded = layout.to_tiles(x)
        if matmul is None:
            assert not isinstance(w, StoredKernel)
            return layout.to_rows(tiles.plain_matmul(padded, w, layout.groups))
        assert isinstance(matmul.backend, Emulated)
        backend = Grouped(matmul.backend, layout.groups, count=count, rows=len(x))
        kernels = w.matrices() if isinstance(w, StoredKernel) else w
        return layout.to_rows(
            dataclasses.replace(matmul, backend=backend)(padded, kernels, request)
        )

    cast = matmul and matmul.table.kernel_grad.lhs
    if cast and cast.blocked and size % cast.block[1]:
        raise UserError(
            f"This recipe needs a tile that is a multiple of {cast.block[1]}, not {size}."
        )
    if len(x) == 0:
        return jnp.zeros((0, w.shape[-1]), request.dtype)
    return sharded_like(one_group, tiled, x, w, sizes, matmul)


def _has_kernels(matmul: Matmul, w: Kernel) -> bool:
    """Whether the Hopper kernels are on, and take these experts' shape and all their products."""
    if not (isinstance(matmul.backend, Xla) and matmul.backend.device.kernels):
        return False
    served = (cast and cast.scale_format == "float32" for cast, _, _ in matmul.table)
    return all(served) and not any(size % tiles.SMALLEST for size in w.shape[-2:])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Grouped:
    """A back end for (tiles, tile, in) x (count, in, out), where tile `i` meets `groups[i]`."""

    inner: Emulated
    groups: jax.Array
    count: int = dataclasses.field(metadata={"static": True})
    rows: int = dataclasses.field(metadata={"static": True})
    """How many rows of the tiles are no padding."""

    def cast(
        self,
        x: jax.Array | Computed,
        role: Role,
        casts: tuple[Cast | None, Cast | None],
        record: Record | None,
        seed: jax.Array | None = None,
    ) -> Operand:
        def find_amax(x: jax.Array, axes: Sequence[int] | None) -> jax.Array:
            if role == "kernel":  # Each group's kernel is a tensor of its own.
                return self.inner.amax(x, axes or (1, 2))
            amax = self.inner.amax(x, axes)
            # A column runs through all the tiles of its group.
            return tiles.group_max(amax, self.groups) if axes == [-2] else amax

        return self.inner.cast(x, role, casts, record, find_amax, seed)

    def product(
        self, a: Matrix, b: Matrix, contract: Contraction, fast: bool, dtype: DTypeLike
    ) -> jax.Array:
        return self.inner.grouped_product(a, b, contract, fast, dtype, self.groups, self.count)
