"""What a device's share of a matrix will be, as far as the names of the mesh's axes tell."""

import math
from collections.abc import Sequence

import jax

from nnx_fp8.backends.hopper.memory import BLOCK
from nnx_fp8.sharding import axes_for, mesh_axes, traced_mesh


def mesh_sizes(x: jax.Array) -> tuple[int, int]:
    """Into how many parts the mesh cuts a batch, and into how many its other axes can cut."""
    mesh = traced_mesh(x)
    batch = math.prod(mesh.shape[a] for a in mesh.auto_axes if a in axes_for("batch", mesh.shape))
    return batch, math.prod(mesh.shape[axis] for axis in mesh.auto_axes) // batch


def shards_kernels(x: jax.Array) -> bool:
    """Whether the mesh of `x` has an axis that a layer's kernel may be gathered over."""
    return any(size > 1 for axis, size in _cutting_kernels(x).items() if axis != "tensor")


def _cutting_kernels(x: jax.Array) -> dict[str, int]:
    """The sizes of the axes that may cut a kernel's matrices. Others share out whole experts."""
    mesh = traced_mesh(x)
    whole = ("data", *(mesh_axes("whole_expert", len(x)) if x.ndim == 3 else ()))
    return {axis: mesh.shape[axis] for axis in mesh.auto_axes if axis not in whole}


def shares_are_whole_blocks(x: jax.Array, shape: Sequence[int], is_kernel: bool) -> bool:
    """Whether a matrix of this shape, on the mesh of `x`, gives each device whole blocks.

    The compiler chooses the shardings only later, so this goes by the names of the mesh's axes.
    """
    mesh = traced_mesh(x)
    if mesh.explicit_axes or (mesh.manual_axes and mesh.auto_axes):
        return False
    batch, other = mesh_sizes(x)
    if is_kernel:
        parts = (math.lcm(*_cutting_kernels(x).values()),) * 2
    else:  # A stack of tiles is shared out tile by tile.
        parts = batch if len(shape) == 2 else 1, other
    pairs = zip(shape[-2:], parts, strict=True)
    return all(shape) and all(size % (BLOCK * count) == 0 for size, count in pairs)
