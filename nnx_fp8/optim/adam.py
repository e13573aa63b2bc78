"""AdamW with one byte for each moment, after FlashOptim (arXiv 2602.23349).

Each run of 32 values shares a float32 scale. The runs lie along one axis of the parameter, so the
state is sharded as the parameter is, and a rarely used embedding row has scales of its own.

A code is the value over its scale to the power 2/3, which gives small values finer steps. Both
moments need the same power, or a small mean could be divided by a far smaller root.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from nnx_fp8.errors import UserError
from nnx_fp8.optim.arrays import dither, map_to_trees, nothing_like
from nnx_fp8.optim.remainder import keep_remainders

GROUP = 32
# Smaller arrays, such as biases and norms, keep float32 moments. They take next to no memory.
SMALLEST = 4096


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    weight_decay: float = 1e-4,
    mask: Any | Callable[[Any], Any] | None = None,
) -> optax.GradientTransformation:
    """`optax.adamw`, with its arguments and defaults, and 2.25 bytes of state in place of 8.

    A bfloat16 parameter takes one more byte, for the remainder that its dtype cannot hold, so that
    small updates add up. For that this must come last in a chain: clip before it, and give it
    the schedule.

    >>> layer = nnx.Linear(128, 128, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    >>> chain = optax.chain(optax.clip_by_global_norm(1.0), adamw(3e-4, weight_decay=0.1))
    >>> optimizer = nnx.Optimizer(layer, chain, wrt=nnx.Param)
    """
    if any(getattr(x, "dtype", None) == jnp.bfloat16 for x in (b1, b2, learning_rate)):
        raise UserError(
            "A hyperparameter is bfloat16, in which 0.999 is 1. Give optax.inject_hyperparams "
            "hyperparam_dtype=jnp.float32."
        )
    return optax.chain(
        scale_by_adam(b1, b2, eps),
        optax.add_decayed_weights(weight_decay, mask),
        optax.scale_by_learning_rate(learning_rate),
        keep_remainders(),
    )


class CompactAdamState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    mu: Any
    """int8 codes of the mean."""
    mu_scale: Any
    nu: Any
    """uint8 codes of the root of the mean square."""
    nu_scale: Any


def scale_by_adam(b1: float, b2: float, eps: float) -> optax.GradientTransformation:
    """As optax's. The step is float32, and comes from the new moments before they are rounded."""

    def init(params: Any) -> CompactAdamState:
        return CompactAdamState(jnp.zeros((), jnp.int32), *map_to_trees(_zeros, 4, params))

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, CompactAdamState]:
        count = state.count + 1
        one = functools.partial(_sharded_alike, (b1, b2, eps, count))
        steps, *moments = map_to_trees(one, 5, grads, *state[1:])
        return steps, CompactAdamState(count, *moments)

    return optax.GradientTransformation(init, update)


def _zeros(param: jax.Array) -> tuple[jax.Array, ...]:
    if jnp.iscomplexobj(param):
        raise UserError("This optimizer takes no complex parameters. Use optax.adamw for them.")
    if param.size < SMALLEST:
        mu, nu = (jnp.zeros_like(param, jnp.float32) for _ in range(2))
        return mu, nothing_like(param), nu, nothing_like(param)
    axis, shape = _axis(param), list(param.shape)
    shape[axis] = -(-shape[axis] // GROUP)
    mu_scale, nu_scale = (jnp.zeros(shape, jnp.float32, device=_layout(param, shape)) for _ in "mn")
    return jnp.zeros_like(param, jnp.int8), mu_scale, jnp.zeros_like(param, jnp.uint8), nu_scale


def _update(scalars: tuple, grad: jax.Array, *moments: jax.Array) -> tuple[jax.Array, ...]:
    b1, b2, eps, count = scalars

    def advance(grad: jax.Array, mu: jax.Array, nu: jax.Array) -> tuple[jax.Array, ...]:
        grad = grad.astype(jnp.float32)
        mu, nu = b1 * mu + (1 - b1) * grad, b2 * nu + (1 - b2) * grad**2
        steps = count.astype(jnp.float32)
        return mu / (1 - b1**steps) / (jnp.sqrt(nu / (1 - b2**steps)) + eps), mu, nu

    if grad.size < SMALLEST:
        step, mu, nu = advance(grad, moments[0], moments[2])
        return step, mu, moments[1], nu, moments[3]

    axis = _axis(grad)

    def from_codes(grad: jax.Array, *moments: jax.Array) -> tuple[jax.Array, ...]:
        grad, mu, nu = (_grouped(x, axis).astype(jnp.float32) for x in (grad, *moments[::2]))
        mu_scale, nu_scale = (jnp.expand_dims(scale, axis + 1) for scale in moments[1::2])
        step, mu, nu = advance(grad, _decode(mu / 127, mu_scale), _decode(nu / 255, nu_scale) ** 2)
        return step, mu, jnp.sqrt(nu)

    _, mu, root = from_codes(grad, *moments)
    scales = [jnp.max(abs(x), axis + 1) for x in (mu, root)]
    # It is cheaper to compute the moments twice than to store them in float32 in between.
    moments, scales = lax.optimization_barrier((moments, scales))
    step, mu, root = from_codes(grad, *moments)
    mu_scale, nu_scale = (jnp.expand_dims(scale, axis + 1) for scale in scales)
    mu_code = jnp.clip(jnp.floor(127 * _encode(mu, mu_scale) + dither(count)), -127, 127)
    # A mean square that became zero would leave the next step divided by eps alone.
    nu_code = jnp.clip(jnp.floor(255 * _encode(root, nu_scale) + dither(count)), root > 0, 255)
    step, mu_code, nu_code = (
        lax.slice_in_dim(lax.collapse(x, axis, axis + 2), 0, grad.shape[axis], axis=axis)
        for x in (step, mu_code.astype(jnp.int8), nu_code.astype(jnp.uint8))
    )
    return step, mu_code, scales[0], nu_code, scales[1]


def _encode(x: jax.Array, scale: jax.Array) -> jax.Array:
    return jnp.sign(x) * jnp.cbrt(x / jnp.where(scale == 0, 1, scale)) ** 2


def _decode(code: jax.Array, scale: jax.Array) -> jax.Array:
    return code * jnp.sqrt(abs(code)) * scale


def _axis(x: jax.Array) -> int:
    """The axis that the groups lie along: the last, unless it is too short to fill one."""
    return x.ndim - 1 if x.shape[-1] >= GROUP else x.shape.index(max(x.shape))


def _grouped(x: jax.Array, axis: int) -> jax.Array:
    x = jnp.pad(x, [(0, -size % GROUP * (i == axis)) for i, size in enumerate(x.shape)])
    return x.reshape(*x.shape[:axis], -1, GROUP, *x.shape[axis + 1 :])


def _layout(param: jax.Array, shape: list[int]) -> jax.NamedSharding | None:
    """The parameter's sharding, on those axes of its scales that it still divides."""
    traced = isinstance(param, jax.core.Tracer)
    sharding = jax.typeof(param).sharding if traced else getattr(param, "sharding", None)
    if not isinstance(sharding, jax.NamedSharding) or not any(sharding.spec):
        return None

    def parts(names: Any) -> int:
        return math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(names))

    pairs = zip(sharding.spec, shape, strict=False)
    return sharding.update(spec=jax.P(*(None if n % parts(names) else names for names, n in pairs)))


def _sharded_alike(scalars: tuple, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    """`_update`. On an explicit mesh the compiler lays out the groups, but not the results."""
    mesh = jax.typeof(arrays[0]).sharding.mesh
    if not mesh.explicit_axes:
        return _update(scalars, *arrays)
    specs = tuple(jax.typeof(x).sharding.spec for x in arrays)
    with jax.sharding.use_abstract_mesh(mesh):
        update = jax.sharding.auto_axes(_update, axes=mesh.explicit_axes, out_sharding=specs)
        return update(scalars, *arrays)
