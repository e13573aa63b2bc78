"""What keeps a custom gradient right under vmap, shard_map, explicit meshes and nested autodiff."""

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
    """`amax` as the cotangent of a tracked history, merged over everything that shares it."""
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
    """`amax`, merged over each `vmap` whose calls share `history`."""
    return amax


@max_over_vmap.def_vmap
def _(size: int, batched: list[bool], amax: jax.Array, history: jax.Array) -> tuple[Any, bool]:
    """JAX would sum over the batch for a shared history. A batched history keeps its own."""
    amax_batched, history_batched = batched
    if amax_batched and not history_batched:
        amax = amax.max(axis=0, initial=0)
    return max_over_vmap(amax, history), amax_batched and history_batched


def refuse_unchecked_shard_map(histories: Sequence[jax.Array | None]) -> None:
    """Its transpose would psum the amaxes, and under jit fail only later, with no hint why."""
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
    """We cannot look into JAX's next `checkpoint`, and its next `scan` gives zero gradients."""
    for option in ("jax_remat3", "jax_scan3"):
        if getattr(jax.config, option):
            raise UserError(
                f"nnx-fp8 does not work under JAX's experimental {option}. Unset "
                f"{option.upper()}, or call jax.config.update({option!r}, False)."
            )


def vary_alike(arrays: Any, *others: Any) -> Any:
    """Makes `arrays` vary over every shard_map axis that they or `others` vary over.

    A custom gradient must do by hand what JAX otherwise does: this cast transposes to the psum
    that a replicated operand's gradient needs.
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
    """`x`. The `warning`, if there is one, is given when `x` is differentiated."""
    return _watched(warning, x) if warning and isinstance(x, jax.core.Tracer) else x


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _watched(warning: str, x: jax.Array) -> jax.Array:
    return x


@_watched.defjvp
def _(warning: str, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    warn_once(warning)
    return primals[0], tangents[0]


def first_order_only(x: jax.Array, sources: Any = None) -> jax.Array:
    """`x`, in a gradient rule. A derivative by it or its `sources` would be wrong, so it raises."""
    return _guard.bind(x, *jax.tree.leaves(sources))


def _refuse_derivative(*_: Any) -> NoReturn:
    raise UserError(
        "An FP8 layer has no second derivative here, since a jit, scan, cond or checkpoint hides "
        "from it that there are two. Move that outside both derivatives, or convert the layers "
        "inside it with recipe=None. fp8.diagnose takes no second derivative."
    )


def identity_primitive(name: str, platform: str | None = None) -> Primitive:
    """An operation that returns its first operand, for which JAX has only the rules given to it."""
    primitive = Primitive(name)
    primitive.def_impl(lambda x, *_: x)
    primitive.def_abstract_eval(lambda x, *_: x)
    batching.fancy_primitive_batchers[primitive] = lambda _, xs, at: (primitive.bind(*xs), at[0])
    mlir.register_lowering(primitive, lambda _, x, *others: [x], platform=platform)
    return primitive


# A primitive, since jax 0.10 drops the rule of a `custom_jvp` when it differentiates a `jit`.
_guard = identity_primitive("fp8_first_order_only")
ad.primitive_jvps[_guard] = _refuse_derivative


def _varying(x: Any) -> frozenset:
    return jax.typeof(x).mat.varying
