"""The seeds of stochastic rounding, which `fp8.grad` advances before each gradient.

A layer whose recipe rounds at random holds a `RoundingSeed`. `numerics/nvfp4.py` hashes it into the
random bits.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from nnx_fp8.numerics.hashing import flat_indices, scramble


class RoundingSeed(nnx.Variable[jax.Array]):
    """The Variable that holds a layer's uint32 seed for stochastic rounding, or a stack of them.

    Layers only read it, so a forward pass that remat repeats sees the same bits.
    """


def advance(node: Any) -> None:
    """Replaces every `RoundingSeed` under `node`, in place, by a new one for each layer."""
    found = (x for _, x in nnx.iter_graph(node, graph=True) if isinstance(x, RoundingSeed))
    seeds = list({id(seed): seed for seed in found}.values())
    for seed, value in zip(seeds, _next([s[...] for s in seeds]) if seeds else (), strict=True):
        seed.set_value(value)


@jax.jit
def _next(seeds: list[jax.Array]) -> list[jax.Array]:
    """Returns each seed hashed with its position among them all, so that equal seeds part ways."""
    results, first = [], 1
    for seed in seeds:
        results.append(scramble(seed + scramble(flat_indices(seed.shape) + jnp.uint32(first))))
        first += seed.size
    return results
