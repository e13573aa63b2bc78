"""Casting each kernel once, before a loop whose turns all multiply by it.

XLA leaves such work inside a GPU's loop. It is found here in the traced function, and not by asking
the layers, so a kernel that the function computes or changes is still cast in every turn.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax._src.interpreters import partial_eval

from nnx_fp8.matmul import CAST_KERNEL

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

    # This is how `jax.checkpoint` splits a function: it stores what the policy names, and computes
    # all else again.
    outside, inside, *_ = partial_eval.partial_eval_jaxpr_custom(
        partial_eval.convert_constvars_jaxpr(traced.jaxpr),
        in_unknowns=varies + [True] * len(jax.tree.leaves(inputs)),
        in_inst=True,
        ensure_out_unknowns=True,
        ensure_out_inst=True,
        saveable=_ONLY_KERNELS,
    )
    constants = [x for v, x in zip(varies, fixed, strict=True) if not v]
    kernels = jax.core.eval_jaxpr(outside, (), *constants)

    def hoisted(state: Any, inputs: Any) -> Any:
        arguments = (*kernels, *traced.consts, *jax.tree.leaves((state, inputs)))
        results = jax.core.eval_jaxpr(inside, (), *arguments)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return hoisted, shapes
