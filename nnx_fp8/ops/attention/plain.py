"""Attention as its formula reads, with a score in memory for every query and key.

It is the definition that `blockwise.py` and cuDNN's attention must agree with, and it serves short
rows.
"""

import jax
import jax.numpy as jnp
from flax import nnx

from nnx_fp8.ops.attention.masks import Mask, visible
from nnx_fp8.ops.logits import logits_einsum

SCOPE = "plain_attention"


@jax.named_scope(SCOPE)
def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask,
    scale: float,
    rate: float = 0.0,
    key: jax.Array | None = None,
) -> jax.Array:
    """Computes `dropout(softmax(scale q k^T)) v`, over the keys that `mask` lets each query see.

    `q` and the result are `(batch, tokens, heads, head_size)`, and `k` and `v` are
    `(batch, keys, kv_heads, head_size)`. Dropout at `rate` is drawn from the random `key`.
    """
    q, k, v = (a.swapaxes(1, 2) for a in (q, k, v))
    batch, heads, tokens, size = q.shape
    group, keys = heads // k.shape[1], k.shape[2]
    # The queries that share a key head become more rows of one matmul.
    rows = q.reshape(batch, k.shape[1], group * tokens, size)
    scores = logits_einsum("bhqd,bhkd->bhqk", rows, k) * scale
    if mask.causal:
        seen = visible(*mask.bounds(tokens, keys), jnp.arange(keys))
        scores = jnp.where(jnp.tile(seen, (1, group, 1))[:, None], scores, -jnp.inf)
    weights = jax.nn.softmax(scores).astype(v.dtype)
    if rate:
        weights = nnx.Dropout(rate)(weights, rngs=key)
    return (weights @ v).reshape(q.shape).swapaxes(1, 2)
