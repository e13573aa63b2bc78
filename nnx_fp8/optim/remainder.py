"""The part of each weight that bfloat16 cannot hold, kept in one byte so that no update is lost."""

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
    count: jax.Array  # type: ignore[assignment]
    remainder: Any
    """int8 for each bfloat16 parameter, or None. Checkpoints name their arrays after this field."""


def keep_remainders() -> optax.GradientTransformation:
    """The last step of a chain. It turns updates into steps from one bfloat16 value to another."""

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
    return jnp.result_type(param) in (jnp.bfloat16, jnp.float16)


def keep_narrow_remainders() -> optax.GradientTransformation:
    """`keep_remainders` if any parameter is narrower than float32. Else it has no state at all."""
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
    """float32 weights as the nearest bfloat16 values, still in float32, and their remainders."""
    # XLA may skip a cast to bfloat16 that is followed by a cast back, but never this.
    rounded = lax.reduce_precision(weight, exponent_bits=8, mantissa_bits=7)
    codes = jnp.floor((weight - rounded) / _code_size(rounded) + offset)
    return rounded, jnp.clip(codes, -_HALF_UNIT, _HALF_UNIT).astype(jnp.int8)


def join(param: jax.Array, remainder: jax.Array) -> jax.Array:
    """The float32 weights that `split` was given, to about 16 significant bits."""
    rounded = param.astype(jnp.float32)
    return rounded + remainder.astype(jnp.float32) * _code_size(rounded)


def _code_size(rounded: jax.Array) -> jax.Array:
    # The floor keeps the size from being flushed to zero.
    binade = jnp.maximum(from_bits(to_bits(rounded) & (0xFF << 23)), 2.0**-100)
    return binade * (2.0**-8 / _HALF_UNIT)


def remainders_in(optimizer: nnx.Optimizer) -> Iterator[tuple[tuple, nnx.Variable]]:
    """The Variables that hold remainders, each with the path of its parameter in the model."""
    for path, variable in nnx.to_flat_state(nnx.state(optimizer, graph=True)):
        if "remainder" in path and getattr(variable.get_value(), "dtype", None) == jnp.int8:
            yield path[path.index("remainder") + 1 :], variable
