"""In evaluation, an output depends only on its own row and its own past."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import nnx
from fp8_helpers import linear, products
from oracle import E4M3, assert_same, normal, round_trip

import nnx_fp8 as fp8
from nnx_fp8 import models
from nnx_fp8.autodiff.hoisting import with_weights_cast
from nnx_fp8.models.io.evaluation import evaluate

RECIPES = [*oracle.RECIPES, "nvfp4"]
# The others have no scale that two rows share, in any mode.
SHARING = ["delayed", "current", "nvfp4"]


class ByHand(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(1)
        self.w, self.experts = nnx.Param(rngs.normal((32, 32))), nnx.Param(rngs.normal((2, 32, 32)))

    def __call__(self, x):
        return jax.lax.ragged_dot((self.w[...] @ x.T).T, self.experts[...], jnp.array([5, 7]))


class Kinds(nnx.Module):
    """Each kind of site, side by side, so that none hides another's NaN."""

    def __init__(self, recipe):
        rngs = nnx.Rngs(0)
        self.stock = nnx.Linear(32, 32, rngs=rngs)
        self.general = nnx.LinearGeneral(32, 32, rngs=rngs)
        self.einsum = nnx.Einsum("bi,oi->bo", (32, 32), rngs=rngs)
        self.mlp = fp8.Fp8NormMLP(32, 32, activation="silu", gated=True, use_bias=False, rngs=rngs)
        self.experts = fp8.Fp8GroupedLinear(2, 32, 32, rngs=rngs)
        self.stored, self.by_hand = nnx.Linear(32, 32, rngs=rngs), ByHand()
        fp8.convert(self, recipe, trace=lambda model: model.by_hand(jnp.ones((12, 32))))
        if recipe != "nvfp4":
            fp8.compress(self, recipe, include="stored")
        fp8.add_lora(self, 2, include="general", rngs=rngs)

    def __call__(self, x):
        layers = self.stock, self.general, self.einsum, self.mlp, self.stored, self.by_hand
        return jnp.stack([*(layer(x) for layer in layers), self.experts(x, jnp.array([5, 7]))], 1)


def assert_rows_are_apart(call, x, seeds=range(6)):
    """Other rows are replaced by ones of any size, and one of them by a NaN or an infinity."""
    before = np.asarray(call(x))
    assert np.isfinite(before).all()
    for seed in seeds:
        rng = np.random.default_rng(seed)
        kept, changed = np.split(rng.permutation(len(x)), [rng.integers(1, len(x) - 1)])
        other = x.copy()
        other[changed] = normal(seed, *x[changed].shape) * 10 ** rng.uniform(-4, 4)
        if seed % 3:
            other[changed[0], ..., 3] = np.nan if seed % 3 == 1 else -np.inf
        after = np.asarray(call(other))
        np.testing.assert_array_equal(after[kept], before[kept])
        assert seed % 3 == 0 or np.isnan(after[changed[0]]).all()


@pytest.mark.parametrize("recipe", RECIPES)
def test_no_other_row_changes_the_bits_of_any_kind_of_layer(recipe):
    model = Kinds(recipe)
    if recipe == "current":
        model = nnx.view(model, deterministic=True)
    else:
        model.eval()
    assert_rows_are_apart(jax.jit(lambda x: model(x)), normal(0, 12, 32))


@pytest.mark.parametrize("recipe", SHARING)
@pytest.mark.filterwarnings("ignore:.*only emulated")
def test_nor_with_the_arithmetic_of_a_gpu(recipe):
    layer = linear(normal(1, 32, 32), recipe, dtype=jnp.bfloat16)
    layer.eval()
    x = normal(0, 12, 32)
    with fp8.hardware.target("h100"):
        exact = {"xla_allow_excess_precision": False}
        call = jax.jit(lambda x: layer(x).astype("f4"), compiler_options=exact)
        np.testing.assert_array_equal(call(x[:1]), call(x)[:1])
        assert_rows_are_apart(call, x)


def test_nor_in_a_frozen_model_of_which_only_a_part_has_records():
    model, x = Kinds("delayed"), normal(0, 12, 32)
    nnx.jit(fp8.grad(lambda m: m(x).sum()))(model)
    fp8.reset(model.stock)
    with pytest.warns(fp8.Fp8Warning, match="recorded for stock, so"):
        fp8.freeze(model)
    model.eval()
    assert_rows_are_apart(jax.jit(lambda x: model(x)), x)


@pytest.mark.parametrize("recipe", [*SHARING, "block"])
def test_nor_where_both_sides_of_a_bare_hook_are_activations(recipe):
    dot, x = fp8.Fp8DotGeneral(recipe), normal(0, 12, 32)

    def own_products(x):
        return jnp.diagonal(jnp.einsum("ad,bd->ab", x, x, _dot_general=dot))

    own_products(x)  # `jnp.einsum` caches this trace, in train() mode.
    dot.eval()
    assert_rows_are_apart(own_products, x)


@pytest.mark.parametrize("recipe", SHARING)
def test_each_row_is_scaled_as_a_tensor_of_its_own_and_training_is_not(recipe):
    x, w = normal(0, 6, 32) * np.logspace(-3, 3, 6, dtype="f4")[:, None], normal(1, 32, 16)
    layer = linear(w, recipe)
    alone, together = np.concatenate([layer(row[None]) for row in x]), layer(x)
    layer.eval()
    for row, expected, own in zip(layer(x), alone, x, strict=True):
        assert_same(row, expected)
        if recipe != "nvfp4":
            assert_same(row, round_trip(own, E4M3) @ round_trip(w, E4M3))
    layer.train()
    np.testing.assert_array_equal(products(layer, x, normal(2, 6, 16))[0], together)
    assert oracle.decibels(together[0], alone[0]) < 20


def test_a_layer_that_is_converted_later_joins_the_others_mode():
    model = nnx.Sequential(*(nnx.Linear(32, 32, rngs=nnx.Rngs(i)) for i in range(2)))
    fp8.convert(model, "current", include="layers.0")
    model.eval()
    fp8.convert(model, "current")
    assert_rows_are_apart(model, normal(0, 12, 32))


def gpt(recipe, experts=0):
    config = models.GPTConfig(
        vocab_size=64, context=16, layers=1, width=32, heads=2, experts=experts, init_std=0.3
    )
    return models.GPT(config, recipe, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("experts", [0, 4])
@pytest.mark.parametrize(
    "recipe", [r if r in SHARING else pytest.param(r, marks=pytest.mark.slow) for r in RECIPES]
)
def test_no_later_token_and_no_other_row_changes_the_bits_of_a_logit(recipe, experts):
    model = gpt(recipe, experts)
    model.eval()
    call = jax.jit(lambda ids: model(ids))
    for seed in range(8):
        rng = np.random.default_rng(seed)
        ids, other = rng.integers(64, size=(2, 4, 16))
        row, end = rng.integers(4), rng.integers(1, 16)
        other[row, :end] = ids[row, :end]
        other[row - 1, 0] = -(seed % 2)  # An unknown id makes its row NaN.
        before, after = call(ids), call(other)
        np.testing.assert_array_equal(after[row, :end], before[row, :end])
        assert np.isnan(after[row - 1]).all() == seed % 2


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["delayed", "nvfp4"])
def test_generation_and_scoring_go_by_row_in_any_mode(recipe):
    model = gpt(recipe)
    prompts = np.random.default_rng(0).integers(64, size=(4, 8, 4))
    prompts[:, 0] = prompts[0, 0]
    caches = model.transformer.empty_caches(8, 16)
    decode = with_weights_cast(lambda m, ids: m.decode(ids, caches, 0)[0], model, prompts[0])
    call = jax.jit(lambda decode, ids: decode(model, ids))
    assert len({np.asarray(call(decode, ids)[0]).tobytes() for ids in prompts}) == 1

    def first_rows_loss(ids):
        mask = np.arange(8)[:, None] == np.zeros((8, 4))
        return evaluate(model, [{"inputs": ids, "targets": ids, "mask": mask}])["loss"]

    assert len({first_rows_loss(ids) for ids in prompts}) == 1
    assert not model.transformer.blocks[0].attention.qkv.deterministic
