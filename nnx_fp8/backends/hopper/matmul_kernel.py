"""The FP8 matmul kernel, for one scale per tensor, per block or per row of a block.

An operand is a stack of matrices, `(stack, rows, k)`. The contracted axis comes last, which is
the only layout that FP8 wgmma reads. Its scales have one of three shapes:

    (stack, k / 128, rows)          one for each row of each block
    (stack, k / 128, rows / 128)    one for each block
    (stack,) or (1,)                one for each matrix, or for all

The tensor cores sum 128 products at a time, and those sums are scaled and added in float32.
"""

from collections.abc import Callable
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

_STAGES = 4
# Tiles are visited in bands this many wide, so that those in flight share operands in L2.
_BAND = 16


class _Side(NamedTuple):
    """One operand, as one tile of the result sees it."""

    data: Ref
    scale: Ref
    block: Index
    """Which 128 of its rows."""
    position: Callable[[Index], tuple[Index, Index]]
    """For each step, which matrix of the stack, and which block along the contracted axis."""

    @property
    def scaled_by_row(self) -> bool:
        return len(self.scale.shape) == 3 and self.scale.shape[2] == self.data.shape[1]

    @property
    def scaled_by_block(self) -> bool:
        return len(self.scale.shape) == 3 and not self.scaled_by_row


def times_kernels(
    a: jax.Array,
    a_scale: jax.Array,
    b: jax.Array,
    b_scale: jax.Array,
    groups: jax.Array | None = None,
    *,
    dtype: DTypeLike,
) -> jax.Array:
    """`a[t] @ b[groups[t]].T` for each `t`. Without `groups`, `b` holds one matrix."""
    stack, m, _ = a.shape
    n, steps = b.shape[1], a.shape[2] // BLOCK

    def kernel(
        a: Ref, b: Ref, a_scale: Ref, b_scale: Ref, groups: Ref, out: Ref, smem: Ref
    ) -> None:
        _, row, j = _tile_of_this_program(stack * m // BLOCK, n // BLOCK)
        t, i = _divmod(row, m // BLOCK)
        group = groups[0][t] if groups else 0
        lhs = _Side(a, a_scale, i, lambda step: (t, step))
        rhs = _Side(b, b_scale, j, lambda step: (group, step))
        _multiply(lhs, rhs, steps, out.at[t], smem)

    name = "fp8_product" if groups is None else "fp8_product_by_group"
    require_whole_blocks(*a.shape[1:], *b.shape[1:])
    launch = _launch(kernel, name, (stack, m, n), dtype)
    return launch(a, b, a_scale, b_scale, [] if groups is None else [groups])


def sum_by_group(
    a: jax.Array,
    a_scale: jax.Array,
    b: jax.Array,
    b_scale: jax.Array,
    groups: jax.Array,
    *,
    count: int,
    dtype: DTypeLike,
) -> jax.Array:
    """For each of `count` groups, the sum of `a[t] @ b[t].T` over its `t`. `groups` is sorted."""
    _, m, k = a.shape
    n, depth = b.shape[1], k // BLOCK

    def kernel(
        a: Ref, b: Ref, a_scale: Ref, b_scale: Ref, bounds: Ref, out: Ref, smem: Ref
    ) -> None:
        group, i, j = _tile_of_this_program(m // BLOCK, n // BLOCK)
        first, end = bounds[group], bounds[group + 1]

        def position(step: Index) -> tuple[Index, Index]:
            t, block = _divmod(step, depth)
            return first + t, block

        lhs, rhs = _Side(a, a_scale, i, position), _Side(b, b_scale, j, position)
        _multiply(lhs, rhs, (end - first) * depth, out.at[group], smem)

    require_whole_blocks(*a.shape[1:], *b.shape[1:])
    if any(scale.ndim == 1 and len(scale) > 1 for scale in (a_scale, b_scale)):
        raise ValueError("A sum over matrices needs one scale for all of them, or block scales.")
    bounds = (groups < jnp.arange(count + 1)[:, None]).sum(1, dtype=jnp.int32)
    launch = _launch(kernel, "fp8_product_summed_by_group", (count, m, n), dtype)
    return launch(a, b, a_scale, b_scale, bounds)


def _launch(kernel: Callable, name: str, shape: tuple[int, int, int], dtype: DTypeLike) -> Callable:
    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(shape, dtype),
        scratch_types=[plgpu.SMEM((2, HALF, BLOCK), dtype, transforms=swizzled(dtype))],
        grid=(shape[0] * (shape[1] // BLOCK) * (shape[2] // BLOCK),),
        grid_names=("fp8_tile",),
        num_threads=3,  # Two warpgroups multiply, and one copies.
        thread_name="fp8_warpgroup",
        kernel_name=name,
    )


def _tile_of_this_program(rows: int, columns: int) -> tuple[Index, Index, Index]:
    """Which matrix of `rows` x `columns` tiles, and which row and column in it."""
    width = max(size for size in range(1, _BAND + 1) if columns % size == 0)
    rest, within = _divmod(lax.axis_index("fp8_tile"), width)
    rest, row = _divmod(rest, rows)
    matrix, band = _divmod(rest, columns // width)
    return matrix, row, band * width + within


def _divmod(index: Index, size: int) -> tuple[Index, Index]:
    """For an index that is not negative, without the corrections that `//` and `%` add."""
    index = jnp.asarray(index, jnp.int32)
    return lax.div(index, jnp.int32(size)), lax.rem(index, jnp.int32(size))


def _multiply(lhs: _Side, rhs: _Side, steps: Index, out: Ref, out_smem: Ref) -> None:
    """One 128 x 128 tile of the result, from `steps` blocks of the contracted axis."""
    warpgroup = lax.axis_index("fp8_warpgroup")
    mine, shape = pl.ds(warpgroup * HALF, HALF), (HALF, BLOCK)
    by_row = [side for side in (lhs, rhs) if side.scaled_by_row]

    def step(index: tuple[Index], a_smem: Ref, b_smem: Ref, *rest: Any) -> jax.Array:
        *scales_smem, total = rest
        factor = _block_scales(lhs, rhs, index[0], scales_smem, mine)

        def product(accumulator: Ref) -> jax.Array:
            plgpu.wgmma(accumulator, a_smem.at[mine], b_smem.transpose((1, 0)))
            return accumulator[...]  # Reading it is what waits for the wgmma.

        partial = pl.run_scoped(product, plgpu.ACC(shape, jnp.float32))
        return total + (partial if factor is None else factor * partial)

    def compute(pipeline: Callable[[jax.Array], jax.Array]) -> None:
        total = pipeline(plgpu.layout_cast(jnp.zeros(shape, jnp.float32), WGMMA))
        for side in (lhs, rhs):  # One at a time, since the product of two tiny scales underflows.
            if len(side.scale.shape) == 1:
                total *= side.scale[side.position(0)[0] if side.scale.shape[0] > 1 else 0]
        out_smem[warpgroup] = total.astype(out.dtype)
        plgpu.commit_smem()
        rows = pl.ds(lhs.block * BLOCK + warpgroup * HALF, HALF)
        tile = out.at[rows, pl.ds(rhs.block * BLOCK, BLOCK)]
        plgpu.copy_smem_to_gmem(out_smem.at[warpgroup], tile)
        plgpu.wait_smem_to_gmem(0)

    def values(side: _Side) -> plgpu.BlockSpec:
        def place(step: Index) -> tuple[Index, ...]:
            matrix, depth = side.position(step)
            return matrix, side.block, depth

        return plgpu.BlockSpec((None, BLOCK, BLOCK), place, transforms=swizzled(side.data.dtype))

    def scales(side: _Side) -> plgpu.BlockSpec:
        return plgpu.BlockSpec((None, None, BLOCK), lambda step: (*side.position(step), side.block))

    plgpu.emit_pipeline_warp_specialized(
        step,  # type: ignore[arg-type]
        grid=(steps,),
        in_specs=[values(lhs), values(rhs), *map(scales, by_row)],
        max_concurrent_steps=_STAGES,
        num_compute_wgs=2,
        wg_axis="fp8_warpgroup",
        memory_registers=40,
        compute_context=compute,
    )(lhs.data, rhs.data, *(side.scale for side in by_row))


def _block_scales(
    lhs: _Side, rhs: _Side, step: Index, smem: list[Ref], mine: pl.Slice
) -> jax.Array | None:
    """What multiplies this step's sums: a scalar, or a factor for each. None stands for 1."""
    factor = None

    def times(value: jax.Array) -> jax.Array:
        return value if factor is None else factor * value

    for side in (lhs, rhs):
        if side.scaled_by_block:
            factor = times(side.scale[(*side.position(step), side.block)])
    if lhs.scaled_by_row:
        rows = times(plgpu.load(smem[0].at[mine], layout=WGMMA.reduce(1)))
        factor = lax.broadcast_in_dim(rows, (HALF, BLOCK), [0])
    if rhs.scaled_by_row:
        columns = plgpu.load(smem[-1], layout=WGMMA.reduce(0))
        factor = times(lax.broadcast_in_dim(columns, (HALF, BLOCK), [1]))
    if smem:
        plgpu.commit_smem()  # Or the next copy may overwrite scales that are still being read.
    return factor
