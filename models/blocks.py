"""A transformer block, in the order in which it runs: the mixer, the MLP, and their sum."""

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

# A mixer is built, called and asked for an empty cache as `Attention` is. Its name is its path.
MIXERS: dict[str, Any] = {"attention": Attention, "delta_net": DeltaNet}


class Block(nnx.Module):
    """A mixer, then an MLP or a mixture of experts, each added to the residual stream.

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
        return getattr(self, self.kind)

    def __call__(
        self,
        x: jax.Array,
        positions: Positions,
        cache: Any,
        key: jax.Array | None,
        path_rate: jax.Array | None = None,
    ) -> tuple[jax.Array, tuple[Any, Balance | None]]:
        """Returns the new stream, and beside it the new cache and the experts' balance.

        `path_rate` is the chance that an example skips a branch. It needs a `key`.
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
        """Adds the branch called `name` to the stream, after its own norm and scale."""
        if self.config.post_norms:
            branch = getattr(self, f"{name}_post_norm")(branch)
        if self.config.variant.layer_scale:
            branch *= getattr(self, f"{name}_scale")[...].astype(branch.dtype)[None, None]
        if key is not None and path_rate is not None:
            key, path_key = jax.random.split(key)
            branch = drop_path(branch, path_rate, path_key)
        return constrain(x + dropout(branch, self.config.dropout, key), "batch", None, None)
