"""Tells XLA how to lay an array out in memory.

Casts, compressed kernels and the one-pass redo use it where XLA would choose a costly transpose.
"""

import jax
from jax.experimental.layout import Layout, with_layout_constraint

# To give a sharded array a layout, jax 0.10 first gathers all of it on every device.
_SHARDS_LAYOUTS = jax.__version_info__ >= (0, 11)


def row_major(x: jax.Array) -> jax.Array:
    """Returns `x`, and asks XLA to store it with its last axis contiguous.

    On a mesh before jax 0.11, it asks nothing.
    """
    if not _SHARDS_LAYOUTS and _is_on_a_mesh(x):
        return x
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))


def _is_on_a_mesh(x: jax.Array) -> bool:
    return jax.sharding.get_abstract_mesh().size > 1 or jax.typeof(x).sharding.mesh.size > 1
