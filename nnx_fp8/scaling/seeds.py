"""The seeds of stochastic rounding, which each gradient advances."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from nnx_fp8.numerics.hashing import flat_indices, scramble


class RoundingSeed(nnx.Variable[jax.Array]):
    """A uint32 for each layer of a stack. Layers only read it, so remat sees the same bits."""


def advance(node: Any) -> None:
    """Gives each layer under `node` a new seed, which no other layer has."""
    found = (x for _, x in nnx.iter_graph(node, graph=True) if isinstance(x, RoundingSeed))
    seeds = list({id(seed): seed for seed in found}.values())
    for seed, value in zip(seeds, _next([s[...] for s in seeds]) if seeds else (), strict=True):
        seed.set_value(value)


@jax.jit
def _next(seeds: list[jax.Array]) -> list[jax.Array]:
    results, first = [], 1
    for seed in seeds:
        results.append(scramble(seed + scramble(flat_indices(seed.shape) + jnp.uint32(first))))
        first += seed.size
    return results
