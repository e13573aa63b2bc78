"""The matmul of a mixture of experts: rows sorted into groups, and a kernel for each group.

`Fp8GroupedLinear` calls `grouped_dot`. The rows are padded into tiles that each belong to one group
(`backends/tiles.py`, or `routing.py`). The usual `Matmul` then runs on those, with its back end
wrapped in `Grouped`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from nnx_fp8.backends import tiles
from nnx_fp8.backends.base import KERNEL_GRAD, Contraction
from nnx_fp8.backends.emulated import Emulated
from nnx_fp8.backends.xla import Xla
from nnx_fp8.errors import UserError, warn_once
from nnx_fp8.numerics.hardware import Hardware
from nnx_fp8.numerics.quantization import Computed, Matrix, Operand, Quantized, quantize_along
from nnx_fp8.numerics.stored import StoredKernel
from nnx_fp8.ops.derivatives import moving_as
from nnx_fp8.ops.dots import Kernel
from nnx_fp8.ops.matmul import Matmul, Request
from nnx_fp8.ops.routing import Routes, Shares, devices_along
from nnx_fp8.recipes import Cast, Role, Table
from nnx_fp8.scaling.records import Record
from nnx_fp8.scaling.transforms import sharded_like, vary_alike
from nnx_fp8.sharding import splits

_EMULATED_ON_A_MESH = (
    "On a mesh, experts' block-scaled matmuls are only emulated, in bfloat16, since XLA has none "
    "inside shard_map. The recipes delayed, current and rowwise are native there."
)


@functools.partial(jax.jit, static_argnums=(4, 5))
def grouped_dot(
    x: jax.Array,
    w: Kernel,
    sizes: jax.Array | Routes,
    matmul: Matmul | None,
    request: Request,
    tile: int,
) -> jax.Array:
    """Computes `lax.ragged_dot(x, w, sizes)` by `matmul`, or with None plainly, in x's dtype.

    `x` is `(rows, in)`, sorted by group, `w` is `(groups, in, out)`, and the result `(rows, out)`.
    Each group is padded to a multiple of `tile` rows. With 0, that follows the number of rows.

    With `Routes` in place of the sizes, `x` is the tokens, `(tokens, in)`, or already the routes'
    tiles, `(tiles, tile, in)`. The result then stays in tiles, `(tiles, tile, out)`.
    """
    if isinstance(sizes, Routes):
        rows = x if x.ndim == 3 else _to_tiles(x, sizes, matmul, request)
        groups = Groups(sizes.groups, sizes.filled.sum(), w.shape[0], sizes.shares)
        return _tiled_dot(rows, w, groups, matmul, request)
    count = w.shape[0]
    device = matmul.backend.device if matmul and isinstance(matmul.backend, Xla) else None
    in_one_launch = bool(matmul and device and has_kernels(device, matmul.table, w.shape))
    size = tile or (tiles.SMALLEST if in_one_launch else tiles.size_for(len(x), count))

    def one_group(x: jax.Array, w: Kernel, *_: object) -> jax.Array:
        """Stands in for the product, only to tell `sharded_like` how the result is sharded."""
        return jnp.zeros_like(x[:, :1], shape=(len(x), w.shape[-1]))

    def tiled(x: jax.Array, w: Kernel, sizes: jax.Array, matmul: Matmul | None) -> jax.Array:
        layout = tiles.Layout.of(sizes, len(x), size, splits("batch") if in_one_launch else 1)
        groups = Groups(layout.groups, len(x), count)
        return layout.to_rows(_tiled_dot(layout.to_tiles(x), w, groups, matmul, request))

    cast = matmul and matmul.table.kernel_grad.lhs
    if cast and cast.blocked and size % cast.block[1]:
        raise UserError(
            f"This recipe needs a tile that is a multiple of {cast.block[1]}, not {size}."
        )
    if len(x) == 0:
        return jnp.zeros((0, w.shape[-1]), request.dtype)
    return sharded_like(one_group, tiled, x, w, sizes, matmul)


def has_kernels(device: Hardware, table: Table, shape: Sequence[int]) -> bool:
    """Whether the Hopper GPU kernels are on, and serve these experts' shape and all their products.

    They take all tiles in one launch, so a tile above the smallest would only add padding.
    """
    served = (cast and cast.scale_format == "float32" for cast, _, _ in table)
    return device.kernels and all(served) and not any(n % tiles.SMALLEST for n in shape[-2:])


def _to_tiles(x: jax.Array, routes: Routes, matmul: Matmul | None, request: Request) -> Any:
    """Moves `(tokens, width)` into the routes' tiles, and returns an array or a cast `Operand`.

    The tokens are cast first, and so travel between devices in FP8, if both of the input's products
    can work from those FP8 values. Otherwise they travel in their own dtype.
    """
    whole = routes.to_tiles(x)  # XLA drops this move if it only serves to receive a gradient.
    # Tokens travel uncast for an adapter or for a subclass of Matmul, which read the real values.
    if matmul is None or type(matmul) is not Matmul or request.kernel_grad == "none":
        return whole
    rows, columns = matmul.table.casts("input")
    # With one scale for the tensor, the same FP8 values serve both products.
    if rows and rows == columns and rows.per_tensor and not rows.hadamard:
        cast = matmul.cast(x, "input")
        assert isinstance(cast.along_rows, Quantized)
        moved = Quantized(routes.to_tiles(cast.along_rows.data), cast.along_rows.scale)
        return Operand(moved, moved, cast.amax, whole)
    # If all scales are powers of two, the tokens can travel in FP8 and be cast again on arrival,
    # since that adds no second rounding.
    again_exactly = all(
        c and c.block[0] == 1 and c.rounding != "exact" and c.is_plain for c in (rows, columns)
    )
    if not (routes.shares.gathered and again_exactly and rows and rows.blocked):
        return whole
    q = quantize_along(lax.stop_gradient(x), rows, -1)
    data, scale = routes.to_tiles(q.data), routes.to_tiles(q.real_scale())
    return moving_as(whole, Quantized(data, scale, (1, *rows.block)).dequantize(x.dtype))


def _tiled_dot(x: Any, w: Kernel, groups: "Groups", matmul: Matmul | None, request: Request) -> Any:
    """Multiplies each tile of `x`, `(tiles, tile, in)`, by its group's kernel, in FP8 or not."""
    if matmul is None:
        assert not isinstance(w, StoredKernel)
        return groups.on_each_device(_plain_dot, x, (w, lax.stop_gradient(w.astype(x.dtype))))
    assert isinstance(matmul.backend, Emulated)
    kernels = w.matrices() if isinstance(w, StoredKernel) else w
    return dataclasses.replace(matmul, backend=Grouped(matmul.backend, groups))(x, kernels, request)


def _plain_dot(x: jax.Array, kernels: tuple, groups: jax.Array, _: int) -> jax.Array:
    """Multiplies each tile by its group's kernel, without FP8.

    `kernels` is the kernels and their copy in x's dtype, which was rounded once for all tiles. The
    product reads the copy, and the gradient is summed into the originals, in their own dtype.
    """
    exact, rounded = kernels

    @jax.checkpoint  # Without this, the backward pass keeps a copy of a kernel for every tile.
    def multiply(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
        tile, group = pair
        return tile @ moving_as(exact[group].astype(x.dtype), rounded[group])

    return lax.map(multiply, (x, groups))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Groups:
    """Says which of `count` kernels each tile is multiplied by, and how devices share them."""

    of_tiles: jax.Array
    """`(tiles,)`: the group of each tile. A group of `count` marks an empty tile."""
    rows: jax.Array | int
    """How many of the tiles' rows are real, and not padding."""
    count: int = dataclasses.field(metadata={"static": True})
    shares: Shares = dataclasses.field(default=Shares(), metadata={"static": True})

    def on_each_device(self, product: Callable, a: Any, b: Any, summed: bool = False) -> jax.Array:
        """Runs `product(a, b, groups, count)` on each device's own tiles and kernels.

        `a` holds tiles. `b` holds the kernels, unless the product is `summed` by group, as for the
        kernels' gradient. Then it holds tiles too, and the result has a matrix for each kernel.
        """
        shares = self.shares
        own = self.count // devices_along(shares.experts)

        def local(a: Any, b: Any, groups: jax.Array) -> jax.Array:
            if shares.experts:
                groups = jnp.where(groups < self.count, groups % own, own)
            out = product(*vary_alike((a, b), groups), groups, own)
            return lax.psum(out, shares.replicas) if summed and shares.replicas else out

        second, result = (shares.tiles, shares.experts)[:: 1 if summed else -1]
        return shares.run(local, (shares.tiles, second, shares.tiles), result)(a, b, self.of_tiles)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Grouped:
    """Wraps a back end, so that it multiplies each tile of rows by the kernel of that tile's group.

    The input is `(tiles, tile, in)`, and the kernels are `(count, in, out)`.
    """

    inner: Emulated
    groups: Groups

    def cast(
        self,
        x: jax.Array | Computed,
        role: Role,
        casts: tuple[Cast | None, Cast | None],
        record: Record | None,
        seed: jax.Array | None = None,
    ) -> Operand:
        """Casts as the inner back end does, but takes kernels' and columns' amaxes by group."""

        def find_amax(x: jax.Array, axes: Sequence[int] | None) -> jax.Array:
            if role == "kernel":  # Each group's kernel is a tensor of its own.
                return self.inner.amax(x, axes or (1, 2))
            amax = self.inner.amax(x, axes)
            # A column's scale must serve all tiles of its group, so it takes their largest amax.
            groups = self.groups
            return tiles.group_max(amax, groups.of_tiles, groups.count) if axes == [-2] else amax

        return self.inner.cast(x, role, casts, record, find_amax, seed)

    def product(
        self, a: Matrix, b: Matrix, contract: Contraction, fast: bool, dtype: DTypeLike
    ) -> jax.Array:
        """Runs the inner back end's grouped product on each device's own tiles and kernels."""
        inner = self.inner
        if self.groups.shares.tiles and isinstance(inner, Xla) and inner.device.mx:
            inner = Xla(dataclasses.replace(inner.device, manual=True))
            if isinstance(a, Quantized) and a.block:
                warn_once(_EMULATED_ON_A_MESH)

        def product(a: Matrix, b: Matrix, groups: jax.Array, count: int) -> jax.Array:
            return inner.grouped_product(a, b, contract, fast, dtype, groups, count)

        return self.groups.on_each_device(product, a, b, summed=contract == KERNEL_GRAD)
