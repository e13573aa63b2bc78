"""AdamW with one byte for each moment, after FlashOptim (arXiv 2602.23349).

Each run of 32 values shares its scales. The runs lie along one axis of the parameter, so the
state is sharded as the parameter is, and a rarely used embedding row has scales of its own.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import lax

from nnx_fp8.errors import UserError
from nnx_fp8.optim import codes
from nnx_fp8.optim.arrays import dither, map_to_trees
from nnx_fp8.optim.codes import Codes
from nnx_fp8.optim.remainder import keep_remainders
from nnx_fp8.scaling.transforms import sharded_like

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
    """`optax.adamw`, with its arguments and defaults, and 2.3 bytes of state in place of 8.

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
    """A tree for each field of `Codes`.

    A small parameter has float32 moments in `mu` and `nu`, and None in the other fields.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: Any
    mu_scale: Any
    nu: Any
    nu_scale: Any
    nu_octaves: Any


def scale_by_adam(b1: float, b2: float, eps: float) -> optax.GradientTransformation:
    """As optax's. The step is float32, and comes from the new moments before they are rounded."""

    def init(params: Any) -> CompactAdamState:
        return CompactAdamState(jnp.zeros((), jnp.int32), *map_to_trees(_zeros, 5, params))

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, CompactAdamState]:
        count = state.count + 1

        def one(*arrays: jax.Array) -> tuple[jax.Array, ...]:
            return sharded_like(lambda _, *same: same, _update, (b1, b2, eps, count), *arrays)

        steps, *moments = map_to_trees(one, 6, grads, *state[1:])
        return steps, CompactAdamState(count, *moments)

    return optax.GradientTransformation(init, update)


def _zeros(param: jax.Array) -> tuple[jax.Array | None, ...]:
    if jnp.iscomplexobj(param):
        raise UserError("This optimizer takes no complex parameters. Use optax.adamw for them.")
    if param.size < SMALLEST:
        mu, nu = (jnp.zeros_like(param, jnp.float32) for _ in range(2))
        return mu, None, nu, None, None
    axis, shape = codes.axis_of(param), list(param.shape)
    shape[axis] = -(-shape[axis] // codes.GROUP)
    mu, nu = (jnp.zeros_like(param, dtype) for dtype in (jnp.int8, jnp.uint8))
    mu_scale, nu_scale, octaves = (
        jnp.zeros(shape, dtype, device=_layout(param, shape))
        for dtype in (jnp.float32, jnp.float32, jnp.int8)
    )
    return mu, mu_scale, nu, nu_scale, octaves


def _update(scalars: tuple, grad: jax.Array, *moments: jax.Array) -> tuple[jax.Array, ...]:
    b1, b2, eps, count = scalars

    def advance(grad: jax.Array, mu: jax.Array, nu: jax.Array) -> tuple[jax.Array, ...]:
        grad = grad.astype(jnp.float32)
        mu, nu = b1 * mu + (1 - b1) * grad, b2 * nu + (1 - b2) * grad**2
        steps = count.astype(jnp.float32)
        return mu / (1 - b1**steps) / (jnp.sqrt(nu / (1 - b2**steps)) + eps), mu, nu

    if grad.size < SMALLEST:
        step, mu, nu = advance(grad, moments[0], moments[2])
        return step, mu, moments[1], nu, *moments[3:]

    def from_codes(old: Codes) -> tuple[jax.Array, ...]:
        mean, root = codes.decode(old)
        step, mean, square = advance(grad, mean, root**2)
        return step, mean, jnp.sqrt(square)

    old = Codes(*moments)
    _, mean, root = from_codes(old)
    # It is cheaper to compute the moments twice than to store them in float32 in between.
    old, scales = lax.optimization_barrier((old, codes.scales_for(mean, root, old)))
    step, mean, root = from_codes(old)
    return step, *codes.encode(mean, root, scales, dither(count))


def migrate(optimizer: nnx.Optimizer) -> None:
    """Recodes the moments of an optimizer that was just filled from the first stored format."""
    recode = functools.partial(sharded_like, lambda same: same, codes.from_first_format)
    nodes = jax.tree.leaves(optimizer.opt_state, lambda x: isinstance(x, CompactAdamState))
    for state in (node for node in nodes if isinstance(node, CompactAdamState)):
        fields = (jax.tree.leaves(x, lambda x: isinstance(x, nnx.Variable)) for x in state[1:])
        for variables in zip(*fields, strict=True):
            old = Codes(*(variable.get_value() for variable in variables))
            if old.mu.size >= SMALLEST:
                layout = Codes(*(array.sharding for array in old))  # type: ignore[arg-type]
                new = jax.jit(recode, out_shardings=layout)(old)
                for variable, array in zip(variables, new, strict=True):
                    variable.set_value(array)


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
