"""Self-attention: grouped queries, rotary positions and a cache for generation."""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import nnx_fp8 as fp8
from nnx_fp8 import hardware
from nnx_fp8.models.config import GPTConfig, TransformerConfig
from nnx_fp8.models.layers import (
    annotate_linear,
    dropout,
    logits_einsum,
    narrow_kernel_grads,
    normal,
    residual_init,
)
from nnx_fp8.recipes import Recipe
from nnx_fp8.sharding import constrain, splits


class Positions(NamedTuple):
    """Where a run of tokens lies in its sequence."""

    start: int | jax.Array = 0
    angles: jax.Array | None = None
    """Rotary angles, `[tokens, head_size / 2]`."""


class KVCache(NamedTuple):
    """One layer's keys and values so far, each `[batch, kv_heads, capacity, head_size]`."""

    keys: jax.Array
    values: jax.Array

    def write(self, keys: jax.Array, values: jax.Array, start: int | jax.Array) -> Self:
        return self._replace(
            keys=jax.lax.dynamic_update_slice_in_dim(self.keys, keys, start, axis=2),
            values=jax.lax.dynamic_update_slice_in_dim(self.values, values, start, axis=2),
        )


class Attention(nnx.Module):
    """Self-attention with FP8 projections. Scores and softmax stay out of FP8.

    Queries, keys and values come from one layer, so their input is quantized and kept once.
    Its columns are `[kv_heads, queries of that head + key + value, head_size]`, so that an even
    split of the columns gives each device whole heads.
    """

    def __init__(
        self, config: TransformerConfig, *, causal: bool, recipe: Recipe | None, rngs: nnx.Rngs
    ):
        self.config = config
        self.causal = causal
        columns = (config.heads + 2 * config.num_kv_heads) * config.head_size
        common = {"use_bias": config.bias, "dtype": jnp.dtype(config.dtype), "rngs": rngs}
        self.qkv = fp8.Fp8Linear(
            config.width, columns, recipe=recipe, kernel_init=normal(config.init_std), **common
        )
        self.out = fp8.Fp8Linear(
            config.width, config.width, recipe=recipe, kernel_init=residual_init(config), **common
        )
        annotate_linear(self.qkv, "embed", "heads")
        annotate_linear(self.out, "heads", "embed")
        narrow_kernel_grads(self.qkv, self.out)

    def __call__(
        self, x: jax.Array, positions: Positions, cache: KVCache | None, key: jax.Array | None
    ) -> tuple[jax.Array, KVCache | None]:
        """Maps `[batch, tokens, width]` to the same, and adds the tokens to the cache."""
        q, k, v = self._project(x)
        if positions.angles is not None:
            q, k = rotate(q, positions.angles), rotate(k, positions.angles)
        rate = 0.0 if key is None else self.config.attention_dropout
        if cache is None and not rate and _cudnn_fits(k):
            y = _attend_with_cudnn(q, k, v, self.causal)
        else:
            q, k, v = (a.swapaxes(1, 2) for a in (q, k, v))
            if cache is not None:
                k, v = cache = cache.write(k, v, positions.start)
            y = _attend(q, k, v, positions.start if self.causal else None, rate, key).swapaxes(1, 2)
        return self.out(constrain(y.reshape(x.shape), "batch", None, "heads")), cache

    def _project(self, x: jax.Array) -> tuple[jax.Array, ...]:
        """Queries, keys and values, each `[batch, tokens, its heads, head_size]`."""
        config = self.config
        group = config.heads // config.num_kv_heads
        qkv = constrain(self.qkv(x), "batch", None, "heads")
        qkv = qkv.reshape(*x.shape[:2], config.num_kv_heads, group + 2, config.head_size)
        parts = jnp.split(qkv, [group, group + 1], axis=3)
        return tuple(jax.lax.collapse(part, 2, 4) for part in parts)


def _cudnn_fits(keys: jax.Array) -> bool:
    _, _, heads, head_size = keys.shape
    return (
        hardware.current().cudnn_attention
        and keys.dtype == jnp.bfloat16
        and head_size % 8 == 0
        and head_size <= 128
        and heads % splits("heads") == 0  # or JAX cannot partition it
    )


def _attend_with_cudnn(q: jax.Array, k: jax.Array, v: jax.Array, causal: bool) -> jax.Array:
    """Attention on `[batch, tokens, heads, head_size]`, which never holds all the scores.

    JAX refuses the gradient for an odd number of tokens, such as a ViT's 197, so one is added. That
    is done here and not to the model's input, so that no FP8 scale or dropout mask depends on it.
    """
    batch, tokens = q.shape[:2]
    attend = functools.partial(
        jax.nn.dot_product_attention, is_causal=causal, implementation="cudnn"
    )
    if tokens % 2 == 0:
        return attend(q, k, v)

    def lengths(count: int) -> jax.Array:
        # JAX's partitioning would not split these along with the batch.
        return constrain(jnp.full(batch, count, jnp.int32), "batch")

    q, k, v = (jnp.pad(a, ((0, 0), (0, 1), (0, 0), (0, 0))) for a in (q, k, v))
    if causal:  # The causal mask already hides the added key from every real query.
        return attend(q, k, v)[:, :tokens]
    y = attend(
        q, k, v, query_seq_lengths=lengths(tokens + 1), key_value_seq_lengths=lengths(tokens)
    )
    return y[:, :tokens]


def _attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    causal_start: int | jax.Array | None,
    rate: float,
    key: jax.Array | None,
) -> jax.Array:
    """Attention on `[batch, heads, tokens, head_size]`, with the dropout that JAX's lacks.

    If causal, query `i` sees the keys up to `causal_start + i`.
    """
    batch, heads, tokens, size = q.shape
    # The queries that share a key head become more rows of one matmul.
    rows = q.reshape(batch, k.shape[1], heads // k.shape[1] * tokens, size)
    scores = logits_einsum("bhqd,bhkd->bhqk", rows, k) * size**-0.5
    if causal_start is not None:
        last_seen = causal_start + jnp.arange(rows.shape[2]) % tokens
        scores = jnp.where(jnp.arange(k.shape[2]) <= last_seen[:, None], scores, -jnp.inf)
    weights = dropout(jax.nn.softmax(scores).astype(v.dtype), rate, key)
    return (weights @ v).reshape(q.shape)


def rotary_frequencies(config: GPTConfig) -> np.ndarray:
    """Radians per position for each pair of a head's features."""
    frequencies = config.rope_base ** -(np.arange(0, config.head_size, 2) / config.head_size)
    # Pairs that turn at most once in the original context are slowed by the whole factor, those
    # that turn four times or more not at all, and the ones between by a blend.
    turns = config.rope_context * frequencies / (2 * np.pi)
    return (frequencies * np.interp(turns, [1, 4], [1 / config.rope_stretch, 1])).astype(np.float32)


def rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    """Turns feature `i` with feature `i + head_size / 2`, the pairing of Hugging Face's Llama."""
    cos, sin = jnp.cos(angles)[:, None], jnp.sin(angles)[:, None]
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return turned.astype(x.dtype)
