"""AdamW with one byte for each moment, after FlashOptim (arXiv 2602.23349).

Each group of 32 values shares its scales. The groups lie along one axis of the parameter, so the
state is sharded as the parameter is, and a rarely used embedding row has scales of its own.
`codes.py` encodes the moments, and `remainder.py` is the last step of the chain.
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
    """Returns an AdamW optimizer that stores its two moments in 8 bits each.

    It replaces `optax.adamw`, with the same defaults, and keeps 2.3 bytes of state for each value
    in place of 8. Arrays of fewer than 4,096 values keep float32 moments. It works on any model,
    with FP8 or without, but refuses float16 and complex parameters.

    A bfloat16 parameter takes one more byte, its remainder, for what bfloat16 cannot hold. Together
    they have about 16 significant bits, so small updates add up. The updates are then exact steps
    from one bfloat16 value to another, so this must come last in a chain: clip before it, and give
    it the schedule.

    Args:
        learning_rate: A number, or an Optax schedule.
        b1: The decay rate of the gradients' running mean.
        b2: The decay rate of the gradients' running mean square.
        eps: Added to the root of the mean square before dividing by it.
        weight_decay: The strength of the decoupled weight decay, which is multiplied by the
            learning rate.
        mask: Which parameters decay: a tree of booleans like the parameters, or a function that
            makes one from them. By default all do.

    Returns:
        An `optax.GradientTransformation`, whose `update` needs the parameters.

    Raises:
        UserError: If `learning_rate`, `b1` or `b2` is a bfloat16 array, in which 0.999 is 1.

    Examples:
        >>> import optax
        >>> layer = nnx.Linear(64, 64, use_bias=False, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        >>> adamw = fp8.optim.adamw(3e-4, weight_decay=0.1)
        >>> chain = optax.chain(optax.clip_by_global_norm(1.0), adamw)
        >>> optimizer = nnx.Optimizer(layer, chain, wrt=nnx.Param)
        >>> state_bytes = sum(x.nbytes for x in jax.tree.leaves(optimizer.opt_state))
        >>> round(state_bytes / layer.kernel.size, 1)  # the moments, and the remainder
        3.3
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
    """The state of 8-bit Adam: the step count, and a parameter-like tree for each field of `Codes`.

    A small parameter has float32 moments in `mu` and `nu`, and None in the other fields.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: Any
    mu_scale: Any
    nu: Any
    nu_scale: Any
    nu_octaves: Any


def scale_by_adam(b1: float, b2: float, eps: float) -> optax.GradientTransformation:
    """Returns the equivalent of `optax.scale_by_adam`, with its moments stored in 8 bits.

    The update is float32, and is computed from the new moments before they are rounded.
    """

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
    """Returns one parameter's initial moments, in the order of the fields of `Codes`."""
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
    """Takes one Adam step for one parameter, and returns the update followed by the new moments.

    `scalars` is `(b1, b2, eps, count)`, and `moments` are the fields of `Codes`.
    """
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
    # Compute the new moments twice: once for their scales, and again to encode them. The barrier
    # keeps XLA from merging the two, and so from storing the moments in float32 in between.
    old, scales = lax.optimization_barrier((old, codes.scales_for(mean, root, old)))
    step, mean, root = from_codes(old)
    return step, *codes.encode(mean, root, scales, dither(count))


def migrate(optimizer: nnx.Optimizer) -> None:
    """Re-encodes, in place, 8-bit moments that were restored from a checkpoint in the first format.

    That older format has no `nu_octaves`. See `codes.from_first_format`.
    """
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
    """Returns the sharding for a parameter's scales, of this `shape`, or None if it is not sharded.

    That is the parameter's own sharding, on those axes that the devices still divide evenly.
    """
    traced = isinstance(param, jax.core.Tracer)
    sharding = jax.typeof(param).sharding if traced else getattr(param, "sharding", None)
    if not isinstance(sharding, jax.NamedSharding) or not any(sharding.spec):
        return None

    def parts(names: Any) -> int:
        return math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(names))

    pairs = zip(sharding.spec, shape, strict=False)
    return sharding.update(spec=jax.P(*(None if n % parts(names) else names for names, n in pairs)))
