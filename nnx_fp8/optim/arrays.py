"""What the optimizer's parts share: rounding without bias, and state that mirrors the weights."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

# 2^32 over the golden ratio. Its multiples, modulo 2^32, spread evenly and never repeat.
_GOLDEN = 0x9E3779B9

STARTS_AT_ZERO = frozenset({"kept_remainders", "nu_octaves"})
"""The names of state that an older checkpoint lacks. See `adam.migrate` for the octaves."""


def dither(count: jax.Array) -> jax.Array:
    """A number from 0 to 1 for each step. `floor(x + dither)` equals `x` on average over steps.

    Rounding to nearest would lose every change of less than half a unit, however often it is made.
    """
    return ((count.astype(jnp.uint32) * jnp.uint32(_GOLDEN)) >> 20).astype(jnp.float32) / 2**12


def widened(tree: Any) -> Any:
    """In float32. Complex arrays stay as they are, or they would lose their imaginary parts."""
    return jax.tree.map(lambda x: x if jnp.iscomplexobj(x) else jnp.asarray(x, jnp.float32), tree)


def map_to_trees(f: Callable[..., tuple], count: int, first: Any, *rest: Any) -> list[Any]:
    """`jax.tree.map` for a function with `count` results, which gives a tree for each."""
    structure: Any = jax.tree.structure(first)
    leaves = jax.tree.leaves(first)
    results = list(map(f, leaves, *map(structure.flatten_up_to, rest)))
    return [structure.unflatten(result[i] for result in results) for i in range(count)]
