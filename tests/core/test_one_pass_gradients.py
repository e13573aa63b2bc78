"""`one_pass=True`: casts that wait for no amax, and a gradient that is never clipped."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import nnx
from fp8_helpers import eager_and_jitted, entries, linear
from oracle import E4M3, assert_same, normal

import nnx_fp8 as fp8

X, W = normal(0, 8, 16, amax=3), normal(1, 16, 16) / 4


def warm(loss):
    layer = linear(W)
    nnx.jit(fp8.grad(loss, has_aux=True))(layer, X)
    return layer


def assert_as_the_safe_mode(loss, model, batches, jit=nnx.jit, **options):
    """The loss, aux, gradients and state, each time from the same state."""
    steps = [
        jit(fp8.value_and_grad(loss, has_aux=True, one_pass=flag, **options))
        for flag in (False, True)
    ]
    for x in batches:
        results = []
        for step in steps:
            copy = nnx.clone(model)
            results.append((step(copy, x), nnx.state(copy, nnx.Not(nnx.RngKey))))
        for expected, actual in zip(*map(jax.tree.leaves, results), strict=True):
            assert_same(actual, expected)


def squares(model, x):
    y = model(x)
    return (y**2).mean(), y


def hiding_nans(model, x):
    y = jnp.nan_to_num(model(x))
    return (y**2).mean(), y


def redone_arrays(step, model):
    jaxpr = jax.make_jaxpr(lambda model: step(nnx.clone(model), X))(model)
    (redo,) = (equation for equation in jaxpr.eqns if equation.primitive.name == "while")
    return [result.aval for result in redo.outvars]


@eager_and_jitted
def test_a_tensor_within_the_headroom_is_scaled_by_twice_its_record(jit):
    """The safe mode would scale it by its own amax, so this shows that nothing was redone."""
    layer, x = warm(squares), np.float32(1.3) * X
    _, y = jit(fp8.grad(squares, has_aux=True, one_pass=True))(layer, x)
    assert_same(y, oracle.round_trip(x, E4M3, 6) @ oracle.round_trip(W, E4M3))
    assert entries(layer.input_meta) == [np.abs(x).max(), 3]


@pytest.mark.parametrize(
    ("target", "jit"), [("cpu", lambda f: f), ("h100", nnx.jit)], ids=["eager", "jit"]
)
def test_a_jump_is_redone_though_the_loss_hides_nans(target, jit):
    with fp8.hardware.target(target):
        assert_as_the_safe_mode(hiding_nans, warm(hiding_nans), [1000 * X, X / 1000], jit)


@pytest.mark.parametrize("hide", [lambda y: y.argmax(-1), jax.lax.stop_gradient])
def test_a_use_with_no_backward_pass_is_not_clipped(hide):
    """The layer's other use fits its record, and that is all that the history observes."""

    def loss(layer, x):
        return (layer(X) ** 2).mean(), hide(layer(x))

    assert_as_the_safe_mode(loss, warm(squares), [1000 * X, X / 1000])


def test_one_use_that_is_far_too_small_is_a_miss():
    def loss(layer, x):
        y = layer(x[0]), layer(x[1])
        return (y[0] + y[1]).sum(), y

    layer = warm(lambda layer, x: loss(layer, (x, x)))
    assert_as_the_safe_mode(loss, layer, [np.stack([X, X / 1000])])


class Stateful(nnx.Module):
    """Stock layers under scan and remat, with a random stream and batch statistics."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        keys = jax.random.split(rngs(), 2)
        self.blocks = nnx.vmap(lambda key: nnx.Linear(16, 16, rngs=nnx.Rngs(key)))(keys)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.norm = nnx.BatchNorm(16, rngs=rngs)
        fp8.convert(self, fp8.DelayedScaling(history_len=3))

    def __call__(self, x):
        block = nnx.remat(lambda x, block: block(x))
        x = nnx.scan(block, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.blocks)
        return x + self.norm(self.dropout(x))


def test_a_cold_model_with_state_under_microbatches_scan_and_remat():
    model = Stateful()
    assert_as_the_safe_mode(squares, model, [X], microbatches=2)
    step = fp8.grad(squares, has_aux=True, one_pass=True, microbatches=2)
    assert redone_arrays(step, model)  # It does take the fast path.


def test_a_masked_microbatch_that_misses_is_redone_for_its_aux():
    def weight(x):
        return jnp.abs(x).max() < 10

    x = X * np.float32([[1], [1000]] * 4)
    assert_as_the_safe_mode(squares, warm(squares), [x], microbatches=2, microbatch_weight=weight)


@pytest.mark.parametrize("kind", ["explicit", "shard_map"])
def test_a_miss_on_one_device_is_redone_on_all(kind):
    types = (jax.sharding.AxisType.Explicit,)
    mesh = jax.make_mesh((2,), ("data",), types, devices=jax.devices()[:2])
    layer, x = warm(squares), X * np.float32([[1]] * 4 + [[1000]] * 4)

    def gradient(one_pass, layer, x):
        step = fp8.grad(squares, has_aux=True, one_pass=one_pass)
        return step(nnx.clone(layer), x)[0]["kernel"][...]

    results = []
    with jax.set_mesh(mesh):
        layer, x = jax.device_put(layer, jax.P()), jax.device_put(x, jax.P("data"))
        for one_pass in (False, True):
            step = functools.partial(gradient, one_pass)
            if kind == "shard_map":
                step = jax.shard_map(step, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
            results.append(jax.jit(step)(layer, x))
    assert_same(results[1], results[0])


def test_a_converted_layers_gradient_is_as_narrow_as_it_was_and_only_it_enters_the_redo():
    layer = nnx.Linear(16, 8, dtype=jnp.bfloat16, use_bias=False, rngs=nnx.Rngs(0))
    fp8.convert(layer, "delayed")
    step = fp8.grad(lambda layer, x: layer(x).sum(), one_pass=True)
    assert [x.dtype for x in redone_arrays(step, layer) if x.shape == (16, 8)] == [jnp.bfloat16]
    dw = nnx.jit(step)(layer, X)["kernel"][...]
    exact = oracle.round_trip(X.astype(jnp.bfloat16), E4M3).T @ np.ones((8, 8))
    assert dw.dtype == jnp.float32 and (dw == dw.astype(jnp.bfloat16)).all()
    assert_same(dw, exact, db=50)


def test_it_does_not_go_with_assume_warm():
    with pytest.raises(fp8.UserError, match="only one"):
        fp8.grad(squares, one_pass=True, assume_warm=True)
