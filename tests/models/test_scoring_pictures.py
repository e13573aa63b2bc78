import json
import re

import numpy as np
import pytest
from PIL import Image
from zoo import VIT, logits_of, random_model, replace

from nnx_fp8 import UserError, plots
from nnx_fp8.data import prepare_image
from nnx_fp8.models import export, losses, open_source
from nnx_fp8.models.hf.preprocessing import ImageInfo, image_files, read_images
from nnx_fp8.models.io import evaluation
from nnx_fp8.scripts import eval_model, plot_batch, plot_confusion

PIXELS = np.random.default_rng(0).integers(256, size=(14, 17, 47, 3), dtype=np.uint8)
NAMES = list("abcdefg")
SQUARE = {"height": 8, "width": 8}
# Each processor's file, with the width and the height that it scales `PIXELS` to, and its filter.
PROCESSORS = {
    "vit": ({"image_processor_type": "ViTImageProcessor", "size": SQUARE}, (8, 8), 2),
    "deit": (
        {"feature_extractor_type": "DeiTFeatureExtractor", "size": 11, "crop_size": 8},
        (11, 11),
        3,
    ),
    "dinov2": (
        {
            "image_processor_type": "BitImageProcessor",
            "size": {"shortest_edge": 11},
            "crop_size": SQUARE,
        },
        (30, 11),
        3,
    ),
}


def log_softmax(logits):
    logits = np.asarray(logits, np.float64)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def cut(pixels, scaled, resample, size=8):
    left, top = ((side - size) // 2 for side in scaled)
    whole = np.asarray(Image.fromarray(pixels).resize(scaled, resample))
    return whole[top : top + size, left : left + size]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A model, its export, and a folder of wide pictures with labels 0, 0, 1, 1..."""
    root, model = tmp_path_factory.mktemp("stored"), random_model(replace(VIT, classes=7, layers=1))
    export(model, root / "model", images=ImageInfo(NAMES, [0.5] * 3, [0.5] * 3))
    for number, pixels in enumerate(PIXELS):
        (folder := root / "photos" / NAMES[number // 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number:02}.png")
    return model, root / "model", root / "photos"


@pytest.mark.parametrize("kind", PROCESSORS)
def test_a_model_is_scored_on_the_pixels_of_its_processor(stored, kind):
    (_, folder, photos), (processor, scaled, resample) = stored, PROCESSORS[kind]
    processor = processor | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    source = open_source(folder)
    expected = np.stack([cut(x, scaled, resample) for x in PIXELS]) / 127.5 - 1
    (batch,) = evaluation.held_out_batches(source, str(photos), batch_size=14)
    np.testing.assert_allclose(batch["images"], expected, atol=1e-6)
    np.testing.assert_allclose(source.prepare_image(photos / "a/00.png"), expected[0], atol=1e-6)
    # At twice the size it shows the same part, and an export says so.
    _, files = image_files(source.images, replace(source.config, image_size=16))
    again = read_images(files["preprocessor_config.json"], NAMES, 3)
    assert again.framing == source.images.framing
    larger = cut(PIXELS[0], (2 * scaled[0], 2 * scaled[1]), resample, 16) / 127.5 - 1
    np.testing.assert_allclose(source.prepare_image(PIXELS[0], 16), larger, atol=1e-6)


@pytest.mark.transformers
@pytest.mark.parametrize("kind", PROCESSORS)
def test_transformers_prepares_the_same_pixels_before_and_after_an_export(tmp_path, kind):
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    images = read_images(PROCESSORS[kind][0], NAMES, 3)
    ours = prepare_image(
        PIXELS[0], size=8, mean=images.mean, std=images.std, **images.framing._asdict()
    )
    written = image_files(images, replace(VIT, classes=7))[1]["preprocessor_config.json"]
    for processor in (PROCESSORS[kind][0], written):
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
        theirs = AutoImageProcessor.from_pretrained(tmp_path, backend="pil")(PIXELS[0])
        np.testing.assert_allclose(ours, np.transpose(theirs.pixel_values[0], (1, 2, 0)), atol=1e-5)


def test_a_thin_strip_is_not_scaled_whole():
    strip = np.full((1, 500_000), 51, np.uint8)
    np.testing.assert_allclose(prepare_image(strip, size=224, mean=[0], std=[1], crop=0.875), 0.2)


def test_the_loss_to_soft_targets_equals_numpys():
    random = np.random.default_rng(0)
    logits, targets = random.normal(size=(4, 7)), random.dirichlet(np.ones(7), 4)
    batch = {"labels": np.zeros(4, int), "targets": targets, "mask": np.array([1, 2, 0, 1])}
    expected = np.average(-(targets * log_softmax(logits)).sum(-1), weights=batch["mask"])
    assert losses.class_loss(logits, batch) == pytest.approx(expected, rel=1e-6)
    with pytest.raises(UserError, match="'targets' must have shape"):
        losses.class_loss(logits, batch | {"targets": targets[0]})


@pytest.mark.slow
def test_the_commands_give_top_5_each_class_and_the_plots(stored, tmp_path, capsys, monkeypatch):
    model, folder, photos = stored
    source, labels = open_source(folder), np.arange(14) // 2
    logits = np.asarray(logits_of(model, np.stack([source.prepare_image(x) for x in PIXELS])))
    ranks = (logits > logits[range(14), labels, None]).sum(-1)
    eval_model.main([str(folder), "--data", str(photos), "--recipes", "none"])
    said = capsys.readouterr().out
    loss = -log_softmax(logits)[range(14), labels].mean()
    assert re.search(rf"{loss:.4f} \| +{(ranks < 1).mean():.2%} .* {(ranks < 5).mean():.2%}", said)
    for label, name in enumerate(NAMES):
        assert re.search(rf"\| {name} +\| +2 \| +{(ranks[labels == label] < 1).mean():.2%}", said)

    figures, save = [], plots.save
    monkeypatch.setattr(plots, "save", lambda *given: figures.append(given[0]) or save(*given))
    out = ["--data", str(photos), "--out", str(tmp_path / "new/plot.png")]
    plot_confusion.main([str(folder), *out])
    counts = np.zeros((7, 7))
    np.add.at(counts, (labels, logits.argmax(-1)), 1)
    np.testing.assert_allclose(figures[0].axes[0].images[0].get_array(), counts / 2)
    plot_batch.main([*out, "--mixup=9", "--rows=1", "--columns=2"])
    assert all(re.match(r"\d+% [a-g]", plot.get_title()) for plot in figures[1].axes)
    with Image.open(tmp_path / "new/plot.png") as written:
        assert written.format == "PNG"


def test_of_many_classes_the_most_confused_are_drawn():
    names = ["a", "$b_$", "c", "d"]
    plot = plots.confusion([0, 1, 1, 1, 3, 3], [0, 3, 1, 2, 1, 3], names, most=2).axes[0]
    assert [x.get_text() for x in plot.get_xticklabels()] == ["$b_$", "d", "(any other)"]
    assert not plot.get_xticklabels()[0].get_parse_math()
    np.testing.assert_allclose(plot.images[0].get_array(), [[1 / 3] * 3, [0.5, 0.5, 0]])
