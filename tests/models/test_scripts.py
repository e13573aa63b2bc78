"""sample.py, eval_model.py, diagnose.py and export.py, as a user calls them."""

import re
import shlex

import numpy as np
import optax
import pytest
from toy_training import arrays_of, assert_same_bits
from zoo import GPT2, LLAMA, VIT, logits_of, random_model, replace, weights_of

import nnx_fp8 as fp8
from nnx_fp8.data import load_tokenizer, text_batches
from nnx_fp8.layers.kinds import matmul_layers
from nnx_fp8.models import GPT, generate, load_run, open_source
from nnx_fp8.models.io.loading import ImageInfo
from nnx_fp8.scripts import diagnose, eval_model, export, sample, train_gpt
from nnx_fp8.training import TrainConfig, save, train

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
    save(folder, model, metadata={"tokenizer": TOKENIZER.to_dict(), "data": data})
    return folder


def held_out_loss(model):
    ids = TOKENIZER.encode(TEXT[-33:])
    logits = np.asarray(logits_of(model, ids[:-1].reshape(2, 16)), np.float64).reshape(32, -1)
    return np.mean(np.log(np.exp(logits).sum(-1)) - logits[np.arange(32), ids[1:]])


def table(output):
    rows = re.findall(
        r"^\| ([a-z][a-z0-9, ]*?) +\| +(\d+\.\d{4}) \| +([\d.]+)", output, re.MULTILINE
    )
    return {name: (float(loss), float(figure)) for name, loss, figure in rows}


def test_sample_continues_a_prompt_longer_than_the_context(model, run, capsys):
    prompt = "a bad face had a bead"
    sample.main([str(run), "--prompt", prompt, "--tokens", "6", "--temperature", "0"])
    expected = TOKENIZER.decode(generate(model, TOKENIZER.encode(prompt), 6, temperature=0))
    output = capsys.readouterr()
    assert output.out == prompt + expected + "\n"
    assert "21 tokens, and the model sees only the last 16" in output.err


@pytest.mark.slow
def test_eval_model_compares_recipes_on_the_held_out_split(model, run, capsys):
    calibrate = ["--calibrate", str(run / "text.txt"), "--calibration-batches", "2"]
    eval_model.main([str(run), "--recipes", "none", "delayed", *calibrate])
    output = capsys.readouterr().out
    rows, loss = table(output), held_out_loss(model)
    assert "32 tokens" in output and list(rows) == ["none", "delayed", "delayed, fixed"]
    assert rows["none"] == pytest.approx((loss, np.exp(loss)), rel=1e-3)
    assert len(set(rows.values())) == 3
    assert [row[0] for row in rows.values()] == pytest.approx([loss] * 3, rel=0.05)


def test_eval_model_gives_a_vit_its_accuracy(tmp_path, capsys):
    vit = random_model(replace(VIT, scan_layers=True))
    info = ImageInfo(list("01234"), [0.5] * 3, [0.25] * 3)
    save(tmp_path, vit, metadata={"images": info._asdict()})
    images = np.random.default_rng(0).integers(256, size=(10, 8, 8, 3), dtype=np.uint8)
    labels = np.array(logits_of(vit, ((images / 255 - 0.5) / 0.25).astype("f4")).argmax(-1))
    labels[:3] = (labels[:3] + 1) % 5
    np.savez(tmp_path / "images.npz", images=images, labels=labels)
    eval_model.main([str(tmp_path), "--data", str(tmp_path / "images.npz"), "--recipes", "none"])
    assert table(capsys.readouterr().out)["none"][1] == 70


def test_an_fp8_export_reports_its_layers_and_the_change_in_loss(model, run, tmp_path, capsys):
    export.main([str(run), "--out", str(tmp_path), "--format", "fp8"])
    output = capsys.readouterr().out
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) with", output).groups())
    assert before == pytest.approx(held_out_loss(model), abs=1e-4)
    assert 0 < abs(after - before) < 0.05 * before
    assert "7 linear layers are FP8" in output and (tmp_path / "tokenizer.json").exists()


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


def recipes_of(model):
    return {path: layer.recipe for path, layer in matmul_layers(model).items() if layer.site}


@pytest.mark.slow
def test_a_mixed_gpt_trained_in_python_loads_samples_and_exports(tmp_path, capsys):
    gpt = random_model(replace(GPT2, vocab_size=10, layers=1), "delayed")
    fp8.convert(gpt, None, include="*.qkv")
    fp8.convert(gpt, fp8.CurrentScaling(fast_forward=False), include="*.down")
    batches = text_batches(TOKENIZER.encode(TEXT), context=16, batch_size=2, seed=0)
    run, config = str(tmp_path / "run"), TrainConfig(steps=2, out=tmp_path / "run")
    train(
        gpt, optax.sgd(0.1), GPT.loss, batches, config, metadata={"tokenizer": TOKENIZER.to_dict()}
    )

    loaded = load_run(run)
    assert recipes_of(loaded) == recipes_of(gpt) and len(set(recipes_of(gpt).values())) == 3
    assert_same_bits(arrays_of(loaded), arrays_of(gpt))
    assert set(recipes_of(load_run(run, recipe="delayed")).values()) == {fp8.DelayedScaling()}
    with pytest.raises(fp8.UserError, match="mixes recipes"):
        open_source(run).load("saved", scan_layers=True)

    capsys.readouterr()
    sample.main([run, "--prompt", "a", "--tokens", "6", "--temperature", "0"])
    expected = TOKENIZER.decode(generate(loaded, TOKENIZER.encode("a"), 6, temperature=0))
    assert capsys.readouterr().out == f"a{expected}\n"
    export.main([run, "--out", str(tmp_path / "exported")])
    np.testing.assert_equal(weights_of(GPT.from_pretrained(tmp_path / "exported")), weights_of(gpt))


def test_a_gpt_stored_without_a_tokenizer_samples_ids_and_exports(model, tmp_path, capsys):
    save(tmp_path / "run", model)
    sample.main([str(tmp_path / "run"), "--prompt", "2 3", "--tokens", "6", "--temperature", "0"])
    output = capsys.readouterr()
    expected = [2, 3, *generate(model, [2, 3], 6, temperature=0)]
    assert list(map(int, output.out.split())) == expected and "metadata=" in output.err
    export.main([str(tmp_path / "run"), "--out", str(tmp_path / "exported"), "--format=fp8"])
    assert "has no tokenizer" in capsys.readouterr().out


def test_a_sample_cannot_control_the_terminal(model, tmp_path, capsys):
    escapes = {"kind": "char", "alphabet": "".join(map(chr, range(0x12, 0x1C)))}
    save(tmp_path, model, metadata={"tokenizer": escapes})
    sample.main([str(tmp_path), "--prompt", "\x1b", "--tokens", "3"])
    assert re.fullmatch(r"\\x1b(\\x1[2-9ab]){3}\n", capsys.readouterr().out)


def test_eval_model_fails_on_a_model_that_has_diverged(run, tmp_path, capsys):
    broken = random_model(CONFIG)
    broken.head.embedding[...] *= np.nan
    save(tmp_path, broken, metadata={"tokenizer": TOKENIZER.to_dict()})
    with pytest.raises(SystemExit, match="2"):
        eval_model.main([str(tmp_path), "--data", str(run / "text.txt"), "--recipes", "none"])
    assert "has diverged" in capsys.readouterr().err


@pytest.mark.slow
def test_diagnose_prints_flags_that_take_the_damaged_layer_out_of_fp8(
    tmp_path, capsys, monkeypatch
):
    recipe = fp8.CurrentScaling(fast_forward=False, grad_format="e4m3")
    gpt = random_model(replace(GPT2, vocab_size=10, layers=1), recipe)
    fp8.convert(gpt, None, include="*.qkv")
    kernel = gpt.transformer.blocks[0].mlp.down.kernel
    kernel[...] = kernel[...].at[0, 0].set(1e7)  # Beside this, the other weights round to zero.
    save(tmp_path, gpt, metadata={"tokenizer": TOKENIZER.to_dict()})
    (tmp_path / "text.txt").write_text(TEXT)
    diagnose.main([str(tmp_path), "--data", str(tmp_path / "text.txt"), "--batch-size=2"])
    printed = re.search("Flags for training: (.*)", capsys.readouterr().out)[1]

    seen = []
    monkeypatch.setattr(train_gpt, "make_job", lambda flags: flags)
    monkeypatch.setattr(train_gpt, "train_and_sample", seen.append)
    train_gpt.main(shlex.split(printed))
    assert seen[0].recipe() == recipe
    assert {path.rpartition(".")[2] for path in seen[0].given["exclude"]} >= {"qkv", "down"}
