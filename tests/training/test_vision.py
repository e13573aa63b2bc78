"""The manual's vision job, shrunk."""

import re
from pathlib import Path

import manual
import numpy as np
import pytest
from PIL import Image
from zoo import DINOV2, random_model, replace

from nnx_fp8.models import export, open_source
from nnx_fp8.models.resampling import resample_positions
from nnx_fp8.models.weights import weight_shapes
from nnx_fp8.scripts import eval_model, plot_batch, plot_confusion, predict, train_vit
from nnx_fp8.scripts import export as export_script

STAND_INS = {"facebook/dinov2-small": "backbone", "fashion-mnist": "photos"}
PROBE, TUNE, SCORE, PREDICT, EXPORT, EMBED, BATCH, CONFUSION, SCRATCH = (
    [STAND_INS.get(word, word) for word in command[1:]]
    for command in manual.commands(manual.ROOT / "docs/vision.md")
)
SHRUNK = ["--batch-size=8", "--mesh=data=1", "--scan-layers"]


def stored(name):
    source = open_source(name)
    read = source.weights()
    return {name: np.asarray(read(name)) for name in weight_shapes(source.config)}


@pytest.mark.slow
def test_the_manuals_job(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for folder, count in {"photos/cats": 10, "photos/dogs": 10, "new": 2}.items():
        Path(folder).mkdir(parents=True)
        for i in range(count):
            Image.fromarray(rng.integers(256, size=(14, 20, 3), dtype="u1")).save(
                f"{folder}/{i}.png"
            )
    export(random_model(replace(DINOV2, classes=0)), "backbone")

    train_vit.main([*PROBE, *SHRUNK, "--image-size=12"])
    assert "bare backbone, so the head is new" in capsys.readouterr().out
    base, probe = stored("backbone"), stored("runs/probe")
    base["positions"] = resample_positions(base["positions"], open_source("runs/probe").config)
    np.testing.assert_equal({name: probe[name] for name in base}, base)
    assert probe["head.bias"].all()

    train_vit.main([*TUNE, *SHRUNK, "--stop-at=4"])
    train_vit.main([*TUNE, *SHRUNK])
    train_vit.main([*TUNE, *SHRUNK, "--out=runs/unbroken"])
    tuned = stored("runs/photos")
    np.testing.assert_equal(tuned, stored("runs/unbroken"))
    assert [name for name in tuned if (tuned[name] == probe[name]).all()] == ["mask_token"]

    capsys.readouterr()
    eval_model.main(SCORE)
    predict.main(PREDICT)
    assert re.search(r"delayed .*%(.|\n)*1\.png: (cats|dogs)", capsys.readouterr().out)
    export_script.main(EXPORT)
    np.testing.assert_equal(stored("my-dinov2"), stored("runs/photos@best"))
    assert list(open_source("my-dinov2").images.class_names) == ["cats", "dogs"]
    predict.main(EMBED)
    assert np.load("features.npz")["features"].shape == (2, 16)

    plot_batch.main([*BATCH, "--image-size=12"])
    plot_confusion.main(CONFUSION)
    for name in ("batch.png", "confusion.png"):
        with Image.open(name) as plot:
            assert plot.width > 100
    train_vit.main([*SCRATCH, *SHRUNK, "--layers=1", "--width=16", "--stop-at=2"])
    assert open_source("runs/vit").config.hidden == 192
