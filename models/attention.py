"""The arithmetic of attention: which keys a query sees, rotary positions, and the cache."""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from nnx_fp8 import hardware
from nnx_fp8.models.config import GPTConfig
from nnx_fp8.models.layers import dropout, logits_einsum
from nnx_fp8.sharding import constrain, splits


class Positions(NamedTuple):
    """Where a run of tokens lies in its sequences. A `batch` of 1 stands for all rows."""

    start: int | jax.Array = 0
    """The place of the first token in the cache: one for all rows, or `[batch]`."""
    angles: jax.Array | None = None
    """Rotary angles, `[batch, tokens, head_size / 2]`."""
    reach: jax.Array | None = None
    """How many tokens each one sees, counting back from itself: `[batch, tokens]`. None: all."""


class KVCache(NamedTuple):
    """One layer's keys and values so far, each `[batch, kv_heads, capacity, head_size]`."""

    keys: jax.Array
    values: jax.Array

    def write(self, keys: jax.Array, values: jax.Array, start: int | jax.Array) -> Self:
        write = jax.vmap(functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=1))
        starts = jnp.broadcast_to(start, len(keys))
        return self._replace(
            keys=write(self.keys, keys, starts), values=write(self.values, values, starts)
        )


def attend(
    qkv: tuple[jax.Array, ...],
    positions: Positions,
    cache: KVCache | None,
    *,
    causal: bool,
    scale: float,
    rate: float,
    key: jax.Array | None,
) -> tuple[jax.Array, KVCache | None]:
    """Attention on three of `[batch, tokens, heads, head_size]`, with dropout at `rate`."""
    q, k, v = qkv
    if cache is None and not rate and positions.reach is None and _cudnn_fits(k):
        return _attend_with_cudnn(q, k, v, causal, scale), None
    q, k, v = (a.swapaxes(1, 2) for a in (q, k, v))
    if cache is not None:
        k, v = cache = cache.write(k, v, positions.start)
    batch, heads, tokens, size = q.shape
    group = heads // k.shape[1]
    # The queries that share a key head become more rows of one matmul.
    rows = q.reshape(batch, k.shape[1], group * tokens, size)
    scores = logits_einsum("bhqd,bhkd->bhqk", rows, k) * scale
    if causal:
        visible = jnp.tile(_visible(positions, tokens, k.shape[2]), (1, group, 1))
        scores = jnp.where(visible[:, None], scores, -jnp.inf)
    weights = dropout(jax.nn.softmax(scores).astype(v.dtype), rate, key)
    return (weights @ v).reshape(q.shape).swapaxes(1, 2), cache


def _visible(positions: Positions, queries: int, keys: int) -> jax.Array:
    """Whether each query may see each key: `[batch or 1, queries, keys]`."""
    own_place = jnp.reshape(positions.start, (-1, 1, 1)) + jnp.arange(queries)[None, :, None]
    distance = own_place - jnp.arange(keys)[None, None]
    if positions.reach is None:
        return distance >= 0
    return (distance >= 0) & (distance < positions.reach[..., None])


def _cudnn_fits(keys: jax.Array) -> bool:
    _, _, heads, head_size = keys.shape
    return (
        hardware.current().cudnn_attention
        and keys.dtype == jnp.bfloat16
        and head_size % 8 == 0
        and head_size <= 128
        and heads % splits("heads") == 0  # or JAX cannot partition it
    )


def _attend_with_cudnn(
    q: jax.Array, k: jax.Array, v: jax.Array, causal: bool, scale: float | None = None
) -> jax.Array:
    """Attention on `[batch, tokens, heads, head_size]`, which never holds all the scores.

    JAX refuses the gradient for an odd number of tokens, such as a ViT's 197, so one is added. That
    is done here and not to the model's input, so that no FP8 scale or dropout mask depends on it.
    """
    batch, tokens = q.shape[:2]
    attend = functools.partial(
        jax.nn.dot_product_attention, scale=scale, is_causal=causal, implementation="cudnn"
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


def rotary_frequencies(config: GPTConfig, *, windowed: bool = False) -> np.ndarray:
    """Radians per position for each pair of a head's features."""
    own_base = config.window_rope_base if windowed else None
    exponents = np.arange(0, config.head_size, 2) / config.head_size
    frequencies = (own_base or config.rope_base) ** -exponents
    if own_base is None:
        # Llama 3 slows pairs that turn at most once in the original context by the whole factor,
        # those that turn four times or more not at all, and the ones between by a blend.
        turns = config.rope_context * frequencies / (2 * np.pi) * (config.rope_scaling == "llama3")
        frequencies *= np.interp(turns, [1, 4], [1 / config.rope_stretch, 1])
    return frequencies.astype(np.float32)


def rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    """Turns feature `i` with feature `i + head_size / 2`, the pairing of Hugging Face's Llama."""
    cos, sin = jnp.cos(angles)[..., None, :], jnp.sin(angles)[..., None, :]
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return turned.astype(x.dtype)
