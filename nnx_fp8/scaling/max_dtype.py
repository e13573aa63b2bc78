"""A float32 in disguise whose cotangents merge by max instead of by sum.

An amax leaves the backward pass as the cotangent of its meta. When a layer is used twice,
autodiff adds the two cotangents, by the `add` rule of their dtype. Here that rule is max.
JAX has no public way to define such a dtype, so this file uses its internals.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src import ad_util, core, dtypes, earray
from jax._src.interpreters import pxla

Rule = Literal["safe", "classic", "checked", "fixed"]


class max_merging(dtypes.extended):
    """The scalar type of `MaxDtype`."""


class _Rules:
    """What JAX asks of an extended dtype."""

    allow_conversion = True

    @staticmethod
    def physical_element_aval(dtype: "MaxDtype") -> core.ShapedArray:
        # Not a scalar: JAX's sharding of extended dtypes assumes at least one hidden axis.
        return core.ShapedArray((1,), np.dtype(np.float32))

    @staticmethod
    def tangent_dtype(dtype: "MaxDtype") -> "MaxDtype":
        return dtype

    @staticmethod
    def add(dtype: "MaxDtype", x: jax.Array, y: jax.Array) -> jax.Array:
        return wrap(lax.max(unwrap(x), unwrap(y)), dtype)

    @staticmethod
    def zero(dtype: "MaxDtype") -> jax.Array:
        # An amax is never negative, so 0 is max's identity. It means "not observed".
        return wrap(np.zeros((), np.float32), dtype)

    @staticmethod
    def full(shape: tuple[int, ...], value: Any, dtype: "MaxDtype") -> jax.Array:
        return wrap(lax.full(shape, value, np.float32), dtype)

    @staticmethod
    def global_sharded_result_handler(aval: Any, sharding: Any, committed: bool) -> Callable:
        make_handler = pxla.global_result_handlers[core.ShapedArray]
        handler = make_handler(core.physical_aval(aval), sharding, committed)
        return handler.wrap(lambda data: earray.EArray(aval, data))


@dataclasses.dataclass(frozen=True)
class MaxDtype(dtypes.ExtendedDType):
    """What a layer must know of the gradient around it. A dtype survives every transform."""

    rule: Rule = "safe"  # by which casts use their records; see records.py
    manual_axes: tuple[str, ...] = ()  # of the shard_map, if any, that the gradient is taken in

    name = "fp8_amax"
    type = max_merging
    _rules = _Rules

    def __repr__(self) -> str:
        return self.name


def wrap(x: Any, dtype: Any) -> jax.Array:
    return lax.convert_element_type(x[..., None], dtype)


def unwrap(x: jax.Array) -> jax.Array:
    """float32, from our dtype or any other."""
    plain = lax.convert_element_type(x, jnp.float32)
    return plain[..., 0] if is_tracked(x) else plain


def split(x: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """`x[:count], x[count:]`. JAX's own gradient of a slice pads it, which our dtype cannot be."""
    return _split_tracked(x, count) if is_tracked(x) else (x[:count], x[count:])


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _split_tracked(x: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    return wrap(unwrap(x)[:count], x.dtype), wrap(unwrap(x)[count:], x.dtype)


_split_tracked.defvjp(
    lambda x, count: (_split_tracked.fun(x, count), None),
    lambda count, _, parts: (wrap(jnp.concatenate(list(map(unwrap, parts))), parts[0].dtype),),
)


def is_tracked(x: Any) -> bool:
    return isinstance(getattr(x, "dtype", None), MaxDtype)


def rule_of(x: Any) -> Rule:
    return x.dtype.rule if is_tracked(x) else "safe"


def _register_eager_add() -> None:
    """Outside jit, JAX picks an adder by Python type, and has none for extended dtypes."""
    previous = ad_util.raw_jaxval_adders.get(earray.EArray)

    def add(x: Any, y: Any) -> jax.Array:
        if is_tracked(x):
            return _Rules.add(x.dtype, x, y)
        if previous is None:
            raise KeyError(earray.EArray)  # what other libraries' dtypes get without us
        return previous(x, y)

    ad_util.raw_jaxval_adders[earray.EArray] = add


def _register_shards() -> None:
    """`jax.debug_nans` reads the shards of each result, which JAX's extended arrays refuse."""
    previous: Any = earray.EArray.addressable_shards

    def shards(x: Any) -> Any:
        return x._data.addressable_shards if is_tracked(x) else previous.fget(x)

    earray.EArray.addressable_shards = property(shards)  # type: ignore[assignment, method-assign]


_register_eager_add()
_register_shards()
