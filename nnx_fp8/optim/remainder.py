"""Keeps the part of each weight that bfloat16 cannot hold in one byte, so small updates add up.

That byte is the weight's remainder, and is optimizer state: the model computes with the bfloat16
part alone. `adamw` and the trainer's other optimizers end with `keep_remainders`, and export joins
the two parts again.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import lax

from nnx_fp8.errors import UserError
from nnx_fp8.numerics.formats import from_bits, to_bits
from nnx_fp8.optim.arrays import dither, map_to_trees

# The code of half a unit in a bfloat16's last place, which is the most that rounding takes off.
_HALF_UNIT = 127


class RemainderState(NamedTuple):
    """The state of `keep_remainders`: the step count, and a tree of the parameters' remainders."""

    count: jax.Array  # type: ignore[assignment]
    remainder: Any
    """int8 for each bfloat16 parameter, or None. Checkpoints name their arrays after this field."""


def keep_remainders() -> optax.GradientTransformation:
    """Returns an Optax transformation that keeps what bfloat16 parameters would lose of an update.

    It adds each update to the parameter and its remainder, emits the exact step to the nearest
    bfloat16 value, and keeps the rest as the new remainder. So it must come last in a chain.
    Updates to wider parameters pass through, and float16 parameters are refused.
    """

    def init_one(param: jax.Array) -> jax.Array | None:
        if param.dtype == jnp.float16:
            raise UserError("float16 parameters would lose small updates. Use float32 or bfloat16.")
        narrow = param.dtype == jnp.bfloat16
        return jnp.zeros_like(param, jnp.int8) if narrow else None

    def init(params: Any) -> RemainderState:
        return RemainderState(jnp.zeros((), jnp.int32), jax.tree.map(init_one, params))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, RemainderState]:
        if params is None:
            raise UserError("This optimizer needs the parameters: update(grads, state, params).")

        def one(step: jax.Array, param: jax.Array, remainder: jax.Array) -> tuple:
            if param.dtype != jnp.bfloat16:
                return step, remainder
            rounded, remainder = split(
                join(param, remainder) + step.astype(jnp.float32), dither(state.count)
            )
            return rounded - param.astype(jnp.float32), remainder

        steps, remainders = map_to_trees(one, 2, updates, params, state.remainder)
        return steps, RemainderState(state.count + 1, remainders)

    return optax.GradientTransformation(init, update)


def is_narrow(param: jax.Array) -> bool:
    """Returns whether a parameter is a 16-bit float: bfloat16 or float16."""
    return jnp.result_type(param) in (jnp.bfloat16, jnp.float16)


def keep_narrow_remainders() -> optax.GradientTransformation:
    """Returns a `keep_remainders` that has no state, unless a parameter is a 16-bit float."""
    inner = keep_remainders()

    def init(params: Any) -> dict[str, Any]:
        narrow = any(map(is_narrow, jax.tree.leaves(params)))
        return {"kept_remainders": inner.init(params)} if narrow else {}

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, dict[str, Any]]:
        if not state:
            return updates, state
        updates, kept = inner.update(updates, state["kept_remainders"], params)
        return updates, {"kept_remainders": kept}

    return optax.GradientTransformation(init, update)


def split(weight: jax.Array, offset: jax.Array | float = 0.5) -> tuple[jax.Array, jax.Array]:
    """Splits float32 weights into the nearest bfloat16 values, in float32, and int8 remainders.

    A remainder is rounded down after `offset` is added, so the default rounds it to nearest.
    """
    # XLA may skip a cast to bfloat16 that is followed by a cast back, but not `reduce_precision`.
    rounded = lax.reduce_precision(weight, exponent_bits=8, mantissa_bits=7)
    codes = jnp.floor((weight - rounded) / _code_size(rounded) + offset)
    return rounded, jnp.clip(codes, -_HALF_UNIT, _HALF_UNIT).astype(jnp.int8)


def join(param: jax.Array, remainder: jax.Array) -> jax.Array:
    """Undoes `split`: returns float32 weights, to about 16 significant bits, from both parts."""
    rounded = param.astype(jnp.float32)
    return rounded + remainder.astype(jnp.float32) * _code_size(rounded)


def _code_size(rounded: jax.Array) -> jax.Array:
    """Returns the unit of each weight's remainder: 1/254 of bfloat16's spacing at that weight."""
    # The lower limit keeps the result from being flushed to zero.
    binade = jnp.maximum(from_bits(to_bits(rounded) & (0xFF << 23)), 2.0**-100)
    return binade * (2.0**-8 / _HALF_UNIT)


def remainders_in(optimizer: nnx.Optimizer) -> Iterator[tuple[tuple, nnx.Variable]]:
    """Yields `(path, variable)` for each remainder in an optimizer, with its parameter's path."""
    for path, variable in nnx.to_flat_state(nnx.state(optimizer, graph=True)):
        if "remainder" in path and getattr(variable.get_value(), "dtype", None) == jnp.int8:
            yield path[path.index("remainder") + 1 :], variable
