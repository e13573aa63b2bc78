"""A transformer block, in the order in which it runs: attention, the MLP, and their sum."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import nnx_fp8 as fp8
from nnx_fp8.layers.linear import mark_fused
from nnx_fp8.models.attention import KVCache, Positions, attend, rotate
from nnx_fp8.models.config import TransformerConfig
from nnx_fp8.models.experts import Balance, MixtureOfExperts
from nnx_fp8.models.layers import (
    dropout,
    norm_layer,
    normal,
    residual_init,
    set_up_linear,
    split_key,
)
from nnx_fp8.recipes import Recipe
from nnx_fp8.sharding import constrain


class Attention(nnx.Module):
    """Self-attention with FP8 projections. Scores and softmax stay out of FP8.

    Queries, keys and values come from one layer, so their input is quantized and kept once.
    Its columns are `[kv_heads, queries of that head + key + value, head_size]`, so that an even
    split of the columns gives each device whole heads.
    """

    def __init__(self, config: TransformerConfig, *, recipe: Recipe | None, rngs: nnx.Rngs):
        self.config = config
        common: dict[str, Any] = {"recipe": recipe, "dtype": jnp.dtype(config.dtype), "rngs": rngs}
        self.qkv = fp8.Fp8Linear(
            config.width,
            (config.heads + 2 * config.num_kv_heads) * config.head_size,
            use_bias=config.biased_attention != "none",
            kernel_init=normal(config.init_std),
            **common,
        )
        self.out = fp8.Fp8Linear(
            config.heads * config.head_size,
            config.width,
            use_bias=config.biased_attention == "all",
            kernel_init=residual_init(config),
            **common,
        )
        if config.qk_norm:
            self.q_norm = norm_layer(config, rngs, config.head_size)
            self.k_norm = norm_layer(config, rngs, config.head_size)
        queries = config.heads // config.num_kv_heads * config.head_size
        mark_fused(self.qkv.kernel, queries, config.head_size, config.head_size)
        set_up_linear(self.qkv, "embed", "heads")
        set_up_linear(self.out, "heads", "embed")

    def __call__(
        self, x: jax.Array, positions: Positions, cache: KVCache | None, key: jax.Array | None
    ) -> tuple[jax.Array, KVCache | None]:
        """Maps `[batch, tokens, width]` to the same, and adds the tokens to the cache."""
        config = self.config
        q, k, v = self._project(x)
        if config.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if positions.angles is not None:
            q, k = rotate(q, positions.angles), rotate(k, positions.angles)
        y, cache = attend(config, (q, k, v), positions.mask, cache, key)
        return self.out(constrain(jax.lax.collapse(y, 2), "batch", None, "heads")), cache

    def _project(self, x: jax.Array) -> tuple[jax.Array, ...]:
        """Queries, keys and values, each `[batch, tokens, its heads, head_size]`."""
        config = self.config
        group = config.heads // config.num_kv_heads
        qkv = constrain(self.qkv(x), "batch", None, "heads")
        qkv = qkv.reshape(*x.shape[:2], config.num_kv_heads, group + 2, config.head_size)
        parts = jnp.split(qkv, [group, group + 1], axis=3)
        return tuple(jax.lax.collapse(part, 2, 4) for part in parts)


def _dense_mlp(
    config: TransformerConfig, *, recipe: Recipe | None, rngs: nnx.Rngs
) -> fp8.Fp8NormMLP:
    mlp = fp8.Fp8NormMLP(
        config.width,
        config.hidden_size,
        norm=config.norm,
        activation=config.activation,
        gated=config.gated,
        use_bias=config.bias,
        epsilon=config.norm_epsilon,
        recipe=recipe,
        dtype=jnp.dtype(config.dtype),
        kernel_init=normal(config.init_std),
        down_kernel_init=residual_init(config),
        rngs=rngs,
    )
    set_up_linear(mlp.up, "embed", "mlp")
    set_up_linear(mlp.down, "mlp", "embed")
    return mlp


class Block(nnx.Module):
    """Attention, then an MLP or a mixture of experts, each added to the residual stream.

    A block changes no state of its own: its dropout key is an argument, and amaxes leave as
    gradients. So JAX's plain `scan` and `checkpoint` can take it as a pytree.
    """

    def __init__(self, config: TransformerConfig, *, recipe: Recipe | None, rngs: nnx.Rngs):
        self.config = config
        self.norm = norm_layer(config, rngs)
        self.attention = Attention(config, recipe=recipe, rngs=rngs)
        self.mlp: Any = (MixtureOfExperts if config.experts else _dense_mlp)(
            config, recipe=recipe, rngs=rngs
        )
        if config.post_norms:
            self.attention_post_norm = norm_layer(config, rngs)
            self.mlp_post_norm = norm_layer(config, rngs)

    def __call__(
        self, x: jax.Array, positions: Positions, cache: KVCache | None, key: jax.Array | None
    ) -> tuple[jax.Array, tuple[KVCache | None, Balance | None]]:
        """Returns the new stream, and beside it the new cache and the experts' balance."""
        keys, post_norms = split_key(key, 3), self.config.post_norms
        with jax.named_scope("attention"):
            y, cache = self.attention(self.norm(x), positions, cache, keys[0])
            x = self._add(x, self.attention_post_norm(y) if post_norms else y, keys[1])
        with jax.named_scope("mlp"):
            y, balance = self.mlp(x, positions.real) if self.config.experts else (self.mlp(x), None)
            x = self._add(x, self.mlp_post_norm(y) if post_norms else y, keys[2])
        return x, (cache, balance)

    def _add(self, x: jax.Array, branch: jax.Array, key: jax.Array | None) -> jax.Array:
        return constrain(x + dropout(branch, self.config.dropout, key), "batch", None, None)
