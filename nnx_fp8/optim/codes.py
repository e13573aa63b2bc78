"""Adam's two moments in a byte each, in groups of 32 values that share their scales.

Neighbours' gradients may differ in size by any factor, so neither code depends on that size. The
root of the mean square is a rung on a logarithmic ladder, which reaches from the group's largest
root down to its smallest. The mean is stored over that root, and so is never much more than 1.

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
# A root that lies further below its group's largest is raised to that depth.
_MOST_OCTAVES = 32
# Below this share of its group's largest, the root of a gradient that has stopped becomes zero.
_FORGOTTEN = 2.0**-16


class Codes(NamedTuple):
    """One parameter's moments. The codes have its shape, and the others a value for each group."""

    mu: jax.Array
    """int8: the mean over the root, in 127ths of `mu_scale`."""
    mu_scale: jax.Array
    nu: jax.Array
    """uint8: the root's rung, or 0 for a root of zero."""
    nu_scale: jax.Array
    """The root that rung 255 stands for."""
    nu_octaves: jax.Array
    """int8: how many powers of two the ladder spans."""


# The `mu_scale`, `nu_scale` and `nu_octaves` of `Codes`.
Scales = tuple[jax.Array, jax.Array, jax.Array]


def decode(codes: Codes) -> tuple[jax.Array, jax.Array]:
    """The mean and the root."""
    mu_scale, top, rung = (
        _spread(x, codes.mu) for x in (codes.mu_scale, codes.nu_scale, _rung(codes.nu_octaves))
    )
    rungs = codes.nu.astype(jnp.int32)
    root = jnp.where(rungs > 0, from_bits(to_bits(top) - (255 - rungs) * rung), 0)
    return codes.mu.astype(jnp.float32) / 127 * mu_scale * root, root


def scales_for(mean: jax.Array, root: jax.Array, old: Codes) -> Scales:
    """The scales that hold the moments, which take the place of the `old` ones."""
    # The root of a gradient that has stopped would stretch its neighbours' ladder for ever.
    counts = root > jnp.where(mean == 0, _spread(old.nu_scale, root) * _FORGOTTEN, 0)
    values = abs(_ratio(mean, root)), root, jnp.where(counts, -root, -jnp.inf)
    # For three separate reductions, XLA would store the roots.
    starts = tuple(map(np.float32, (0, 0, -np.inf)))
    groups = tuple(map(_grouped, values, starts))
    peaks = lax.reduce(groups, starts, lambda a, b: tuple(map(lax.max, a, b)), [axis_of(root) + 1])
    highest, lowest = to_bits(peaks[1]), to_bits(-peaks[2])
    octaves = jnp.clip(-((lowest - highest) // _OCTAVE), 1, _MOST_OCTAVES).astype(jnp.int8)
    # The rungs stay in place from step to step, or every root would be rounded afresh.
    return peaks[0], from_bits(highest + -highest % _rung(octaves)), octaves


def encode(mean: jax.Array, root: jax.Array, scales: Scales, offset: jax.Array | float) -> Codes:
    """The codes are rounded down after the `offset` is added."""
    mu_scale, top, octaves = (_spread(x, root) for x in scales)
    mu = 127 * _ratio(mean, root) / jnp.where(mu_scale == 0, 1, mu_scale)
    nu = 255 - (to_bits(top) - to_bits(root)).astype(jnp.float32) / _rung(octaves).astype(
        jnp.float32
    )
    mu = jnp.clip(jnp.floor(mu + offset), -127, 127).astype(jnp.int8)
    # A root of zero would take the mean with it.
    nu = jnp.clip(jnp.floor(nu + offset), mean != 0, 255).astype(jnp.uint8)
    return Codes(mu, scales[0], nu, *scales[1:])


def from_first_format(old: Codes) -> Codes:
    """Migrates codes that are (value / scale)^(2/3), for both moments, and have no octaves."""

    def values(code: jax.Array, top: int, scale: jax.Array) -> jax.Array:
        share = code.astype(jnp.float32) / top
        return share * jnp.sqrt(abs(share)) * _spread(scale, code)

    mean, root = values(old.mu, 127, old.mu_scale), values(old.nu, 255, old.nu_scale)
    return encode(mean, root, scales_for(mean, root, old), 0.5)


def axis_of(x: jax.Array) -> int:
    """The axis that the groups lie along: the last, unless it is too short to fill one."""
    return x.ndim - 1 if x.shape[-1] >= GROUP else x.shape.index(max(x.shape))


def _grouped(x: jax.Array, padding: np.float32) -> jax.Array:
    """Turns that axis into two: which group, and where in the group."""
    axis = axis_of(x)
    x = lax.pad(x, padding, [(0, -size % GROUP * (i == axis), 0) for i, size in enumerate(x.shape)])
    return x.reshape(*x.shape[:axis], -1, GROUP, *x.shape[axis + 1 :])


def _spread(scale: jax.Array, like: jax.Array) -> jax.Array:
    """Each group's scale, repeated for its values."""
    axis = axis_of(like)
    return lax.slice_in_dim(scale.repeat(GROUP, axis), 0, like.shape[axis], axis=axis)


def _ratio(mean: jax.Array, root: jax.Array) -> jax.Array:
    return mean / jnp.where(root == 0, 1, root)


def _rung(octaves: jax.Array) -> jax.Array:
    """Codes 1 to 255 are 254 rungs apart, and placing the top may use up one of them."""
    return octaves.astype(jnp.int32) * (_OCTAVE // 253)
