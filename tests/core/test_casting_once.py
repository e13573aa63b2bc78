"""A kernel is cast once for all microbatches, and an input once for the layers that share it."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import nnx
from fp8_helpers import eager_and_jitted, entries, every_recipe, linear
from oracle import E4M3, assert_same, normal

import nnx_fp8 as fp8

X, W = normal(0, 8, 16, amax=3), normal(1, 16, 4)


def casts_in(jaxpr, shape):
    """How many casts to FP8 of an array of this size a jaxpr has, and how many inside a loop."""
    total = looped = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "convert_element_type":
            out = equation.outvars[0].aval
            total += out.dtype in (E4M3, oracle.E2M1) and out.size == np.prod(shape)
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            found, deeper = casts_in(inner, shape)
            total += found
            looped += found if equation.primitive.name == "scan" else deeper
    return total, looped


def needed(function, *args):
    """The jaxpr of a function for an H100, without what no result depends on."""
    with fp8.hardware.target("h100"):
        jaxpr = jax.make_jaxpr(function)(*args).jaxpr
    return jax.interpreters.partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]


@pytest.mark.filterwarnings("ignore:.*only emulated")
@every_recipe
def test_no_microbatch_casts_the_kernel(recipe):
    layer, x = linear(normal(1, 256, 384), recipe), normal(0, 8, 256)
    step = fp8.grad(lambda m, x: (m(m(x)[:, :256]) ** 2).sum(), microbatches=2)
    total, looped = casts_in(needed(step, layer, x), (256, 384))
    assert total > 0 == looped


@eager_and_jitted
def test_a_kernel_that_each_microbatch_changes_is_cast_each_time(jit):
    class Growing(nnx.Module):
        def __init__(self):
            self.dot, self.w = fp8.Fp8DotGeneral("current"), nnx.Param(jnp.asarray(W))
            self.factor = nnx.Variable(jnp.float32(1))

        def __call__(self, x):
            self.factor[...] *= 2
            y = self.dot(x, self.w[...] * self.factor[...], (((1,), (0,)), ((), ())))
            return y.sum(), y

    _, y = jit(fp8.grad(Growing.__call__, has_aux=True, microbatches=2))(Growing(), X)
    for i, factor in enumerate([2, 4]):
        assert_same(y[i::2], oracle.round_trip(X[i::2], E4M3) @ oracle.round_trip(factor * W, E4M3))


def two_layers():
    """Their records differ, and both fit X."""
    layers = nnx.List([linear(W), linear(W)])
    for layer, amax in zip(layers, [4.0, 5.0], strict=True):
        layer.input_meta[...] = layer.input_meta[...].at[0].set(amax)
        for meta in (layer.kernel_meta, layer.grad_meta):
            meta[...] = meta[...].at[0].set(np.abs(W).max())
    return layers


@eager_and_jitted
@pytest.mark.parametrize(
    ("same_array", "assume_warm", "second_record"),
    [(True, False, 4), (False, False, 5), (True, True, 5)],
)
def test_layers_that_share_an_input_scale_it_alike_and_keep_their_own_histories(
    jit, same_array, assume_warm, second_record
):
    def loss(layers, x):
        ys = layers[0](x), layers[1](x if same_array else x + 0)
        return sum(ys).sum(), ys

    layers, step = two_layers(), fp8.grad(loss, has_aux=True, assume_warm=assume_warm)
    _, ys = jit(step)(layers, jnp.asarray(X))
    for y, record in zip(ys, [4, second_record], strict=True):
        assert_same(y, oracle.round_trip(X, E4M3, record) @ oracle.round_trip(W, E4M3))
    assert [entries(layer.input_meta) for layer in layers] == [[3, 4], [3, 5]]


def test_no_record_is_borrowed_from_another_trace():
    def loss(layers, x):
        inner = jax.checkpoint(lambda layer: layer(x))(layers[0])
        return (inner + layers[1](x)).sum()

    with jax.checking_leaks():
        grads = nnx.jit(fp8.grad(loss))(two_layers(), X)
    expected = oracle.round_trip(X, E4M3, 5).T @ oracle.round_trip(
        np.ones((8, 4)), oracle.E5M2, np.abs(W).max()
    )
    assert_same(grads[1]["kernel"][...], expected)


@eager_and_jitted
def test_a_custom_vjp_that_recomputes_its_layers_gives_the_plain_results(jit):
    def loss(layers, x):
        return sum((layer(x) ** 2).sum() for layer in layers)

    def backward(saved, dy):
        layers, x = saved
        return *jax.vjp(lambda layers: loss(layers, x), layers)[1](dy), None

    recomputing = jax.custom_vjp(loss)
    recomputing.defvjp(lambda *args: (loss(*args), args), backward)

    def two_steps(f):
        x, layers, step = jnp.asarray(X), two_layers(), jit(fp8.value_and_grad(f))
        first = step(layers, x)
        layers[0].input_meta[...] *= 1.7  # The same array comes again, and meets a new record.
        return jax.tree.leaves((first, step(layers, x), layers))

    assert_same(tuple(two_steps(recomputing)), two_steps(loss))


def test_the_casts_for_a_gpu_gather_nothing_on_a_mesh():
    """jax 0.10 cannot shard a layout constraint, and gathers its whole operand instead."""
    options = {"activation": "silu", "gated": True, "use_bias": False, "rngs": nnx.Rngs(0)}
    mlp = fp8.Fp8NormMLP(16, 32, **options)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("data")))
    step = jax.jit(fp8.grad(lambda mlp, x: mlp(x).sum(), assume_warm=True))
    with fp8.hardware.target("h100"):
        program = step.lower(mlp, x).compile().as_text()
    assert "all-reduce" in program and "all-gather" not in program


@pytest.mark.parametrize("kind", ["linear", "einsum", "conv"])
def test_converted_layers_share_an_input_that_each_promotes_with_another_layer_between(kind):
    options = {"dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)}
    layer = {
        "linear": lambda: nnx.Linear(16, 16, **options),
        "einsum": lambda: nnx.Einsum("bti,io->bto", (16, 16), **options),
        "conv": lambda: nnx.Conv(16, 16, 1, **options),
    }[kind]()
    layers = nnx.List([nnx.clone(layer) for _ in range(3)])
    fp8.convert(layers, "delayed")
    metas = [meta for path, meta in nnx.to_flat_state(nnx.state(layers)) if "input_meta" in path]
    for meta, amax in zip(metas, [4.0, 4.0, 5.0], strict=True):
        meta[...] = meta[...].at[0].set(amax)

    def loss(layers, x):
        y = layers[0](x)
        z, again = layers[1](y), layers[2](x)
        return (z + again).sum(), (y, again)

    _, (y, again) = nnx.jit(fp8.grad(loss, has_aux=True))(layers, X[None])
    np.testing.assert_array_equal(y, again)  # Its own record would round the input otherwise.
