"""Runs a mixture's experts in rounds, so that memory is bounded and yet no token is dropped.

`models/experts.py` calls `mixture`, with an `Assignment` from `routing.py`. The first round has
room for a little more than an even load. While any device has rows left, a loop runs further
rounds. The loop keeps nothing for the backward pass, which runs those rounds again.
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

# How many rows a device takes in a round, as a multiple of its rows at an even load.
FIRST_ROUND, FURTHER_ROUNDS = 1.25, 0.5

Experts = Callable[[Any, jax.Array, Routes], jax.Array]
"""Takes the layers, `(tokens, width)` and a round's routes, and gives `(tiles, tile, width)`."""


def mixture(
    experts: Experts,
    layers: Any,
    tokens: jax.Array,
    weights: jax.Array,
    assignment: Assignment,
    *,
    in_order: bool,
) -> jax.Array:
    """Runs the experts on their tokens, and returns each token's weighted sum of their results.

    `tokens` and the result are `(tokens, width)`, and the router's `weights` `(tokens, choices)`.
    `experts(layers, tokens, routes)` computes one round. With `in_order`, the sums are taken in a
    fixed order in float32, so that no token's bits depend on the others' routes. That takes more
    traffic between devices.
    """
    kept = jnp.float32 if in_order else tokens.dtype

    def add_round(total: Any, first: Any, count: int, inputs: tuple) -> jax.Array:
        """Adds to `total` the weighted results of `count` tiles, from tile `first` on."""
        layers, tokens, weights, assignment = inputs
        routes = assignment.routes(first, count)
        y = routes.weights_to_tiles(weights) * experts(layers, tokens, routes).astype(jnp.float32)
        total = None if total is None else total.astype(jnp.float32)
        return routes.add_by_token(y, total, in_order).astype(kept)

    most = assignment.tiles_for(math.inf)
    # `_loop` supports only one reverse pass. Under other derivatives, one round takes every row.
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
    """Repeats `total = add(i, total, leaves)` for a traced number of `rounds`.

    JAX cannot differentiate such a loop in reverse, so it has a custom gradient. That relies on
    `add` only adding to the total, so that each round can be differentiated by itself.
    """
    leaves = list(map(_safely, leaves))

    def turn(i: jax.Array, total: jax.Array) -> jax.Array:
        with expected_runs(0):
            return add(i, total, leaves)

    return lax.fori_loop(0, rounds, turn, total)


def _loop_forward(add: Callable, rounds: Any, total: Any, leaves: list) -> tuple:
    """Runs `_loop`, and saves only its inputs. `moving` holds the differentiated leaves."""
    moving = {i: leaf.value for i, leaf in enumerate(leaves) if leaf.perturbed}
    values = [leaf.value for leaf in leaves]
    return _loop(add, rounds.value, total.value, values), (rounds.value, values, moving)


def _loop_backward(add: Callable, saved: tuple, cotangent: jax.Array) -> tuple:
    """Runs each round again for its gradient, and merges those: histories by max, others by sum."""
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
    """Switches a tracked history from the checked rule to the safe one, and returns others as is.

    A further round has few rows, whose amax may be far below the record. That is not a miss.
    """
    if max_dtype.rule_of(x) != "checked":
        return x
    return max_dtype.wrap(max_dtype.unwrap(x), dataclasses.replace(x.dtype, rule="safe"))


def _plain(x: jax.Array) -> jax.Array:
    """Returns a tracked history as float32, and any other array as it is."""
    return max_dtype.unwrap(x) if max_dtype.is_tracked(x) else x


def _merged(total: jax.Array, grad: jax.Array) -> jax.Array:
    """Merges one round's cotangent into the total: by max for a history, and else by sum."""
    return jnp.maximum(total, _plain(grad)) if max_dtype.is_tracked(grad) else total + grad
