"""Predicts the shape of a device's shard of a matrix, from the names of the mesh's axes.

The GPU kernels need whole blocks of 128 on each device, and `backend.py` must decide whether to use
them while it traces, before the compiler has chosen any sharding.
"""

import math
from collections.abc import Sequence

import jax

from nnx_fp8.backends.hopper.memory import BLOCK
from nnx_fp8.sharding import axes_for, mesh_axes, traced_mesh


def mesh_sizes(x: jax.Array) -> tuple[int, int]:
    """Returns how many shards the mesh's batch axes make, and how many its other axes make."""
    mesh = traced_mesh(x)
    batch = math.prod(mesh.shape[a] for a in mesh.auto_axes if a in axes_for("batch", mesh.shape))
    return batch, math.prod(mesh.shape[axis] for axis in mesh.auto_axes) // batch


def shards_kernels(x: jax.Array) -> bool:
    """Whether the mesh shards the weight `x` over an axis like fsdp, so that it is gathered."""
    return any(size > 1 for axis, size in _cutting_kernels(x).items() if axis != "tensor")


def _cutting_kernels(x: jax.Array) -> dict[str, int]:
    """Returns the sizes of the mesh axes that may shard the matrices of the weight `x`.

    That leaves out "data", and for a stack of experts the axes that shard whole experts.
    """
    mesh = traced_mesh(x)
    whole = ("data", *(mesh_axes("whole_expert", len(x)) if x.ndim == 3 else ()))
    return {axis: mesh.shape[axis] for axis in mesh.auto_axes if axis not in whole}


def shares_are_whole_blocks(x: jax.Array, shape: Sequence[int], is_kernel: bool) -> bool:
    """Whether each device's shard of a matrix of this shape will be whole 128x128 blocks.

    The mesh is that of `x`, and `is_kernel` says that the matrix is a layer's weight. The compiler
    chooses the shardings only later, so this goes by the names of the mesh's axes.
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
