"""The loop behind `matmul_kernel.py`: one warpgroup copies blocks in, and two multiply them.

Each multiprocessor runs one program, which works through many tiles of the result. The copies run
ahead through a ring of buffers, so the next tile loads while this one is stored. The tensor cores
sum 128 products at a time, and those sums are scaled and added in float32.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from nnx_fp8.backends.hopper.memory import BLOCK, HALF, WGMMA, require_whole_blocks, swizzled

Ref = Any
Index = jax.Array | int
Place = tuple[Index, Index]
"""A matrix of a stack, and a block along its contracted axis."""

_STAGES = 4
_BAND = 8  # Tiles are visited in bands this wide, so that those in flight share operands in L2.
_SUMS = (HALF, BLOCK)  # The result of one warpgroup's wgmma.


class Sum(NamedTuple):
    """Lists the pairs of blocks whose products add up to one matrix of the result.

    There are `steps` pairs. `lhs(step)` and `rhs(step)` say where each operand's block lies.
    """

    steps: Index
    lhs: Callable[[Index], Place]
    rhs: Callable[[Index], Place]


class _Tile(NamedTuple):
    """One piece of work: a block of rows and one or two blocks of columns of a result matrix."""

    matrix: Index
    row: Index
    columns: list[Index]
    sum: Sum


@dataclasses.dataclass(frozen=True)
class _Grid:
    """Divides `count` result matrices of `rows` x `columns` blocks among a GPU's programs."""

    count: int
    rows: int
    columns: int
    cores: int

    @property
    def width(self) -> int:
        """How many blocks of columns a tile has: 2, which loads less, if the cores stay busy."""
        blocks = self.count * self.rows * self.columns
        return 2 if self.columns % 2 == 0 and blocks > self.cores else 1

    @property
    def pair(self) -> int:
        """How many programs a cluster has. Two take neighbouring rows, and share column loads."""
        return 2 if self.rows % 2 == 0 else 1

    @property
    def turns(self) -> int:
        """How many turns all clusters take together. In one, each of its programs does a tile."""
        return self.count * (self.rows // self.pair) * (self.columns // self.width)

    @property
    def clusters(self) -> int:
        """How many clusters to launch: as many as the cores hold, if there is work for them."""
        return min(self.turns, self.cores // self.pair)

    def for_each_tile(
        self, sum_for: Callable[[Index], Sum], work: Callable[[_Tile, Index], None]
    ) -> Index:
        """Calls `work(tile, before)` for each tile of this program, and returns the total steps.

        `before` is the number of steps in the program's earlier tiles, which locates its next slot
        in the ring.
        """
        across = self.columns // self.width
        band_width = max(size for size in range(1, _BAND + 1) if across % size == 0)
        cluster = lax.axis_index("fp8_cluster")
        member = lax.axis_index("fp8_pair") if self.pair > 1 else 0

        def visit(i: Index, before: Index) -> Index:
            rest, within = divide(cluster + i * self.clusters, band_width)
            rest, row = divide(rest, self.rows // self.pair)
            matrix, band = divide(rest, across // band_width)
            first = (band * band_width + within) * self.width
            columns = [first + j for j in range(self.width)]
            tile = _Tile(matrix, row * self.pair + member, columns, sum_for(matrix))
            work(tile, before)
            return before + tile.sum.steps

        own_turns, _ = divide(self.turns + self.clusters - 1 - cluster, self.clusters)
        return lax.fori_loop(0, own_turns, visit, jnp.int32(0))


class _Ring(NamedTuple):
    """The ring of buffers in shared memory, with a slot for each stage, and their barriers."""

    lhs: Ref
    rhs: list[Ref]
    rhs_scales: list[Ref]
    """The right operand's scales. Empty unless each column of the result has its own."""
    filled: list[Ref]
    """Barriers that signal a loaded slot, one for each block of columns. Without a wait between
    their products, ptxas overlaps the two and runs out of registers."""
    emptied: Ref
    """The barrier that signals that a slot has been read, and may be loaded again."""


def multiply(
    name: str,
    a: jax.Array,
    a_scale: jax.Array,
    b: jax.Array,
    b_scale: jax.Array,
    tables: Sequence[jax.Array],
    sum_for: Callable[..., Sum],
    *,
    count: int,
    dtype: DTypeLike,
) -> jax.Array:
    """Launches the matmul kernel, and returns `(count, m, n)` in `dtype`.

    `a` is `(stack, m, k)` and `b` is `(stack, n, k)`, with scales as `matmul_kernel.py` describes.
    Result `i` adds up the products of the blocks that `sum_for(i, *tables)` lists.
    """
    require_whole_blocks(*a.shape[1:], *b.shape[1:])
    m, n = a.shape[1], b.shape[1]
    grid = _Grid(count, m // BLOCK, n // BLOCK, multiprocessors())
    by_column, paired = _is_by_row(b_scale, b), grid.pair > 1

    def kernel(lhs: Ref, rhs: Ref, scales: tuple, tables: list, out: Ref, *smem: Any) -> None:
        ring, staging = _Ring(*smem[:-1]), smem[-1]
        warpgroup = lax.axis_index("fp8_warpgroup")
        for_each_tile = functools.partial(grid.for_each_tile, lambda i: sum_for(i, *tables))

        @pl.when(warpgroup == 2)
        def _() -> None:
            plgpu.set_max_registers(40, action="decrease")
            steps = for_each_tile(functools.partial(_load, lhs, rhs, scales[1], ring, paired))
            # A program must outlive the last signals that its partner sends it.
            pl.loop(0, jnp.minimum(steps, _STAGES))(
                lambda slot: plgpu.barrier_wait(ring.emptied.at[slot])
            )

        @pl.when(warpgroup < 2)
        def _() -> None:
            def work(tile: _Tile, before: Index) -> None:
                totals = _add_up(lhs, scales[0], scales[1], ring, tile, before)
                _store(totals, tile, staging.at[warpgroup], out)

            plgpu.set_max_registers(232, action="increase")
            for_each_tile(work)
            plgpu.wait_smem_to_gmem(0)

    def blocks(like: jax.Array) -> Any:
        return plgpu.SMEM((_STAGES, BLOCK, BLOCK), like.dtype, transforms=swizzled(like.dtype))

    barrier = functools.partial(plgpu.ClusterBarrier, collective_axes=("fp8_pair",))
    # Results leave in pieces 128 bytes wide. The columns' scales leave room for one piece only.
    pieces = (2, 1 if by_column else 2, HALF, 128 // jnp.dtype(dtype).itemsize)
    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((count, m, n), dtype),
        scratch_types=[
            blocks(a),
            [blocks(b)] * grid.width,
            [plgpu.SMEM((_STAGES, BLOCK), jnp.float32)] * grid.width * by_column,
            [
                plgpu.Barrier(num_arrivals=(j == 0) + 1 + by_column, num_barriers=_STAGES)
                for j in range(grid.width)
            ],
            (barrier if paired else plgpu.Barrier)(num_arrivals=2, num_barriers=_STAGES),
            plgpu.SMEM(pieces, dtype, transforms=swizzled(dtype)),
        ],
        grid=(grid.clusters,),
        grid_names=("fp8_cluster",),
        cluster=(2,) * paired,
        cluster_names=("fp8_pair",) * paired,
        num_threads=3,
        thread_name="fp8_warpgroup",
        kernel_name=name,
    )(a, b, (a_scale, b_scale), list(tables))


def multiprocessors() -> int:
    """Returns how many multiprocessors this machine's GPU has, or without one an H100's 132."""
    return getattr(jax.local_devices()[0], "core_count", 132)


def divide(index: Index, size: int) -> tuple[Index, Index]:
    """Returns `divmod` of an index that is not negative, without the sign fixes of `//` and `%`."""
    index = jnp.asarray(index, jnp.int32)
    return lax.div(index, jnp.int32(size)), lax.rem(index, jnp.int32(size))


def _is_by_row(scale: Ref, values: Ref) -> bool:
    """Whether `scale` has an entry for each row of each block of `values`."""
    return len(scale.shape) == 3 and scale.shape[2] == values.shape[1]


def _block(index: Index) -> pl.Slice:
    """Returns the slice of the 128 rows or columns that make up block `index`."""
    return pl.ds(index * BLOCK, BLOCK)


def _own_rows(tile: _Tile) -> pl.Slice:
    """Returns the slice of the 64 rows of a tile that this warpgroup computes."""
    return pl.ds(tile.row * BLOCK + lax.axis_index("fp8_warpgroup") * HALF, HALF)


def _load(
    lhs: Ref, rhs: Ref, rhs_scale: Ref, ring: _Ring, paired: bool, tile: _Tile, before: Index
) -> None:
    """Copies a tile's blocks into the ring, each as soon as its slot is free."""

    @pl.loop(0, tile.sum.steps)
    def _(step: Index) -> None:
        _, slot = divide(before + step, _STAGES)
        pl.when(before + step >= _STAGES)(lambda: plgpu.barrier_wait(ring.emptied.at[slot]))
        matrix, depth = tile.sum.lhs(step)
        source = lhs.at[matrix, _block(tile.row), _block(depth)]
        plgpu.copy_gmem_to_smem(source, ring.lhs.at[slot], ring.filled[0].at[slot])
        matrix, depth = tile.sum.rhs(step)
        for j, column in enumerate(tile.columns):
            source, filled = rhs.at[matrix, _block(column), _block(depth)], ring.filled[j].at[slot]
            both = "fp8_pair" if paired else None
            plgpu.copy_gmem_to_smem(source, ring.rhs[j].at[slot], filled, collective_axes=both)
            if ring.rhs_scales:
                source = rhs_scale.at[matrix, depth, _block(column)]
                plgpu.copy_gmem_to_smem(source, ring.rhs_scales[j].at[slot], filled)


def _add_up(
    lhs: Ref, lhs_scale: Ref, rhs_scale: Ref, ring: _Ring, tile: _Tile, before: Index
) -> list[jax.Array]:
    """Multiplies and sums a tile's blocks as they arrive in the ring, with their scales applied.

    Returns this warpgroup's rows: a float32 `(64, 128)` for each of the tile's blocks of columns.
    """
    mine = pl.ds(lax.axis_index("fp8_warpgroup") * HALF, HALF)

    def scales_at(step: Index) -> list[list[jax.Array]]:
        """Loads a step's block scales, for each block of columns, less those in the ring."""
        shared = []
        if _is_by_row(lhs_scale, lhs):
            rows = lhs_scale.at[(*tile.sum.lhs(step), _own_rows(tile))]
            shared = [plgpu.load(rows, layout=WGMMA.reduce(1), optimized=False)]
        elif len(lhs_scale.shape) == 3:
            shared = [lhs_scale[(*tile.sum.lhs(step), tile.row)]]
        if len(rhs_scale.shape) == 3 and not ring.rhs_scales:
            return [[*shared, rhs_scale[(*tile.sum.rhs(step), j)]] for j in tile.columns]
        return [shared for _ in tile.columns]

    def product(slot: Index, j: int, accumulator: Ref) -> jax.Array:
        plgpu.wgmma(accumulator, ring.lhs.at[slot, mine], ring.rhs[j].at[slot].transpose((1, 0)))
        return accumulator[...]  # Reading it is what waits for the wgmma.

    def add(step: Index, carry: tuple[list, list]) -> tuple[list, list]:
        totals, scales = list(carry[0]), carry[1]
        # The next step's scales come from global memory while this step multiplies.
        next_scales = scales_at(jnp.minimum(step + 1, tile.sum.steps - 1))
        _, slot = divide(before + step, _STAGES)
        for j, filled in enumerate(ring.filled):
            plgpu.barrier_wait(filled.at[slot])
            sums = pl.run_scoped(functools.partial(product, slot, j), plgpu.ACC(_SUMS, jnp.float32))
            if ring.rhs_scales:
                columns = plgpu.load(ring.rhs_scales[j].at[slot], layout=WGMMA.reduce(0))
                sums *= lax.broadcast_in_dim(columns, _SUMS, [1])
            if filled is ring.filled[-1]:
                if ring.rhs_scales:
                    plgpu.commit_smem()  # Or the next copy may overwrite scales still being read.
                plgpu.barrier_arrive(ring.emptied.at[slot])
            totals[j] += _scaled(sums, scales[j])
        return totals, next_scales

    zeros = [plgpu.layout_cast(jnp.zeros(_SUMS, jnp.float32), WGMMA) for _ in tile.columns]
    totals, _ = lax.fori_loop(0, tile.sum.steps, add, (zeros, scales_at(0)))
    # Per-matrix scales are applied one at a time, since the product of two tiny ones underflows.
    for scale, place in ((lhs_scale, tile.sum.lhs), (rhs_scale, tile.sum.rhs)):
        if len(scale.shape) == 1:
            totals = [total * scale[place(0)[0] if scale.shape[0] > 1 else 0] for total in totals]
    return totals


def _scaled(sums: jax.Array, scales: list[jax.Array]) -> jax.Array:
    """Multiplies a `(64, 128)` block of sums by scales that are scalars, or one for each row."""
    if not scales:
        return sums
    factor = functools.reduce(jnp.multiply, scales)
    return sums * (lax.broadcast_in_dim(factor, _SUMS, [0]) if factor.ndim else factor)


def _store(totals: list[jax.Array], tile: _Tile, staging: Ref, out: Ref) -> None:
    """Writes a warpgroup's results through shared memory, a piece at a time."""
    slots, _, width = staging.shape
    for column, total in zip(tile.columns, totals, strict=True):
        for i, start in enumerate(range(0, BLOCK, width)):
            piece = staging.at[i % slots]
            plgpu.wait_smem_to_gmem(slots - 1, wait_read_only=True)
            piece[...] = total[:, start : start + width].astype(out.dtype)
            plgpu.commit_smem()
            columns = pl.ds(column * BLOCK + start, width)
            plgpu.copy_smem_to_gmem(piece, out.at[tile.matrix, _own_rows(tile), columns])
