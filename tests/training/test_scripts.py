import functools
import random
import shutil

import numpy as np
import pytest
import stored_data
from chat_models import write_rows
from PIL import Image
from toy_training import (
    SMALL_GPT,
    assert_same_bits,
    compile_quickly,
    records,
    rewrite_metadata,
    saved_arrays,
)

from nnx_fp8 import DelayedScaling
from nnx_fp8.models import load_run, open_source
from nnx_fp8.models.io.evaluation import held_out_batches
from nnx_fp8.scripts import diagnose, eval_model, export, train_gpt, train_vit
from nnx_fp8.scripts.common import launch, places
from nnx_fp8.scripts.common.flags import Flags
from nnx_fp8.training import read_metadata
from nnx_fp8.training.checkpoint import storage
from nnx_fp8.training.config import OptimizerConfig
from nnx_fp8.training.optimizer import schedule

WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "the", "lazy", "dog"]
TEXT = "".join(" ".join(random.Random(seed).sample(WORDS, 9)) + "\n" for seed in range(50))
SMALL_VIT = ["--layers=1", "--width=16", "--image-size=8", "--patch-size=4", "--batch-size=8"]


def gpt(folder, *flags):
    """Runs train_gpt.py on folder/text.txt into folder/run."""
    own = ["--data", folder / "text.txt", "--out", folder / "run", "--steps=4", "--log-every=1"]
    own += ["--warmup-steps=2", "--dropout=0.1"]
    train_gpt.main([*SMALL_GPT, *map(str, [*own, *flags])])


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    compile_quickly()
    folder = tmp_path_factory.mktemp("finished")
    (folder / "text.txt").write_text(TEXT)
    gpt(folder, "--checkpoint-every=2")
    return folder


@pytest.fixture
def moved(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "moved")


@pytest.fixture
def refusal(capsys):
    def refusal(function, *args):
        with pytest.raises(SystemExit) as exit_info:
            function(*args)
        assert exit_info.value.code == 2
        return capsys.readouterr().err

    return refusal


def test_a_run_logs_and_is_repeated_from_its_config_with_a_pause(finished, tmp_path, capsys):
    lines = records(finished / "run")
    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    rates = np.array([line["learning_rate"] for line in lines])
    np.testing.assert_allclose(rates[0] / rates[1], 0.5)
    assert lines[-1]["val_loss"] < lines[0]["loss"] and lines[-1]["grad_norm"] > 0

    flags = ["--config", str(finished / "run" / "config.yaml"), "--out", str(tmp_path)]
    train_gpt.main([*flags, "--stop-at=3"])
    said = capsys.readouterr().out
    assert "text.txt: 1,980 to train on" in said and "220 held out" in said
    assert "emulated" in said and "tokens/s" in said and "Paused at step 3" in said
    train_gpt.main(["--config", str(tmp_path / "config.yaml"), "--sample-tokens=5"])
    sample = capsys.readouterr().out.partition("A sample:\n")[2]
    assert len(sample) == 6 and set(sample) <= set(TEXT)
    assert records(tmp_path) == lines
    assert_same_bits(saved_arrays(tmp_path), saved_arrays(finished / "run"))


@pytest.mark.slow
def test_a_moved_run_is_finished_and_continues_with_more_steps_on_a_mesh(moved, capsys):
    gpt(moved)
    assert "already finished" in capsys.readouterr().out
    gpt(moved, "--steps=6", "--mesh=fsdp=2,tensor=2", "--eval-every=5", "--sample-tokens=2")
    lines = records(moved / "run")
    assert [line["step"] for line in lines if "val_loss" in line] == [4, 5, 6]
    rates = [f"{line['learning_rate']:.3g}" for line in lines]
    assert f"step 5 is {rates[4]} in place of {rates[3]}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flag", "named"),
    [
        ("--seed=1", "seed: was 0, is now 1"),
        ("--batch-size=8", "batch_size: was 4, is now 8"),
        ("--layers=2", "layers: was 1, is now 2"),
        ("--recipe=none", "recipe: was 'delayed', is now 'none'"),
        ("--margin=1", "margin: was 0, is now 1"),
        ("--learning-rate=0.5", "is now 0.5"),
        ("--tokenizer=byte", "tokenizer: was '28 ids"),
        ("--val-fraction=0.2", "data: was"),
        ("--init-from=gpt2", "init_from: was None"),
    ],
)
def test_any_other_change_is_refused_with_the_way_forward(moved, refusal, flag, named):
    config = (moved / "run" / "config.yaml").read_text()
    message = refusal(gpt, moved, "--steps=6", flag)
    assert named in message and f"--init-from {moved / 'run'}" in message
    assert (moved / "run" / "config.yaml").read_text() == config


def test_changed_text_is_refused(moved, refusal):
    (moved / "text.txt").write_text(TEXT.replace("fox", "oxf", 1))
    assert "data: was" in refusal(gpt, moved)


@pytest.mark.parametrize(("steps", "warmup"), [(1, 1), (30, 3), (100, 10), (101, 100)])
def test_a_default_warm_up_lets_the_run_reach_its_rate(steps, warmup):
    config = launch.fit_warmup(Flags({"steps": steps}, {})).build(OptimizerConfig)
    assert config.warmup_steps == warmup
    rates = schedule(config, steps)(np.arange(steps))
    assert rates.max() == rates[warmup - 1] == np.float32(config.learning_rate)


def test_a_warm_up_that_was_asked_for_must_end_and_a_run_keeps_its_own(moved, tmp_path, refusal):
    assert "Lower --warmup-steps" in refusal(gpt, tmp_path, "--warmup-steps=4")
    assert not (tmp_path / "run").exists()

    def warmup(**given):
        flags = launch.fit_warmup(Flags({"out": str(moved / "run"), **given}, {}))
        return flags.build(OptimizerConfig).warmup_steps

    assert warmup(steps=4) == warmup(steps=4000) == 2
    rewrite_metadata(moved / "run", lambda m: m["training"]["settings"].update(warmup_steps=100))
    assert warmup(steps=8) == warmup(steps=8, warmup_steps=100) == 100


@pytest.mark.slow
def test_a_released_run_resumes_and_is_scored_on_its_own_split(tmp_path, monkeypatch, capsys):
    stored_data.write(tmp_path)
    flags = ["--data", tmp_path / "splits", "--recipe=none"]  # A new run would refuse these files.
    with monkeypatch.context() as patch:
        patch.setattr(places, "open_data", functools.partial(places.open_data, version=2))
        gpt(tmp_path, *flags, "--checkpoint-every=2")
    whole = records(tmp_path / "run")
    shutil.rmtree(storage.folder_of(tmp_path / "run", 4))
    rewrite_metadata(tmp_path / "run", lambda m: (m["data"].pop("version"), m.pop("reading")))
    source = open_source(str(tmp_path / "run"))
    assert sum(b["mask"].sum() for b in held_out_batches(source, None, batch_size=64)) == 1468 - 1
    capsys.readouterr()
    gpt(tmp_path, *flags)
    assert "keeps the split that it began with" in capsys.readouterr().out
    assert records(tmp_path / "run") == whole


@pytest.mark.slow
def test_the_default_context_grows_for_chats_and_is_the_same_on_a_resume(tmp_path, refusal):
    rows = [{"prompt": f"{i}?", "completion": "a" * 15 * i} for i in range(1, 11)]
    flags = ["--data", write_rows(tmp_path / "a.jsonl", rows), "--tokenizer=byte", "--recipe=none"]
    flags += ["--layers=1", "--width=16", "--batch-size=1", "--steps=1", "--sample-tokens=0"]
    flags = [*map(str, flags), "--out", str(tmp_path / "run")]
    for _ in ("new", "resumed"):
        train_gpt.main(flags)
    source = open_source(str(tmp_path / "run"))
    assert source.config.context == 256
    assert "\ncontext:" not in (tmp_path / "run/config.yaml").read_text()
    assert held_out_batches(source, None, batch_size=1)[0]["mask"].sum() == 150

    write_rows(tmp_path / "a.jsonl", [*rows, {"prompt": "?", "completion": "a" * 300}])
    tuning = [*flags[:2], "--init-from", str(tmp_path / "run"), "--out", str(tmp_path / "new")]
    assert "the longest needs 300. Shorten them, or set --context" in refusal(
        train_gpt.main, tuning
    )


@pytest.mark.slow
def test_init_from_takes_the_model_and_tokenizer_and_then_no_longer_needs_them(moved):
    (moved / "text.txt").write_text("the lazy fox " * 50)
    new = moved / "new"
    flags = [
        "--init-from",
        f"{moved / 'run'}@2",
        "--data",
        str(moved / "text.txt"),
        "--out",
        str(new),
    ]
    flags += ["--recipe=none", "--learning-rate=0", "--steps=2", "--sample-tokens=0"]
    source, tokenizer = saved_arrays(moved / "run", 2), read_metadata(moved / "run")["tokenizer"]
    train_gpt.main([*flags, "--stop-at=1"])
    shutil.rmtree(moved / "run")
    train_gpt.main(flags)

    assert read_metadata(new)["tokenizer"] == tokenizer
    arrays = saved_arrays(new, 2)
    weights = [k for k in arrays if k.startswith("model/") and arrays[k].dtype == np.float32]
    for name in weights:  # Rows from 28 on only pad the embedding.
        rows = slice(28 if "tokens" in name else None)
        np.testing.assert_array_equal(arrays[name][rows], source[name][rows], err_msg=name)
    assert arrays["optimizer/opt_state/1/count"] == 2


def test_init_optimizer_keeps_adams_moments_and_restarts_the_schedule(moved):
    new = moved / "new"
    gpt(
        moved,
        "--init-from",
        moved / "run",
        "--init-optimizer",
        "--out",
        new,
        "--preset=tiny",
        "--stop-at=1",
    )
    assert records(new)[0]["learning_rate"] == records(moved / "run")[0]["learning_rate"]
    before, after = saved_arrays(moved / "run"), saved_arrays(new)
    assert after["optimizer/opt_state/1/count"] == 5
    moment = "optimizer/opt_state/1/nu/tokens/embedding"
    assert (after[moment] >= 0.9 * before[moment]).all()


@pytest.mark.parametrize(
    ("text", "flags", "named"),
    [
        (None, [], "text.txt"),
        ("", [], "empty"),
        ("short", [], "too short"),
        (TEXT, ["--recipe=fp4"], "mxfp8"),
        (TEXT, ["--heads=3"], "must be divisible by heads"),
        (TEXT, ["--recipe=current", "--history-len=4"], "--history-len does not apply"),
        (TEXT, ["--recipe=none", "--no-fast-forward"], "--fast-forward does not apply"),
        (TEXT, ["--microbatches=3"], "multiple of --microbatches"),
        (TEXT, ["--mesh=data=8"], "--batch-size (4) must be a multiple"),
        (TEXT, ["--vocab-size=5"], "The tokenizer has 28 ids"),
        (TEXT, ["--learning-rate=nan"], "--learning-rate must be a number"),
        (TEXT, ["--exclude", "mlp"], "--exclude 'mlp' matches no layer"),
        (TEXT, ["--exclude", "*.up", "--exclude", "*.down"], "--exclude once"),
        (TEXT, ["--processes=2"], "--coordinator"),
        (TEXT, ["--init-optimizer"], "--init-from"),
    ],
    ids=lambda value: "text" if value == TEXT else None,
)
def test_bad_input_gives_a_short_error_before_any_training(tmp_path, refusal, text, flags, named):
    if text is not None:
        (tmp_path / "text.txt").write_text(text)
    message = refusal(gpt, tmp_path, *flags)
    assert named in message and len(message.splitlines()) < 12
    assert not (tmp_path / "run").exists()


def test_the_wrong_kind_of_model_is_named(finished, tmp_path, refusal):
    flags = ["--init-from", str(finished / "run"), "--out", str(tmp_path)]
    assert "is a GPT. Use nnx-fp8 train-gpt" in refusal(train_vit.main, flags)


@pytest.mark.slow
def test_the_vit_trains_offline_and_resumes_its_augmentation_exactly(tmp_path, capsys):
    def vit(out, *flags):
        own = ["--steps=4", "--log-every=1", "--augment=shift", "--microbatches=2"]
        train_vit.main([*SMALL_VIT, *own, "--out", str(tmp_path / out), *flags])

    vit("whole")
    assert "Classes, with their training images: 0 (160), 1 (164)" in capsys.readouterr().out
    vit("parts", "--stop-at=2")
    vit("parts")
    assert records(tmp_path / "parts") == records(tmp_path / "whole")
    assert 0 < records(tmp_path / "whole")[-1]["val_accuracy"] < 1
    assert_same_bits(saved_arrays(tmp_path / "parts"), saved_arrays(tmp_path / "whole"))


@pytest.mark.slow
def test_a_vit_is_fine_tuned_with_a_new_head_and_its_own_normalization(tmp_path, capsys):
    old, new = tmp_path / "old", tmp_path / "new"
    train_vit.main([*SMALL_VIT, "--steps=1", "--recipe=none", "--out", str(old)])
    images = np.random.default_rng(0).integers(256, size=(30, 12, 12, 3), dtype=np.uint8)
    np.savez(tmp_path / "three.npz", images=images, labels=np.arange(30) % 3)
    flags = ["--init-from", old, "--data", tmp_path / "three.npz", "--out", new]
    train_vit.main([*map(str, flags), "--steps=1", "--learning-rate=0"])

    assert "the head is new" in capsys.readouterr().out
    assert read_metadata(new)["images"]["mean"] == read_metadata(old)["images"]["mean"]
    before, after = saved_arrays(old), saved_arrays(new)
    assert after["model/head/kernel"].shape == (16, 3)
    body = [name for name in before if name.startswith("model/transformer") and "kernel" in name]
    assert_same_bits({k: after[k] for k in body}, {k: before[k] for k in body})


def test_a_setting_that_a_stored_run_lacks_had_its_default(moved, refusal, capsys):
    def forget(metadata):
        for name in ("exclude", "margin", "beta1", "layers in FP8"):
            del metadata["training"]["settings"][name]

    rewrite_metadata(moved / "run", forget)
    assert "exclude: was [], is now ['*.up']" in refusal(gpt, moved, "--exclude", "*.up")
    assert "margin: was 0, is now 1" in refusal(gpt, moved, "--margin=1")
    assert "beta1: was 0.9, is now 0.5" in refusal(gpt, moved, "--beta1=0.5")
    gpt(moved)
    assert "already finished" in capsys.readouterr().out


@pytest.mark.slow
def test_a_product_left_out_of_fp8_changes_the_run_and_is_stored(finished, tmp_path, refusal):
    (tmp_path / "text.txt").write_text(TEXT)
    gpt(tmp_path, "--no-quantize-kernel-grad", "--stop-at=1")
    ours, usual = records(tmp_path / "run")[0], records(finished / "run")[0]
    assert ours["loss"] == pytest.approx(usual["loss"], rel=1e-6)
    assert 1e-5 < abs(ours["grad_norm"] / usual["grad_norm"] - 1) < 0.05
    assert load_run(tmp_path / "run").recipe == DelayedScaling(quantize_kernel_grad=False)
    assert "quantize_kernel_grad: was False, is now True" in refusal(gpt, tmp_path)


@pytest.mark.slow
def test_a_run_inside_its_images_is_no_class(tmp_path, capsys):
    for index in range(20):
        path = tmp_path / ("cat", "dog")[index % 2] / f"{index}.png"
        path.parent.mkdir(exist_ok=True)
        Image.new("L", (8, 8), index).save(path)
    (tmp_path / "run").mkdir()
    Image.new("L", (8, 8)).save(tmp_path / "run" / "losses.png")
    flags = ["--data", str(tmp_path), "--out", str(tmp_path / "run"), "--steps=1", "--recipe=none"]
    train_vit.main([*SMALL_VIT, *flags])
    train_vit.main([*SMALL_VIT, *flags])
    said = capsys.readouterr().out
    assert said.count("images: cat (9), dog (9)\n") == 2 and "already finished" in said


def test_a_suggested_flag_survives_the_shell(moved, refusal):
    odd = moved.rename(moved.with_name("$HOME x"))
    assert f"--init-from '{odd / 'run'}'" in refusal(gpt, odd, "--seed=1")


@pytest.mark.slow
def test_a_run_inside_its_data_resumes_with_layers_excluded_and_is_scored(tmp_path, capsys):
    (tmp_path / "text.txt").write_text(TEXT)
    run = tmp_path / "run"
    gpt(tmp_path, "--data", tmp_path, "--exclude", "*.mlp", "--stop-at=2")
    assert "Not in FP8: transformer.blocks.0.mlp.down, " in capsys.readouterr().out
    train_gpt.main(["--config", str(run / "config.yaml")])
    assert "from step 2" in capsys.readouterr().out
    metas = {name.split("/")[4] for name in saved_arrays(run) if name.endswith("_meta")}
    assert metas == {"attention"}
    eval_model.main([str(run), "--recipes", "none"])
    assert "as trained" in capsys.readouterr().out


@pytest.mark.slow
def test_text_that_was_edited_is_not_scored_as_held_out(tmp_path, refusal):
    (tmp_path / "text.txt").write_text(TEXT)
    llama = ["--preset=llama-tiny", "--hidden=16", "--recipe=none", "--steps=3"]
    gpt(tmp_path, *llama)
    (tmp_path / "text.txt").write_text(TEXT[:1000])  # Now its end was trained on.
    run = str(tmp_path / "run")
    for script, flags in [
        (eval_model, []),
        (diagnose, []),
        (export, ["--out", str(tmp_path / "exported"), "--format=fp8"]),
    ]:
        message = refusal(script.main, [run, *flags])
        assert "may have been trained on" in message and "with --data" in message
