"""Casting each kernel once, before a loop over microbatches or tokens that all multiply by it.

XLA leaves such work inside a GPU's loop. It is found here in the traced function, and not by asking
the layers, so a kernel that the function computes or changes is still cast in every turn.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.interpreters import partial_eval
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, primitives
from jax.tree_util import Partial

from nnx_fp8.ops.matmul import CAST_KERNEL

_ONLY_KERNELS = jax.checkpoint_policies.save_only_these_names(CAST_KERNEL)


def cast_kernels_once(turn: Callable, state: Any, inputs: Any) -> tuple[Callable, Any]:
    """Returns a function like `turn` whose kernels are already cast, and its results' shapes.

    `turn(state, inputs)` gives the next state and a result. The function that is returned must be
    called with this `state`, or with one that it has returned itself.
    """
    traced, shapes = jax.make_jaxpr(turn, return_shape=True)(state, inputs)
    before = jax.tree.leaves(state)
    received, returned = traced.jaxpr.invars[: len(before)], traced.jaxpr.outvars
    fixed = [*traced.consts, *before]
    varies = [False] * len(traced.consts)
    varies += [new is not old for old, new in zip(received, returned, strict=False)]
    varies = [v or isinstance(x, jax.Ref) for v, x in zip(varies, fixed, strict=True)]

    kernels, inside = _split(traced, fixed, varies, _ONLY_KERNELS)

    def hoisted(state: Any, inputs: Any) -> Any:
        arguments = (*kernels, *traced.consts, *jax.tree.leaves((state, inputs)))
        results = jax.core.eval_jaxpr(inside, (), *arguments)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return hoisted, shapes


def with_weights_cast(function: Callable, weights: Any, *inputs: Any) -> Partial:
    """Returns `function(weights, *inputs)` as a pytree that holds the weights' casts.

    One jitted program can return it, and another can call it again and again, with these `weights`
    and new inputs. It is for inference only: custom gradients and checkpoints are gone from it.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(weights, *inputs)
    fixed = [*traced.consts, *jax.tree.leaves(weights)]
    # A kernel that is stored in one byte counts as varying, so that no wider copy of it is kept.
    varies = [jax.typeof(x).dtype.itemsize == 1 for x in fixed]
    casts, inside = _split(_without_gradients(traced), fixed, varies, _is_a_cast)
    # This drops the casts that only a backward pass would read.
    inside, used = partial_eval.dce_jaxpr(inside, [True] * len(inside.outvars))
    held = [x if use else None for x, use in zip([*casts, *traced.consts], used, strict=False)]
    return Partial(functools.partial(_evaluate, inside, used, jax.tree.structure(shapes)), held)


def _evaluate(jaxpr: Jaxpr, used: Sequence[bool], structure: Any, held: list, *args: Any) -> Any:
    arguments = zip([*held, *jax.tree.leaves(args)], used, strict=True)
    results = jax.core.eval_jaxpr(jaxpr, (), *(x for x, use in arguments if use))
    return jax.tree.unflatten(structure, results)


def _split(traced: ClosedJaxpr, values: list, varies: list[bool], policy: Callable) -> tuple:
    """Splits a function as `jax.checkpoint` does. `values` are its constants and first arguments.

    Returns what the policy names, computed from those `values` that do not vary, and a jaxpr that
    takes these results, the constants and all arguments, and computes everything else.
    """
    jaxpr = partial_eval.convert_constvars_jaxpr(traced.jaxpr)
    outside, inside, *_ = partial_eval.partial_eval_jaxpr_custom(
        jaxpr,
        in_unknowns=varies + [True] * (len(jaxpr.invars) - len(varies)),
        in_inst=True,
        ensure_out_unknowns=True,
        ensure_out_inst=True,
        saveable=policy,
    )
    constants = (x for v, x in zip(varies, values, strict=True) if not v)
    return jax.core.eval_jaxpr(outside, (), *constants), inside


def _is_a_cast(primitive: Any, *operands: Any, **params: Any) -> bool:
    """A policy for FP8 kernels, and for the weights that plain layers round to 16 bits."""
    if primitive is primitives.convert_element_type_p:
        narrow = params["new_dtype"] in (jnp.bfloat16, jnp.float16)
        return narrow and operands[0].dtype == jnp.float32
    return _ONLY_KERNELS(primitive, *operands, **params)


def _without_gradients(traced: ClosedJaxpr) -> ClosedJaxpr:
    """Turns custom gradients and checkpoints into plain calls, which JAX can split and prune."""

    def plain(equation: JaxprEqn) -> JaxprEqn:
        primitive, params = equation.primitive, equation.params
        if primitive in (primitives.jit_p, primitives.scan_p):
            return equation.replace(params={**params, "jaxpr": _without_gradients(params["jaxpr"])})
        if primitive is primitives.remat_p:
            body = _without_gradients(ClosedJaxpr(params["jaxpr"], ()))
        elif primitive is primitives.custom_vjp_call_p:
            body = _without_gradients(params["call_jaxpr"])
        else:
            return equation
        return equation.replace(primitive=primitives.closed_call_p, params={"call_jaxpr": body})

    jaxpr = traced.jaxpr.replace(eqns=[plain(equation) for equation in traced.jaxpr.eqns])
    return ClosedJaxpr(jaxpr, traced.consts)
