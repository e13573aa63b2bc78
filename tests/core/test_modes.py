"""Every mode of a layer, under every way of differentiating it, in every recipe."""

import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import nnx
from fp8_helpers import (
    NEAREST,
    RECIPES,
    eager_and_jitted,
    entries,
    histories,
    linear,
    named,
    products,
)
from oracle import E4M3, E5M2, assert_same, normal, round_trip

import nnx_fp8 as fp8
from nnx_fp8.errors import warn_once

X, W, DY = normal(0, 8, 32, amax=1), normal(1, 32, 16, amax=1), normal(2, 8, 16, amax=1)
# After a step on X, W and DY, these outgrow the first record and fit the other two.
LARGER_X, SMALLER_W, SMALLER_DY = 3 * X, W / 3, DY / 3


def loss(layer, x):
    y = layer(x)
    return (y * SMALLER_DY).sum(), y


TRANSFORMS = {
    "none": loss,
    "remat": nnx.remat(loss),
    "scan": lambda m, x: jax.tree.map(lambda a: a[0], jax.lax.map(lambda x: loss(m, x), x[None])),
    "vmap": lambda m, x: jax.tree.map(lambda a: a[0], jax.vmap(lambda x: loss(m, x))(x[None])),
}
GRADIENTS = {
    "fp8.grad": lambda f: fp8.grad(f, argnums=(0, 1), has_aux=True),
    "assume_warm": lambda f: fp8.grad(f, argnums=(0, 1), has_aux=True, assume_warm=True),
    "nnx.grad": lambda f: nnx.grad(f, argnums=(0, 1), has_aux=True),
}
MODES = [(training, frozen) for training in (True, False) for frozen in (False, True)]


def expected_products(recipe, training, records, frozen, classic):
    records &= recipe == "delayed"
    if recipe not in ("delayed", "current"):
        y, *grads = oracle.linear(LARGER_X, SMALLER_W, SMALLER_DY, recipe)
        if recipe == NEAREST and not training:  # Each row has an outer scale of its own.
            rows = np.concatenate([oracle.nvfp4(row[None]) for row in LARGER_X])
            y = rows @ oracle.nvfp4(SMALLER_W, 16)
        return y, *grads
    clips = classic if records else frozen
    x = round_trip(LARGER_X, E4M3, 1 if clips else None)
    rows = x if training or frozen else np.stack([round_trip(row, E4M3) for row in LARGER_X])
    w = round_trip(SMALLER_W, E4M3, 1 if records or frozen else None)
    dy = round_trip(SMALLER_DY, E5M2, 1 if records else None)
    return rows @ w, dy @ w.T, x.T @ dy


def combinations():
    """All for delayed scaling, which has state, and for other recipes every pair."""
    for (i, recipe), (j, transform) in itertools.product(*map(enumerate, (RECIPES, TRANSFORMS))):
        for jit in (False, True) if recipe == "delayed" else [j > 0 and (i + j) % 2 == 0]:
            quick = not jit and (recipe == "delayed" or transform == "none")
            yield pytest.param(recipe, transform, jit, marks=() if quick else pytest.mark.slow)


@pytest.mark.parametrize(("recipe", "transform", "jit"), list(combinations()), ids=named)
@pytest.mark.filterwarnings("ignore::nnx_fp8.Fp8Warning")
def test_every_combination_gives_the_oracles_products_and_records_as_documented(
    recipe, transform, jit
):
    start = linear(W, recipe)
    products(start, X, DY)
    start.kernel[...] = SMALLER_W
    for name, gradient in GRADIENTS.items():
        step = gradient(TRANSFORMS[transform])
        step = nnx.jit(step) if jit else step
        for training, frozen in MODES:
            layer = nnx.clone(start)
            layer.train() if training else layer.eval()
            if frozen and recipe in ("current", NEAREST):
                with pytest.raises(fp8.UserError, match="No scales are recorded"):
                    fp8.freeze(layer)
                continue
            fp8.freeze(layer, frozen)
            (grads, dx), y = step(layer, LARGER_X)
            records = training and name != "nnx.grad"
            expected = expected_products(recipe, training, records, frozen, name == "assume_warm")
            assert_same((y, dx, grads["kernel"][...]), expected)
            if recipe == "delayed":
                assert entries(layer.input_meta) == ([3, 1] if records else [1])


def layer_with_fixed_scales():
    layer = linear(W)
    products(layer, X, DY)
    layer.eval()
    fp8.freeze(layer)
    return layer


def test_a_layer_with_fixed_scales_in_eval_mode_can_be_diagnosed():
    (layer,) = fp8.diagnose(loss, layer_with_fixed_scales(), X, candidates=[]).layers
    assert layer.input.snr_db == pytest.approx(oracle.decibels(round_trip(X, E4M3), X), abs=0.01)


@eager_and_jitted
@pytest.mark.parametrize("training", [False, True])
def test_training_a_layer_with_fixed_scales_with_stock_grad_warns_and_clips_no_kernel(
    jit, training
):
    layer = layer_with_fixed_scales()
    layer.set_view(deterministic=not training)
    layer.kernel[...] = 10 * W
    warn_once.cache_clear()
    jax.clear_caches()
    with warnings.catch_warnings(action="error"):  # A gradient by the input alone trains nothing.
        jit(nnx.grad(loss, argnums=1, has_aux=True))(layer, X)
    with pytest.warns(fp8.Fp8Warning, match="fixed scales is being trained"):
        _, y = jit(nnx.grad(loss, has_aux=True))(layer, X)
    assert_same(y, round_trip(X, E4M3) @ round_trip(10 * W, E4M3))


@pytest.mark.parametrize("recipe", ["delayed", "block", "mxfp8"])
@pytest.mark.parametrize("op_by_op", [False, True])
@pytest.mark.slow
def test_debug_nans_stops_only_at_a_real_nan(recipe, op_by_op):
    layer, x = linear(W, recipe), X * (np.arange(8) > 0)[:, None]
    experts = fp8.Fp8GroupedLinear(1, 32, 16, recipe=recipe, rngs=nnx.Rngs(0))
    step = fp8.grad(lambda m, *args: m(*args).sum())
    with jax.debug_nans(), jax.debug_infs(), jax.disable_jit(op_by_op):
        for warm in (False, False, True):  # JAX checks a cached call in another way.
            products(layer, x, DY, jit=lambda f: f, assume_warm=warm)
        fp8.quantize(x, recipe).dequantize()
        if recipe == "delayed":
            step(experts, x, jnp.array([8]))
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        step(layer, np.where(X > 0.9, np.inf, X) * np.where(X < -0.9, np.inf, 1))


LAYERS = {
    "linear": lambda r: fp8.Fp8Linear(32, 16, recipe=r, rngs=nnx.Rngs(0)),
    "einsum": lambda r: fp8.Fp8Einsum("bi,io->bo", (32, 16), recipe=r, rngs=nnx.Rngs(0)),
    "mlp": lambda r: fp8.Fp8NormMLP(32, 16, recipe=r, rngs=nnx.Rngs(0)),
}


@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_assigning_a_recipe_gives_the_layer_that_was_built_with_it(make):
    layer = make("current")
    for recipe in ("delayed", fp8.DelayedScaling(history_len=3), "rowwise", None):
        layer.recipe, built = recipe, make(recipe)
        assert layer.recipe == built.recipe
        assert jax.tree.structure(layer) == jax.tree.structure(built)
        assert histories(layer) == histories(built)
        np.testing.assert_array_equal(layer(X), built(X))
    with pytest.raises(fp8.UserError, match="Unknown recipe"):
        layer.recipe = "fp9"


STOCK = {
    "linear": lambda rngs: nnx.Linear(32, 16, rngs=rngs),
    "general": lambda rngs: nnx.LinearGeneral(32, (2, 8), rngs=rngs),
    "einsum": lambda rngs: nnx.Einsum("bi,io->bo", (32, 16), rngs=rngs),
}


@pytest.mark.parametrize("make", STOCK.values(), ids=STOCK)
def test_assigning_a_recipe_to_a_converted_layer_is_converting_it_again(make):
    layer = make(nnx.Rngs(0))
    assert not hasattr(layer, "recipe")
    fp8.convert(layer, "current")
    for recipe in (None, "delayed", "mxfp8"):
        layer.recipe, converted = recipe, make(nnx.Rngs(0))
        fp8.convert(converted, recipe)
        assert nnx.clone(layer).recipe == fp8.recipes.resolve(recipe)
        assert histories(layer) == histories(converted)
        np.testing.assert_array_equal(layer(X), converted(X))
    stack = nnx.vmap(lambda key: make(nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 3))
    fp8.convert(stack, "current")
    stack.recipe = "delayed"
    assert {np.shape(history) for history in histories(stack).values()} == {(3, 16)}


def test_a_layers_own_attribute_named_recipe_stays_its_own():
    layer = STOCK["linear"](nnx.Rngs(0))
    layer.recipe = "soup"
    fp8.convert(layer, "current")
    for copy in (layer, nnx.clone(layer), jax.tree.map(lambda x: x, layer)):
        assert (copy.recipe, copy.dot_general.recipe) == ("soup", fp8.CurrentScaling())


def test_an_assigned_recipe_gives_each_stacked_layer_a_history_or_is_refused():
    stack = nnx.vmap(lambda key: fp8.Fp8GroupedLinear(2, 4, 4, recipe=None, rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0), 3)
    )
    stack.recipe = "delayed"
    assert (stack.input_meta.shape, stack.kernel_meta.shape) == ((3, 16), (3, 2, 16))
    hook = fp8.Fp8DotGeneral("current")
    with pytest.raises(fp8.UserError, match=r"Use fp8\.convert"):
        hook.recipe = "delayed"
    assert hook.recipe == fp8.CurrentScaling()
