"""Layer decay, the averaged weights, and DeiT's recipe as a whole."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from toy_training import assert_same_bits, records, rewrite_metadata, saved_arrays
from zoo import VIT

from nnx_fp8 import UserError
from nnx_fp8.models import load_run, open_source
from nnx_fp8.models.io import evaluation
from nnx_fp8.models.weights import get_weights
from nnx_fp8.scripts import export, train_vit
from nnx_fp8.scripts.common import presets, steering
from nnx_fp8.scripts.common.flags import Flags, RunOptions
from nnx_fp8.scripts.common.job import job_of
from nnx_fp8.training import read_metadata
from nnx_fp8.training.averaging import WeightAverage
from nnx_fp8.training.config import OptimizerConfig
from nnx_fp8.training.optimizer import make_chain

SMALL = ["--layers=1", "--width=16", "--heads=2", "--image-size=8", "--patch-size=4"]
SMALL += ["--batch-size=8", "--dtype=float32", "--log-every=1"]


def leaf(*shape):
    return {"kernel": np.full((*shape, 2, 2), 3, np.float32)}


@pytest.mark.parametrize(
    ("blocks", "numbers"),
    [
        ({0: leaf(), 2: leaf()}, [0, 2]),  # The others are frozen.
        ({"mlp": leaf(4)}, [[0, 1, 2, 3]]),
        ({"2n+0": leaf(2), "2n+1": leaf(2)}, [[0, 2], [1, 3]]),
    ],
)
def test_layer_decay_equals_numpys(blocks, numbers):
    params = {"head": leaf(), "patches": leaf(), "transformer": {"blocks": blocks, "norm": leaf()}}
    config = OptimizerConfig(0.1, 0, "constant", weight_decay=0.5, grad_clip=0, layer_decay=0.7)
    chain = make_chain(config, 10, layers=4)
    updates, state = jax.jit(chain.update)(params, chain.init(params), params)
    # timm's layers: the embeddings, each block, and the head. The norm joins the last block.
    layers = [5, 0, *(np.array(own) + 1 for own in numbers), 4]
    for update, layer in zip(jax.tree.leaves(updates), layers, strict=True):
        rate = 0.1 * 0.7 ** (5 - np.array(layer))
        np.testing.assert_allclose(update.T, np.full(update.T.shape, -rate * (1 + 1.5)), rtol=2e-5)
    plain = make_chain(OptimizerConfig(grad_clip=0), 10).init(params)
    assert jax.tree.structure(state) == jax.tree.structure(plain)
    with pytest.raises(UserError, match="`layers`"):
        make_chain(config, 10)


def test_the_average_equals_numpys_and_keeps_what_bfloat16_would_lose():
    model = nnx.Dict(w=nnx.Param(jnp.zeros(3, jnp.bfloat16)), count=nnx.BatchStat(jnp.ones(3)))
    average, expected = WeightAverage(model), None
    for weights in np.array([[1, 2, 3], [2, 2, 0], [4, 1, 3]], np.float64):
        model["w"].set_value(jnp.asarray(weights, jnp.bfloat16))
        average.update(model, 0.999)
        expected = weights if expected is None else 0.999 * expected + 0.001 * weights
    assert list(average.params) == ["w"]
    np.testing.assert_allclose(average.params["w"][...], expected, rtol=3e-7)
    assert average.into(model)["w"].dtype == jnp.bfloat16


def test_a_presets_average_is_fitted_to_a_short_run(capsys):
    def fitted(**given):
        flags = steering.fit_average(Flags(given, presets.VIT_SCHEDULES["b16"]))
        steering.warn_of_a_slow_average(flags)
        return flags.build(RunOptions).ema_decay, "first step's" in "".join(capsys.readouterr())

    assert fitted(steps=400_000) == (0.99996, False)
    assert fitted(steps=1000) == (0.99, False)
    assert fitted(steps=1000, ema_decay=0.9999) == (0.9999, True)


@pytest.mark.slow
def test_a_dry_run_has_the_average_in_its_shards():
    given = {name: getattr(VIT, name) for name in ("layers", "heads", "width", "patch_size")}
    given |= {"image_size": 8, "batch_size": 8, "mesh": "fsdp=4", "recipe": "none", "layers": 1}
    plain, averaged = (job_of("vit", "s16", given | {"ema_decay": x}) for x in (0, 0.9))
    assert averaged.state_mib / plain.state_mib == pytest.approx(4 / 3, rel=0.01)
    assert "box" in averaged.example() and averaged.lower()


@pytest.mark.slow
def test_the_whole_recipe_resumes_exactly_and_its_average_is_the_model(tmp_path):
    def vit(out, *flags):
        own = ["--preset=s16", "--steps=4", "--ema-decay=0.25", "--layer-decay=0.5"]
        own += ["--checkpoint-every=1", "--keep-checkpoints=4", "--learning-rate=0.03"]
        train_vit.main([*SMALL, *own, "--scan-layers", "--out", str(tmp_path / out), *flags])

    vit("whole")
    run = tmp_path / "whole"
    shutil.copytree(run, tmp_path / "parts", ignore=shutil.ignore_patterns("step-0000000[34]"))
    vit("parts")
    assert records(tmp_path / "parts") == records(run)
    assert_same_bits(saved_arrays(tmp_path / "parts"), saved_arrays(run))

    first, *later = (saved_arrays(run, step)["model/head/kernel"] for step in range(1, 5))
    expected = first.astype(np.float64)
    for weights in later:
        expected = 0.25 * expected + 0.75 * weights
    assert np.abs(expected - later[-1]).max() > 1e-4
    export.main([str(run), "--out", str(tmp_path / "export")])
    model, exported = load_run(run), open_source(tmp_path / "export")
    for read in (get_weights(model), get_weights(load_run(run, recipe=None)), exported.weights()):
        np.testing.assert_allclose(read("head.kernel"), expected, atol=1e-7)
    assert exported.images.framing == (8 / round(8 / 0.875), 3, False)
    scores = evaluation.evaluate(
        model, evaluation.held_out_batches(open_source(run), None, batch_size=8)
    )
    for name in ("loss", "accuracy", "top5_accuracy"):
        assert scores[name] == pytest.approx(records(run)[-1][f"val_{name}"], rel=1e-6)


@pytest.mark.slow
def test_a_run_from_before_the_presets_recipe_resumes_without_it(tmp_path, monkeypatch):
    flags = [*SMALL, "--preset=b16", "--steps=3", "--recipe=none", "--out", str(tmp_path)]
    new = presets.VIT_SCHEDULES["b16"]
    old = {name: x for name, x in new.items() if name not in presets.DEIT_RECIPE}
    with monkeypatch.context() as patch:
        patch.setitem(presets.VIT_SCHEDULES, "b16", old | {"augment": "shift-flip"})
        train_vit.main([*flags, "--stop-at=1"])

    def forget(metadata):
        for name in {*presets.DEIT_RECIPE, "layer_decay"} - {"augment", "weight_decay"}:
            del metadata["training"]["settings"][name]

    rewrite_metadata(tmp_path, forget)
    train_vit.main(flags)
    train_vit.main(flags)  # Its settings are now stored whole, and are still not the preset's.
    had = read_metadata(tmp_path)["training"]["settings"]
    kept = {name: had[name] for name in presets.DEIT_RECIPE if had[name]}
    assert kept == {"augment": "shift-flip", "weight_decay": 0.1}
    assert records(tmp_path)[-1]["step"] == 3
