"""`calibrate`, against amaxes that NumPy finds."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import nnx
from fp8_helpers import linear
from oracle import normal

import nnx_fp8 as fp8

X, W = normal(0, 8, 16), normal(1, 16, 16)


def record(meta):
    return np.asarray(meta.amax_history).max(-1)


def test_it_keeps_the_largest_amax_of_more_calls_than_a_history_holds():
    layer = linear(W, fp8.DelayedScaling(history_len=2))
    layer.input_meta[...] = jnp.full(2, 1e6)

    @nnx.jit
    def sampler(layer, x):  # A `while_loop` has no backward pass.
        def body(carry):
            return carry[0] + 1, carry[1] + jax.vmap(layer)(x * carry[0])

        return jax.lax.while_loop(lambda carry: carry[0] <= 4, body, (1.0, x))[1]

    fp8.calibrate(layer, lambda layer: [sampler(layer, X / size) for size in (2, 1, 4, 8)])
    assert record(layer.input_meta) == 4 * np.abs(X).max()
    assert record(layer.kernel_meta) == np.abs(W).max()
    assert not layer.deterministic and layer.observer is None

    fp8.freeze(layer)
    exported = jax.export.export(jax.jit(lambda x: layer(x)))(X)
    # With the largest recorded row beside it, the oracle scales X by the record too.
    rows = oracle.round_trip(np.concatenate([X, 4 * X]), oracle.E4M3)[: len(X)]
    expected = rows @ oracle.round_trip(W, oracle.E4M3)
    np.testing.assert_allclose(exported.call(X), expected, atol=1e-5)


def test_each_layer_of_a_stack_and_each_expert_has_its_own_record():
    model = nnx.Module()
    model.stack = nnx.vmap(lambda size: linear(W * size))(jnp.float32([1, 2, 4]))
    model.experts = fp8.Fp8GroupedLinear(2, 16, 4, rngs=nnx.Rngs(0))
    model.unused = linear(W)

    def call(model):
        nnx.scan(lambda x, layer: (x * 8, layer(x)), in_axes=(nnx.Carry, 0))(X, model.stack)
        model.experts(X, jnp.array([3, 5]))

    fp8.calibrate(model, call)
    np.testing.assert_array_equal(
        record(model.stack.input_meta), np.abs(X).max() * 8.0 ** np.r_[:3]
    )
    np.testing.assert_array_equal(
        record(model.stack.kernel_meta), np.abs(W).max() * 2.0 ** np.r_[:3]
    )
    kernels = np.abs(model.experts.kernel[...]).max((1, 2))
    np.testing.assert_array_equal(record(model.experts.kernel_meta), kernels)
    with pytest.warns(fp8.Fp8Warning, match="No scales are recorded for unused,"):
        fp8.freeze(model)


def test_the_function_may_take_a_gradient_as_a_guided_sampler_does():
    layer = linear(W)
    fp8.calibrate(layer, nnx.jit(fp8.grad(lambda layer: layer(X).sum())))
    assert record(layer.input_meta) == np.abs(X).max()


def test_all_shards_of_a_batch_count():
    mesh = jax.sharding.Mesh(jax.devices()[:2], "data")
    layer, x = linear(W), np.concatenate([X, 4 * X])
    with jax.set_mesh(mesh):
        rows = jax.device_put(x, jax.P("data"))
        fp8.calibrate(layer, lambda layer: nnx.jit(lambda layer, x: layer(x))(layer, rows))
    assert record(layer.input_meta) == np.abs(x).max()


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda _: linear(W)(X), "must call its argument"),
        (lambda layer: layer(np.where(X > 1, np.nan, X)), "was not finite"),
        (linear(W), "needs a function of the model"),
    ],
)
def test_a_mistake_is_named_and_changes_no_record(call, named):
    layer = linear(W)
    layer.input_meta[...] += 3
    with pytest.raises(fp8.UserError, match=named):
        fp8.calibrate(layer, call)
    assert record(layer.input_meta) == 3


def test_a_model_without_delayed_scaling_is_refused():
    with pytest.raises(fp8.UserError, match="no scales to record"):
        fp8.calibrate(linear(W, "rowwise"), lambda layer: layer(X))
