"""What a device's share of a matrix will be, as far as the names of the mesh's axes tell."""

import math
from collections.abc import Sequence

import jax

from nnx_fp8.backends.hopper.memory import BLOCK
from nnx_fp8.sharding import LOGICAL_AXES, traced_mesh


def mesh_sizes(x: jax.Array) -> tuple[int, int]:
    """Into how many parts the mesh cuts a batch, and into how many its other axes can cut."""
    mesh = traced_mesh(x)
    batch = math.prod(mesh.shape[a] for a in mesh.auto_axes if a in LOGICAL_AXES["batch"])
    return batch, math.prod(mesh.shape[axis] for axis in mesh.auto_axes) // batch


def shards_kernels(x: jax.Array) -> bool:
    """Whether the mesh of `x` has an axis that a layer's kernel may be gathered over."""
    mesh = traced_mesh(x)
    return any(mesh.shape[a] > 1 for a in mesh.auto_axes if a not in ("data", "tensor"))


def shares_are_whole_blocks(x: jax.Array, shape: Sequence[int], is_kernel: bool) -> bool:
    """Whether a matrix of this shape, on the mesh of `x`, gives each device whole blocks.

    The compiler chooses the shardings only later, so this goes by the names of the mesh's axes.
    """
    mesh = traced_mesh(x)
    if mesh.explicit_axes or (mesh.manual_axes and mesh.auto_axes):
        return False
    batch, other = mesh_sizes(x)
    if is_kernel:
        sizes = (mesh.shape[axis] for axis in mesh.auto_axes if axis != "data")
        parts = (math.lcm(*sizes),) * 2
    else:  # A stack of tiles is shared out tile by tile.
        parts = batch if len(shape) == 2 else 1, other
    pairs = zip(shape[-2:], parts, strict=True)
    return all(shape) and all(size % (BLOCK * count) == 0 for size, count in pairs)
