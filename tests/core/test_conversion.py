import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from flax import nnx
from fp8_helpers import eager_and_jitted, entries, every_recipe, histories
from oracle import E4M3, assert_same, decibels, normal

import nnx_fp8 as fp8

X = normal(0, 2, 6, 16, amax=5)


def rounded(x, w, equation="...i,io->...o"):
    return np.einsum(equation, oracle.round_trip(x, E4M3), oracle.round_trip(w[...], E4M3))


class Doubled(nnx.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


class ByHand(nnx.Linear):
    def __call__(self, x):
        return x @ self.kernel[...]


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.attention = nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs)
        self.blocks = nnx.List([nnx.Linear(16, 16, rngs=rngs), Doubled(16, 16, rngs=rngs)])
        self.einsum = nnx.Einsum("btd,de->bte", (16, 16), rngs=rngs)
        self.general = nnx.LinearGeneral((6, 16), 16, axis=(1, 2), rngs=rngs)
        self.head = nnx.Linear(16, 3, rngs=rngs)

    def encode(self, x):
        return self.blocks[0](x)

    def __call__(self, x):
        x = self.blocks[1](self.encode(self.attention(x)))
        return self.head(self.general(self.einsum(x)))


def test_every_kind_of_layer_becomes_fp8_through_any_method():
    model = Model()
    assert len(fp8.convert(model, "delayed").converted) == 9
    assert_same(model.encode(X), rounded(X, model.blocks[0].kernel))
    assert_same(model.blocks[1](X), 2 * rounded(X, model.blocks[1].kernel))
    assert_same(model.einsum(X), rounded(X, model.einsum.kernel))
    assert_same(model.general(X), rounded(X, model.general.kernel, "btd,tde->be"))
    query = model.attention.query
    assert_same(query(X), rounded(X, query.kernel, "btd,dhk->bthk"))
    np.testing.assert_array_equal(copy.deepcopy(model)(X), model(X))


@eager_and_jitted
def test_params_ties_and_an_existing_optimizer_survive(jit):
    model = Model()
    model.blocks[1].kernel = model.blocks[0].kernel
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    params = nnx.to_flat_state(nnx.state(model, nnx.Param))
    fp8.convert(model)
    after = nnx.to_flat_state(nnx.state(model, nnx.Param))
    assert [(path, id(p)) for path, p in after] == [(path, id(p)) for path, p in params]

    def loss(model):
        return (model(X) ** 2).mean()

    before = loss(model)
    jit(lambda model, optimizer: optimizer.update(model, fp8.grad(loss)(model)))(model, optimizer)
    assert loss(model) < before
    assert fp8.is_warm(model)
    assert model.blocks[1].kernel is model.blocks[0].kernel
    assert entries(model.attention.query.dot_general.input_meta) == [5]


def test_converting_back_restores_the_model():
    model, original = Model(), Model()
    fp8.convert(model)
    assert 15 < decibels(model(X), original(X)) < 40
    fp8.convert(model, None)
    np.testing.assert_array_equal(model(X), original(X))
    assert jax.tree.structure(model) == jax.tree.structure(original)


def test_built_layers_change_recipe_and_the_same_recipe_keeps_its_history():
    mlp = fp8.Fp8NormMLP(16, 8, recipe=None, rngs=nnx.Rngs(0))
    fp8.convert(mlp, "delayed")
    fp8.grad(lambda m: m(X).sum())(mlp)
    fp8.convert(mlp, "delayed")
    assert fp8.is_warm(mlp) and len(histories(mlp)) == 6
    fp8.convert(mlp, "mxfp8")
    assert not histories(mlp)
    np.testing.assert_array_equal(
        mlp(X), fp8.Fp8NormMLP(16, 8, recipe="mxfp8", rngs=nnx.Rngs(0))(X)
    )


def test_filters_mix_recipes_and_the_report_says_why():
    model = Model()
    model.by_hand = ByHand(16, 16, rngs=nnx.Rngs(0))
    model.hooked = nnx.Linear(16, 16, dot_general=fp8.fast_dot_general, rngs=nnx.Rngs(0))
    model.conv = nnx.Conv(16, 16, 3, rngs=nnx.Rngs(0))
    report = fp8.convert(model, "rowwise", exclude=["attention", "*.1"], min_size=8)
    assert report.converted == ["blocks.0", "einsum", "general"]
    assert report.skipped["head"] == "16 x 3 is below min_size=8"
    assert report.skipped["attention.key"] == report.skipped["blocks.1"] == "excluded"
    for text in ("does its own matmul", "dot_general of its own", "Conv has no FP8 form"):
        assert text in str(report)

    fp8.convert(model, "delayed", include=lambda path, layer: isinstance(layer, Doubled))
    assert model.blocks[0].dot_general.recipe == fp8.RowwiseScaling()
    assert {path[:2] for path in histories(model)} == {("blocks", 1)}


@pytest.mark.parametrize("option", ["include", "exclude"])
def test_a_filter_that_matches_nothing_lists_the_paths_and_changes_nothing(option):
    model = Model()
    with pytest.raises(fp8.UserError, match=r"'haed' matches no layer.*blocks\.0.*head"):
        fp8.convert(model, **{option: ["blocks", "haed"]})
    assert not histories(model)


def test_a_shared_layer_is_one_layer_under_either_name():
    model = Model()
    model.twin = model.head
    assert fp8.convert(model, include="twin").converted == ["head"]


def test_stacked_layers_get_a_history_each():
    keys = jax.random.split(jax.random.key(0), 2)
    stack = nnx.vmap(lambda key: nnx.Linear(16, 16, rngs=nnx.Rngs(key)))(keys)
    fp8.convert(stack)
    fp8.grad(lambda m: nnx.vmap(lambda m, x: m(x))(m, X).sum())(stack)
    np.testing.assert_array_equal(stack.dot_general.input_meta[:, 0], jnp.abs(X).max((1, 2)))


def test_a_sharded_model_keeps_its_shardings():
    with jax.set_mesh(jax.make_mesh((2,), ("model",), devices=jax.devices("cpu")[:2])):
        init = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))
        layer = nnx.Linear(16, 16, kernel_init=init, rngs=nnx.Rngs(0))
        fp8.convert(layer)
        grads = nnx.jit(fp8.grad(lambda m: m(X).sum()))(layer)
    assert (
        layer.kernel[...].sharding.spec
        == grads["kernel"][...].sharding.spec
        == jax.P(None, "model")
    )
    assert entries(layer.dot_general.input_meta) == [5]


def test_a_hook_of_ones_own_module_is_converted_too():
    model = nnx.Dict(mixer=nnx.Dict(dot_general=fp8.Fp8DotGeneral("delayed")))
    assert fp8.convert(model, "rowwise").converted == ["mixer"]
    assert model.mixer.dot_general.recipe == fp8.RowwiseScaling()


@every_recipe
@pytest.mark.parametrize("target", ["cpu", "b200"])
@pytest.mark.filterwarnings("ignore:.*only emulated")
@pytest.mark.slow
def test_built_and_converted_layers_give_the_same_bits_in_bfloat16(recipe, target):
    options = {"dtype": jnp.bfloat16, "bias_init": nnx.initializers.normal(1)}
    built = fp8.Fp8Linear(16, 8, recipe=recipe, rngs=nnx.Rngs(0), **options)
    built.kernel_grad = "narrow"  # as the stock layer's is
    converted = nnx.Linear(16, 8, rngs=nnx.Rngs(0), **options)
    fp8.convert(converted, recipe)
    step = nnx.jit(fp8.value_and_grad(lambda m, x: (m(x) ** 2).sum(), argnums=(0, 1)))
    with fp8.hardware.target(target):
        for x in (X, X / 2):
            ours, theirs = ((m(x), step(m, x)) for m in (converted, built))
            for a, b in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
                np.testing.assert_array_equal(a, b, strict=True)
    assert list(histories(built).values()) == list(histories(converted).values())


def test_every_kind_of_converted_layer_rounds_its_kernel_once():
    options = {"dtype": jnp.bfloat16, "use_bias": False, "rngs": nnx.Rngs(0)}
    general = nnx.LinearGeneral(16, 8, **options)
    einsum = nnx.Einsum("bti,io->bto", (16, 8), dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    for layer, hook in [(general, "dot_general"), (einsum, "einsum_op")]:
        plain = layer(X)
        fp8.convert(layer)
        fp8.grad(lambda m: m(X).sum())(layer)
        assert entries(getattr(layer, hook).kernel_meta) == [np.abs(layer.kernel[...]).max()]
        getattr(layer, hook).recipe = None
        np.testing.assert_array_equal(layer(X), plain, strict=True)


def test_a_restore_carries_histories_between_built_and_converted_layers(tmp_path):
    from nnx_fp8.training import restore, save

    built = nnx.Sequential(fp8.Fp8Linear(16, 8, rngs=nnx.Rngs(0)))
    converted = nnx.Sequential(nnx.Linear(16, 8, rngs=nnx.Rngs(0)))
    fp8.convert(converted)
    for step, (source, goal) in enumerate([(built, converted), (converted, built)]):
        fp8.grad(lambda m, factor: m(factor * X).sum())(source, step + 1)
        restored = restore(save(tmp_path, source, step=step), goal)
        assert not restored.created and not restored.dropped
        assert list(histories(goal).values()) == list(histories(source).values())
    assert entries(built.layers[0].input_meta) == [10, 5]


def through_a_helper(layer, x):
    return nnx.Linear.__call__(layer, x)


def test_a_subclass_is_judged_by_what_its_call_does():
    class Indirect(nnx.Linear):
        def __call__(self, x, gain):
            return through_a_helper(self, x * gain)

    class OnlyMentionsIt(ByHand):
        def unused(self):
            return self.dot_general

    class Picky(nnx.Linear):
        def __call__(self, x, *, mode):
            return super().__call__(x)

    def stacked(cls):
        return nnx.vmap(lambda key: cls(16, 16, rngs=nnx.Rngs(key)))(keys)

    keys = jax.random.split(jax.random.key(0), 2)
    model = nnx.Dict({cls.__name__: stacked(cls) for cls in (Indirect, OnlyMentionsIt, Picky)})
    report = fp8.convert(model)
    assert (report.converted, list(report.skipped)) == (["Indirect", "Picky"], ["OnlyMentionsIt"])
    assert report.unchecked == ["Picky"] and "could not be tried: Picky" in str(report)


def test_a_subclass_may_be_unhashable_or_skip_the_stock_init():
    class Unhashable(nnx.Linear):
        __hash__ = None

    class Bare(nnx.Linear):
        def __init__(self):
            self.kernel = nnx.Param(jnp.ones((16, 16)))

    report = fp8.convert(nnx.Dict(a=Unhashable(16, 16, rngs=nnx.Rngs(0)), b=Bare()))
    assert (report.converted, report.skipped) == (["a"], {"b": "Bare has no FP8 form"})


def test_a_map_gives_each_path_or_glob_its_recipe_and_later_entries_win():
    model = Model()
    fp8.convert(model, "current", include="head")
    report = fp8.convert(model, {"blocks": "delayed", "blocks.1": "rowwise", "head": None})
    assert report.recipe == {
        "blocks.0": fp8.DelayedScaling(),
        "blocks.1": fp8.RowwiseScaling(),
        "head": None,
    }
    assert [layer.recipe.name for layer in model.blocks] == ["delayed", "rowwise"]
    assert model.head.dot_general is jax.lax.dot_general
    assert report.skipped["einsum"] == "not included"
    assert "Converted to FP8 (rowwise): 1\n  blocks.1\n" in str(report)
    with pytest.raises(fp8.UserError, match="path='tail' matches no layer"):
        fp8.convert(model, {"blocks.0": None, "tail": "delayed"})
    assert model.blocks[0].recipe == fp8.DelayedScaling()
