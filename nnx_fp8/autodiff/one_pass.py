"""A gradient whose casts do not wait for their amaxes, and which is taken again if one missed.

`gradients.py` calls it for `one_pass=True`. Each cast compares its tensor with the record that it
scaled by, and reports a miss as an infinite amax. That leaves as a cotangent, so nothing that the
loss does can hide it. But a matmul with no backward pass, as before an `argmax`, has no cotangent.
A function with such a matmul is found by tracing it, and is differentiated by the safe rule.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.extend import core
from jax.interpreters import partial_eval

from nnx_fp8.autodiff.microbatching import Result, is_node
from nnx_fp8.backends.layouts import row_major
from nnx_fp8.numerics import hardware
from nnx_fp8.ops.hints import expected_runs
from nnx_fp8.ops.matmul import CAST_UNCHECKED, MISSES_REPORTED
from nnx_fp8.scaling import records
from nnx_fp8.scaling.max_dtype import Rule

# Takes a rule and the user's arguments, and changes their state as the loss function does.
Gradient = Callable[[Rule, tuple, dict], Result]


def in_one_pass(gradient: Gradient, args: tuple, kwargs: dict, *, redo: bool) -> Result:
    """Takes a gradient with one-pass casts (the checked rule), and updates the arguments' state.

    With `redo`, a gradient that missed is taken again by the safe rule, from the same state.
    Without it, the caller must ask `records.missed`, and after a miss discard result and state.
    """
    leaves, structure = jax.tree.flatten((args, kwargs), is_leaf=is_node)
    nodes = {i: leaf for i, leaf in enumerate(leaves) if is_node(leaf)}
    graphdef, state = nnx.split(nodes, graph=True)

    def pure(rule: Rule, state: nnx.State) -> tuple[Result, nnx.State]:
        """Takes the gradient on copies. Also returns the state it changed, such as RNG counts."""
        copies = nnx.merge(graphdef, state, copy=True)
        own = jax.tree.unflatten(structure, [copies.get(i, x) for i, x in enumerate(leaves)])
        return gradient(rule, *own), _changed(state, nnx.state(copies, graph=True))

    traced, shapes = jax.make_jaxpr(functools.partial(pure, "checked"), return_shape=True)(state)
    inputs = jax.tree.leaves(state)
    # With `Ref`s the safe rule is used, since the writes of a missed attempt could not be undone.
    has_refs = any(isinstance(x, jax.Ref) for x in (*traced.consts, *inputs))
    if has_refs or not _reports_every_miss(traced.jaxpr):
        return gradient("safe", args, kwargs)

    outputs = jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *inputs)
    result, changed = jax.tree.unflatten(jax.tree.structure(shapes), outputs)
    if redo:
        outputs = _replaced_if(
            records.missed(result.observed),
            outputs,
            lambda: jax.tree.leaves(pure("safe", jax.tree.map(_pinned, state))),
            _narrow_dtypes(traced.jaxpr),
        )
        result, changed = jax.tree.unflatten(jax.tree.structure(shapes), outputs)
    nnx.update(nodes, changed)
    return result


def _changed(before: nnx.State, after: nnx.State) -> nnx.State:
    """Returns the part of `after` that was replaced, to keep weights out of the redo's loop."""
    old = {path: list(map(id, jax.tree.leaves(x))) for path, x in nnx.to_flat_state(before)}
    return nnx.filter_state(after, lambda p, x: list(map(id, jax.tree.leaves(x))) != old.get(p))


def _pinned(x: Any) -> Any:
    """Pins a traced matrix to row-major order on a device with FP8, and returns others unchanged.

    Without this, XLA transposes every weight for the redo, even in steps that are not redone.
    """
    is_matrix = isinstance(x, jax.core.Tracer) and x.ndim > 1
    wanted = is_matrix and jnp.issubdtype(x.dtype, jnp.floating) and hardware.current(x).fp8
    return row_major(x) if wanted else x


def _reports_every_miss(jaxpr: core.Jaxpr) -> bool:
    """Whether each one-pass matmul in a gradient's jaxpr has a backward pass to report misses."""
    counts: collections.Counter[core.Primitive] = collections.Counter()

    def visit(jaxpr: core.Jaxpr, recomputed: bool) -> None:
        for equation in jaxpr.eqns:
            # A checkpoint's backward pass repeats forward passes that are counted already.
            counts[equation.primitive] += not (recomputed and equation.primitive is CAST_UNCHECKED)
            for body in core.jaxprs_in_params(equation.params):
                visit(body, recomputed or equation.params.get("differentiated", False))

    visit(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0], recomputed=False)
    return counts[CAST_UNCHECKED] == counts[MISSES_REPORTED]


def _replaced_if(
    missed: jax.Array, arrays: list, again: Callable[[], list], narrow_dtypes: list
) -> list:
    """Returns `again()` if `missed`, and else `arrays`, without copying those under jit.

    `narrow_dtypes` has for each array the 16-bit dtype that it was widened from, or None.
    """
    if not isinstance(missed, jax.core.Tracer):
        return again() if missed else arrays
    # In a `shard_map`, all devices must redo it together, since it may hold collectives.
    if axes := jax.sharding.get_abstract_mesh().manual_axes:
        missed = lax.pmax(missed.astype(jnp.int32), tuple(axes)) > 0

    def narrowed(arrays: list) -> list:
        pairs = zip(arrays, narrow_dtypes, strict=True)
        return [x if dtype is None else x.astype(dtype) for x, dtype in pairs]

    def redo(_: Any) -> tuple[jax.Array, list]:
        with expected_runs(0):
            return jnp.zeros_like(missed), narrowed(again())

    # The redo is a loop that runs at most once, since a loop works in place and a `cond` would copy
    # every gradient. A gradient that was only widened from 16 bits enters the loop in that dtype.
    # Otherwise XLA would store it in float32.
    _, chosen = lax.while_loop(lambda carry: carry[0], redo, (missed, narrowed(arrays)))
    pairs = zip(chosen, narrow_dtypes, strict=True)
    return [x if dtype is None else x.astype(jnp.float32) for x, dtype in pairs]


def _narrow_dtypes(jaxpr: core.Jaxpr) -> list[Any]:
    """Returns for each result of `jaxpr` the 16-bit dtype that it was widened from, or None."""
    found: dict[int, Any] = {}
    for equation in jaxpr.eqns:
        name, results = equation.primitive.name, equation.outvars
        if name == "jit":
            inner = _narrow_dtypes(equation.params["jaxpr"].jaxpr)
            found.update(zip(map(id, results), inner, strict=True))
        elif name in ("reshape", "transpose"):
            found[id(results[0])] = found.get(id(equation.invars[0]))
        elif name == "convert_element_type" and equation.params["new_dtype"] == jnp.float32:
            source: Any = equation.invars[0].aval
            if source.dtype in (jnp.bfloat16, jnp.float16):
                found[id(results[0])] = source.dtype
    return [found.get(id(result)) for result in jaxpr.outvars]
