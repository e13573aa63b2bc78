"""Attention on one block of queries and one block of keys at a time, in plain JAX.

This is FlashAttention's method (arXiv 2205.14135), for long rows that cuDNN cannot serve. A block
here is a run of tokens. Each query carries its largest score and its sum of exponentials from block
to block, and the backward pass computes the scores again. So memory grows linearly with the tokens.
Blocks of keys that no query of a block sees are skipped.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from nnx_fp8.numerics.hashing import scramble
from nnx_fp8.ops.attention.masks import Mask, visible
from nnx_fp8.ops.hints import expected_runs

T = TypeVar("T")

RESULT = "attention_result"
"""The `checkpoint_name` of what the backward pass needs beside the inputs."""
SCOPE = "blockwise_attention"

_einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


class _Settings(NamedTuple):
    """The static options of a call: the scores' `scale`, the dropout `rate`, and a cost hint."""

    scale: float
    rate: float
    turns: float
    """How many blocks of keys a block of queries meets, on average, in a row of one document."""


class _Queries(NamedTuple):
    """A block of queries, or a stack of blocks, with the keys that each query may see.

    `rows` counts a block's tokens times the query heads that share a key head.
    """

    values: jax.Array  # (batch, kv_heads, rows, head_size)
    first: jax.Array  # (batch or 1, rows): the first key that each one sees
    last: jax.Array  # (batch or 1, rows): the last key that each one sees
    seeds: jax.Array | None  # (batch, kv_heads, rows): for dropout


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask,
    scale: float,
    rate: float = 0.0,
    seeds: jax.Array | None = None,
    *,
    block: int,
) -> jax.Array:
    """Computes attention in blocks of up to `block` tokens, without ever holding all scores.

    `q` and the result are `(batch, tokens, heads, head_size)`, and `k` and `v` are
    `(batch, keys, kv_heads, head_size)`. Dropout at `rate` is drawn from `seeds`, random uint32
    values of `(batch, heads)`. It depends on neither the size of a block nor the mesh.
    """
    (batch, tokens, heads, size), (_, keys, kv_heads, _) = q.shape, k.shape
    group = heads // kv_heads

    def by_head(x: jax.Array) -> jax.Array:
        """Rearranges `(batch, tokens, heads, ...)` to `(blocks, batch, kv_heads, rows, ...)`."""
        x = _blocks(x, block)
        return jnp.moveaxis(x, 2, 3).reshape(len(x), batch, kv_heads, -1, *x.shape[4:])

    first, last = (jnp.tile(_blocks(x, block), (1, 1, group)) for x in mask.bounds(tokens, keys))
    if seeds is not None:
        places = jnp.arange(tokens, dtype=jnp.uint32)
        seeds = by_head(scramble(seeds[:, None] ^ scramble(places)[None, :, None]))
    k, v = by_head(k), by_head(v)
    settings = _Settings(scale, rate, _mean_turns(mask, len(k), k.shape[3]))
    with jax.named_scope(SCOPE):
        y = _attend(settings, _Queries(by_head(q), first, last, seeds), k, v)
    y = y.reshape(len(y), batch, heads, -1, size).transpose(1, 0, 3, 2, 4)
    return y.reshape(batch, -1, heads, size)[:, :tokens]


def _blocks(x: jax.Array, most: int) -> jax.Array:
    """Splits `(batch, tokens, ...)` into `(blocks, batch, length, ...)`, with `length <= most`.

    The last token is repeated to fill the last block, so that every query there sees some key.
    """
    count = -(-x.shape[1] // most)
    length = -(-x.shape[1] // count)
    length = min(length + -length % 8, most)  # Tensor cores want multiples of 8.
    if missing := count * length - x.shape[1]:
        x = jnp.concatenate([x, jnp.repeat(x[:, -1:], missing, axis=1)], axis=1)
    return x.reshape(len(x), count, length, *x.shape[2:]).swapaxes(0, 1)


def _mean_turns(mask: Mask, blocks: int, length: int) -> float:
    """Returns how many blocks of keys a block of queries sees on average, for the cost model."""
    if not mask.causal:
        return blocks
    whole = (blocks + 1) / 2
    if mask.window is None:
        return whole
    most = -(-(mask.window.size - 1) // length) + 1
    windowed = sum(min(i + 1, most) for i in range(blocks)) / blocks
    return mask.window.share * windowed + (1 - mask.window.share) * whole


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(settings: _Settings, queries: _Queries, k: jax.Array, v: jax.Array) -> jax.Array:
    """Computes attention on stacks of blocks, with a gradient that recomputes the scores."""
    return _forward(settings, queries, k, v)[0]


def _forward(
    settings: _Settings, queries: _Queries, k: jax.Array, v: jax.Array
) -> tuple[jax.Array, tuple]:
    """Runs the online softmax for each block of queries, and saves each query's log-sum-exp."""

    def of_block(q: _Queries) -> tuple[jax.Array, jax.Array]:
        def add(index: jax.Array, sums: tuple) -> tuple:
            y, total, largest = sums
            scores = _scores(settings, q, k[index], index)
            new_largest = jnp.maximum(largest, scores.max(-1))
            weights = jnp.exp(scores - new_largest[..., None])
            shrink = jnp.exp(largest - new_largest)
            kept = _dropped(settings, q, weights, index).astype(v.dtype)
            y = shrink[..., None] * y + _einsum("bhqk,bhkd->bhqd", kept, v[index])
            return y, shrink * total + weights.sum(-1), new_largest

        y = jnp.zeros_like(q.values, jnp.float32)
        # The largest score starts finite, so that a block that hides every key makes no NaN.
        start = y, y[..., 0], y[..., 0] + jnp.finfo(jnp.float32).min
        y, total, largest = _over_visible_blocks(settings, q, k, add, start)
        return (y / total[..., None]).astype(v.dtype), largest + jnp.log(total)

    y, log_total = (checkpoint_name(x, RESULT) for x in lax.map(of_block, queries))
    return y, (queries, k, v, y, log_total)


def _backward(settings: _Settings, saved: tuple, dy: jax.Array) -> tuple:
    """Returns the gradients of queries, keys and values, from scores recomputed block by block."""
    queries, k, v, y, log_total = saved

    def of_block(key_grads: tuple, block: tuple) -> tuple[tuple, jax.Array]:
        q, y, log_total, dy = block
        # The softmax's gradient subtracts its weighted mean, which is this for each query.
        mean = jnp.sum(y.astype(jnp.float32) * dy.astype(jnp.float32), -1, keepdims=True)

        def add(index: jax.Array, grads: tuple) -> tuple:
            dq, dk, dv = grads
            weights = jnp.exp(_scores(settings, q, k[index], index) - log_total[..., None])
            kept = _dropped(settings, q, weights, index)
            d_kept = _einsum("bhqd,bhkd->bhqk", dy, v[index])
            d_scores = (settings.scale * (kept * d_kept - weights * mean)).astype(k.dtype)
            return (
                dq + _einsum("bhqk,bhkd->bhqd", d_scores, k[index]),
                _add_at(dk, index, _einsum("bhqk,bhqd->bhkd", d_scores, q.values)),
                _add_at(dv, index, _einsum("bhqk,bhqd->bhkd", kept.astype(v.dtype), dy)),
            )

        start = jnp.zeros_like(q.values, jnp.float32), *key_grads
        dq, dk, dv = _over_visible_blocks(settings, q, k, add, start)
        return (dk, dv), dq.astype(q.values.dtype)

    zeros = jnp.zeros_like(k, jnp.float32), jnp.zeros_like(v, jnp.float32)
    (dk, dv), dq = lax.scan(of_block, zeros, (queries, y, log_total, dy))
    return _Queries(dq, None, None, None), dk.astype(k.dtype), dv.astype(v.dtype)  # type: ignore[arg-type]


_attend.defvjp(_forward, _backward)


def _over_visible_blocks(
    settings: _Settings, q: _Queries, k: jax.Array, add: Callable[[jax.Array, T], T], start: T
) -> T:
    """Folds `add(index, sums)`, from `start`, over the key blocks that these queries may see."""

    def turn(index: jax.Array, sums: T) -> T:
        with expected_runs(settings.turns):
            return add(index, sums)

    length = k.shape[3]
    end = jnp.minimum(q.last.max() // length + 1, len(k))
    return lax.fori_loop(q.first.min() // length, end, turn, start)


def _scores(settings: _Settings, q: _Queries, k: jax.Array, index: jax.Array) -> jax.Array:
    """Returns the scaled scores of `q` against key block `index`, with -inf where masked."""
    seen = visible(q.first, q.last, _key_numbers(index, k.shape[2]))
    scores = settings.scale * _einsum("bhqd,bhkd->bhqk", q.values, k)
    return jnp.where(seen[:, None], scores, -jnp.inf)


def _dropped(settings: _Settings, q: _Queries, weights: jax.Array, index: jax.Array) -> jax.Array:
    """Applies dropout to the attention weights for key block `index`, if the queries have seeds.

    The mask is a hash of query and key, so the backward pass finds the same one.
    """
    if q.seeds is None:
        return weights
    keys = _key_numbers(index, weights.shape[3]).astype(jnp.uint32)
    bits = scramble(q.seeds[..., None] ^ scramble(keys)[None, None, None])
    keep = bits >= jnp.uint32(int(settings.rate * 2**32))
    return jnp.where(keep, weights / (1 - settings.rate), 0)


def _key_numbers(index: jax.Array, length: int) -> jax.Array:
    """Returns the positions in the whole row of the keys in block `index`."""
    return index * length + jnp.arange(length, dtype=jnp.int32)


def _add_at(stack: jax.Array, index: jax.Array, x: jax.Array) -> jax.Array:
    """Returns `stack` with `x` added to `stack[index]`."""
    return lax.dynamic_update_index_in_dim(stack, stack[index] + x, index, 0)
