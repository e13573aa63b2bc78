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

from nnx_fp8.quantization import Matrix, Quantized

Multiply = Callable[[Matrix, Matrix], jax.Array]


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where the rows go. Shapes depend on the row count alone, never on the group sizes."""

    groups: jax.Array  # (tiles,) the group of each tile
    rows: jax.Array  # (tiles, tile) the row in each slot; out of range for padding
    slots: jax.Array  # (rows,) the slot of each row; out of range if it is in no group

    @classmethod
    def of(cls, group_sizes: jax.Array, rows: int, tile: int) -> "Layout":
        count = len(group_sizes)
        tiles = (rows + count * (tile - 1)) // tile
        padded = (group_sizes + tile - 1) // tile * tile
        ends, padded_ends = jnp.cumsum(group_sizes), jnp.cumsum(padded)
        shifts = (padded_ends - padded) - (ends - group_sizes)

        def group_of(positions: jax.Array, ends: jax.Array) -> jax.Array:
            return jnp.minimum((positions[:, None] >= ends).sum(1), count - 1)

        row = jnp.arange(rows, dtype=jnp.int32)
        slot = jnp.arange(tiles * tile, dtype=jnp.int32).reshape(tiles, tile)
        groups = group_of(slot[:, 0], padded_ends)
        source = slot - shifts[groups, None]
        return cls(
            groups=groups,
            rows=jnp.where(source < ends[groups, None], source, rows),
            slots=jnp.where(row < ends[-1], row + shifts[group_of(row, ends)], tiles * tile),
        )

    def to_tiles(self, x: jax.Array) -> jax.Array:
        return jnp.take(x, self.rows, axis=0, fill_value=0)

    def to_rows(self, tiles: jax.Array) -> jax.Array:
        return jnp.take(lax.collapse(tiles, 0, 2), self.slots, axis=0, fill_value=0)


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
    return Quantized(q.data[i], q.scale[i] if q.scale.ndim else q.scale, q.block and q.block[1:])
