"""Bare backbones, other image sizes, stochastic depth and freezing without adapters."""

import json

import jax
import numpy as np
import pytest
from flax import nnx
from PIL import Image
from zoo import DEIT, DINOV2, GPT2, VIT, random_batch, random_model, replace, weights_of

from nnx_fp8.errors import UserError
from nnx_fp8.models import GPT, ViT, ViTConfig, export, open_source, weights
from nnx_fp8.models.card import Card
from nnx_fp8.models.hf.preprocessing import ImageInfo
from nnx_fp8.models.layers import NoNorm
from nnx_fp8.models.positions import Positions
from nnx_fp8.models.resampling import resample_positions
from nnx_fp8.models.variant import Variant
from nnx_fp8.ops.attention import Mask
from nnx_fp8.scripts import predict
from nnx_fp8.scripts.common import launch
from nnx_fp8.scripts.common.flags import Flags

BARE = replace(DINOV2, classes=0, layers=1, image_size=16)


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """Like the published DINOv2, its processor makes smaller pictures than its config says."""
    folder = tmp_path_factory.mktemp("bare")
    export(random_model(BARE), folder)
    processor = {"size": {"shortest_edge": 8}, "crop_size": {"height": 8, "width": 8}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


@pytest.mark.parametrize("side", [3, 8])
def test_antialiased_positions_are_pillows(side):
    config = ViTConfig(image_size=side, patch_size=1, variant=Variant(registers=2))
    old = np.random.default_rng(0).normal(size=(26, 1)).astype(np.float32)
    grid = Image.fromarray(old[1:].reshape(5, 5)).resize((side, side), Image.Resampling.BICUBIC)
    expected = np.r_[old[0], np.ravel(grid)]
    np.testing.assert_allclose(resample_positions(old, config)[:, 0], expected, atol=1e-6)


def test_dinov2_takes_its_processors_size_and_keeps_the_stored_positions(bare, tmp_path):
    assert open_source(bare).config.image_size == 8
    model = ViT.from_pretrained(bare, recipe=None, image_size=16)
    np.testing.assert_equal(weights_of(model), weights_of(random_model(BARE)))
    export(model, tmp_path)
    assert open_source(tmp_path).config.computation() == BARE.computation()
    with pytest.raises(UserError, match="without a head"):
        model(np.zeros((1, 16, 16, 3), np.float32))
    with pytest.raises(UserError, match="must be divisible by patch_size"):
        ViT.from_pretrained(bare, image_size=10)


def test_a_language_model_has_no_image_size(tmp_path):
    export(random_model(replace(GPT2, layers=1)), tmp_path)
    with pytest.raises(UserError, match="no `image_size`"):
        GPT.from_pretrained(tmp_path, image_size=8)


def test_predict_writes_features_and_overwrites_nothing(bare, tmp_path):
    pictures = [tmp_path / "a.png", tmp_path / "b.png"]
    for seed, path in enumerate(pictures):
        Image.fromarray(
            np.random.default_rng(seed).integers(256, size=(9, 12, 3), dtype="u1")
        ).save(path)
    predict.predict(str(bare), (tmp_path,), features=tmp_path / "f.npz", image_size=16)
    written, source = np.load(tmp_path / "f.npz"), open_source(bare)
    images = np.stack([source.prepare_image(path, 16) for path in pictures])
    expected = nnx.jit(ViT.features)(random_model(BARE), images)
    np.testing.assert_allclose(written["features"], expected, atol=1e-5)
    assert written["paths"].tolist() == [*map(str, pictures)]
    refusals = {None: "without a head", pictures[0]: "such as", tmp_path / "f.npz": "exists"}
    for file, words in refusals.items():
        with pytest.raises(UserError, match=words):
            predict.predict(str(bare), (tmp_path,), features=file)


def test_other_classes_renew_both_of_deits_heads(tmp_path):
    config = replace(DEIT, layers=1)
    export(random_model(config), tmp_path, images=ImageInfo(list("abcde"), [0] * 3, [1] * 3))
    new = open_source(tmp_path).new_weights(config, list("vwxyz"))
    assert set(new) == {name for name in weights.weight_shapes(config) if "head" in name}
    assert len(new) == 4


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (DEIT, {"distillation_head.bias", "distillation_head.kernel", "head.bias", "head.kernel"}),
        (GPT2, {"tokens.embedding"}),
    ],
)
def test_trainable_without_adapters_freezes_the_rest(config, expected):
    def adapted():
        model = weights.build(Card(config, None, {}))
        return launch.adapt(model, Flags({"trainable": ("head",), "dry_run": True}, {}), None)

    model = nnx.eval_shape(adapted)
    stored = Card.from_dict(json.loads(json.dumps(Card.of(model).to_dict())))
    for own in (model, nnx.eval_shape(lambda: weights.build(stored))):
        assert {".".join(p) for p, _ in nnx.to_flat_state(nnx.state(own, nnx.Param))} == expected


def test_paths_are_dropped_by_example_and_more_with_depth():
    """Each of the six branches adds a constant to a feature of its own, which shows its fate."""
    config = replace(VIT, layers=3, drop_path=0.5, variant=Variant(pre_norms=False))
    branches = [f"{i}.{layer}.bias" for i in range(3) for layer in ("attention.out", "mlp.down")]

    def weight(name):
        own = name.removeprefix(weights.BLOCKS)
        shape = weights.weight_shapes(config)[name]
        return np.eye(16)[branches.index(own)] if own in branches else np.zeros(shape)

    @nnx.jit
    def stream(stack):
        return stack(np.zeros((2000, 2, 16), "f4"), Positions(Mask(causal=False))).features[..., :6]

    model = weights.blank_model(config, None)
    weights.set_weights(model, weight)
    model.transformer.norm = NoNorm()
    first, second = (np.asarray(stream(model.transformer)) for _ in range(2))
    rates, dropped = np.repeat([0, 0.25, 0.5], 2), first[:, 0] == 0
    np.testing.assert_allclose(first, np.stack([~dropped / (1 - rates)] * 2, axis=1), rtol=1e-6)
    np.testing.assert_allclose(dropped.mean(axis=0), rates, atol=0.04)
    assert abs(np.mean(dropped[:, 4] & dropped[:, 5]) - 0.25) < 0.04 and (first != second).any()
    model.eval()
    assert (stream(model.transformer) == 1).all()


@pytest.mark.slow
def test_scan_and_remat_drop_the_same_paths():
    config, results = replace(DINOV2, layers=3, drop_path=0.6, dropout=0.1), []
    for own in (config, replace(config, scan_layers=True, remat="full")):
        loss, grads = nnx.jit(nnx.value_and_grad(ViT.loss))(random_model(own), random_batch(own, 8))
        results.append((loss, grads["patches"]["kernel"][...]))
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-5), *results)
