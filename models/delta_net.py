"""Gated DeltaNet, Qwen3.5's alternative to attention, with time and memory linear in the tokens.

`blocks.py` builds it as a block's mixer. Each head remembers a matrix S from keys to values. For
each token, it forgets a little, moves the value that it holds for the key towards the new one, and
answers the query:

    S = decay * S
    S = S + rate * outer(k, v - k @ S)
    y = q @ S
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

import nnx_fp8 as fp8
from nnx_fp8.layers.linear import mark_fused
from nnx_fp8.models.config import TransformerConfig
from nnx_fp8.models.layers import Projection, normal, residual_init, set_up_linear
from nnx_fp8.models.positions import Positions
from nnx_fp8.numerics.activations import ACTIVATIONS
from nnx_fp8.recipes import Recipe
from nnx_fp8.sharding import annotate, constrain

CHUNK = 128
"""The tokens in one step of the recurrence, a power of two. With fewer, the time goes into
launching GPU kernels."""

# A matmul in full precision. A GPU's default would round float32 operands to 10 bits.
_dot = functools.partial(jnp.matmul, precision="highest")


class DeltaCache(NamedTuple):
    """One DeltaNet layer's decoding cache. Its size does not depend on the number of tokens."""

    recent: jax.Array
    """The convolution's last inputs, `(batch, taps - 1, channels)`."""
    state: jax.Array
    """The recurrence's state S in float32, `(batch, value_heads, key_size, value_size)`."""


class DeltaNet(nnx.Module):
    """A Gated DeltaNet layer: a recurrent replacement for attention, with FP8 projections.

    Its gates, its short convolution and its recurrence are float32. The columns of `qkv` are
    grouped by key head: its query, its key, its values, then their output gates. So an even split
    of the columns gives each device whole heads.
    """

    def __init__(self, config: TransformerConfig, *, recipe: Recipe | None, rngs: nnx.Rngs):
        self.config, sizes, dtype = config, config.variant, jnp.dtype(config.dtype)
        heads, key_size = sizes.delta_value_heads, sizes.delta_key_size
        values = heads * sizes.delta_value_size
        channels = 2 * sizes.delta_key_heads * key_size + values
        common: dict[str, Any] = {"use_bias": False, "recipe": recipe, "dtype": dtype, "rngs": rngs}
        init = normal(config.init_std)
        self.qkv = fp8.Fp8Linear(config.width, channels + values, kernel_init=init, **common)
        self.conv = nnx.Param(init(rngs.params(), (sizes.delta_taps, channels)))
        # `gates` gives each head's rate, then each head's time step. A decay is exp(-speed * step).
        self.gates = Projection(config.width, 2 * heads, std=config.init_std, bias=False, rngs=rngs)
        self.step_bias = nnx.Param(jnp.ones(heads, jnp.float32))
        speeds = jax.random.uniform(rngs.params(), (heads,), jnp.float32, 0.01, 16)
        self.log_speed = nnx.Param(jnp.log(speeds))
        self.norm = nnx.RMSNorm(sizes.delta_value_size, epsilon=config.norm_epsilon, rngs=rngs)
        self.out = fp8.Fp8Linear(values, config.width, kernel_init=residual_init(config), **common)
        mark_fused(self.qkv.kernel, key_size, key_size, *[values // sizes.delta_key_heads] * 2)
        mark_fused(self.gates.kernel, heads, heads)
        annotate(self.conv, None, "heads")
        set_up_linear(self.qkv, "embed", "heads")
        set_up_linear(self.out, "heads", "embed")

    def __call__(
        self, x: jax.Array, positions: Positions, cache: DeltaCache | None, key: jax.Array | None
    ) -> tuple[jax.Array, DeltaCache | None]:
        """Mixes the tokens of `x`, `(batch, tokens, width)`. Returns the result and the new cache.

        Each document starts from a zero state. `key` is unused, since the layer has no dropout.
        """
        assert positions.indices is not None
        sizes, shape = self.config.variant, x.shape[:2]
        indices = jnp.broadcast_to(positions.indices, shape)
        real = jnp.ones(shape, bool) if positions.real is None else positions.real
        past = cache or self._empty(len(x))

        projected = constrain(self.qkv(x), "batch", None, "heads")
        projected = projected.reshape(*shape, sizes.delta_key_heads, -1)
        qkv, gate = jnp.split(projected, [self.conv.shape[-1] // sizes.delta_key_heads], axis=-1)
        seen = jnp.concatenate([past.recent, jax.lax.collapse(qkv, 2)], axis=1)
        q, k, v = self._heads(self._convolve(seen, indices))
        rates, log_decays = (jnp.where(real[..., None], a, 0) for a in self._gates(x))
        y, state = delta_rule(q, k, v, rates, log_decays, (indices == 0) & real, past.state)
        y = self.norm(y) * jax.nn.silu(gate.reshape(y.shape).astype(jnp.float32))

        if cache is not None:
            # Keep the convolution's inputs up to the last real token. Padding follows those.
            cut = functools.partial(jax.lax.dynamic_slice_in_dim, slice_size=sizes.delta_taps - 1)
            cache = DeltaCache(jax.vmap(cut)(seen, real.sum(axis=1)), state)
        y = jax.lax.collapse(y, 2).astype(x.dtype)
        return self.out(constrain(y, "batch", None, "heads")), cache

    def empty_cache(self, batch: int, capacity: int) -> DeltaCache:
        """Returns a zeroed cache for `batch` rows. Its size does not depend on `capacity`."""
        return self._empty(batch)

    def _empty(self, batch: int) -> DeltaCache:
        sizes = self.config.variant
        state = (batch, sizes.delta_value_heads, sizes.delta_key_size, sizes.delta_value_size)
        recent = (batch, sizes.delta_taps - 1, self.conv.shape[-1])
        return DeltaCache(jnp.zeros(recent, self.config.dtype), jnp.zeros(state, jnp.float32))

    def _convolve(self, seen: jax.Array, indices: jax.Array) -> jax.Array:
        """Applies the causal, depthwise convolution and its activation, within each document.

        `seen` is `(batch, taps - 1 + tokens, channels)`: the cached inputs, then the new ones.
        `indices`, `(batch, tokens)`, has each new token's place in its document.
        """
        taps, tokens = self.conv[...].astype(jnp.float32), indices.shape[1]
        total = jnp.zeros((), jnp.float32)
        for i in range(len(taps)):
            is_own = indices[..., None] >= len(taps) - 1 - i
            inputs = jnp.where(is_own, seen[:, i : i + tokens], 0).astype(jnp.float32)
            total += inputs * taps[i][None, None]
        return ACTIVATIONS[self.config.activation](total)

    def _heads(self, qkv: jax.Array) -> tuple[jax.Array, ...]:
        """Splits the convolved `qkv` into q, k and v, each `(batch, tokens, value_heads, size)`.

        Queries and keys get unit length, and are repeated for each of their value heads. Queries
        are then divided by the root of their size.
        """
        sizes, shape = self.config.variant, qkv.shape[:2]
        cuts = [sizes.delta_key_size, 2 * sizes.delta_key_size]
        q, k, v = jnp.split(qkv.reshape(*shape, sizes.delta_key_heads, -1), cuts, axis=-1)
        q, k = (a * jax.lax.rsqrt(jnp.sum(a * a, -1, keepdims=True) + 1e-6) for a in (q, k))
        q, k = (a.repeat(sizes.delta_value_heads // a.shape[2], axis=2) for a in (q, k))
        return q * sizes.delta_key_size**-0.5, k, v.reshape(*shape, sizes.delta_value_heads, -1)

    def _gates(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Computes the update rates and the log decays, each `(batch, tokens, value_heads)`."""
        rates, steps = jnp.split(self.gates(x.astype(jnp.float32)), 2, axis=-1)
        own = (self.step_bias, self.log_speed)
        bias, log_speed = (param[...].astype(jnp.float32)[None, None] for param in own)
        return jax.nn.sigmoid(rates), -jnp.exp(log_speed) * jax.nn.softplus(steps + bias)


def delta_rule(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    rates: jax.Array,
    log_decays: jax.Array,
    starts: jax.Array,
    state: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Runs the gated delta rule over a sequence. Returns every token's output, and the last state.

    For each token, the state S is multiplied by the decay, `rate * outer(k, v - k @ S)` is added to
    it, and the output is `q @ S`. Inside a chunk of tokens, these changes to S solve one triangular
    system. So all work is matmuls, and only two of them wait for the previous chunk.

    Args:
        q: Queries, `(batch, tokens, heads, key_size)`.
        k: Keys, of the same shape.
        v: Values, `(batch, tokens, heads, value_size)`. The outputs have this shape too.
        rates: How far each token moves S, `(batch, tokens, heads)`.
        log_decays: Of the same shape. A token with 0 here and in `rates` leaves S as it is.
        starts: `(batch, tokens)`: true where a document begins, and S is cleared.
        state: The first S, `(batch, heads, key_size, value_size)`.
    """
    batch, tokens, heads, _ = q.shape
    size = min(CHUNK, 1 << (tokens - 1).bit_length())

    def in_chunks(x: jax.Array) -> jax.Array:
        """Pads and splits the tokens into `(chunks, batch, heads, size, features)`."""
        x = jnp.pad(x, ((0, 0), (0, -tokens % size), (0, 0), (0, 0)))
        x = x.reshape(batch, -1, size, *x.shape[2:]).transpose(1, 0, 3, 2, 4)
        return constrain(x, "batch", "heads", None, None)

    q, k, v, rates, log_decays = map(in_chunks, (q, k, v, rates[..., None], log_decays[..., None]))
    # Each chunk numbers its documents. Number 0 began before the chunk.
    documents = jnp.cumsum(in_chunks(starts[..., None, None]), axis=-2)
    sees = (documents == documents.mT) & jnp.tri(size, dtype=bool)[None, None, None]
    logs = jnp.where(sees, log_decays.mT, 0).sum(axis=-1, keepdims=True)
    # The decay up to token i: of what token j wrote, and of the S that entered the chunk.
    of_tokens = jnp.exp(jnp.where(sees, logs - logs.mT, -jnp.inf))
    of_state = jnp.where(documents == 0, jnp.exp(logs), 0)

    # A token adds `outer(k, change)` to S, where the changes are `fresh - readers @ S` for the S
    # that entered the chunk. `writers` are the keys, decayed to the chunk's end.
    solve = _inverse(jnp.tril(rates * _dot(k, k.mT) * of_tokens, -1)) * rates.mT
    fresh, readers = _dot(solve, v), _dot(solve * of_state.mT, k)
    writers = k * of_tokens[..., -1:, :].mT

    def step(state: jax.Array, chunk: tuple) -> tuple[jax.Array, tuple]:
        fresh, readers, writers, kept = chunk
        changes = fresh - _dot(readers, state)
        return kept * state + _dot(writers.mT, changes), (state, changes)

    state = constrain(state, "batch", "heads", None, None)
    chunks = fresh, readers, writers, of_state[..., -1:, :]
    state, (states, changes) = jax.lax.scan(step, state, chunks)
    y = of_state * _dot(q, states) + _dot(_dot(q, k.mT) * of_tokens, changes)
    return y.transpose(1, 0, 3, 2, 4).reshape(batch, -1, heads, y.shape[-1])[:, :tokens], state


@jax.custom_jvp
def _inverse(lower: jax.Array) -> jax.Array:
    """Inverts `identity + lower`, for strictly lower triangular matrices of a power-of-two size.

    It recurses on the two halves of the diagonal. A power series would take fewer steps, but for
    similar keys its huge terms would cancel, and lose the result.
    """
    half = lower.shape[-1] // 2
    if not half:
        return jnp.ones_like(lower)
    halves = jnp.stack([lower[..., :half, :half], lower[..., half:, half:]], axis=-3)
    first, second = jnp.unstack(_inverse(halves), axis=-3)
    corner = -_dot(second, _dot(lower[..., half:, :half], first))
    return jnp.block([[first, jnp.zeros_like(first)], [corner, second]])


@_inverse.defjvp
def _inverse_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    inverse = _inverse(*primals)
    return inverse, -_dot(inverse, _dot(tangents[0], inverse))
