"""Rotary position embeddings: plain, stretched (linear, Llama 3, YaRN) or LongRoPE.

`GPT` calls `rotation` once for each kind of block, and `Attention` applies the result to its
queries and keys. `hf/rope.py` translates the settings to and from Hugging Face's configs.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnx_fp8.models.config import GPTConfig


class Rotation(NamedTuple):
    """The rotary angles by which a block rotates its queries and keys.

    A batch axis of size 1 stands for all rows.
    """

    angles: jax.Array
    """`(batch, tokens, pairs)`. A head's features beyond those pairs stay as they are."""
    gain: float | jax.Array | None = None
    """A factor on the rotated features, for YaRN and LongRoPE. None stands for 1."""

    def apply(self, x: jax.Array) -> jax.Array:
        """Rotates queries or keys, `(batch, tokens, heads, head_size)`, by the angles, in float32.

        Feature `i` is paired with feature `i + pairs`, as in Hugging Face's Llama.
        """
        cos, sin = jnp.cos(self.angles)[..., None, :], jnp.sin(self.angles)[..., None, :]
        if self.gain is not None:
            cos, sin = cos * self.gain, sin * self.gain
        pairs = self.angles.shape[-1]
        cuts = [cut for cut in (pairs, 2 * pairs) if cut < x.shape[-1]]
        first, second, *rest = jnp.split(x.astype(jnp.float32), cuts, axis=-1)
        turned = [first * cos - second * sin, second * cos + first * sin]
        return jnp.concatenate(turned + rest, axis=-1).astype(x.dtype)


def rotation(
    config: GPTConfig, indices: jax.Array, real: jax.Array | None, *, windowed: bool, turns: bool
) -> Rotation:
    """Computes the rotary angles of one kind of block, for tokens at the given positions.

    Args:
        config: Has the rotary base and the stretching.
        indices: Each token's place in its document, `(batch, tokens)`.
        real: False for padding, which does not count towards a document's length in LongRoPE.
        windowed: Whether the block has the sliding window, and so perhaps a base of its own.
        turns: Whether the block has rotary positions. If not, all angles are zero, so that scanned
            blocks can still be one program.
    """
    gain = config.rotary_gain
    own_base = config.window_rope_base if windowed else None
    exponents = np.arange(0, config.rotary_size, 2) / config.rotary_size
    plain = (own_base or config.rope_base) ** -exponents[None, None]
    frequencies: jax.Array | np.ndarray
    if own_base or not turns:
        frequencies, gain = plain * turns, 1.0
    elif config.rope_kind == "longrope":
        short, long = config.variant.rope_short_factors, config.variant.rope_long_factors
        is_long = _document_lengths(indices, real)[..., None] > config.rope_context
        frequencies = jnp.where(is_long, plain / long, plain / short)
    else:
        frequencies = plain * _speeds(config, plain[0, 0])
    angles = indices[..., None].astype(jnp.float32) * frequencies.astype(np.float32)
    return Rotation(angles, None if config.rotary_gain == 1 else gain)


def _speeds(config: GPTConfig, frequencies: np.ndarray) -> np.ndarray | float:
    """Returns the factor by which context stretching multiplies each pair's rotary frequency.

    Linear stretching slows all pairs alike. Llama 3 and YaRN slow the pairs that make few turns in
    the original context by the whole stretch, those that make many not at all, and the ones between
    by a blend.
    """
    slowest = 1 / config.rope_stretch
    if config.rope_kind == "llama3":
        return np.interp(config.rope_context * frequencies / (2 * np.pi), [1, 4], [slowest, 1])
    if config.rope_kind != "yarn":
        return slowest
    # YaRN blends between the two pairs that make exactly `rope_turns` turns in the original
    # context. Their indices may be fractional.
    logs = np.log(config.rope_context / (2 * np.pi * np.array(config.variant.rope_turns)))
    last, first = config.rotary_size / 2 * logs / np.log(config.rope_base)
    if config.variant.rope_truncate:
        first, last = np.floor(first), np.ceil(last)
    first, last = max(first, 0), min(last, config.rotary_size - 1)
    blend = np.clip((np.arange(len(frequencies)) - first) / (last - first or 0.001), 0, 1)
    return 1 + blend * (slowest - 1)


def _document_lengths(indices: jax.Array, real: jax.Array | None) -> jax.Array:
    """Returns for each token, `(batch, tokens)`, the length that its document reaches in this call.

    That is one more than the position of the document's last real token.
    """
    goes_on = indices > 0 if real is None else (indices > 0) & real
    is_last = jnp.pad(~goes_on[:, 1:], ((0, 0), (0, 1)), constant_values=True)
    columns = jnp.where(is_last, jnp.arange(is_last.shape[1])[None], is_last.shape[1])
    ends = jax.lax.cummin(columns, axis=1, reverse=True)
    return jnp.take_along_axis(jnp.broadcast_to(indices, ends.shape), ends, axis=1) + 1
