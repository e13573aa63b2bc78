"""How histories are kept, and when they are used."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from flax import nnx
from flax.linen import fp8_ops
from fp8_helpers import eager_and_jitted, entries, histories, linear, products
from oracle import E4M3, assert_same, decibels, normal

import nnx_fp8 as fp8
from nnx_fp8.errors import warn_once

X, W, DY = normal(0, 24, 32, amax=1), normal(1, 32, 16), normal(2, 24, 16, amax=1)


def total(model, x):
    return model(x).sum()


def warmed(recipe="delayed"):
    layer = linear(W, recipe)
    products(layer, X, DY)
    return layer


@eager_and_jitted
def test_two_uses_record_one_entry_their_max(jit):
    layer = linear(W)
    jit(fp8.grad(lambda m: 2 * m(3 * X).sum() + 7 * m(5 * X).sum()))(layer)
    assert entries(layer.input_meta) == [5]
    assert entries(layer.grad_meta) == [7]
    assert entries(layer.kernel_meta) == [np.abs(W).max()]


@pytest.mark.parametrize("margin", [0, 2])
def test_with_assume_warm_scales_are_those_of_flax_linen(margin):
    layer = linear(W, fp8.DelayedScaling(history_len=3, margin=margin))
    scale, history, scaled_for = jnp.ones(1), jnp.zeros(3), []
    for step, amax in enumerate([8, 1, 2, 3, 4, 5]):
        ours = layer.input_meta.scale
        y, _, _ = products(layer, amax * X, DY, assume_warm=step > 0)
        scale, history = fp8_ops.update_fp8_meta(amax * X, jnp.float8_e4m3fn, scale, history)
        if step:
            np.testing.assert_allclose(ours, scale[0] * 2**margin, rtol=2e-7)
            scaled_for.append(round(float(ours) * 448 / 2**margin))
            x = oracle.round_trip(amax * X, E4M3, scaled_for[-1] * 2**margin)
            assert_same(y, x @ oracle.round_trip(W, E4M3, np.abs(W).max() * 2**margin))
    assert scaled_for == [8, 8, 8, 3, 4]
    assert entries(layer.input_meta) == [5, 4, 3]


@eager_and_jitted
def test_the_first_step_is_as_accurate_as_later_ones(jit):
    layer, x, dy = linear(W), 1000 * X, np.float32(1e-7) * DY
    for _ in range(2):
        assert_same(products(layer, x, dy, jit=jit), oracle.linear(x, W, dy, "current"))


def test_plain_calls_ignore_recorded_scales_and_change_nothing():
    layer = warmed()
    before = histories(layer)
    assert_same(layer(10 * X), oracle.linear(10 * X, W, DY, "current")[0])
    assert histories(layer) == before


@eager_and_jitted
@pytest.mark.parametrize("how", ["eval", "view"])
def test_a_gradient_in_eval_mode_records_nothing(jit, how):
    layer = warmed()
    before = histories(layer)
    if how == "eval":
        layer.eval()
    view = nnx.view(layer, deterministic=True) if how == "view" else layer
    y = np.concatenate([oracle.linear(10 * x[None], W, DY[:1], "current")[0] for x in X])
    grads = oracle.linear(10 * X, W, DY, "current")[1:]
    assert_same(products(view, 10 * X, DY, jit=jit), (y, *grads))
    assert histories(layer) == before
    layer.train()
    products(layer, 10 * X, DY)
    assert entries(layer.input_meta) == [10, 1]


@eager_and_jitted
def test_a_layer_that_did_not_run_keeps_its_history(jit):
    used, idle = warmed(), warmed()
    before = histories(idle)
    jit(fp8.grad(lambda m: m[0](2 * X).sum()))(nnx.List([used, idle]))
    assert entries(used.input_meta) == [2, 1]
    assert histories(idle) == before


@eager_and_jitted
def test_a_frozen_base_under_lora_still_follows(jit):
    model = nnx.LoRA(32, 2, 16, base_module=linear(W), rngs=nnx.Rngs(0))
    step = fp8.grad(lambda m: 3 * m(4 * X).sum(), argnums=nnx.DiffState(0, nnx.LoRAParam))
    assert set(jit(step)(model)) == {"lora_a", "lora_b"}
    assert entries(model.base_module.input_meta) == [4]
    assert entries(model.base_module.grad_meta) == [3]


@eager_and_jitted
@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(0.1)),
        optax.adamw(0.1, weight_decay=0.5),
        optax.MultiSteps(optax.adam(0.1), 2),
        optax.apply_if_finite(optax.adam(0.1), 3),
    ],
    ids=["clip", "decay", "MultiSteps", "apply_if_finite"],
)
def test_no_optimizer_touches_an_amax(jit, tx):
    layer = linear(W)
    optimizer = nnx.Optimizer(layer, tx, wrt=nnx.Param)
    step = jit(lambda layer, optimizer: optimizer.update(layer, fp8.grad(total)(layer, 100 * X)))
    step(layer, optimizer), step(layer, optimizer)
    assert entries(layer.input_meta) == [100, 100]
    assert not np.array_equal(layer.kernel[...], W)
    assert not [path for path, _ in nnx.to_flat_state(nnx.state(optimizer)) if "meta" in str(path)]


def test_with_assume_warm_a_spike_is_clipped_recorded_and_then_right():
    layer = warmed()
    y, _, _ = products(layer, 1000 * X, DY, assume_warm=True)
    assert_same(y, oracle.round_trip(1000 * X, E4M3, amax=1) @ oracle.round_trip(W, E4M3))
    assert entries(layer.input_meta) == [1000, 1]
    assert_same(products(layer, 1000 * X, DY), oracle.linear(1000 * X, W, DY, "current"))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("assume_warm", [False, True])
@pytest.mark.parametrize("rows", [24, 24 * 64])  # XLA reduces large arrays another way
@pytest.mark.optimized
def test_a_non_finite_input_shows_and_is_not_recorded(bad, assume_warm, rows):
    layer, x = warmed(), np.resize(X, (rows, 32))
    step = nnx.jit(fp8.value_and_grad(total, assume_warm=assume_warm))
    x[3, 3] = bad
    assert not np.isfinite(step(layer, x)[0])
    x[3, 3] = 7
    assert np.isfinite(step(layer, x)[0])
    # Before jax 0.12, a CPU's max over a large array skips NaNs, and so gives the rest's amax.
    skips_nan = rows > 24 and jax.__version_info__ < (0, 12) and jax.default_backend() == "cpu"
    assert entries(layer.input_meta) == ([7, 1, 1] if skips_nan and np.isnan(bad) else [7, 1])


def test_assume_warm_is_equal_when_true_and_loud_when_false():
    layer = linear(W)
    assert not fp8.is_warm(layer)
    assert np.isnan(products(nnx.clone(layer), X, DY, assume_warm=True)[0]).all()
    products(layer, 3 * X, DY)
    assert fp8.is_warm(layer)
    expected = products(nnx.clone(layer), X, DY)
    assert_same(products(layer, X, DY, assume_warm=True), expected, db=np.inf)


@eager_and_jitted
def test_stock_grad_is_accurate_and_warns_once(jit):
    model = nnx.Sequential(warmed(), linear(W.T))
    before = histories(model)
    warn_once.cache_clear()
    jax.clear_caches()
    step = nnx.grad(total, argnums=nnx.DiffState(0, nnx.All(nnx.Param, nnx.PathContains(1))))
    with warnings.catch_warnings(record=True, action="always", category=fp8.Fp8Warning) as caught:
        grads = jit(step)(model, 50 * X)
        jit(step)(model, X[:5])
    (warning,) = caught
    assert "fp8.grad" in str(warning.message)
    assert warning.filename == __file__
    hidden = oracle.linear(50 * X, W, DY, "current")[0]
    assert_same(
        grads["layers"][1]["kernel"][...], oracle.linear(hidden, W.T, 0 * X + 1, "current")[2]
    )
    assert histories(model) == before


def test_reset_after_new_weights():
    layer = warmed()
    layer.kernel[...] *= 100
    expected = oracle.linear(X, layer.kernel[...], DY, "current")
    assert decibels(products(nnx.clone(layer), X, DY, assume_warm=True)[0], expected[0]) < 3
    fp8.reset(layer)
    assert not fp8.is_warm(layer)
    assert_same(products(layer, X, DY), expected)


@eager_and_jitted
def test_after_freeze_a_row_does_not_depend_on_the_others(jit):
    layer, call = warmed(), jit(lambda layer, x: layer(x))
    calm, wild = X / 3, np.concatenate([X[:1] / 3, 777 * X[1:]])
    assert not np.array_equal(call(layer, calm)[0], call(layer, wild)[0])
    fp8.freeze(layer)
    np.testing.assert_array_equal(call(layer, calm)[0], call(layer, wild)[0])
    assert_same(call(layer, calm), oracle.round_trip(calm, E4M3, 1) @ oracle.round_trip(W, E4M3))
    fp8.freeze(layer, False)
    assert_same(call(layer, wild), oracle.linear(wild, W, DY, "current")[0])


def test_freeze_says_where_it_cannot_keep_its_promise():
    for recipe in ("delayed", "current"):
        with pytest.raises(fp8.UserError, match="No scales are recorded"):
            fp8.freeze(linear(W, recipe))
    with pytest.warns(fp8.Fp8Warning, match="recorded for cold,"):
        fp8.freeze(nnx.Dict(warm=warmed(), cold=linear(W)))


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_track_and_record_on_split_state(jit):
    layer = linear(W)
    graphdef, params, metas = nnx.split(layer, nnx.Param, fp8.Fp8Meta)

    def loss(params, metas):
        model = nnx.merge(graphdef, params, fp8.track(metas))
        return model(3 * X).sum() + model(5 * X).sum()

    def by_grad(metas):
        return fp8.record(metas, jax.grad(loss, argnums=(0, 1))(params, metas)[1])

    def by_vjp(metas):
        return fp8.record(metas, jax.vjp(loss, params, metas)[1](1.0)[1])

    assert entries(jit(by_vjp)(jit(by_grad)(metas))["input_meta"]) == [5, 5]
    assert entries(layer.input_meta) == []
    fp8.record(layer, jax.grad(lambda model: fp8.track(model)(2 * X).sum())(layer))
    assert entries(layer.input_meta) == [2]
    with pytest.raises(fp8.UserError, match="nothing for the meta"):
        fp8.record(metas, params)
