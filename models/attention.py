"""The self-attention layer of a block, and its key-value cache for decoding.

`blocks.py` builds it as a block's usual mixer. This module has the FP8 projections, norms, rotary
positions and cache. The scores and softmax are computed by `nnx_fp8.ops.attention`.
"""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx

import nnx_fp8 as fp8
from nnx_fp8.layers.linear import mark_fused
from nnx_fp8.models.config import TransformerConfig
from nnx_fp8.models.layers import norm_layer, normal, residual_init, set_up_linear
from nnx_fp8.models.positions import Positions
from nnx_fp8.ops.attention import Mask, attention
from nnx_fp8.recipes import Recipe
from nnx_fp8.sharding import constrain


class KVCache(NamedTuple):
    """One layer's keys and values so far, each `(batch, kv_heads, capacity, head_size)`."""

    keys: jax.Array
    values: jax.Array

    def write(self, keys: jax.Array, values: jax.Array, start: int | jax.Array) -> Self:
        """Returns the cache with new `keys` and `values` written from position `start` on.

        Both are `(batch, kv_heads, tokens, head_size)`. `start` is a number, or `(batch,)`.
        """
        write = jax.vmap(functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=1))
        starts = jnp.broadcast_to(start, len(keys))
        return self._replace(
            keys=write(self.keys, keys, starts), values=write(self.values, values, starts)
        )


class Attention(nnx.Module):
    """Self-attention with FP8 projections. Scores and softmax stay out of FP8.

    Queries, keys and values come from one layer, `qkv`, so their input is cast and kept once. Its
    columns are grouped by key head: that head's queries, then its key, then its value. So an even
    split of the columns gives each device whole heads. With `attention_gate`, each query's columns
    are followed by those of its output gate.
    """

    def __init__(self, config: TransformerConfig, *, recipe: Recipe | None, rngs: nnx.Rngs):
        self.config = config
        common: dict[str, Any] = {"recipe": recipe, "dtype": jnp.dtype(config.dtype), "rngs": rngs}
        queries = config.heads // config.num_kv_heads * config.head_size
        widths = queries * (1 + config.variant.attention_gate), config.head_size, config.head_size
        self.qkv = fp8.Fp8Linear(
            config.width,
            config.num_kv_heads * sum(widths),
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
            spans = (config.heads, config.num_kv_heads) if config.variant.joint_qk_norm else (1, 1)
            self.q_norm = norm_layer(config, rngs, spans[0] * config.head_size)
            self.k_norm = norm_layer(config, rngs, spans[1] * config.head_size)
        mark_fused(self.qkv.kernel, *widths)
        set_up_linear(self.qkv, "embed", "heads")
        set_up_linear(self.out, "heads", "embed")

    def __call__(
        self, x: jax.Array, positions: Positions, cache: KVCache | None, key: jax.Array | None
    ) -> tuple[jax.Array, KVCache | None]:
        """Applies self-attention to `x`, `(batch, tokens, width)`. Returns `(result, cache)`.

        A `cache` gets the new keys and values added. A random `key` turns attention dropout on.
        """
        config = self.config
        q, k, v = self._project(x)
        if config.variant.attention_gate:
            q, gate = jnp.split(q, 2, axis=-1)
        if config.qk_norm:
            q, k = _normalized(self.q_norm, q), _normalized(self.k_norm, k)
        if positions.rotation is not None:
            q, k = positions.rotation.apply(q), positions.rotation.apply(k)
        y, cache = attend(config, (q, k, v), positions.mask, cache, key)
        if config.variant.attention_gate:
            y *= jax.nn.sigmoid(gate)
        return self.out(constrain(jax.lax.collapse(y, 2), "batch", None, "heads")), cache

    def empty_cache(self, batch: int, capacity: int) -> KVCache:
        """Returns a zeroed key-value cache for `batch` rows of up to `capacity` tokens."""
        shape = (batch, self.config.num_kv_heads, capacity, self.config.head_size)
        return KVCache(*(jnp.zeros(shape, self.config.dtype) for _ in range(2)))

    def _project(self, x: jax.Array) -> tuple[jax.Array, ...]:
        """Projects `x` to queries, keys and values, each `(batch, tokens, its heads, head_size)`.

        With `attention_gate`, the queries' last axis is twice as long, and ends with the gates.
        """
        config = self.config
        group = config.heads // config.num_kv_heads * (1 + config.variant.attention_gate)
        qkv = constrain(self.qkv(x), "batch", None, "heads")
        qkv = qkv.reshape(*x.shape[:2], config.num_kv_heads, group + 2, config.head_size)
        q, k, v = jnp.split(qkv, [group, group + 1], axis=3)
        return q.reshape(*x.shape[:2], config.heads, -1), *(a.squeeze(3) for a in (k, v))


def _normalized(norm: nnx.LayerNorm | nnx.RMSNorm, x: jax.Array) -> jax.Array:
    """Normalizes queries or keys, `(batch, tokens, heads, head_size)`, and keeps their shape.

    The norm's own size decides whether it takes one head at a time, or all heads together.
    """
    return norm(x.reshape(*x.shape[:2], -1, norm.num_features)).reshape(x.shape)


def attend(
    config: TransformerConfig,
    qkv: tuple[jax.Array, ...],
    mask: Mask,
    cache: KVCache | None,
    key: jax.Array | None,
) -> tuple[jax.Array, KVCache | None]:
    """Computes softmax attention on projected queries, keys and values. Returns it and the cache.

    The three and the result are `(batch, tokens, its heads, head_size)`. With a `cache`, the keys
    and values are written into it at `mask.start`, and the queries attend to the cache. A random
    `key` turns dropout on.
    """
    q, k, v = qkv
    if cache is not None:
        assert mask.start is not None
        cache = cache.write(k.swapaxes(1, 2), v.swapaxes(1, 2), mask.start)
        k, v = (a.swapaxes(1, 2) for a in cache)
    y = attention(
        *(q, k, v, mask),
        scale=(config.score_size or config.head_size) ** -0.5,
        rate=0.0 if key is None else config.attention_dropout,
        key=key,
        implementation=config.attention,
    )
    return y, cache
