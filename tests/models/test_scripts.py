"""sample.py, eval_model.py and export.py, as a user calls them."""

import re

import numpy as np
import pytest
from zoo import LLAMA, VIT, logits_of, random_model, replace

from nnx_fp8.data import load_tokenizer
from nnx_fp8.models import generate
from nnx_fp8.models.loading import ImageInfo, describe
from nnx_fp8.scripts import eval_model, export, sample
from nnx_fp8.training import save

TOKENIZER = load_tokenizer({"kind": "char", "alphabet": "\n abcdefgh"})
CONFIG = replace(LLAMA, vocab_size=10, layers=1, width=128, hidden=128, scan_layers=True)
TEXT = "".join(np.random.default_rng(0).choice(list(TOKENIZER.alphabet), 330))


@pytest.fixture(scope="module")
def model():
    return random_model(CONFIG)


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    (folder / "text.txt").write_text(TEXT)
    data = {"data": str(folder / "text.txt"), "val_fraction": 0.1}
    save(folder, model, metadata=describe(model, tokenizer=TOKENIZER, data=data))
    return folder


def held_out_loss(model):
    ids = TOKENIZER.encode(TEXT[-33:])
    logits = np.asarray(logits_of(model, ids[:-1].reshape(2, 16)), np.float64).reshape(32, -1)
    return np.mean(np.log(np.exp(logits).sum(-1)) - logits[np.arange(32), ids[1:]])


def table(output):
    rows = re.findall(r"^ *([a-z][a-z0-9, ]*?) +(\d+\.\d{4}) +([\d.]+)", output, re.MULTILINE)
    return {name: (float(loss), float(figure)) for name, loss, figure in rows}


def test_sample_continues_a_prompt_longer_than_the_context(model, run, capsys):
    prompt = "a bad face had a bead"
    sample.main([str(run), "--prompt", prompt, "--tokens", "6", "--temperature", "0"])
    expected = TOKENIZER.decode(generate(model, TOKENIZER.encode(prompt), 6, temperature=0))
    output = capsys.readouterr()
    assert output.out == prompt + expected + "\n"
    assert "21 tokens, and the model sees only the last 16" in output.err


def test_eval_model_compares_recipes_on_the_held_out_split(model, run, capsys):
    calibrate = ["--calibrate", str(run / "text.txt"), "--calibration-batches", "2"]
    eval_model.main([str(run), "--recipes", "none", "delayed", *calibrate])
    output = capsys.readouterr().out
    rows, loss = table(output), held_out_loss(model)
    assert "32 tokens" in output and list(rows) == ["none", "delayed", "delayed, frozen"]
    assert rows["none"] == pytest.approx((loss, np.exp(loss)), rel=1e-3)
    assert len(set(rows.values())) == 3
    assert [row[0] for row in rows.values()] == pytest.approx([loss] * 3, rel=0.05)


def test_eval_model_gives_a_vit_its_accuracy(tmp_path, capsys):
    vit = random_model(replace(VIT, scan_layers=True))
    info = ImageInfo(list("01234"), [0.5] * 3, [0.25] * 3)
    save(tmp_path, vit, metadata=describe(vit, images=info))
    images = np.random.default_rng(0).integers(256, size=(10, 8, 8, 3), dtype=np.uint8)
    labels = np.array(logits_of(vit, ((images / 255 - 0.5) / 0.25).astype("f4")).argmax(-1))
    labels[:3] = (labels[:3] + 1) % 5
    np.savez(tmp_path / "images.npz", images=images, labels=labels)
    eval_model.main([str(tmp_path), "--data", str(tmp_path / "images.npz"), "--recipes", "none"])
    assert table(capsys.readouterr().out)["none"][1] == 70


def test_an_fp8_export_reports_what_stayed_bf16_and_the_change_in_loss(
    model, run, tmp_path, capsys
):
    export.main([str(run), "--out", str(tmp_path), "--format", "fp8"])
    output = capsys.readouterr().out
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) with", output).groups())
    assert before == pytest.approx(held_out_loss(model), abs=1e-4)
    assert 0 < abs(after - before) < 0.05 * before
    assert "3 stay bf16" in output and (tmp_path / "tokenizer.json").exists()


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [
        (sample, ["--prompt", "abz!"], "does not know '!', 'z'"),
        (sample, ["--recipe", "fp4"], "Unknown recipe"),
        (eval_model, ["--context", "17"], "exceeds the model's own, 16"),
        (eval_model, ["--batches", "0"], "at least one batch"),
        (export, ["--out", "."], "not an empty folder"),
    ],
)
def test_a_mistake_gets_a_short_message(run, capsys, monkeypatch, script, flags, message):
    monkeypatch.chdir(run)
    with pytest.raises(SystemExit, match="2"):
        script.main([str(run), *flags])
    assert message in capsys.readouterr().err
