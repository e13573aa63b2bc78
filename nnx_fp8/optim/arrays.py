"""Helpers for the optimizers: rounding without bias, and state that mirrors the parameters' tree.

`adam.py` and `remainder.py` build on these, and checkpoints read `STARTS_AT_ZERO`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

# 2^32 over the golden ratio. Its multiples, modulo 2^32, spread evenly and never repeat.
_GOLDEN = 0x9E3779B9

STARTS_AT_ZERO = frozenset({"kept_remainders", "nu_octaves"})
"""The names of optimizer state that an older checkpoint lacks, and that then starts at zero.

`adam.migrate` fills in the octaves afterwards.
"""


def dither(count: jax.Array) -> jax.Array:
    """Returns a rounding offset from 0 to 1 for step `count`. Over the steps they spread evenly.

    So `floor(x + offset)` equals `x` on average. Rounding to nearest would lose every change of
    less than half a unit, however often it is made.
    """
    return ((count.astype(jnp.uint32) * jnp.uint32(_GOLDEN)) >> 20).astype(jnp.float32) / 2**12


def widened(tree: Any) -> Any:
    """Casts a tree's arrays to float32. Complex ones stay, so as to keep their imaginary parts."""
    return jax.tree.map(lambda x: x if jnp.iscomplexobj(x) else jnp.asarray(x, jnp.float32), tree)


def map_to_trees(f: Callable[..., tuple], count: int, first: Any, *rest: Any) -> list[Any]:
    """Maps `f`, which has `count` results, over the leaves of trees. Returns a tree for each.

    The trees have the structure of `first`, and those in `rest` may hold None in place of a leaf.
    """
    structure: Any = jax.tree.structure(first)
    leaves = jax.tree.leaves(first)
    results = list(map(f, leaves, *map(structure.flatten_up_to, rest)))
    return [structure.unflatten(result[i] for result in results) for i in range(count)]
