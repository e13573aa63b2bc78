"""Integer hashes that a compiler fuses with their neighbours, for random bits and checksums."""

import jax
import jax.numpy as jnp
from jax import lax


def scramble(x: jax.Array) -> jax.Array:
    """Maps uint32 values one to one, so that each bit of the result depends on all bits of `x`."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)  # MurmurHash3's constants
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def flat_indices(shape: tuple[int, ...]) -> jax.Array:
    """Each element's place in the flattened array, as uint32. On a mesh, in the whole array."""
    indices = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        indices = indices * jnp.uint32(size) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    return indices
