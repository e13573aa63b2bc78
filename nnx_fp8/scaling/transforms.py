"""Helpers that keep a custom gradient right under vmap, shard_map, meshes and nested autodiff.

JAX derives these cases for its own operations, but a `custom_vjp` must handle them by hand. The ops
and the back ends use these helpers to merge amaxes by max, and to refuse what cannot work.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from nnx_fp8.errors import UserError, warn_once
from nnx_fp8.scaling import max_dtype


def observation(amax: jax.Array, history: jax.Array) -> jax.Array:
    """Returns `amax` as the cotangent of a tracked history, with that history's shape and dtype.

    It first takes the maximum over each `vmap` and `shard_map` axis along which the history is
    shared, since JAX would sum over those.
    """
    plain = max_dtype.unwrap(history)
    amax = max_over_vmap(amax.reshape(plain.shape[:-1]), plain)
    # With check_vma=False nothing is known to vary, and this covers every manual axis.
    shared = [a for a in jax.sharding.get_abstract_mesh().manual_axes if a not in _varying(plain)]
    if shared:
        # `pmax` refuses an amax that varies over only some of these.
        amax = lax.pmax(vary_alike(amax, *map(lax.axis_index, shared)), tuple(shared))
    return max_dtype.wrap(jnp.broadcast_to(amax[..., None], plain.shape), history.dtype)


@custom_vmap
def max_over_vmap(amax: jax.Array, history: jax.Array) -> jax.Array:
    """Returns the maximum of `amax` over each enclosing `vmap` that does not map `history`."""
    return amax


@max_over_vmap.def_vmap
def _(size: int, batched: list[bool], amax: jax.Array, history: jax.Array) -> tuple[Any, bool]:
    """Takes the maximum over the batch for a shared history. A batched one keeps each amax."""
    amax_batched, history_batched = batched
    if amax_batched and not history_batched:
        amax = amax.max(axis=0, initial=0)
    return max_over_vmap(amax, history), amax_batched and history_batched


def refuse_unchecked_shard_map(histories: Sequence[jax.Array | None]) -> None:
    """Raises `UserError` if a history was tracked outside a `shard_map(check_vma=False)` around us.

    That `shard_map`'s transpose would psum the amaxes, and under jit fail later, with no hint why.
    """
    history: Any = next(filter(max_dtype.is_tracked, histories), None)
    if history is None:
        return
    manual_axes = jax.sharding.get_abstract_mesh().manual_axes
    entered = [axis for axis in manual_axes if axis not in history.dtype.manual_axes]
    if entered and not _varying(lax.axis_index(entered[0])):
        raise UserError(
            "Delayed scaling cannot record from a gradient taken outside "
            "shard_map(check_vma=False), which would sum the amaxes. Take the gradient inside, "
            "or use check_vma=True, or another recipe."
        )


def refuse_new_transforms() -> None:
    """Raises `UserError` if JAX's experimental `jax_remat3` or `jax_scan3` is on.

    We cannot look into that `checkpoint`, and that `scan` gives zero gradients.
    """
    for option in ("jax_remat3", "jax_scan3"):
        if getattr(jax.config, option):
            raise UserError(
                f"nnx-fp8 does not work under JAX's experimental {option}. Unset "
                f"{option.upper()}, or call jax.config.update({option!r}, False)."
            )


def vary_alike(arrays: Any, *others: Any) -> Any:
    """Returns `arrays`, marked as varying over each `shard_map` axis that any argument does.

    A custom gradient must do this by hand. The `pcast` transposes to the psum that a replicated
    operand's gradient needs. Outside a `shard_map` it changes nothing.
    """
    axes = frozenset().union(*map(_varying, jax.tree.leaves((arrays, others))))

    def vary(x: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - _varying(x)))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(vary, arrays)


def sharded_like(reference: Callable, function: Callable, *args: Any) -> Any:
    """Calls `function(*args)`, with the result sharded as that of `reference(*args)` would be.

    On an explicit mesh every reshape, pad and backward dot would need a sharding of its own.
    Here the compiler chooses those, and each gradient comes out sharded as its primal is.
    """
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(args)]
    mesh = next((m for m in meshes if m.explicit_axes), None)
    if mesh is None:
        return function(*args)
    with jax.sharding.use_abstract_mesh(mesh):
        spec = jax.tree.map(lambda x: x.sharding.spec, jax.eval_shape(reference, *args))
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=spec)(*args)


def watched(x: Any, warning: str | None) -> Any:
    """Returns `x`, set to give the `warning`, if there is one, when it is differentiated."""
    return _watched(warning, x) if warning and isinstance(x, jax.core.Tracer) else x


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _watched(warning: str, x: jax.Array) -> jax.Array:
    """Returns `x`. Its derivative rule gives the `warning`."""
    return x


@_watched.defjvp
def _(warning: str, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """Gives the warning, and passes the tangent through."""
    warn_once(warning)
    return primals[0], tangents[0]


def first_order_only(x: jax.Array, sources: Any = None) -> jax.Array:
    """Returns `x`, but raises `UserError` if it or its `sources` are ever differentiated.

    It guards the inside of a custom gradient, whose own derivative would be silently wrong.
    """
    return _guard.bind(x, *jax.tree.leaves(sources))


def _refuse_derivative(*_: Any) -> NoReturn:
    """Raises `UserError`. It is the derivative rule of `first_order_only`."""
    raise UserError(
        "An FP8 layer has no second derivative here, since a jit, scan, cond or checkpoint hides "
        "from it that there are two. Move that outside both derivatives, or convert the layers "
        "inside it with recipe=None. fp8.diagnose takes no second derivative."
    )


def identity_primitive(name: str, platform: str | None = None) -> Primitive:
    """Returns a new JAX primitive that passes its first operand through, as a marker or a guard.

    It can be batched, and lowered for `platform` or for all. It has no derivative rule.
    """
    primitive = Primitive(name)
    primitive.def_impl(lambda x, *_: x)
    primitive.def_abstract_eval(lambda x, *_: x)
    batching.fancy_primitive_batchers[primitive] = lambda _, xs, at: (primitive.bind(*xs), at[0])
    mlir.register_lowering(primitive, lambda _, x, *others: [x], platform=platform)
    return primitive


# The guard is a primitive, since jax 0.10 drops a `custom_jvp` rule when it differentiates a `jit`.
_guard = identity_primitive("fp8_first_order_only")
ad.primitive_jvps[_guard] = _refuse_derivative


def _varying(x: Any) -> frozenset:
    """Returns the names of the `shard_map` axes that `x` varies over."""
    return jax.typeof(x).mat.varying
