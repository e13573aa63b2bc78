import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import nnx
from fp8_helpers import entries, linear, products
from oracle import E4M3, E5M2, assert_same, normal

import nnx_fp8 as fp8
from nnx_fp8.diagnostics.compiled.hlo import inspect

SIZES = np.array([0, 1, 33, 94, 0, 150])
ROWS = [slice(end - size, end) for size, end in zip(SIZES, np.cumsum(SIZES), strict=True)]
# Magnitudes differ from row to row and expert to expert, so a wrongly shared scale shows.
X = normal(0, 278, 50) * np.exp(4 * normal(1, 278, 1))
DY = normal(2, 278, 48) * np.exp(4 * normal(3, 278, 1))
W = normal(4, 6, 50, 48) * np.float32(3.0) ** np.arange(6, dtype=np.float32)[:, None, None]


def experts(recipe, use_bias=False):
    layer = fp8.Fp8GroupedLinear(6, 50, 48, recipe=recipe, use_bias=use_bias, rngs=nnx.Rngs(0))
    layer.kernel[...] = W
    return layer


def assert_groups_same(actual, expected):
    y, dx, dw = actual
    for rows, size, dw_i, expected_i in zip(ROWS, SIZES, dw, expected, strict=True):
        assert_same((y[rows], dx[rows], dw_i), expected_i)
        assert bool(size) == dw_i.any()


@pytest.mark.parametrize("recipe", ["rowwise", "block", "mxfp8", None])
def test_equals_a_loop_of_linear_layers(recipe):
    expected = [products(linear(w, recipe), X[r], DY[r]) for w, r in zip(W, ROWS, strict=True)]
    assert_groups_same(products(experts(recipe), X, DY, SIZES), expected)


@pytest.mark.parametrize("target", ["cpu", "h100"])
@pytest.mark.parametrize("recipe", ["delayed", "current"])
def test_per_tensor_recipes_match_the_oracle(recipe, target):
    x, dy = oracle.round_trip(X, E4M3), oracle.round_trip(DY, E5M2)
    kernels = [oracle.round_trip(w, E4M3) for w in W]
    expected = [(x[r] @ w, dy[r] @ w.T, x[r].T @ dy[r]) for w, r in zip(kernels, ROWS, strict=True)]
    layer = experts(recipe)
    with fp8.hardware.target(target):
        for _ in range(2):
            assert_groups_same(products(layer, X, DY, SIZES), expected)
    if recipe == "delayed":
        np.testing.assert_array_equal(layer.kernel_meta[:, 0], np.abs(W).max((1, 2)))
        assert entries(layer.input_meta) == [np.abs(X).max()] * 2


def test_each_row_gets_its_experts_bias():
    layer = experts("current", use_bias=True)
    layer.bias[...] = bias = normal(5, 6, 48)
    np.testing.assert_array_equal(layer(0 * X, SIZES), np.repeat(bias, SIZES, axis=0))
    grads = fp8.grad(lambda m: (m(X, SIZES) * DY).sum())(layer)
    assert_same(grads["bias"][...], np.stack([DY[r].sum(0) for r in ROWS]))


def test_sizes_change_without_a_recompile_and_no_row_is_dropped():
    traces = []
    call = jax.jit(lambda layer, sizes: traces.append(1) or layer(X, sizes))
    for sizes in ([278, 0, 0, 0, 0, 0], [1, 1, 1, 1, 129, 145], [0, 0, 128, 0, 0, 150]):
        owner = np.repeat(np.arange(6), sizes)
        expected = np.einsum("ri,rio->ro", X.astype(np.float64), W[owner])
        assert_same(call(experts(None), jnp.array(sizes)), expected)
    assert len(traces) == 1


def test_multiplies_at_most_a_tile_of_padding_per_expert():
    layer = nnx.eval_shape(lambda: fp8.Fp8GroupedLinear(8, 8, 8, use_bias=False, rngs=nnx.Rngs(0)))
    step = jax.jit(fp8.value_and_grad(lambda m, x, s: (m(x, s) ** 2).sum(), argnums=(0, 1)))
    program = inspect(step.lower(layer, jnp.ones((4096, 8)), jnp.full(8, 512)).compile())
    rows = [matmul.flops / (2 * 8 * 8) for matmul in program.matmuls]
    assert len(rows) == 3
    assert all(4096 <= n <= 4096 + 8 * 128 for n in rows)


def test_bad_sizes_raise_or_give_nan_when_traced():
    layer = experts("current")
    for sizes in (SIZES + 1, np.array([-1, 2, 33, 94, 0, 150])):
        with pytest.raises(fp8.UserError, match="add up to the 278 rows"):
            layer(X, sizes)
        assert np.isnan(jax.jit(lambda sizes: layer(X, sizes))(sizes)).all()
    with pytest.raises(fp8.UserError, match="6 group sizes"):
        layer(X, SIZES[1:])
    assert layer(X[:0], 0 * SIZES).shape == (0, 48)


@pytest.mark.parametrize("recipe", ["delayed", "rowwise", None])
@pytest.mark.parametrize("how", ["explicit", "shard_map"])
@pytest.mark.slow
def test_on_a_mesh(recipe, how):
    expected = products(experts(recipe), X, DY, SIZES)
    kind = jax.sharding.AxisType.Explicit if how == "explicit" else jax.sharding.AxisType.Auto
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (kind,), devices=jax.devices("cpu")[:2])):
        if how == "explicit":
            x = jax.device_put(X, jax.P("data"))
            assert_same(products(experts(recipe, use_bias=True), x, DY, SIZES), expected)
            return
        specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P("data")}
        twice = jax.shard_map(lambda m, x: m(x, SIZES) * DY, **specs)
        grads = nnx.jit(fp8.grad(lambda m, x: twice(m, x).sum()))(
            experts(recipe), np.tile(X, (2, 1))
        )
    assert_same(grads["kernel"][...], 2 * np.asarray(expected[2]))
