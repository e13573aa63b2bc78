"""Integer hashes that a compiler fuses with their neighbours.

They give the random bits of stochastic rounding and of blockwise attention's dropout, and the
checksums of checkpoints.
"""

import jax
import jax.numpy as jnp
from jax import lax


def scramble(x: jax.Array) -> jax.Array:
    """Hashes uint32 values one to one, so that each bit of a result depends on all bits of `x`."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)  # MurmurHash3's constants
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def flat_indices(shape: tuple[int, ...]) -> jax.Array:
    """Returns a uint32 array of this shape that holds each element's index in the flattened array.

    On a mesh with automatic axes, the index is into the whole array, and not into a device's shard.
    """
    indices = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        indices = indices * jnp.uint32(size) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    return indices
