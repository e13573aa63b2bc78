"""Loading our own runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from zoo import GPT2, VIT, random_model, replace, weights_of

import nnx_fp8 as fp8
from nnx_fp8 import sharding
from nnx_fp8.data import load_tokenizer
from nnx_fp8.models import GPT, GPTConfig, ViTConfig, export, load_run, open_source
from nnx_fp8.models.io.loading import ImageInfo
from nnx_fp8.training import save

RECIPE = fp8.DelayedScaling(history_len=3, margin=1)
CONFIG = replace(GPT2, dropout=0.1)


def fill_histories(model):
    nnx.update(model, jax.tree.map(lambda h: h + 7, nnx.state(model, fp8.Fp8Meta)))


def all_histories(model):
    return np.concatenate([h.ravel() for h in jax.tree.leaves(nnx.state(model, fp8.Fp8Meta))])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A folder with steps 1 and 2, and each one's weights."""
    folder, weights = tmp_path_factory.mktemp("run"), {}
    for step in (1, 2):
        model = random_model(CONFIG, RECIPE, seed=step)
        fill_histories(model)
        save(folder, model, step=step, metadata={"tokenizer": load_tokenizer("byte").to_dict()})
        weights[step] = weights_of(model)
    return folder, weights


def test_a_run_loads_from_its_folder_alone(run):
    folder, weights = run
    model = load_run(folder)
    assert (model.config, model.recipe) == (CONFIG, RECIPE)
    assert model.transformer.dropout.deterministic
    assert (all_histories(model) == 7).all()
    np.testing.assert_equal(weights_of(model), weights[2])
    assert open_source(folder).tokenizer.encode("a").tolist() == [97]


def test_the_step_recipe_and_dtype_can_be_chosen(run):
    folder, weights = run
    model = load_run(folder, step=1, recipe=None, dtype="bfloat16")
    assert (model.recipe, model.config.dtype) == (None, "bfloat16")
    np.testing.assert_equal(weights_of(model), weights[1])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.dtype("bfloat16"), np.float32], ids=repr)
def test_a_dtype_object_does_what_its_name_does(tmp_path, dtype):
    name = jnp.dtype(dtype).name
    for cls in (GPTConfig, ViTConfig):
        assert cls(dtype=dtype) == cls(dtype=name)
    model = random_model(replace(GPT2, layers=1, dtype=dtype))
    save(tmp_path / "run", model)
    assert load_run(tmp_path / "run").config.dtype == name
    assert load_run(tmp_path / "run", dtype=jnp.float32).config.dtype == "float32"
    export(model, tmp_path / "exported", format=dtype)
    loaded = GPT.from_pretrained(tmp_path / "exported", dtype=dtype)
    assert loaded.config.dtype == name
    for path, weight in weights_of(loaded).items():
        np.testing.assert_array_equal(weight, weights_of(model)[path].astype(dtype).astype("f4"))


def test_weights_go_into_a_scanned_sharded_model_with_a_shorter_context(run):
    folder, weights = run
    config = replace(GPT2, scan_layers=True, context=8)
    model = random_model(config, "delayed", mesh=sharding.make_mesh("fsdp=2,tensor=2"))
    fill_histories(model)
    shardings = jax.tree.map(lambda x: x.sharding, nnx.state(model, nnx.Param))

    assert open_source(f"{folder}@1").load_into(model) == []
    cut = {"positions.embedding": weights[1]["positions.embedding"][:8]}
    np.testing.assert_equal(weights_of(model), weights[1] | cut)
    assert jax.tree.map(lambda x: x.sharding, nnx.state(model, nnx.Param)) == shardings
    assert not all_histories(model).any()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (replace(GPT2, heads=2), "heads is 4, not 2"),
        (replace(GPT2, activation="relu"), "activation is gelu_tanh, not relu"),
        (replace(GPT2, context=32), "context is 16, not 32"),
    ],
)
def test_a_model_that_would_compute_something_else_is_refused(run, config, message):
    model = nnx.eval_shape(lambda: GPT(config, None, rngs=nnx.Rngs(0)))
    with pytest.raises(fp8.UserError, match=message):
        open_source(run[0]).load_into(model)


@pytest.mark.parametrize(("names", "new_head"), [("abcde", False), ("vwxyz", True), ("abc", True)])
def test_a_vit_gets_a_new_head_where_the_classes_differ(tmp_path, names, new_head):
    stored = random_model(VIT)
    images = ImageInfo(list("abcde"), [0.5] * 3, [0.2] * 3)
    save(tmp_path, stored, metadata={"images": images._asdict()})
    model = random_model(replace(VIT, classes=len(names)), seed=1)
    own_head = {name: w for name, w in weights_of(model).items() if name.startswith("head.")}

    source = open_source(tmp_path)
    notes = source.load_into(model, class_names=list(names))
    assert source.images == images and bool(notes) == new_head
    np.testing.assert_equal(weights_of(model), weights_of(stored) | (own_head if new_head else {}))


def test_what_is_no_zoo_run_is_refused(tmp_path):
    with pytest.raises(fp8.UserError, match="no checkpoint"):
        open_source(tmp_path)

    class Changed(GPT):
        pass

    model = random_model(GPT2)
    metadata = model.checkpoint_metadata()
    model.__class__ = Changed
    save(tmp_path, model, step=1)
    with pytest.raises(fp8.UserError, match="restore"):
        load_run(tmp_path)
    metadata["model"]["config"]["alibi"] = True
    save(tmp_path, model, step=2, metadata=metadata)
    with pytest.raises(fp8.UserError, match=r"alibi.*Upgrade"):
        load_run(tmp_path)
