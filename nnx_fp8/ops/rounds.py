"""Running the experts in rounds, so that memory is bounded and yet no token is dropped.

The first round has room for a little more than an even load. While any device has rows left, a
loop runs further rounds. It keeps nothing for the backward pass, which runs them again.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from nnx_fp8.ops.derivatives import beyond_one_gradient
from nnx_fp8.ops.hints import expected_runs
from nnx_fp8.ops.routing import Assignment, Routes
from nnx_fp8.scaling import max_dtype

# A device's room, in units of its rows at an even load.
FIRST_ROUND, FURTHER_ROUNDS = 1.25, 0.5

Experts = Callable[[Any, jax.Array, Routes], jax.Array]
"""From the layers, `[tokens, width]` and a round's routes to `[tiles, tile, width]`."""


def mixture(
    experts: Experts,
    layers: Any,
    tokens: jax.Array,
    weights: jax.Array,
    assignment: Assignment,
    *,
    in_order: bool,
) -> jax.Array:
    """Each token's weighted sum of its experts' results, `[tokens, width]`.

    With `in_order`, no token's bits depend on the others' routes. That takes more traffic.
    """
    kept = jnp.float32 if in_order else tokens.dtype

    def add_round(total: Any, first: Any, count: int, inputs: tuple) -> jax.Array:
        layers, tokens, weights, assignment = inputs
        routes = assignment.routes(first, count)
        y = routes.weights_to_tiles(weights) * experts(layers, tokens, routes).astype(jnp.float32)
        total = None if total is None else total.astype(jnp.float32)
        return routes.add_by_token(y, total, in_order).astype(kept)

    most = assignment.tiles_for(math.inf)
    # The loop has a rule for one gradient only.
    first = most if beyond_one_gradient() else assignment.tiles_for(FIRST_ROUND)
    inputs = layers, tokens, weights, assignment
    total = add_round(None, 0, first, inputs)
    if first < most:
        count = min(assignment.tiles_for(FURTHER_ROUNDS), most - first)
        rounds = -((first - assignment.most_tiles()) // count)
        leaves, structure = jax.tree.flatten(inputs)

        def further(i: jax.Array, total: jax.Array, leaves: list) -> jax.Array:
            inputs = jax.tree.unflatten(structure, leaves)
            return add_round(total, first + i * count, count, inputs)

        total = _loop(further, rounds, total, leaves)
    return assignment.to_tokens(total.astype(tokens.dtype))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _loop(add: Callable, rounds: jax.Array, total: jax.Array, leaves: list) -> jax.Array:
    """`total = add(i, total, leaves)` for each round, where `add` only adds to the total."""
    leaves = list(map(_safely, leaves))

    def turn(i: jax.Array, total: jax.Array) -> jax.Array:
        with expected_runs(0):
            return add(i, total, leaves)

    return lax.fori_loop(0, rounds, turn, total)


def _loop_forward(add: Callable, rounds: Any, total: Any, leaves: list) -> tuple:
    moving = {i: leaf.value for i, leaf in enumerate(leaves) if leaf.perturbed}
    values = [leaf.value for leaf in leaves]
    return _loop(add, rounds.value, total.value, values), (rounds.value, values, moving)


def _loop_backward(add: Callable, saved: tuple, cotangent: jax.Array) -> tuple:
    rounds, values, moving = saved

    def added(i: jax.Array, moving: dict) -> jax.Array:
        return add(i, None, [moving.get(j, _safely(x)) for j, x in enumerate(values)])

    def turn(i: jax.Array, sums: dict) -> dict:
        with expected_runs(0):
            _, pull_back = jax.vjp(functools.partial(added, i), jax.tree.map(_safely, moving))
            return jax.tree.map(_merged, sums, *pull_back(cotangent))

    zeros = jax.tree.map(lambda x: jnp.zeros_like(_plain(x)), moving)
    sums = lax.fori_loop(0, rounds, turn, zeros)
    grads = [sums.get(i) for i in range(len(values))]
    for i, x in moving.items():
        grads[i] = max_dtype.wrap(sums[i], x.dtype) if max_dtype.is_tracked(x) else sums[i]
    return None, cotangent, grads


_loop.defvjp(_loop_forward, _loop_backward, symbolic_zeros=True)


def _safely(x: Any) -> Any:
    """Gives a history the safe rule. A few rows may be far below the record, which is no miss."""
    if max_dtype.rule_of(x) != "checked":
        return x
    return max_dtype.wrap(max_dtype.unwrap(x), dataclasses.replace(x.dtype, rule="safe"))


def _plain(x: jax.Array) -> jax.Array:
    return max_dtype.unwrap(x) if max_dtype.is_tracked(x) else x


def _merged(total: jax.Array, grad: jax.Array) -> jax.Array:
    return jnp.maximum(total, _plain(grad)) if max_dtype.is_tracked(grad) else total + grad
