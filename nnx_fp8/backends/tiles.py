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
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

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
        rows = move_rows(x, self.rows.reshape(-1, 1), self.slots[:, None])
        return rows.reshape(*self.rows.shape, *x.shape[1:])

    def to_rows(self, tiles: jax.Array) -> jax.Array:
        return move_rows(lax.collapse(tiles, 0, 2), self.slots[:, None], self.rows.reshape(-1, 1))


def summed_rows(x: jax.Array, sources: jax.Array, total: jax.Array | None = None) -> jax.Array:
    """Row `i` is `total[i]` plus the rows `sources[i]` of `x`. A source past the end adds 0."""
    if sources.shape[1] == 1 and total is None:
        return _take(x, sources[:, 0])
    for column in jnp.unstack(sources, axis=1):
        rows = _take(x, column).astype(jnp.promote_types(x.dtype, jnp.float32))
        total = rows if total is None else total + rows
    assert total is not None
    return total.astype(x.dtype)


def _take(x: jax.Array, sources: jax.Array) -> jax.Array:
    """XLA gives `take`'s own check of the range a launch to itself."""
    rows = jnp.take(x, sources, axis=0, mode="clip")
    return jnp.where((sources < len(x))[:, None], rows, jnp.zeros((), x.dtype))


def move_rows(x: jax.Array, sources: jax.Array, targets: jax.Array) -> jax.Array:
    """`summed_rows(x, sources)`, where `targets[i]` lists the results that row `i` goes into.

    With that table the gradient is a gather too. JAX's own would add into zeros, atomically.
    """
    return _move.bind(*vary_alike((x, sources, targets)))


def _moved(x: jax.Array, sources: jax.Array, targets: jax.Array) -> jax.Array:
    return summed_rows(x, sources)


# A primitive, since a custom gradient would rule out forward mode.
_move = Primitive("move_rows")
_move.def_impl(_moved)
_move.def_abstract_eval(lambda x, sources, _: x.update(shape=(sources.shape[0], *x.shape[1:])))
ad.deflinear2(_move, lambda dy, _, sources, targets: [move_rows(dy, targets, sources), None, None])
ad.defjvp(_move, lambda dx, _, sources, targets: move_rows(dx, sources, targets), None, None)
batching.fancy_primitive_batchers[_move] = lambda _, xs, axes: (jax.vmap(_moved, axes)(*xs), 0)
mlir.register_lowering(_move, mlir.lower_fun(_moved, multiple_results=False))


def group_max(values: jax.Array, groups: jax.Array, count: int) -> jax.Array:
    """Gives each tile the maximum over all tiles of its group, or 0 if it is in none."""
    return jax.ops.segment_max(values, groups, count).at[groups].get(mode="fill", fill_value=0)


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
