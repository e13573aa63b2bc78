"""The arithmetic of NVFP4 (arXiv 2509.25149): two levels of scales, random bits and a rotation."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnx_fp8.formats import FORMATS, nan_unless
from nnx_fp8.hashing import flat_indices, scramble

_VALUES, _SCALES = FORMATS["e2m1"], FORMATS["e4m3"]
_LARGEST = 2.0**126  # XLA flushes subnormals to zero, so this and its reciprocal are the limits.
# Drawn at random once. The same signs serve every layer and step.
_SIGNS = np.array([1, -1, -1, 1, 1, 1, -1, 1, -1, 1, -1, -1, -1, 1, 1, 1], np.float32)


def block_amaxes(blocks: jax.Array, axes: Sequence[int]) -> jax.Array:
    """A NaN counts as an infinity, since E2M1 has no NaN and not every device's max keeps one."""
    magnitudes = jnp.abs(blocks.astype(jnp.float32))
    return jnp.where(jnp.isnan(magnitudes), jnp.inf, magnitudes).max(axes, keepdims=True, initial=0)


def quantize(
    blocks: jax.Array, amaxes: jax.Array, amax: jax.Array, offsets: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The E2M1 values in float32, the blocks' E4M3 scales, and the tensor's scale.

    `amax` is a scalar, or has an entry for each matrix of a stack. With `offsets`, values are
    rounded at random. The order of the operations is Transformer Engine's, bit for bit.
    """
    top = _VALUES.max * _SCALES.max
    encode = jnp.minimum(top / jnp.where(amax == 0, top, amax), _LARGEST)
    # The barriers keep XLA from reordering the arithmetic, which would change the last bit.
    encode = lax.optimization_barrier(encode)
    tensor_scale, per_block = lax.optimization_barrier((1 / encode, encode * np.float32(1 / 6)))

    def spread(x: jax.Array) -> jax.Array:
        return x.reshape(x.shape + (1,) * (blocks.ndim - x.ndim))

    exact = amaxes * spread(per_block)
    # A scale that is rounded down clips its block's largest value, which would be a bias.
    scales = _SCALES.round(exact) if offsets is None else _SCALES.round_outwards(exact)
    factors = jnp.minimum(1 / (scales * spread(tensor_scale)), _LARGEST)
    scaled = blocks.astype(jnp.float32) * factors
    values = _VALUES.round(scaled) if offsets is None else _VALUES.round_outwards(scaled, offsets)
    values = jnp.copysign(values, scaled)
    return values, scales.astype(_SCALES.dtype), nan_unless(jnp.isfinite(amax), tensor_scale)


def offsets(
    shape: tuple[int, ...], seed: jax.Array | None, amax: jax.Array, axis: int
) -> jax.Array:
    """A random number from 0 to 1 for each value.

    The tensor's amax is mixed into the seed, so the bits also change where nothing advances that:
    between two uses of one layer, or under a plain `jax.grad`.
    """
    key = scramble(lax.bitcast_convert_type(amax.max(), jnp.uint32) + jnp.uint32(axis))
    key = key if seed is None else scramble(key ^ seed)
    for name in sorted(jax.typeof(amax).mat.varying):  # In a shard_map, indices start again.
        key = scramble(key + lax.axis_index(name).astype(jnp.uint32))
    return (scramble(scramble(flat_indices(shape)) ^ key) >> 12).astype(jnp.float32) / 2**20


def rotated(x: jax.Array, axis: int) -> jax.Array:
    """Each run of 16 along `axis`, times the signs and an orthogonal Hadamard matrix.

    By sums and differences, since a matmul here would be one more that is not quantized.
    """
    before, runs, after = x.shape[:axis], x.shape[axis] // 16, x.shape[axis + 1 :]
    signs = (_SIGNS / 4).reshape((1,) * (axis + 1) + (16,) + (1,) * len(after))
    y = x.astype(jnp.float32).reshape(*before, runs, 16, *after) * signs
    for span in (1, 2, 4, 8):
        a, b = jnp.split(y.reshape(*before, runs, 8 // span, 2, span, *after), 2, axis + 2)
        y = jnp.concatenate([a + b, a - b], axis + 2)
    return y.reshape(x.shape)
