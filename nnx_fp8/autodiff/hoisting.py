"""Moves the kernels' casts out of a loop over microbatches or generated tokens.

On a GPU, XLA would leave the casts inside the loop, and repeat them in every iteration. They are
found in the traced function, by their `checkpoint_name`, and not by asking the layers. So a kernel
that the function computes or changes is still cast in every iteration.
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
    """Casts the kernels in `state`, and returns `turn` rewritten to use those casts.

    `turn(state, inputs)` is a loop's body, which gives the next state and a result. The rewritten
    function must be called with this `state`, or with one that it has returned itself. The second
    result here is the shapes of `turn`'s outputs.
    """
    traced, shapes = jax.make_jaxpr(turn, return_shape=True)(state, inputs)
    before = jax.tree.leaves(state)
    received, returned = traced.jaxpr.invars[: len(before)], traced.jaxpr.outvars
    fixed = [*traced.consts, *before]
    # A leaf of the state is constant if the body returns the very variable that it received.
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
    """Casts the weights of `function(weights, *inputs)`, and returns a function that reuses them.

    The result is a pytree that holds the casts. So one jitted program can return it, and another
    can call it again and again, with these `weights` and new inputs. It is for inference only:
    custom gradients and checkpoints are gone from it.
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
    """Runs a pruned jaxpr on the `used` ones of `held` and `args`, and unflattens its results."""
    arguments = zip([*held, *jax.tree.leaves(args)], used, strict=True)
    results = jax.core.eval_jaxpr(jaxpr, (), *(x for x, use in arguments if use))
    return jax.tree.unflatten(structure, results)


def _split(traced: ClosedJaxpr, values: list, varies: list[bool], policy: Callable) -> tuple:
    """Splits a traced function into the work that can be done once and the rest, as remat does.

    `values` are its constants and first arguments. Returns the values that `policy` saves, computed
    from those `values` that do not vary, and a jaxpr for everything else. That jaxpr takes the
    saved values, the constants and all arguments.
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
    """A checkpoint policy that saves kernels cast to FP8, and float32 weights cast to 16 bits."""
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
