"""A dtype that holds float32 values, but whose cotangents merge by max instead of by sum.

An amax leaves the backward pass as the cotangent of its history. When a layer is used twice,
autodiff adds the two cotangents, by the `add` rule of their dtype. Here that rule is max. A history
in this dtype is called *tracked*, and `meta.py` makes it so inside the differentiated function.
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
    """The rules that JAX asks of an extended dtype: its storage, its zero and its addition."""

    allow_conversion = True

    @staticmethod
    def physical_element_aval(dtype: "MaxDtype") -> core.ShapedArray:
        # An element is stored with shape (1,), since JAX's sharding assumes a hidden axis.
        return core.ShapedArray((1,), np.dtype(np.float32))

    @staticmethod
    def tangent_dtype(dtype: "MaxDtype") -> "MaxDtype":
        return dtype

    @staticmethod
    def add(dtype: "MaxDtype", x: jax.Array, y: jax.Array) -> jax.Array:
        """Merges two cotangents, by their maximum."""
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
    """The dtype of a tracked amax history: float32 values whose cotangents merge by max.

    Its fields tell a layer about the gradient around it, since a dtype survives every transform.
    """

    rule: Rule = "safe"  # how casts use their records; see `Record` in records.py
    manual_axes: tuple[str, ...] = ()  # the axes of a shard_map that the gradient is taken in

    name = "fp8_amax"
    type = max_merging
    _rules = _Rules

    def __repr__(self) -> str:
        return self.name


def wrap(x: Any, dtype: Any) -> jax.Array:
    """Converts a float32 array to the `MaxDtype` `dtype`, with the same shape and values."""
    return lax.convert_element_type(x[..., None], dtype)


def unwrap(x: jax.Array) -> jax.Array:
    """Converts an array to float32, from a `MaxDtype` or any other dtype, with the same shape."""
    plain = lax.convert_element_type(x, jnp.float32)
    return plain[..., 0] if is_tracked(x) else plain


def split(x: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Returns `x[:count], x[count:]`, in a way that can be differentiated for a tracked array too.

    JAX's own gradient of a slice pads the cotangent, and a `MaxDtype` array cannot be padded.
    """
    return _split_tracked(x, count) if is_tracked(x) else (x[:count], x[count:])


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _split_tracked(x: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Splits a tracked array at `count`. Its gradient joins the two cotangents, with no sum."""
    return wrap(unwrap(x)[:count], x.dtype), wrap(unwrap(x)[count:], x.dtype)


_split_tracked.defvjp(
    lambda x, count: (_split_tracked.fun(x, count), None),
    lambda count, _, parts: (wrap(jnp.concatenate(list(map(unwrap, parts))), parts[0].dtype),),
)


def is_tracked(x: Any) -> bool:
    """Whether `x` has a `MaxDtype`, as a history has inside `fp8.grad` or after `fp8.track`."""
    return isinstance(getattr(x, "dtype", None), MaxDtype)


def rule_of(x: Any) -> Rule:
    """Returns the rule in a tracked history's dtype, and "safe" for anything else."""
    return x.dtype.rule if is_tracked(x) else "safe"


def _register_eager_add() -> None:
    """Teaches JAX to merge our cotangents outside jit.

    There it picks an adder by Python type, and has none for arrays of extended dtypes.
    """
    previous = ad_util.raw_jaxval_adders.get(earray.EArray)

    def add(x: Any, y: Any) -> jax.Array:
        if is_tracked(x):
            return _Rules.add(x.dtype, x, y)
        if previous is None:
            raise KeyError(earray.EArray)  # Other extended dtypes fail as they would without us.
        return previous(x, y)

    ad_util.raw_jaxval_adders[earray.EArray] = add


def _register_shards() -> None:
    """Gives tracked arrays `addressable_shards`, so that they work under `jax.debug_nans`.

    That option reads the shards of each result, which JAX's extended arrays refuse.
    """
    previous: Any = earray.EArray.addressable_shards

    def shards(x: Any) -> Any:
        return x._data.addressable_shards if is_tracked(x) else previous.fget(x)

    earray.EArray.addressable_shards = property(shards)  # type: ignore[assignment, method-assign]


_register_eager_add()
_register_shards()
