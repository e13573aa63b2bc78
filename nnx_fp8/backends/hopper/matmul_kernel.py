"""The GPU kernels for FP8 matmuls, with one scale per tensor, per block or per row of a block.

An operand is a stack of matrices, `(stack, rows, k)`. The contracted axis comes last, which is
the only layout that FP8 wgmma reads. Its scales have one of three shapes:

    (stack, k / 128, rows)          one for each row of each block
    (stack, k / 128, rows / 128)    one for each block
    (stack,) or (1,)                one for each matrix, or for all

`products.py` calls this file, which says which blocks make up each result. `pipeline.py` copies and
multiplies them.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnx_fp8.backends.hopper.memory import BLOCK
from nnx_fp8.backends.hopper.pipeline import Index, Place, Ref, Sum, divide, multiply


def times_kernels(
    a: jax.Array,
    a_scale: jax.Array,
    b: jax.Array,
    b_scale: jax.Array,
    groups: jax.Array | None = None,
    *,
    dtype: DTypeLike,
) -> jax.Array:
    """Computes `a[t] @ b[groups[t]].T` for each `t`, with the scales applied, in one launch.

    `a` is `(stack, m, k)`, `b` is `(count, n, k)` and the result `(stack, m, n)`. Without `groups`,
    `b` holds one matrix. A group past the end marks an empty `a[t]`, whose result is zero.
    """

    def sum_for(t: Index, *tables: Ref) -> Sum:
        steps: Index = a.shape[2] // BLOCK
        group: Index = 0
        if tables:
            steps = jnp.where(tables[0][t] < len(b), steps, 0)
            group = jnp.minimum(tables[0][t], len(b) - 1)
        return Sum(steps, lambda step: (t, step), lambda step: (group, step))

    name, tables = ("fp8_product", []) if groups is None else ("fp8_product_by_group", [groups])
    return multiply(name, a, a_scale, b, b_scale, tables, sum_for, count=len(a), dtype=dtype)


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
    """Sums `a[t] @ b[t].T` over the `t` of each group, with the scales applied, in one launch.

    `a` is `(stack, m, k)`, `b` is `(stack, n, k)` and the result `(count, m, n)`. `groups` has the
    group of each `t`, and must be sorted.
    """
    depth = a.shape[2] // BLOCK

    def sum_for(group: Index, bounds: Ref) -> Sum:
        first, end = bounds[group], bounds[group + 1]

        def place(step: Index) -> Place:
            t, block = divide(step, depth)
            return jnp.minimum(first + t, len(a) - 1), block  # An empty group may be the last.

        return Sum((end - first) * depth, place, place)

    if any(scale.ndim == 1 and len(scale) > 1 for scale in (a_scale, b_scale)):
        raise ValueError("A sum over matrices needs one scale for all of them, or block scales.")
    bounds = (groups < jnp.arange(count + 1)[:, None]).sum(1, dtype=jnp.int32)
    name = "fp8_product_summed_by_group"
    return multiply(name, a, a_scale, b, b_scale, [bounds], sum_for, count=count, dtype=dtype)
