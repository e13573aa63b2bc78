"""Forward mode and second derivatives, which pass straight through the rounding."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import nnx
from fp8_helpers import eager_and_jitted, entries, every_recipe, linear
from oracle import assert_same, normal

import nnx_fp8 as fp8

X, W, V = normal(0, 8, 32), normal(1, 32, 16) / 6, normal(2, 8, 32)


def rounded(recipe):
    return oracle.quantized(X, recipe, "input", 1), oracle.quantized(W, recipe, "kernel", 0)


def penalty(call, x):
    return (jax.grad(lambda x: (call(x) ** 2).sum() / 2)(x) ** 2).sum() / 2


@every_recipe
def test_a_gradient_penalty_has_the_gradient_of_the_rounded_operands(recipe):
    x, w = rounded(recipe)
    slope = x @ w @ w.T
    grads, dx = nnx.jit(fp8.grad(penalty, argnums=(0, 1)))(linear(W, recipe), X)
    assert_same(grads["kernel"][...], x.T @ slope @ w + slope.T @ x @ w)
    assert_same(dx, slope @ w @ w.T)


@eager_and_jitted
def test_jvp_and_the_hessian(jit):
    layer, (x, w) = linear(W, "rowwise"), rounded("rowwise")
    assert_same(jit(lambda m: jax.jvp(m, (X,), (V,)))(layer), (x @ w, V @ w))
    hessian = jit(lambda m: jax.hessian(lambda x: (m(x) ** 2).sum() / 2)(X[0]))(layer)
    assert_same(hessian, w @ w.T)


@pytest.mark.parametrize("inner", [jax.hessian, lambda f: jax.jacrev(jax.grad(f))])
def test_the_gradient_of_a_laplacian_in_microbatches(inner):
    def laplacian(layer, x):
        return jnp.trace(inner(lambda x: (layer(x) ** 3).sum() / 6)(x[0]))

    x, w = (a.astype("f4") for a in rounded("rowwise"))
    expected = jax.grad(lambda w: ((x[:2] @ w) @ (w**2).sum(0)).mean())(w)
    grads = nnx.jit(fp8.grad(laplacian, microbatches=2))(linear(W, "rowwise"), X[:2])
    assert_same(grads["kernel"][...], expected)


@pytest.mark.parametrize("assume_warm", [False, True])
def test_only_the_first_order_calls_of_a_loss_record(assume_warm):
    layer = linear(W)
    fp8.grad(lambda m: m(X).sum())(layer)
    step = fp8.grad(lambda m: m(X / 2).sum() + penalty(m, 64 * X), assume_warm=assume_warm)
    assert oracle.decibels(step(layer)["kernel"][...], jax.grad(plain_penalty)(W, 64 * X)) > 25
    assert entries(layer.input_meta) == [np.abs(X).max() / 2, np.abs(X).max()]


def plain_penalty(w, x):
    return penalty(lambda x: x @ w, x)


class Critic(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.w = nnx.Linear(32, 32, rngs=rngs), nnx.Param(normal(3, 32, 32) / 6)
        self.mlp = fp8.Fp8NormMLP(
            32, 32, activation="silu", gated=True, use_bias=False, recipe=None, rngs=rngs
        )
        self.experts = fp8.Fp8GroupedLinear(2, 32, 32, recipe=None, rngs=rngs)

    def __call__(self, x):
        return self.experts(self.mlp(jnp.tanh(self.first(x)) @ self.w[...]), jnp.array([3, 5]))


def flow(model, x):
    return (jax.jvp(model, (x,), (V,))[1] ** 2).sum()


def inner_step(model, x):
    grads = fp8.grad(lambda m: (m(x) ** 2).sum())(model)
    return sum((g**2).sum() for g in jax.tree.leaves(grads))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "recipe", "db"),
    [(penalty, "delayed", 12), (flow, "nvfp4", 2), (inner_step, "delayed", 12)],
)
def test_every_kind_of_layer_follows_its_plain_twin(loss, recipe, db):
    model = Critic()
    expected = nnx.jit(fp8.grad(loss))(model, X)
    fp8.convert(model, recipe, trace=lambda model: model(X))
    actual = nnx.jit(fp8.grad(loss))(model, X)
    for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert db < oracle.decibels(ours, theirs) < 60 or not (ours.any() or theirs.any())


HIDING = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda *args: jax.lax.map(lambda _: f(*args), jnp.zeros(1))[0],
}


@pytest.mark.parametrize("hide", HIDING.values(), ids=HIDING)
@pytest.mark.parametrize(("inner", "outer"), [(0, 0), (0, 1), (1, 0), (1, 1), (0, 2), (1, 2)])
def test_a_second_derivative_that_the_layer_cannot_see_is_refused(hide, inner, outer):
    dot = fp8.Fp8DotGeneral("current")

    def score(x, w, weight):
        return (dot(x, w, (((1,), (0,)), ((), ()))) * weight).sum()

    for first in (jax.grad(hide(score), inner), hide(jax.grad(lambda *a: score(*a), inner))):
        second = jax.grad(lambda *args, first=first: (first(*args) ** 2).sum(), outer)
        with pytest.raises(fp8.UserError, match="no second derivative here"):
            jax.eval_shape(second, X, W, 1.0)
