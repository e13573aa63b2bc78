"""The arithmetic of NVFP4 (arXiv 2509.25149): two levels of scales, random bits and a rotation.

`quantization.py` and `backends/rotated_cast.py` build their casts from these parts. Any `Cast` can
ask for stochastic rounding and the Hadamard rotation, and not only NVFP4's.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnx_fp8.numerics.formats import FORMATS, nan_unless, with_sign_of
from nnx_fp8.numerics.hashing import scramble

_VALUES, _SCALES = FORMATS["e2m1"], FORMATS["e4m3"]
_LARGEST = 2.0**126  # XLA flushes subnormals to zero, so this and its reciprocal are the limits.
# The signs of the Hadamard rotation. They were drawn at random once, for every layer and step.
SIGNS = np.array([1, -1, -1, 1, 1, 1, -1, 1, -1, 1, -1, -1, -1, 1, 1, 1], np.float32)


def magnitudes(x: jax.Array) -> jax.Array:
    """Returns `abs(x)` in float32, with each NaN turned into an infinity.

    E2M1 has no NaN, so the amax must carry it, and not every device's max keeps a NaN.
    """
    x = jnp.abs(x.astype(jnp.float32))
    return jnp.where(jnp.isnan(x), jnp.inf, x)


class Scales(NamedTuple):
    """NVFP4's two levels of scales, and the factors that a cast multiplies its values by."""

    blocks: jax.Array
    """The E4M3 scale of each scale block."""
    tensor: jax.Array
    """The float32 scale of the tensor, or NaN if its amax is not finite."""
    factors: jax.Array
    """For each scale block, 1 / (its scale * the tensor's), which brings it into E2M1's range."""


def scales_for(amaxes: jax.Array, amax: jax.Array, stochastic: bool) -> Scales:
    """Returns both levels of scales, from the scale blocks' `amaxes` and the tensor's `amax`.

    `amax` is a scalar, or has an entry for each matrix of a stack or for each row. The order of the
    operations is Transformer Engine's, bit for bit, except that `stochastic` rounds scales up.
    """
    top = _VALUES.max * _SCALES.max
    encode = jnp.minimum(top / jnp.where(amax == 0, top, amax), _LARGEST)
    # The barrier keeps XLA from reordering the arithmetic, which would change the last bit.
    # The three scalars are stacked, so that they take one launch.
    scalars = [1 / encode, encode * np.float32(1 / 6), nan_unless(jnp.isfinite(amax), 1 / encode)]
    tensor_scale, per_block, checked = lax.optimization_barrier(jnp.stack(scalars))

    def spread(x: jax.Array) -> jax.Array:
        return x.reshape(x.shape + (1,) * (amaxes.ndim - x.ndim))

    exact = amaxes * spread(per_block)
    # A scale that is rounded down clips its block's largest value, which would be a bias.
    scales = _SCALES.round_outwards(exact) if stochastic else _SCALES.round(exact)
    factors = jnp.minimum(1 / (scales * spread(tensor_scale)), _LARGEST)
    return Scales(scales.astype(_SCALES.dtype), checked, factors)


def rounded(x: jax.Array, factors: jax.Array, offsets: jax.Array | None) -> jax.Array:
    """Rounds `x * factors` to E2M1 values, in float32: to nearest, or with `offsets` at random."""
    scaled = x.astype(jnp.float32) * factors
    if offsets is None:
        return with_sign_of(scaled, _VALUES.round(scaled))  # Rounding loses the sign of a zero.
    return _VALUES.round_outwards(scaled, offsets)


def offsets(indices: jax.Array, seed: jax.Array | None, amax: jax.Array, axis: int) -> jax.Array:
    """Returns a random float32 from 0 to 1 for each of the flat `indices`, for stochastic rounding.

    It is a hash of the index, the layer's `seed`, the contracted `axis` and the tensor's `amax`.
    With the amax in it, the bits also change where nothing advances the seed: between two uses of
    one layer, or under a plain `jax.grad`.
    """
    key = scramble(lax.bitcast_convert_type(amax.max(initial=0), jnp.uint32) + jnp.uint32(axis))
    key = key if seed is None else scramble(key ^ seed)
    # In a shard_map, each device's indices start at 0, so its place in the mesh is mixed in.
    for name in sorted(jax.typeof(amax).mat.varying):
        key = scramble(key + lax.axis_index(name).astype(jnp.uint32))
    return (scramble(scramble(indices) ^ key) >> 12).astype(jnp.float32) / 2**20


def rotated(x: jax.Array, axis: int) -> jax.Array:
    """Multiplies each run of 16 along `axis` by `SIGNS` and an orthogonal Hadamard matrix.

    That spreads an outlier over its run, and cancels in a product whose operands are both rotated.
    It is done by sums and differences in float32, since a matmul would be one that is not in FP8.
    """
    before, runs, after = x.shape[:axis], x.shape[axis] // 16, x.shape[axis + 1 :]
    signs = (SIGNS / 4).reshape((1,) * (axis + 1) + (16,) + (1,) * len(after))
    y = x.astype(jnp.float32).reshape(*before, runs, 16, *after) * signs
    for span in (1, 2, 4, 8):
        a, b = jnp.split(y.reshape(*before, runs, 8 // span, 2, span, *after), 2, axis + 2)
        y = jnp.concatenate([a + b, a - b], axis + 2)
    return y.reshape(x.shape)
