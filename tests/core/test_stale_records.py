"""A record that no longer fits its tensor is not used, so delayed scaling is as good as current."""

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from flax import nnx
from fp8_helpers import linear, products
from jax import lax
from oracle import E4M3, assert_same, normal

import nnx_fp8 as fp8
from nnx_fp8.training import TrainConfig, train

W = normal(0, 32, 32) / 6


class Pair(nnx.Module):
    """A trained layer, and one whose backward pass never runs."""

    def __init__(self, recipe):
        self.student, self.teacher = linear(W, recipe), linear(W, recipe)


def batch(step, rows=64, x=1.0, dy=1.0, outlier=None, other=1.0):
    inputs = np.float32(x) * normal(step, 64, 32)
    if outlier:
        inputs[0, 0] = outlier
    # A short batch is padded, so that one compiled step serves. Its loss is a mean over its rows.
    mask = np.float32(np.arange(64) < rows)[:, None]
    cotangent = np.float32(dy / rows) * normal(step + 100, 64, 32) * mask
    return {"x": inputs * mask, "dy": cotangent, "other": np.float32(other) * inputs}


CASES = {
    "a short last batch": [batch(0), batch(1), batch(2, rows=4), batch(3)],
    "gradient jumps": [batch(i, dy=dy) for i, dy in enumerate([1, 2, 20, 2000])],
    "an outlier": [batch(0), batch(1, outlier=1e7), batch(2), batch(3)],
    "inputs shrink": [batch(i, x=x) for i, x in enumerate([1, 0.1, 1e-3, 1e-6])],
    "unobserved uses drift": [batch(i, other=x) for i, x in enumerate([1, 3, 30, 1e-6])],
}


def error(actual, expected):
    return jnp.linalg.norm(actual - expected) / jnp.linalg.norm(expected)


def loss(model, batch):
    """A loss, and the error of each product of this step."""
    x, other = batch["x"], batch["other"]
    y = model.student(x)
    # The teacher once had a backward pass, so it has a record. The student's second use has none.
    taught = lax.stop_gradient(model.teacher(other))
    shared = lax.stop_gradient(model.student(other))
    # The exact output that argmax picks by the rounded ones falls short of the largest.
    exact, chosen = other @ W, model.student(2 * other).argmax(-1, keepdims=True)
    errors = {
        "output": error(y, x @ W),
        "teacher": error(taught, exact),
        "shared with a teacher": error(shared, exact),
        "argmax": exact.max(-1).sum() / jnp.take_along_axis(exact, chosen, -1).sum(),
    }
    return jnp.sum(y * batch["dy"]), errors


def by_hand(model, batches, jit):
    step = jit(fp8.grad(loss, has_aux=True))
    for batch in batches:
        grads, errors = step(model, batch)
        yield errors, grads["student"]["kernel"][...]


def by_train(model, batches):
    def keep_the_gradient(grads, state, params):
        return jax.tree.map(jnp.zeros_like, grads), grads

    chain = optax.GradientTransformation(optax.tree.zeros_like, keep_the_gradient)
    optimizer, steps = nnx.Optimizer(model, chain, wrt=nnx.Param), []

    def callback(record):
        steps.append((record, np.asarray(optimizer.opt_state["student"]["kernel"][...])))

    model.teacher.eval()  # `train` undoes this.
    config = TrainConfig(steps=len(batches), log_every=1)
    train(model, optimizer, loss, grain.MapDataset.source(batches), config, callback=callback)
    return steps


RUNNERS = {
    "eager": lambda model, batches: by_hand(model, batches, lambda f: f),
    "jit": lambda model, batches: by_hand(model, batches, nnx.jit),
    "train": by_train,
}


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("case", CASES)
def test_the_error_stays_near_that_of_current_scaling(case, runner):
    def errors(recipe):
        model, batches = Pair(recipe), CASES[case]
        products(model.teacher, batches[0]["x"], batches[0]["dy"])
        for batch, (found, dw) in zip(batches, RUNNERS[runner](model, batches), strict=True):
            yield from (found[k] for k in ("output", "teacher", "shared with a teacher", "argmax"))
            yield error(dw, batch["x"].T @ batch["dy"])

    np.testing.assert_array_less(list(errors("delayed")), 1.25 * np.array(list(errors("current"))))


@pytest.mark.parametrize(
    ("amax", "margin", "scaled_for"),
    [(8, 0, 8), (0.5, 0, 8), (0.49, 0, 0.49), (8.1, 0, 8.1), (32, 2, 32), (33, 2, 132)],
)
def test_the_record_is_used_exactly_where_it_fits(amax, margin, scaled_for):
    layer = linear(np.eye(32), fp8.DelayedScaling(margin=margin))
    products(layer, normal(0, 8, 32, amax=8), np.float32(1))
    x = normal(1, 8, 32, amax=amax)
    assert_same(products(layer, x, np.float32(1))[0], oracle.round_trip(x, E4M3, scaled_for))


def test_the_trainer_logs_how_many_tensors_missed():
    first, factors = batch(0), [(1, 1), (0.5, 1), (2, 1), (3, 2), (3, 0.1)]
    batches = [first | {"x": x * first["x"], "dy": dy * first["dy"]} for x, dy in factors]
    records = [record for record, _ in by_train(Pair("delayed"), batches)]
    assert [record["missed_records"] for record in records] == [0, 0, 1, 2, 1]
    assert "missed_records" not in by_train(Pair("current"), batches[:1])[0][0]
