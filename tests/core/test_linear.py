import copy

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import oracle
import pytest
from flax import nnx
from fp8_helpers import (
    NEAREST,
    eager_and_jitted,
    entries,
    every_recipe,
    histories,
    linear,
    products,
)
from oracle import assert_same, decibels, normal

import nnx_fp8 as fp8
from nnx_fp8.errors import warn_once

X, W, DY = normal(0, 24, 32), normal(1, 32, 16), normal(2, 24, 16)


@pytest.mark.parametrize("recipe", ["current", "rowwise", "mxfp8"])
@pytest.mark.optimized
def test_products_equal_torchao(recipe):
    ref = np.load(oracle.REFERENCE / "torchao.npz")
    actual = products(linear(ref["kernel"], recipe), ref["x"], ref["dy"])
    assert_same(actual, tuple(ref[f"{recipe}_{name}"] for name in ("y", "dx", "dkernel")), db=120)


@every_recipe
@pytest.mark.parametrize("shape", [(7, 48, 50), (7, 50, 712), (197, 712, 10)])
def test_odd_shapes_match_the_oracle(recipe, shape):
    rows, inputs, outputs = shape
    x, w, dy = normal(0, rows, inputs), normal(1, inputs, outputs), normal(2, rows, outputs)
    assert_same(products(linear(w, recipe), x, dy), oracle.linear(x, w, dy, recipe))


@pytest.mark.filterwarnings("ignore:.*only emulated")
@every_recipe
@pytest.mark.parametrize("target", ["b200", "a100"])
def test_accelerator_lowerings_give_the_same_values(recipe, target):
    x, w, dy = normal(0, 7, 50), normal(1, 50, 48), normal(2, 7, 48)
    with fp8.hardware.target(target):
        actual = products(linear(w, recipe), x, dy)
    # Block scales are no powers of two, so their bfloat16 emulation rounds once more.
    assert_same(actual, oracle.linear(x, w, dy, recipe), db=48 if recipe == "block" else 110)


@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
def test_fnuz_products_match_the_oracle(recipe):
    e4m3, e5m2 = ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz
    with fp8.hardware.target("mi300x"):
        actual = products(linear(W, recipe), X, DY)
    dtypes = (e4m3, e5m2 if recipe == "delayed" else e4m3)
    assert_same(actual, oracle.linear(X, W, DY, recipe, dtypes))


def test_emulation_on_an_accelerator_is_said_once():
    warn_once.cache_clear()
    with fp8.hardware.target("h100"), pytest.warns(fp8.Fp8Warning) as caught:
        linear(W, "mxfp8")(X), linear(W, "mxfp8")(X)
    (warning,) = caught
    assert "only emulated on sm_90" in str(warning.message)
    assert "delayed, current, rowwise" in str(warning.message)


def test_twin_of_nnx_linear():
    stock = nnx.Linear(32, 16, bias_init=nnx.initializers.normal(1), rngs=nnx.Rngs(3))
    plain, ours = (
        fp8.Fp8Linear(32, 16, recipe=r, bias_init=nnx.initializers.normal(1), rngs=nnx.Rngs(3))
        for r in (None, "delayed")
    )
    assert not histories(plain)
    np.testing.assert_array_equal(plain(X), stock(X))
    expected = oracle.linear(X, stock.kernel[...], DY, "delayed")[0] + np.asarray(stock.bias[...])
    assert_same(ours(X.reshape(2, 12, 32)), expected.reshape(2, 12, 16))


@every_recipe
def test_zeros_and_a_zero_kernel_that_still_learns(recipe):
    layer, zero = linear(0 * W, recipe), 0 * W
    y, dx, dw = products(layer, X, DY)
    assert not y.any() and not dx.any()
    assert_same(dw, oracle.linear(X, zero, DY, recipe)[2])
    assert not any(a.any() for a in products(linear(W, recipe), 0 * X, 0 * DY))


@every_recipe
@pytest.mark.optimized
def test_an_amax_of_1e_minus_37(recipe):
    x, w = np.sign(X) * np.float32(1e-37), W * 100
    layer = linear(w, recipe)
    for _ in range(2):
        assert_same(
            products(layer, x, DY)[0], x.astype(np.float64) @ w, 16 if recipe == NEAREST else 22
        )


@every_recipe
def test_an_empty_batch_and_a_single_vector(recipe):
    layer = linear(W, recipe)
    y, dx, dw = products(layer, X[:0], DY[:0])
    assert (y.shape, dx.shape) == ((0, 16), (0, 32)) and not dw.any()
    y, dx, dw = products(layer, X[0], DY[0])
    assert_same((y[None], dx[None], dw), oracle.linear(X[:1], W, DY[:1], recipe))


@pytest.mark.parametrize("target", ["cpu", "h100"])
@pytest.mark.parametrize(("dtype", "db"), [(jnp.float16, 65), (jnp.bfloat16, 44)])
def test_half_precision_compute(dtype, db, target):
    x, dy = X.astype(dtype), DY.astype(dtype)
    with fp8.hardware.target(target):
        y, dx, dw = products(linear(W, dtype=dtype), x, dy)
    assert (y.dtype, dx.dtype, dw.dtype) == (dtype, dtype, jnp.float32)
    expected = oracle.linear(x, W, dy, "delayed")
    assert_same((y, dx), expected[:2], db=db)
    assert_same(dw, expected[2])


@every_recipe
def test_x64_mode(recipe):
    with jax.enable_x64():
        layer = linear(W, recipe, param_dtype=jnp.float64)
        actual = products(layer, X.astype(np.float64), DY)
        assert all(a.dtype == jnp.float64 for a in actual)
        assert all(m.dtype == jnp.float32 for m in jax.tree.leaves(nnx.state(layer, fp8.Fp8Meta)))
    assert_same(actual, oracle.linear(X, W, DY, recipe))


@eager_and_jitted
def test_a_whole_model_cast_to_bfloat16(jit):
    layer = jax.tree.map(lambda a: a.astype(jnp.bfloat16), linear(W))
    x, dy = X.astype(jnp.bfloat16), DY.astype(jnp.bfloat16)
    assert_same(
        products(layer, x, dy, jit=jit), oracle.linear(x, layer.kernel[...], dy, "delayed"), 45
    )
    assert layer.input_meta[...].dtype == jnp.float32
    assert entries(layer.input_meta) == [float(abs(x).max())]


def test_strict_promotion_is_respected():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        for recipe in ("delayed", "mxfp8"):
            layer = linear(W, recipe, use_bias=True, dtype=jnp.bfloat16)
            assert decibels(products(layer, X, DY)[0], X @ W) > 24


@pytest.mark.parametrize("recipe", ["rowwise", "block", "mxfp8"])
@pytest.mark.optimized
def test_one_nan_reaches_exactly_the_outputs_that_depend_on_it(recipe):
    x = X.copy()
    x[3, 5] = np.nan
    y, dx, dw = products(linear(W, recipe), x, DY)
    np.testing.assert_array_equal(np.isnan(y), np.isnan(x @ W))
    np.testing.assert_array_equal(np.isnan(dw), np.isnan(x.T @ DY))
    assert np.isfinite(dx).all()


@every_recipe
@pytest.mark.optimized
def test_a_nan_or_infinity_shows_in_a_large_input(recipe):
    # Before jax 0.12, a CPU's max over an array this large skips NaNs, so no scale shows them.
    layer = linear(normal(1, 256, 16), recipe)
    for bad in (np.nan, np.inf):
        x = normal(0, 256, 256)
        x[3, 5] = bad
        assert np.isnan(layer(x)[3]).all()
        assert np.isnan(fp8.quantize(x, recipe).dequantize()[3, 5])


def test_prints_copies_and_round_trips_through_orbax(tmp_path):
    import orbax.checkpoint as ocp

    layer = linear(W)
    products(layer, X, DY)
    assert "Fp8Meta" in repr(layer)
    twin = copy.deepcopy(layer)
    products(layer, 2 * X, DY)
    assert (len(entries(twin.input_meta)), len(entries(layer.input_meta))) == (1, 2)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(layer))
        checkpointer.wait_until_finished()
        nnx.update(twin, checkpointer.restore(tmp_path / "state", nnx.state(twin)))
    assert histories(twin) == histories(layer)


def test_eager_steps_compile_nothing_after_the_first(caplog):
    layer = linear(W)
    for logging in (False, True):
        with jax.log_compiles(logging):
            layer(X)
            products(layer, X, DY, jit=lambda f: f)
    assert "Compiling" not in caplog.text
    with jax.log_compiles():
        layer(normal(0, 13, 32))
    assert "Compiling" in caplog.text


def test_bad_input_is_named():
    with pytest.raises(fp8.UserError, match=r"\(\.\.\., 32\), not \(24, 16\)"):
        linear(W)(DY)
    with pytest.raises(fp8.UserError, match="replaces dot_general"):
        linear(W, dot_general=fp8.fast_dot_general)
