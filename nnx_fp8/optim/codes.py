"""Encodes Adam's two moments in a byte each, for `adam.py`. A group of 32 values shares scales.

Here "mean" is the first moment, and "root" the square root of the second. Neighbours' gradients may
differ in size by any factor, so neither code depends on that size. A root is stored as one of 255
logarithmically spaced levels, or rungs, which reach from its group's largest root down to the
smallest. A mean is stored divided by its root, and so is never much more than 1.

XLA stores an intermediate in float32 once it finds it costly to compute again, so all of this is
cheap arithmetic in the parameter's own shape. A positive float's bits stand in for its logarithm.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnx_fp8.numerics.formats import from_bits, to_bits

GROUP = 32
# What doubling a float32 adds to its bits.
_OCTAVE = 1 << 23
# The most powers of two that a group's rungs span. A root below them takes the lowest rung.
_MOST_OCTAVES = 32
# Below this share of its group's largest, the root of a gradient that has stopped becomes zero.
_FORGOTTEN = 2.0**-16


class Codes(NamedTuple):
    """One parameter's encoded moments.

    `mu` and `nu` have the parameter's shape. The other fields have one value for each group of 32.
    """

    mu: jax.Array
    """int8: the mean divided by the root, in 127ths of `mu_scale`."""
    mu_scale: jax.Array
    """The group's largest magnitude of a mean divided by its root."""
    nu: jax.Array
    """uint8: the root's rung, or 0 for a root of zero."""
    nu_scale: jax.Array
    """The root that rung 255 stands for."""
    nu_octaves: jax.Array
    """int8: how many powers of two the rungs span."""


# The `mu_scale`, `nu_scale` and `nu_octaves` of `Codes`.
Scales = tuple[jax.Array, jax.Array, jax.Array]


def decode(codes: Codes) -> tuple[jax.Array, jax.Array]:
    """Returns Adam's first moment and the square root of its second, decoded to float32."""
    mu_scale, top, rung = (
        _spread(x, codes.mu) for x in (codes.mu_scale, codes.nu_scale, _rung(codes.nu_octaves))
    )
    rungs = codes.nu.astype(jnp.int32)
    root = jnp.where(rungs > 0, from_bits(to_bits(top) - (255 - rungs) * rung), 0)
    return codes.mu.astype(jnp.float32) / 127 * mu_scale * root, root


def scales_for(mean: jax.Array, root: jax.Array, old: Codes) -> Scales:
    """Returns each group's `mu_scale`, `nu_scale` and `nu_octaves` for encoding these new moments.

    `old` holds the previous step's codes, whose scales tell which roots have become negligible.
    """
    # Ignore the tiny root of a gradient that has stopped. It decays for ever, and would spread its
    # neighbours' rungs further and further apart.
    counts = root > jnp.where(mean == 0, _spread(old.nu_scale, root) * _FORGOTTEN, 0)
    values = abs(_ratio(mean, root)), root, jnp.where(counts, -root, -jnp.inf)
    # Find all three maxima in one reduction. For separate ones, XLA would store the roots.
    starts = tuple(map(np.float32, (0, 0, -np.inf)))
    groups = tuple(map(_grouped, values, starts))
    peaks = lax.reduce(groups, starts, lambda a, b: tuple(map(lax.max, a, b)), [axis_of(root) + 1])
    highest, lowest = to_bits(peaks[1]), to_bits(-peaks[2])
    octaves = jnp.clip(-((lowest - highest) // _OCTAVE), 1, _MOST_OCTAVES).astype(jnp.int8)
    # Round the top up to a whole number of rungs, so that the rungs stay in place from step to
    # step. Otherwise every root would be rounded afresh.
    return peaks[0], from_bits(highest + -highest % _rung(octaves)), octaves


def encode(mean: jax.Array, root: jax.Array, scales: Scales, offset: jax.Array | float) -> Codes:
    """Encodes Adam's first moment and the square root of its second in a byte each, by `scales`.

    Each code is rounded down after `offset` is added: 0.5 rounds to nearest, and a dither rounds
    without bias.
    """
    mu_scale, top, octaves = (_spread(x, root) for x in scales)
    mu = 127 * _ratio(mean, root) / jnp.where(mu_scale == 0, 1, mu_scale)
    nu = 255 - (to_bits(top) - to_bits(root)).astype(jnp.float32) / _rung(octaves).astype(
        jnp.float32
    )
    mu = jnp.clip(jnp.floor(mu + offset), -127, 127).astype(jnp.int8)
    # Where the mean is not zero the root's code is at least 1, or the mean would decode to zero.
    nu = jnp.clip(jnp.floor(nu + offset), mean != 0, 255).astype(jnp.uint8)
    return Codes(mu, scales[0], nu, *scales[1:])


def from_first_format(old: Codes) -> Codes:
    """Converts the moments of an older checkpoint format to the present codes.

    In that format both codes are `(value / scale) ** (2 / 3)`, and there are no octaves.
    """

    def values(code: jax.Array, top: int, scale: jax.Array) -> jax.Array:
        share = code.astype(jnp.float32) / top
        return share * jnp.sqrt(abs(share)) * _spread(scale, code)

    mean, root = values(old.mu, 127, old.mu_scale), values(old.nu, 255, old.nu_scale)
    return encode(mean, root, scales_for(mean, root, old), 0.5)


def axis_of(x: jax.Array) -> int:
    """Returns the axis that the groups of 32 lie along: the last if it has 32, or the longest."""
    return x.ndim - 1 if x.shape[-1] >= GROUP else x.shape.index(max(x.shape))


def _grouped(x: jax.Array, padding: np.float32) -> jax.Array:
    """Pads the axis of the groups with `padding`, and splits it into `(groups, 32)`."""
    axis = axis_of(x)
    x = lax.pad(x, padding, [(0, -size % GROUP * (i == axis), 0) for i, size in enumerate(x.shape)])
    return x.reshape(*x.shape[:axis], -1, GROUP, *x.shape[axis + 1 :])


def _spread(scale: jax.Array, like: jax.Array) -> jax.Array:
    """Repeats each group's scale for each of its values, which gives the shape of `like`."""
    axis = axis_of(like)
    return lax.slice_in_dim(scale.repeat(GROUP, axis), 0, like.shape[axis], axis=axis)


def _ratio(mean: jax.Array, root: jax.Array) -> jax.Array:
    """Returns `mean / root`, or `mean` itself where the root is zero."""
    return mean / jnp.where(root == 0, 1, root)


def _rung(octaves: jax.Array) -> jax.Array:
    """Returns the distance between neighbouring rungs, as a difference of float32 bit patterns.

    Codes 1 to 255 are 254 rungs apart, and rounding the top up may use one, so 253 span `octaves`.
    """
    return octaves.astype(jnp.int32) * (_OCTAVE // 253)
