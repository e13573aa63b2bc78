"""One transformer block: a mixer and then an MLP, each added to the residual stream.

A mixer is the layer through which tokens see each other: `Attention` or `DeltaNet`. The MLP is an
`Fp8NormMLP` or a `MixtureOfExperts`. `transformer.py` builds and runs the blocks.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from nnx_fp8.models.attention import Attention
from nnx_fp8.models.config import TransformerConfig
from nnx_fp8.models.delta_net import DeltaNet
from nnx_fp8.models.experts import Balance, MixtureOfExperts
from nnx_fp8.models.layers import dense_mlp, drop_path, dropout, input_norm, norm_layer, split_key
from nnx_fp8.models.positions import Positions
from nnx_fp8.recipes import Recipe
from nnx_fp8.sharding import constrain

# The mixers, by the attribute that a block stores each under. A mixer has the same constructor,
# `__call__` and `empty_cache` as `Attention`.
MIXERS: dict[str, Any] = {"attention": Attention, "delta_net": DeltaNet}


class Block(nnx.Module):
    """A transformer block: attention or DeltaNet, then an MLP or experts, each with a residual.

    A block changes no state of its own: its dropout key is an argument, and amaxes leave as
    gradients. So JAX's plain `scan` and `checkpoint` can take it as a pytree.
    """

    def __init__(self, config: TransformerConfig, *, recipe: Recipe | None, rngs: nnx.Rngs):
        self.config = config
        (self.kind,) = config.variant.mixers
        self.norm = input_norm(config, rngs)
        setattr(self, self.kind, MIXERS[self.kind](config, recipe=recipe, rngs=rngs))
        self.mlp: Any = (MixtureOfExperts if config.experts else dense_mlp)(
            config, recipe=recipe, rngs=rngs
        )
        if config.post_norms:
            self.attention_post_norm = norm_layer(config, rngs)
            self.mlp_post_norm = norm_layer(config, rngs)
        if config.variant.layer_scale:
            self.attention_scale = nnx.Param(jnp.ones(config.width, jnp.float32))
            self.mlp_scale = nnx.Param(jnp.ones(config.width, jnp.float32))

    @property
    def mixer(self) -> Any:
        """The block's `Attention` or `DeltaNet`, which is stored under the name of its kind."""
        return getattr(self, self.kind)

    def __call__(
        self,
        x: jax.Array,
        positions: Positions,
        cache: Any,
        key: jax.Array | None,
        path_rate: jax.Array | None = None,
    ) -> tuple[jax.Array, tuple[Any, Balance | None]]:
        """Runs the block on `x`, `(batch, tokens, width)`. Returns `(new x, (cache, balance))`.

        `cache` is the mixer's decoding cache or None, and `balance` is None without experts. `key`
        turns on dropout, and also stochastic depth: `path_rate` is the chance that an example skips
        a branch.
        """
        keys = split_key(key, 3)
        with jax.named_scope(self.kind):
            y, cache = self.mixer(self.norm(x), positions, cache, keys[0])
            x = self._add(x, y, "attention", keys[1], path_rate)
        with jax.named_scope("mlp"):
            y, balance = self.mlp(x, positions.real) if self.config.experts else (self.mlp(x), None)
            x = self._add(x, y, "mlp", keys[2], path_rate)
        return x, (cache, balance)

    def _add(
        self,
        x: jax.Array,
        branch: jax.Array,
        name: str,
        key: jax.Array | None,
        path_rate: jax.Array | None,
    ) -> jax.Array:
        """Adds the output of the branch `name`, "attention" or "mlp", to the residual stream `x`.

        First the branch gets its post-norm, layer scale, stochastic depth and dropout, if any.
        """
        if self.config.post_norms:
            branch = getattr(self, f"{name}_post_norm")(branch)
        if self.config.variant.layer_scale:
            branch *= getattr(self, f"{name}_scale")[...].astype(branch.dtype)[None, None]
        if key is not None and path_rate is not None:
            key, path_key = jax.random.split(key)
            branch = drop_path(branch, path_rate, path_key)
        return constrain(x + dropout(branch, self.config.dropout, key), "batch", None, None)
