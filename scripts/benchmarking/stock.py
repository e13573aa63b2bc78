"""A Llama block as a user would write it, from NNX's stock layers alone.

The `converted` suite passes it to `fp8.convert`, to measure what a model outside the zoo gains.
"""

import functools

import jax
import jax.numpy as jnp
from flax import nnx


class Block(nnx.Module):
    """A pre-norm transformer block: causal grouped-query attention with RoPE, then a SwiGLU MLP."""

    def __init__(
        self, width: int, heads: int, kv_heads: int, hidden: int, dtype: str, rngs: nnx.Rngs
    ):
        linear = functools.partial(nnx.Linear, use_bias=False, dtype=dtype, rngs=rngs)
        self.head_size = width // heads
        self.attention_norm = nnx.RMSNorm(width, dtype=dtype, rngs=rngs)
        self.query = linear(width, width)
        self.key = linear(width, kv_heads * self.head_size)
        self.value = linear(width, kv_heads * self.head_size)
        self.out = linear(width, width)
        self.mlp_norm = nnx.RMSNorm(width, dtype=dtype, rngs=rngs)
        self.gate = linear(width, hidden)
        self.up = linear(width, hidden)
        self.down = linear(hidden, width)

    def __call__(self, x: jax.Array) -> jax.Array:
        """Applies the block to `x` of shape `(batch, tokens, width)`, and returns that shape."""
        h = self.attention_norm(x)
        q, k, v = (
            layer(h).reshape(*x.shape[:2], -1, self.head_size)
            for layer in (self.query, self.key, self.value)
        )
        attended = jax.nn.dot_product_attention(_rotary(q), _rotary(k), v, is_causal=True)
        x += self.out(attended.reshape(x.shape))
        h = self.mlp_norm(x)
        return x + self.down(jax.nn.silu(self.gate(h)) * self.up(h))


def _rotary(x: jax.Array) -> jax.Array:
    """Applies rotary position embeddings to `x` of shape `(batch, tokens, heads, head_size)`."""
    _, tokens, _, size = x.shape
    rates = 500_000.0 ** -jnp.linspace(0, 1, size // 2, endpoint=False)
    angles = jnp.outer(jnp.arange(tokens, dtype=jnp.float32), rates)[None, :, None]
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)
