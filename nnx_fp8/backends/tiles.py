"""Lays ragged groups of rows out in whole tiles, so that each tile is multiplied by one kernel.

The experts' matmul in `ops/ragged.py` is built on this. It avoids `lax.ragged_dot`, which on a GPU
compiles to a masked dense matmul that multiplies every row by every kernel. Tiles cost less than
one tile of padding per group. A tile holds whole scale blocks, so none straddles two groups.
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
"""The fewest rows in a tile: those of the largest scale block, and of a Hopper kernel's tile."""


def size_for(rows: int, count: int) -> int:
    """Returns the largest tile size that pads `rows` rows in `count` groups by at most a quarter.

    It is a power of two, and at least `SMALLEST`. Fewer tiles are faster: in a loop of matmuls each
    is a launch, and for the kernel's gradient a pass over a float32 sum of the kernel's size.
    """
    return max(SMALLEST, 2 ** (rows // (4 * count)).bit_length() // 2)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The index tables that move rows, sorted by group, into the slots of padded tiles and back.

    Their shapes never depend on the group sizes, so new sizes need no new compile.
    """

    groups: jax.Array  # (tiles,) the group of each tile
    rows: jax.Array  # (tiles, tile) the row in each slot; out of range for padding
    slots: jax.Array  # (rows,) the slot of each row; out of range if it is in no group

    @classmethod
    def of(cls, group_sizes: jax.Array, rows: int, tile: int, multiple: int = 1) -> "Layout":
        """Places `rows` rows, sorted into groups of these sizes, in tiles of `tile` rows.

        Each group is padded to whole tiles, and the result maps rows to their places and back.
        The number of tiles is rounded up to a `multiple`, so that devices can share them.
        """
        count = len(group_sizes)
        tiles = (rows + count * (tile - 1)) // tile
        tiles += -tiles % multiple
        padding = -group_sizes % tile
        ends, padded_ends = jnp.cumsum(jnp.stack([group_sizes, group_sizes + padding]), axis=1)
        position = jnp.arange(tiles * tile, dtype=jnp.int32)[:, None]

        # Each table is one sum over the groups, so that a GPU makes both in one launch.
        # A row's slot lies further on by the padding of the groups before its own. A slot of
        # padding, or a row beyond all groups, gets an index that is out of range.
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
        """Copies `(rows, width)` into `(tiles, tile, width)`, with zeros as padding."""
        rows = move_rows(x, self.rows.reshape(-1, 1), self.slots[:, None])
        return rows.reshape(*self.rows.shape, *x.shape[1:])

    def to_rows(self, tiles: jax.Array) -> jax.Array:
        """Copies `(tiles, tile, width)` back into `(rows, width)`, without the padding."""
        return move_rows(lax.collapse(tiles, 0, 2), self.slots[:, None], self.rows.reshape(-1, 1))


def summed_rows(x: jax.Array, sources: jax.Array, total: jax.Array | None = None) -> jax.Array:
    """Gathers and sums rows: result `i` is `total[i]` plus the rows `sources[i]` of `x`.

    `x` is `(rows, width)`, and `sources` is `(results, terms)`. A source past the end adds 0.
    """
    if sources.shape[1] == 1 and total is None:
        return _take(x, sources[:, 0])
    for column in jnp.unstack(sources, axis=1):
        rows = _take(x, column).astype(jnp.promote_types(x.dtype, jnp.float32))
        total = rows if total is None else total + rows
    assert total is not None
    return total.astype(x.dtype)


def _take(x: jax.Array, sources: jax.Array) -> jax.Array:
    """Returns the rows `sources` of `x`, with zeros for an index past the end.

    It checks the range by hand, since XLA gives `take`'s own check a launch to itself.
    """
    rows = jnp.take(x, sources, axis=0, mode="clip")
    return jnp.where((sources < len(x))[:, None], rows, jnp.zeros((), x.dtype))


def move_rows(x: jax.Array, sources: jax.Array, targets: jax.Array) -> jax.Array:
    """Gathers and sums rows of `x` as `summed_rows` does, with a gradient that is a gather too.

    `targets` is the inverse of `sources`: `targets[i]` lists the results that row `i` goes into.
    JAX's own gradient would be a scatter, which adds into zeros atomically.
    """
    return _move.bind(*vary_alike((x, sources, targets)))


def _moved(x: jax.Array, sources: jax.Array, targets: jax.Array) -> jax.Array:
    return summed_rows(x, sources)


# `move_rows` is a primitive, since a custom gradient would rule out forward mode.
_move = Primitive("move_rows")
_move.def_impl(_moved)
_move.def_abstract_eval(lambda x, sources, _: x.update(shape=(sources.shape[0], *x.shape[1:])))
ad.deflinear2(_move, lambda dy, _, sources, targets: [move_rows(dy, targets, sources), None, None])
ad.defjvp(_move, lambda dx, _, sources, targets: move_rows(dx, sources, targets), None, None)
batching.fancy_primitive_batchers[_move] = lambda _, xs, axes: (jax.vmap(_moved, axes)(*xs), 0)
mlir.register_lowering(_move, mlir.lower_fun(_moved, multiple_results=False))


def group_max(values: jax.Array, groups: jax.Array, count: int) -> jax.Array:
    """Returns for each tile the maximum of `values` over its group's tiles, or 0 if in no group."""
    return jax.ops.segment_max(values, groups, count).at[groups].get(mode="fill", fill_value=0)


def times_kernels(
    product: Multiply, tiles: Matrix, kernels: Matrix, groups: jax.Array
) -> jax.Array:
    """Multiplies tile `i` by `kernels[groups[i]]`, in a loop, and stacks the results."""

    def multiply(i: jax.Array) -> jax.Array:
        return product(_index(tiles, i), _index(kernels, groups[i]))

    return lax.map(multiply, jnp.arange(len(groups)))


def sum_by_group(
    product: Multiply, a: Matrix, b: Matrix, groups: jax.Array, count: int
) -> jax.Array:
    """Sums `product(a[i], b[i])` over each group's tiles, as the kernels' gradient needs.

    `a` is `(tiles, tile, in)` and `b` is `(tiles, tile, out)`. It gives float32 `(count, in, out)`.
    """

    def add(i: jax.Array, sums: jax.Array) -> jax.Array:
        total = sums[groups[i]] + product(_index(a, i), _index(b, i))
        return lax.dynamic_update_index_in_dim(sums, total, groups[i], 0)

    lhs, rhs = (m.data if isinstance(m, Quantized) else m for m in (a, b))
    zeros = jnp.zeros_like(lhs, jnp.float32, shape=(count, lhs.shape[-1], rhs.shape[-1]))
    return lax.fori_loop(0, len(groups), add, zeros)


def _index(q: Matrix, i: jax.Array) -> Matrix:
    """Returns matrix `i` of a stack, with its own scales if the stack has been cast."""
    if not isinstance(q, Quantized):
        return q[i]
    picked = jax.tree.map(lambda array: array[i] if array.ndim else array, q)
    return dataclasses.replace(picked, block=q.block and q.block[1:])
