"""Ragged groups of rows, laid out in whole tiles so that each tile meets one kernel.

`lax.ragged_dot` compiles to a masked dense matmul on a GPU, which multiplies every row by
every kernel. Tiles cost less than one tile of padding per group, and since a tile holds a
whole number of scaling blocks, no block straddles two groups.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from nnx_fp8.numerics.quantization import Matrix, Quantized
from nnx_fp8.scaling.transforms import vary_alike

Multiply = Callable[[Matrix, Matrix], jax.Array]

SMALLEST = 128
"""The largest scaling block, and the tile of the Hopper kernels."""


def size_for(rows: int, count: int) -> int:
    """The tile for a loop of matmuls: the largest power of two that pads by at most a quarter.

    Each tile is a launch, and for the kernel's gradient a pass over a float32 sum of that size.
    """
    return max(SMALLEST, 2 ** (rows // (4 * count)).bit_length() // 2)


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where the rows go. Shapes depend on the row count alone, never on the group sizes."""

    groups: jax.Array  # (tiles,) the group of each tile
    rows: jax.Array  # (tiles, tile) the row in each slot; out of range for padding
    slots: jax.Array  # (rows,) the slot of each row; out of range if it is in no group
    reverse_mode_only: bool = False  # allows a cheaper gradient

    @classmethod
    def of(cls, group_sizes: jax.Array, rows: int, tile: int, multiple: int = 1) -> "Layout":
        """The number of tiles is rounded up to a `multiple`, so that devices can share them."""
        count = len(group_sizes)
        tiles = (rows + count * (tile - 1)) // tile
        tiles += -tiles % multiple
        padding = -group_sizes % tile
        ends, padded_ends = jnp.cumsum(jnp.stack([group_sizes, group_sizes + padding]), axis=1)
        position = jnp.arange(tiles * tile, dtype=jnp.int32)[:, None]

        # Each table is one sum over the groups, so that a GPU makes both in one launch.
        # A row's slot lies further on by the padding of the groups before its own. A position
        # that has no partner is moved out of range.
        far, last = 2 * tiles * tile, jnp.arange(count) == count - 1
        to_slot = jnp.where(position >= ends, jnp.where(last, far, padding), 0)
        is_padding = (position >= padded_ends - padding) & ((position < padded_ends) | last)
        to_row = jnp.where(is_padding, far, jnp.where(position >= padded_ends, -padding, 0))
        slots, sources = (
            position[:, 0] + shift.sum(1, dtype=jnp.int32) for shift in (to_slot, to_row)
        )
        groups = ((position[::tile] >= padded_ends) & ~last).sum(1, dtype=jnp.int32)
        return cls(groups, sources.reshape(tiles, tile), slots[:rows])

    def to_tiles(self, x: jax.Array) -> jax.Array:
        rows = self._move(x, self.rows.ravel(), self.slots)
        return rows.reshape(*self.rows.shape, *x.shape[1:])

    def to_rows(self, tiles: jax.Array) -> jax.Array:
        return self._move(lax.collapse(tiles, 0, 2), self.slots, self.rows.ravel())

    def _move(self, x: jax.Array, sources: jax.Array, targets: jax.Array) -> jax.Array:
        if self.reverse_mode_only:
            return _permute(vary_alike(x, sources), sources, targets)
        return _take(x, sources)


def _take(x: jax.Array, sources: jax.Array) -> jax.Array:
    """Zeros for a source past the end. XLA gives `take`'s own check a launch to itself."""
    return jnp.where((sources < len(x))[:, None], jnp.take(x, sources, axis=0, mode="clip"), 0)


@jax.custom_vjp
def _permute(x: jax.Array, sources: jax.Array, targets: jax.Array) -> jax.Array:
    """No row is taken twice, so the gradient is a gather too. JAX would add into zeros."""
    return _take(x, sources)


_permute.defvjp(
    lambda x, sources, targets: (_take(x, sources), targets),
    lambda targets, dy: (_take(dy, targets), None, None),
)


def group_max(values: jax.Array, groups: jax.Array) -> jax.Array:
    """Gives each tile the maximum over all tiles of its group."""
    first = jnp.searchsorted(groups, groups, method="compare_all")
    return jax.ops.segment_max(values, first, len(groups), indices_are_sorted=True)[first]


def plain_matmul(tiles: jax.Array, kernels: jax.Array, groups: jax.Array) -> jax.Array:
    """Multiplies each tile by its group's kernel, without FP8."""
    # Checkpointed, or the backward pass would keep a copy of the kernel for every tile.
    multiply = jax.checkpoint(lambda pair: pair[0] @ kernels[pair[1]].astype(tiles.dtype))
    return lax.map(multiply, (tiles, groups))


def times_kernels(
    product: Multiply, tiles: Matrix, kernels: Matrix, groups: jax.Array
) -> jax.Array:
    """Multiplies each tile by its group's kernel."""

    def multiply(i: jax.Array) -> jax.Array:
        return product(_index(tiles, i), _index(kernels, groups[i]))

    return lax.map(multiply, jnp.arange(len(groups)))


def sum_by_group(
    product: Multiply, a: Matrix, b: Matrix, groups: jax.Array, count: int
) -> jax.Array:
    """Multiplies tile by tile, and adds the results up per group, in float32."""

    def add(i: jax.Array, sums: jax.Array) -> jax.Array:
        total = sums[groups[i]] + product(_index(a, i), _index(b, i))
        return lax.dynamic_update_index_in_dim(sums, total, groups[i], 0)

    lhs, rhs = (m.data if isinstance(m, Quantized) else m for m in (a, b))
    zeros = jnp.zeros_like(lhs, jnp.float32, shape=(count, lhs.shape[-1], rhs.shape[-1]))
    return lax.fori_loop(0, len(groups), add, zeros)


def _index(q: Matrix, i: jax.Array) -> Matrix:
    if not isinstance(q, Quantized):
        return q[i]
    picked = jax.tree.map(lambda array: array[i] if array.ndim else array, q)
    return dataclasses.replace(picked, block=q.block and q.block[1:])
