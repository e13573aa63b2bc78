"""Multiplies two `Quantized` matrices by the GPU kernels in `matmul_kernel.py`.

`backend.py` calls these functions. They reshape values and scales as the GPU kernels want them, and
run those on each device's shards through `partitioning.py`.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnx_fp8.backends import partitioning
from nnx_fp8.backends.base import Contraction
from nnx_fp8.backends.hopper import matmul_kernel
from nnx_fp8.backends.hopper.memory import BLOCK
from nnx_fp8.numerics.quantization import Quantized

_FORMATS = (jnp.float8_e4m3fn, jnp.float8_e5m2)


def can_read(q: Quantized, axis: int) -> bool:
    """Whether the matmul kernel takes this matrix's format and scales, for a sum along `axis`."""
    if q.data.dtype not in _FORMATS or q.scale.dtype != jnp.float32:
        return False
    if q.block is None:
        return q.can_contract(axis)
    *stack, across, along = q.block if axis == -1 else (*q.block[:-2], *q.block[:-3:-1])
    return along == BLOCK and across in (1, BLOCK) and all(size == 1 for size in stack)


def dense(a: Quantized, b: Quantized, contract: Contraction, dtype: DTypeLike) -> jax.Array:
    """Multiplies two FP8 matrices of rank 2 over the axes in `contract`, with their scales."""
    sides = [_side(a, contract[0], ".mk"), _side(b, contract[1], ".nk")]
    (m, k), (n, _) = (side.blocks for side in sides)
    units = {"k": k, "m": m, "n": n}
    return _run(matmul_kernel.times_kernels, sides, [], ".mn", units, dtype)[0]


def times_kernels(
    a: Quantized, b: Quantized, contract: Contraction, dtype: DTypeLike, groups: jax.Array
) -> jax.Array:
    """Multiplies each tile `a[t]` by its expert's matrix `b[groups[t]]`, in one launch."""
    sides = [_side(a, contract[0], "t.k"), _side(b, contract[1], ".nk")]
    n, k = sides[1].blocks
    units = {"k": k, "t": len(groups), "n": n}
    return _run(matmul_kernel.times_kernels, sides, [groups], "t.n", units, dtype)


def sum_by_group(
    a: Quantized, b: Quantized, dtype: DTypeLike, groups: jax.Array, count: int
) -> jax.Array:
    """Computes the experts' weight gradients: `a[t].T @ b[t]`, summed over each group's tiles."""
    sides = [_side(a, -2, "tm.", summed=True), _side(b, -2, "tn.", summed=True)]
    (m, _), (n, _) = (side.blocks for side in sides)
    kernel = functools.partial(matmul_kernel.sum_by_group, count=count)
    return _run(kernel, sides, [groups], ".mn", {"t": len(groups), "m": m, "n": n}, dtype)


class _Side(NamedTuple):
    """One operand as a stack of matrices, with its scales and its axes' letters for partitioning.

    It is transposed only on the device, after any gather, so one gather serves both its products.
    """

    data: jax.Array
    scale: jax.Array
    data_axes: str
    scale_axes: str
    contracted: int

    @property
    def blocks(self) -> tuple[int, int]:
        """How many blocks of 128 lie across the contracted axis, and how many along it."""
        _, rows, columns = (size // BLOCK for size in self.data.shape)
        return (rows, columns) if self.contracted == -1 else (columns, rows)


def _side(q: Quantized, axis: int, letters: str, summed: bool = False) -> _Side:
    """Reshapes `q` to a `_Side` for a sum along `axis`, with scales as the GPU kernel takes them.

    `letters` name the stack, the axis that stays, and the contracted one. `summed` says that the
    stack is summed over too, so that a scale for each matrix must be spread over its blocks.
    """
    data = q.data.reshape(-1, *q.data.shape[-2:])
    letters = letters if axis == -1 else letters[0] + letters[2] + letters[1]
    if q.block is None and q.scale.size == 1:
        return _Side(data, q.scale.reshape(1), letters, ".", axis)
    scale = q.scale.reshape(-1, *q.scale.shape[-2:])
    if q.block is None and scale.shape[1:] == (1, 1) and not summed:
        return _Side(data, scale.reshape(-1), letters, letters[0], axis)
    if q.block is None:  # A scale for a whole row is the same scale for each of its blocks.
        shape = list(data.shape)
        shape[axis] //= BLOCK
        scale = jnp.broadcast_to(scale, shape)
    return _Side(data, scale, letters, letters.upper(), axis)


def _run(
    kernel: Callable[..., jax.Array],
    sides: list[_Side],
    groups: list[jax.Array],
    result: str,
    units: dict[str, int],
    dtype: DTypeLike,
) -> jax.Array:
    """Runs a matmul kernel on each device's shards of two operands, and returns `dtype`.

    `groups` is empty, or holds the tiles' groups. `result` is the letters of the result's axes, and
    `units` is as in `partitioning.Axes`.
    """
    written = jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32
    contracted = [side.contracted for side in sides]

    def oriented(data: jax.Array, scale: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
        """Returns values and scales as the GPU kernel reads them, with values summed on axis -1."""
        if axis == -2:
            return data.mT, scale
        return data, scale.mT if scale.ndim == 3 else scale

    def on_one_device(*arrays: jax.Array) -> list[jax.Array]:
        a, a_scale, b, b_scale, *groups = arrays
        lhs, rhs = oriented(a, a_scale, contracted[0]), oriented(b, b_scale, contracted[1])
        return [kernel(*lhs, *rhs, *groups, dtype=written)]

    letters = [text for side in sides for text in (side.data_axes, side.scale_axes)]
    axes = partitioning.Axes(letters + ["t"] * len(groups), [result], units, "t" * len(groups))
    arrays = [array for side in sides for array in (side.data, side.scale)]
    arrays += [array.astype(jnp.int32) for array in groups]
    # `verify` recognizes the product by this scope, in a program that is not yet partitioned.
    with jax.named_scope("fp8_product"):
        (out,) = partitioning.partitioned(on_one_device, axes, *arrays)
    return out.astype(dtype)
