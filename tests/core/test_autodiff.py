"""What passes through `fp8.value_and_grad`, with and without microbatches."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from fp8_helpers import eager_and_jitted, entries, linear
from oracle import assert_same, normal

import nnx_fp8 as fp8

X, W = normal(0, 8, 16, amax=3), normal(1, 16, 4)


class Stateful(nnx.Module):
    def __init__(self, recipe):
        rngs = nnx.Rngs(0)
        self.linear = fp8.Fp8Linear(16, 4, recipe=recipe, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(self.linear(x)))


def with_output(model, x):
    y = model(x)
    return (y**3).mean(), {"y": y}


def assert_trees_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, e, rtol=1e-4, atol=1e-5)


@eager_and_jitted
@pytest.mark.parametrize("graph", [True, False], ids=["graph", "tree"])
def test_aux_statistics_and_rng_pass_as_through_nnx(jit, graph):
    reference, model = Stateful("current"), Stateful("delayed")
    expected = nnx.value_and_grad(with_output, has_aux=True)(reference, X)

    def step(model, optimizer):
        out = fp8.value_and_grad(with_output, has_aux=True)(model, X)
        optimizer.update(model, out[1])
        return out

    with contextlib.nullcontext() if graph else nnx.set_graph_mode(False):
        actual = jit(step)(model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param))
    assert_trees_same(actual, expected)
    assert_trees_same(nnx.state(model, nnx.BatchStat), nnx.state(reference, nnx.BatchStat))
    assert model.dropout.rngs.count[...] == reference.dropout.rngs.count[...] == 1
    assert entries(model.linear.input_meta) == [3]


def test_every_argument_records_however_it_is_passed():
    @fp8.grad(argnums=(0, 2))
    def loss(generator, critic, x, *, judge, scale=2.0):
        return scale * (generator(x) + critic(2 * x) + judge(4 * x)).sum()

    layers = [linear(W) for _ in range(3)]
    grads, dx = loss(layers[0], x=X, critic=layers[1], judge=layers[2])
    assert (set(grads), dx.shape) == ({"kernel"}, X.shape)
    assert [entries(layer.input_meta) for layer in layers] == [[3], [6], [12]]


def test_metas_stay_out_of_any_diff_state_and_new_variables_come_out():
    def loss(layer):
        layer.seen = nnx.Intermediate(1.5)
        return layer(X).sum()

    layer = linear(W)
    assert set(fp8.grad(loss, argnums=nnx.DiffState(0, True))(layer)) == {"kernel"}
    assert layer.seen.get_value() == 1.5


@eager_and_jitted
def test_weighted_microbatches_equal_the_whole_masked_batch(jit):
    def loss(layer, batch):
        errors = (layer(batch["x"]) ** 2).sum(-1)
        mean = (errors * batch["mask"]).sum() / batch["mask"].sum()
        return mean, {"mean": mean, "count": (batch["mask"] > 0).sum(), "errors": errors}

    # Microbatch 1 is rows 1 and 5: wholly masked.
    batch = {"x": X, "mask": np.array([1, 0, 1, 1, 1, 0, 0, 0], np.float32)}
    whole = linear(W, fp8.DelayedScaling(margin=1))
    fp8.grad(loss, has_aux=True)(whole, {**batch, "x": 1.1 * X})
    split = nnx.clone(whole)
    expected = fp8.value_and_grad(loss, has_aux=True)(whole, batch)
    step = fp8.value_and_grad(
        loss, has_aux=True, microbatches=4, microbatch_weight=lambda b: b["mask"].sum()
    )
    assert_trees_same(jit(step)(split, batch), expected)
    assert_same(split.grad_meta[...], whole.grad_meta[...])


def test_microbatches_get_fresh_randomness_and_whole_scalars():
    def loss(model, x, key, factor, name):
        assert name == "static"
        y = model(x)
        return factor * y.sum(), (y == 0, jax.random.uniform(key, (len(x),)), factor)

    model = Stateful("delayed")
    step = fp8.grad(loss, has_aux=True, microbatches=2)
    _, (dropped, noise, factor) = step(model, X, jax.random.key(0), jnp.float32(3), "static")
    assert not np.array_equal(dropped[0::2], dropped[1::2])
    assert len(set(noise.tolist())) == 8
    assert factor == 3
    assert model.dropout.rngs.count[...] == 2
    assert model.norm.mean[...].any()


def test_memory_does_not_grow_with_the_microbatch_count():
    mlp = fp8.Fp8NormMLP(4, 512, rngs=nnx.Rngs(0))

    def temporary_bytes(count, rows):
        step = fp8.grad(lambda m, x: (m(x) ** 2).mean(), microbatches=count)
        compiled = jax.jit(step).lower(mlp, jnp.ones((rows, 4))).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    few, many = temporary_bytes(2, 256), temporary_bytes(16, 2048)
    assert many < 1.1 * few
    assert temporary_bytes(1, 2048) > 5 * many


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((X[:6],), r"batch of 6 does not divide into 4.*\[1, 2, 3, 6\]"),
        ((X, X[:4]), r"one common length.*args\[2\]"),
        ((X, np.zeros(2, np.uint32)), "raw PRNG key"),
        ((), "no arrays"),
    ],
)
def test_batches_that_cannot_be_split_are_named(args, message):
    with pytest.raises(fp8.UserError, match=message):
        fp8.grad(lambda m, *xs: m(X).sum(), microbatches=4)(linear(W), *args)
