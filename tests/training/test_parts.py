"""The recipes that a checkpoint stores, and restoring one of its parts."""

import json
from pathlib import Path

import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from toy_training import Line, arrays_of, assert_same_bits, fixed

import nnx_fp8 as fp8
from nnx_fp8.sharding import make_mesh, place
from nnx_fp8.training import restore, save

SHORT = fp8.DelayedScaling(history_len=3)
RECIPES = {"layers.0": SHORT, "layers.2": fp8.RowwiseScaling()}


def build(recipes=None, scale=1.0):
    layers = (nnx.Linear(4, 4, kernel_init=fixed(scale), rngs=nnx.Rngs(0)) for _ in range(3))
    model = nnx.Sequential(*layers)
    fp8.convert(model, recipes)
    return model


def recipes_of(model):
    return [getattr(layer, "recipe", None) for layer in model.layers]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, average = build(RECIPES, 0.5), build("current", 0.25)
    model.layers[0].dot_general.input_meta[...] = jnp.arange(3.0)
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    optimizer.step[...] += 7
    state = {"average": average, "metrics": nnx.Dict()}
    return save(tmp_path_factory.mktemp("saved"), model, optimizer, state=state), model, average


@pytest.mark.parametrize("own", [None, "mxfp8"])
def test_convert_gives_each_layer_its_saved_recipe_and_histories(saved, own, capsys):
    folder, original, _ = saved
    model, mesh = build(own), make_mesh("data=2")
    place(model, mesh)
    restore(folder, model, convert=True)
    assert recipes_of(model) == [SHORT, None, fp8.RowwiseScaling()]
    assert_same_bits(arrays_of(model), arrays_of(original))
    assert model.layers[0].dot_general.input_meta[...].devices() == set(mesh.devices.flat)
    assert not capsys.readouterr().err


def test_without_convert_the_model_keeps_its_recipes_and_each_difference_is_named(saved, capsys):
    model = build({"layers.0": "delayed", "layers.1": "current"})
    assert restore(saved[0], model).other_recipes == {
        "layers.0": ("delayed(history_len=3)", "delayed(history_len=16)"),
        "layers.1": ("none", "current"),
        "layers.2": ("rowwise", "none"),
    }
    assert recipes_of(model) == [fp8.DelayedScaling(), fp8.CurrentScaling(), None]
    assert "The recipe of layers.2 was rowwise, and is none here" in capsys.readouterr().err


def test_a_model_that_does_not_fit_is_not_converted_either(saved):
    model = build()
    model.extra = Line()
    with pytest.raises(fp8.UserError, match="extra/weight"):
        restore(saved[0], model, convert=True)
    assert recipes_of(model) == [None] * 3


def test_a_matmul_by_hand_needs_a_trace_but_not_its_recipe(tmp_path):
    class ByHand(Line):
        def __call__(self, x):
            return x @ self.weight[...]

    def converted(recipe):
        model = ByHand((4, 4))
        fp8.convert(model, recipe, trace=lambda model: model(jnp.ones((2, 4))))
        return model

    save(tmp_path, converted(SHORT))
    with pytest.raises(fp8.UserError, match=r"recipes for weight.*trace="):
        restore(tmp_path, ByHand((4, 4)), convert=True)
    restore(tmp_path, model := converted("current"), convert=True)
    assert model.fp8_sites["weight"].recipe == SHORT


def test_a_checkpoint_without_recipes_says_so():
    layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    with pytest.raises(fp8.UserError, match="saved before checkpoints held their recipes"):
        restore(Path(__file__).with_name("format_1"), layer, convert=True)


def test_one_part_is_restored_alone_or_beside_the_model(saved):
    folder, original, average = saved
    restore(folder, alone := build(), part="average", convert=True)
    assert recipes_of(alone) == [fp8.CurrentScaling()] * 3
    restored = restore(folder, model := build(RECIPES), state={"average": (beside := build())})
    assert list(restored.other_recipes) == [f"average/layers.{i}" for i in range(3)]
    for ours, theirs in ((alone, average), (beside, average), (model, original)):
        assert_same_bits(arrays_of(ours), arrays_of(theirs))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    restore(folder, optimizer, part="optimizer")
    assert optimizer.step[...] == 7
    restore(folder, nnx.Dict(), part="metrics")
    with pytest.raises(fp8.UserError, match=r"no part 'ema'\. .*model, optimizer, average"):
        restore(folder, build(), part="ema")


def test_only_further_state_needs_format_4(saved, tmp_path):
    manifests = (folder / "manifest.json" for folder in (saved[0], save(tmp_path, saved[1])))
    assert [json.loads(path.read_text())["version"] for path in manifests] == [4, 1]
