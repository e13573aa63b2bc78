"""What a block's attention works with: the tokens' positions, rotary angles, and the cache."""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from nnx_fp8.models.config import GPTConfig, TransformerConfig
from nnx_fp8.ops.attention import Mask, attention


class Positions(NamedTuple):
    """Where a run of tokens lies in its sequences. A `batch` of 1 stands for all rows."""

    mask: Mask
    angles: jax.Array | None = None
    """Rotary angles, `[batch, tokens, head_size / 2]`."""
    real: jax.Array | None = None
    """`[batch, tokens]`: false for padding, which experts pass over."""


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
    config: TransformerConfig,
    qkv: tuple[jax.Array, ...],
    mask: Mask,
    cache: KVCache | None,
    key: jax.Array | None,
) -> tuple[jax.Array, KVCache | None]:
    """Attention on three of `[batch, tokens, heads, head_size]`. A `key` turns dropout on."""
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
