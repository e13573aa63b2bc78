"""Gradient accumulation: one scan over slices of a batch, in place of a step on all of it.

`gradients.py` calls `accumulate` for `microbatches=n`. Gradients are summed, amaxes merge by max,
and `hoisting.py` casts the kernels once, before the scan.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from nnx_fp8.autodiff.hoisting import cast_kernels_once
from nnx_fp8.errors import UserError


class Result(NamedTuple):
    """What one gradient gives: the loss, its aux output, the gradients and the observed amaxes."""

    loss: jax.Array
    aux: Any
    grads: Any
    observed: Any  # for each meta, an array of its history's shape that holds the amax


# Takes the share of the batch that the loss is multiplied by, then the user's arguments.
Step = Callable[[jax.Array, tuple, dict], Result]


def accumulate(
    step: Step,
    args: tuple,
    kwargs: dict,
    *,
    count: int,
    differentiated: Collection[int],
    weight: Callable[..., Any] | None,
) -> Result:
    """Runs `step` on `count` microbatches in a scan, and merges their results into one.

    The models' state, such as RNG counts, flows from one microbatch to the next, and is updated in
    place. Arguments at the `differentiated` positions are passed whole. `weight` is
    `value_and_grad`'s `microbatch_weight`.
    """
    arguments = _Arguments(args, kwargs, differentiated, count)
    shares = _shares(arguments, weight)
    graphdef, state = nnx.split(arguments.nodes, graph=True)
    # Plain arrays that the loss left alone are not written back, since they may lie in a tuple.
    untouched: set[tuple] = set()

    def run(state: Any, inputs: tuple[jax.Array, list]) -> tuple[Any, Result]:
        """Takes one microbatch's gradient, and returns the models' next state with it."""
        share, slices = inputs
        nodes = nnx.merge(graphdef, state, copy=True)
        result = step(share, *arguments.rebuild(nodes, slices))
        if weight is not None:  # Drop a microbatch of weight 0, whose masked mean is 0 / 0.
            loss, grads = jax.tree.map(
                lambda x: jnp.where(share == 0, 0, x), (result.loss, result.grads)
            )
            # An infinite amax is kept: it reports a miss, which has spoiled the aux and the state.
            observed = [jnp.where((share == 0) & ~jnp.isinf(x), 0, x) for x in result.observed]
            result = Result(loss, result.aux, grads, observed)
        after, before = nnx.state(nodes, graph=True), dict(nnx.to_flat_state(state))
        untouched.update(path for path, x in nnx.to_flat_state(after) if x is before.get(path))
        return after, result

    def body(carry: Any, inputs: Any) -> tuple[Any, Any]:
        state, grads, observed = carry
        state, result = hoisted(state, inputs)
        grads = jax.tree.map(lambda total, g: total + g.astype(total.dtype), grads, result.grads)
        observed = jax.tree.map(jnp.maximum, observed, result.observed)
        return (state, grads, observed), (result.loss, result.aux)

    inputs = shares, arguments.stacks
    hoisted, (after, first) = cast_kernels_once(run, state, jax.tree.map(_first, inputs))
    if len(jax.tree.leaves(after)) != len(jax.tree.leaves(state)):
        raise UserError(
            "With microbatches, the loss function must not add variables to the model. "
            "Return their values as aux outputs instead."
        )
    sums: Any = jax.tree.map(_zeros, (first.grads, first.observed))
    (state, grads, observed), (losses, aux) = lax.scan(body, (state, *sums), inputs)
    nnx.update(arguments.nodes, nnx.filter_state(state, lambda path, _: path not in untouched))
    return Result(
        loss=losses.sum(),
        aux=jax.tree.map(lambda x: _merge(x, shares, arguments.rows // count), aux),
        grads=jax.tree.map(lambda g, like: g.astype(like.dtype), grads, first.grads),
        observed=observed,
    )


class _Arguments:
    """A call's arguments, sorted into NNX objects, arrays to slice, and values to pass whole."""

    def __init__(self, args: tuple, kwargs: dict, differentiated: Collection[int], count: int):
        leaves, self.treedef = jax.tree.flatten_with_path((args, kwargs), is_leaf=is_node)
        self.leaves = [leaf for _, leaf in leaves]
        self.node_at = [i for i, leaf in enumerate(self.leaves) if is_node(leaf)]
        self.nodes = [self.leaves[i] for i in self.node_at]
        self.count = count
        self.not_data = {
            i
            for i, arg in enumerate(args)
            if i in differentiated or any(map(is_node, jax.tree.leaves(arg, is_leaf=is_node)))
        }
        sliced = {
            i: (("args", "kwargs")[path[0].idx] + jax.tree_util.keystr(path[1:]), leaf)
            for i, (path, leaf) in enumerate(leaves)
            if _is_sliced(leaf) and getattr(path[1], "idx", None) not in differentiated
        }
        self.rows = _common_rows(dict(sliced.values()), count)
        self.stack_at = list(sliced)
        self.stacks = [_stack(leaf, count) for _, leaf in sliced.values()]

    def rebuild(self, nodes: Sequence, slices: Sequence) -> tuple[tuple, dict]:
        """Returns `(args, kwargs)` with these NNX objects and one microbatch's slices put in."""
        new = dict(zip(self.node_at + self.stack_at, [*nodes, *slices], strict=True))
        leaves = [new.get(i, leaf) for i, leaf in enumerate(self.leaves)]
        return jax.tree.unflatten(self.treedef, leaves)

    def data(self, slices: Sequence) -> tuple[list, dict]:
        """Returns one microbatch's `(args, kwargs)`, less models and differentiated arguments."""
        args, kwargs = self.rebuild(self.nodes, slices)
        data = [arg for i, arg in enumerate(args) if i not in self.not_data]
        return data, {name: arg for name, arg in kwargs.items() if not is_node(arg)}


def _shares(arguments: _Arguments, weight: Callable[..., Any] | None) -> jax.Array:
    """Returns each microbatch's share of the average, `(count,)`: equal, or by its `weight`."""
    if weight is None:
        return jnp.full(arguments.count, 1 / arguments.count, jnp.float32)

    def weigh(slices: list) -> jax.Array:
        args, kwargs = arguments.data(slices)
        result = jnp.asarray(weight(*args, **kwargs), jnp.float32)
        if result.ndim:
            raise UserError(f"microbatch_weight must return a scalar, not shape {result.shape}.")
        return result

    weights = lax.map(weigh, arguments.stacks)
    # A weight that is negative or NaN makes the loss NaN, so that the mistake is seen.
    weights = jnp.where(weights >= 0, weights, jnp.nan)
    return jnp.where(weights == 0, 0, weights / weights.sum())


def _common_rows(arrays: dict[str, Any], count: int) -> int:
    """Returns the batch size, and checks that all arrays have it and that `count` divides it."""
    for name, x in arrays.items():
        if x.shape == (2,) and x.dtype == np.uint32:
            raise UserError(f"{name} looks like a raw PRNG key. Make it with jax.random.key.")
    rows = {name: len(x) for name, x in arrays.items() if x.ndim}
    if len(set(rows.values())) != 1:
        raise UserError(
            f"microbatches={count} splits every array argument on its first axis, so those must "
            f"have one common length, but found {rows or 'no arrays'}. Pass the batch as an "
            "argument, and close over arrays that every microbatch needs whole."
        )
    size = next(iter(rows.values()))
    if size % count:
        divisors = [n for n in range(1, size + 1) if size % n == 0]
        raise UserError(
            f"A batch of {size} does not divide into {count} microbatches. Choose one of "
            f"{divisors}, or pad the batch, mask the loss and pass microbatch_weight."
        )
    return size


def _stack(x: Any, count: int) -> jax.Array:
    """Splits `(rows, ...)` into `(count, rows / count, ...)`, or a PRNG key into `count` keys."""
    if x.ndim == 0:
        return jax.random.split(x, count)
    # Row i goes to microbatch i % count, so that a batch sharded by rows stays on its devices.
    return x.reshape(len(x) // count, count, *x.shape[1:]).swapaxes(0, 1)


def _merge(stack: jax.Array, shares: jax.Array, rows: int) -> jax.Array:
    """Merges the microbatches' values of one aux output, which are stacked on the first axis.

    Arrays of a microbatch's `rows` go back in the batch's order. Other floats are averaged by
    `shares`, and integers are added.
    """
    if stack.ndim > 1 and stack.shape[1] == rows:
        return lax.collapse(stack.swapaxes(0, 1), 0, 2)
    if not jnp.issubdtype(stack.dtype, jnp.inexact):
        return stack.sum(0)
    shares = jnp.expand_dims(shares, range(1, stack.ndim))
    return jnp.where(shares == 0, 0, stack * shares).sum(0).astype(stack.dtype)


def _first(stack: jax.Array) -> jax.Array:
    return stack[0]


def _zeros(like: jax.ShapeDtypeStruct) -> jax.Array:
    """Returns zeros of this shape to sum into, in at least float32.

    A bfloat16 sum of many microbatches would lose the later ones.
    """
    return lax.full_like(like, 0, jnp.promote_types(like.dtype, jnp.float32))


def is_node(x: Any) -> bool:
    """Whether `x` is a stateful NNX object, such as a Module or a Variable."""
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _is_sliced(x: Any) -> bool:
    """Whether `x` is split among the microbatches: an array with an axis, or a PRNG key."""
    is_array = isinstance(x, jax.Array | np.ndarray)
    return is_array and (x.ndim > 0 or jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key))
