"""Changing a run on its way: what a resume accepts, --amend, and --init-from on the same data."""

import json
import math
import shutil
from pathlib import Path

import grain
import numpy as np
import optax
import pytest
from chat_models import write_rows
from toy_training import (
    SMALL_GPT,
    Line,
    Net,
    assert_same_bits,
    batch_at,
    fit,
    records,
    rewrite_metadata,
    saved_arrays,
)
from zoo import VIT, replace

from nnx_fp8 import UserError
from nnx_fp8.data import load_text, text_batches
from nnx_fp8.data.images.task import ImageTask
from nnx_fp8.data.options import ImageOptions, TextOptions
from nnx_fp8.data.text.task import TextTask
from nnx_fp8.models import load_run, open_source
from nnx_fp8.models.io.evaluation import evaluate, held_out_batches
from nnx_fp8.scripts import train_gpt
from nnx_fp8.scripts.common import steering
from nnx_fp8.scripts.common.flags import Flags
from nnx_fp8.scripts.common.launch import fit_epochs
from nnx_fp8.training import TrainConfig, launches, read_metadata
from nnx_fp8.training.batches import Batches
from nnx_fp8.training.checkpoint import storage
from nnx_fp8.training.settings import Settings

LETTERS = {"a": "abcdefgh", "b": "ijklmnop", "c": "qrstuvwx"}


@pytest.fixture(autouse=True)
def _corpora(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, letters in LETTERS.items():
        Path(name).write_text("".join(np.random.default_rng(0).choice(list(letters), 1500)))


@pytest.fixture
def gpt(monkeypatch):
    """Runs train_gpt.py, and returns the rows that its steps were given."""
    seen, take = [], Batches.next
    monkeypatch.setattr(Batches, "next", lambda self: seen.append(take(self)) or seen[-1])

    def gpt(flags):
        own = "--tokenizer byte --recipe none --steps 8 --warmup-steps 2 --log-every 1 --out run"
        seen.clear()
        train_gpt.main([*SMALL_GPT, *own.split(), *flags.split()])
        return [bytes(row.tolist()).decode() for batch in seen for row in batch["inputs"]]

    return gpt


@pytest.fixture
def refusal(gpt, capsys):
    def refusal(flags):
        with pytest.raises(SystemExit, match="2"):
            gpt(flags)
        return capsys.readouterr().err

    return refusal


def assert_each_corpus_is_read_in_its_order(rows, names):
    assert len(set(rows)) == len(rows)
    for index, name in enumerate(names):
        own = [row for row in rows if row[0] in LETTERS[name]]
        ids = load_text(name, tokenizer="byte").train
        alone = text_batches(ids, context=8, batch_size=len(own), seed=index << 32)[0]["inputs"]
        assert own == [bytes(row.tolist()).decode() for row in alone]


def kill_after(run, step):
    """Leaves a run as a kill would that came before any later checkpoint."""
    for later in storage.saved_steps(Path(run)):
        if later > step:
            shutil.rmtree(storage.folder_of(Path(run), later))


def as_released(metadata):
    del metadata["reading"]
    for name in ("amendments", "units", "scored_since"):
        del metadata["training"][name]
    for name in ("mix", "attention"):
        metadata["training"]["settings"].pop(name, None)


@pytest.mark.slow
def test_other_microbatches_remat_attention_and_mesh_keep_the_losses(gpt):
    flags = "--mix a=3 b=1 --eval-every 2"
    gpt(f"{flags} --out whole")
    gpt(f"{flags} --stop-at 2")
    gpt(f"{flags} --microbatches 2 --remat full --attention blockwise --mesh data=2")
    for ours, whole in zip(records("run"), records("whole"), strict=True):
        assert ours == pytest.approx(whole, abs=1e-4)
    assert read_metadata("run")["training"]["amendments"] == []


@pytest.mark.slow
def test_a_new_mix_and_batch_size_repeat_and_skip_no_row_and_a_kill_changes_no_bit(
    gpt, refusal, capsys
):
    old, new = "--mix a=3 b=1 --recipe delayed", "--mix c=1 a=1 --batch-size 6 --recipe delayed"
    new += " --learning-rate 0.01 --checkpoint-every 2 --keep-checkpoints 9"
    rows = gpt(f"{old} --stop-at 3")
    assert "To go on from step 3 with the new ones, set --amend" in refusal(new)
    rows += gpt(f"{new} --amend")
    said = capsys.readouterr().out
    assert "Amended after step 3:" in said and "batch_size: was 4, is now 6" in said
    assert "mix: was 'a=0.75 b=0.25', is now 'a=0.5 b=0 c=0.5'" in said
    assert len(rows) == 3 * 4 + 5 * 6
    assert_each_corpus_is_read_in_its_order(rows, "abc")
    log, arrays = records("run"), saved_arrays("run")
    assert log[-1]["tokens"] == 8 * len(rows)

    # A corpus has its own loss. The run scores 2 batches of a, 1 of b, and 1 larger one of c.
    losses = [log[-1][f"val_loss/{name}"] for name in "abc"]
    assert log[-1]["val_loss"] == pytest.approx(np.average(losses, weights=[8, 4, 6]))
    batches = held_out_batches(open_source("run"), None, batch_size=4)
    of_b = next(x for x in batches if chr(x["inputs"][0, 0]) in LETTERS["b"])
    assert evaluate(load_run("run"), [of_b])["loss"] == pytest.approx(losses[1], rel=1e-6)

    for step, again in [(6, f"{new} --amend"), (3, new)]:
        kill_after("run", step)
        assert "batch_size: was 6, is now 4" in refusal(old)
        assert gpt(again) == rows[12 + 6 * (step - 3) :]
        assert records("run") == log
        assert_same_bits(saved_arrays("run"), arrays)
        (amendment,) = read_metadata("run")["training"]["amendments"]
        assert amendment["step"] == 3
        assert amendment["amended"]["learning_rate"] == {"was": 0.003, "now": 0.01}
    assert [x["step"] for x in launches.read(Path("run")) if "amended" in x] == [3]
    train_gpt.main(["--config", "run/config.yaml"])
    assert "already finished" in capsys.readouterr().out
    assert "amend" not in Path("run/config.yaml").read_text()


@pytest.mark.slow
def test_a_released_run_is_amended_twice_and_a_damaged_checkpoint_costs_no_row(gpt):
    rows = gpt("--mix a=3 b=1 --stop-at 2")
    rewrite_metadata("run", as_released)
    rows += gpt("--mix b=3 a=1 --batch-size 6 --amend --stop-at 4")
    assert records("run")[-1]["tokens"] == 8 * len(rows)
    gpt("--data b --amend --stop-at 6")
    file = max(Path("run/checkpoints/step-00000006").rglob("d/*"), key=lambda x: x.stat().st_size)
    file.write_bytes(bytes(file.stat().st_size))
    rows += gpt("--mix a=1 b=1 --amend")
    assert len(rows) == 2 * 4 + 2 * 6 + 4 * 4
    assert_each_corpus_is_read_in_its_order(rows, "ab")
    assert [x["step"] for x in read_metadata("run")["training"]["amendments"]] == [2, 4]


@pytest.mark.slow
def test_init_from_goes_on_in_each_corpus_and_fp8_is_turned_on_and_off(gpt, capsys):
    rows = gpt("--data a --out first --stop-at 2")
    rewrite_metadata("first", as_released)
    rows += gpt("--data a --init-from first --out second --seed 7 --stop-at 2")
    assert "goes on after the 8 rows that first read, in that run's" in capsys.readouterr().out
    flags = "--mix b=1 a=1 --init-from second --amend"
    for stop, recipe in [(2, "none"), (4, "delayed"), (6, "none")]:
        rows += gpt(f"{flags} --recipe {recipe} --stop-at {stop}")
        assert ("missed_records" in records("run")[-1]) == (recipe == "delayed")
        assert getattr(load_run("run").recipe, "name", "none") == recipe
    assert_each_corpus_is_read_in_its_order(rows, "ab")
    assert "convert=True" not in capsys.readouterr().err


def test_epochs_count_the_rows_that_earlier_batches_had():
    task = TextTask(TextOptions("a"), context=8)  # An epoch has 1350 // 8 - 1 rows.
    task.reading = task.fresh_reading(6, 0, 6).after(
        task.fresh_reading(4, 0, 4).at(9), same_run=True
    )
    for step in (9, 20, 31):
        task.reading = task.reading.at(step)
        flags = fit_epochs(Flags({"epochs": 1, "batch_size": 6}, {}), task)
        assert flags.build(TrainConfig).steps == 9 + math.ceil((167 - 9 * 4) / 6)
    with pytest.raises(UserError, match="the most is 2,147,483,647"):
        fit_epochs(Flags({"epochs": 9e8}, {}), task)


@pytest.mark.slow
def test_what_no_amendment_changes_is_refused(gpt, refusal):
    gpt("--mix a=1 b=1 --dropout 0.1 --stop-at 1")
    flags, before = "--mix a=1 b=1 --dropout 0.1", Path("run/config.yaml").read_text()
    assert "set --amend" in refusal(f"{flags} --microbatches 2")
    for flag in ["--seed 1", "--context 4", "--optimizer muon", "--val-fraction 0.2"]:
        assert "even with --amend" in refusal(f"{flags} {flag} --amend")
    assert "Lower --warmup-steps" in refusal(f"{flags} --warmup-steps 8 --amend")
    Path("b").write_text(Path("b").read_text()[::-1])
    assert "even with --amend:\n  data: was" in refusal(f"{flags} --amend")
    assert Path("run/config.yaml").read_text() == before


@pytest.mark.parametrize(
    ("images", "model", "is_free"),
    [
        ({"augment": "shift-flip", "label_smoothing": 0.1}, {}, True),
        ({"mixup": 0.2}, {}, False),
        ({"cutmix": 1.0}, {}, False),
        ({}, {"dropout": 0.1}, False),
        ({}, {"experts": 2, "balance_weight": 0.1}, False),
        ({}, {"experts": 2, "balance_weight": 0.0}, True),
    ],
)
def test_other_microbatches_are_an_amendment_where_they_change_the_loss(images, model, is_free):
    np.savez("a.npz", x=np.arange(80, dtype=np.uint8).reshape(20, 2, 2), y=[0, 1] * 10)
    task = ImageTask(ImageOptions("a.npz", **images), image_size=8)
    was, now = (
        steering.settings(Flags({"microbatches": count}, {}), task, replace(VIT, **model))
        for count in (1, 2)
    )
    assert list(now.changes_from(was.values)) == ([] if is_free else ["microbatches"])
    assert "microbatches" not in now.fixed


@pytest.mark.slow
def test_microbatches_of_chats_count_by_their_trained_tokens(gpt):
    """Each chat fills a row, and has from one to eight targets."""
    rows = [{"prompt": "?" * (1 + n), "completion": "abcdefgh"[n:]} for n in range(8)]
    write_rows(Path("chats.jsonl"), rows)
    for count in (1, 4):
        gpt(f"--data chats.jsonl --microbatches {count} --out {count} --stop-at 1")
    (whole,), (split,) = records("1"), records("4")
    for name in ("loss", "grad_norm"):
        assert split[name] == pytest.approx(whole[name], rel=1e-5)


def test_train_takes_other_microbatches_unless_they_change_what_is_drawn():
    whole = fit(Line(), steps=4).history
    fit(Line(), "run", steps=4, stop_at=2)
    rest = fit(Line(), "run", steps=4, microbatches=2).history
    assert [x["loss"] for x in rest] == pytest.approx([x["loss"] for x in whole[2:]], rel=1e-5)
    fit(Net(None), "drops", stop_at=1)
    with pytest.raises(UserError, match="microbatches: was 1, is now 2"):
        fit(Net(None), "drops", microbatches=2)


def test_train_is_amended_and_an_amendment_counts_before_its_checkpoint(capsys):
    def launch(rate, **options):
        return fit(Line(), "run", chain=optax.sgd(rate), settings={"rate": rate}, **options)

    launch(0.1, stop_at=2, skip_spikes=True)
    assert len(read_metadata("run")["training"]["spikes"]["recent"]) == 2
    with pytest.raises(UserError, match="set `amend`"):
        launch(0.0)
    launch(0.0, amend=True, stop_at=3)
    np.testing.assert_array_equal(*(saved_arrays("run", n)["model/weight"] for n in (2, 3)))
    state = read_metadata("run")["training"]
    assert state["amendments"] == [{"step": 2, "amended": {"rate": {"was": 0.1, "now": 0.0}}}]
    assert state["spikes"]["recent"] == []
    line = json.loads(Path("run/launches.jsonl").read_text().splitlines()[-1])
    assert state["amendments"][0].items() < line.items()

    kill_after("run", 2)
    with pytest.raises(UserError, match=r"rate: was 0\.0, is now 0\.1"):
        launch(0.1)
    launch(0.1, amend=True)
    assert "is taken back:\n  rate: was 0.0" in capsys.readouterr().out
    assert read_metadata("run")["training"]["amendments"] == []


def test_train_takes_another_batch_size_only_where_the_position_counts_rows():
    examples = grain.MapDataset.range(99).map(lambda i: batch_at(i, 1) | {"number": np.int32(i)})

    def launch(run, data, steps):
        def loss(model, batch):
            return model(batch["x"]).sum(), {"first": batch["number"][0]}

        return fit(Line(), run, data=data, loss=loss, steps=steps, amend=True).history

    launch("map", examples.batch(4), 2)
    with pytest.raises(UserError, match="even with `amend`:\n  first batch"):
        launch("map", examples.batch(6), 4)
    rows = examples.to_iter_dataset(grain.ReadOptions(0, 0))
    history = launch("iter", rows.batch(4), 2) + launch("iter", rows.batch(6), 4)
    assert [line["first"] for line in history] == [0, 4, 8, 14]


@pytest.mark.slow
def test_train_is_amended_out_of_fp8():
    fit(Net(), "run", stop_at=2)
    assert "missed_records" not in fit(Net(None), "run", amend=True).history[0]
    (amendment,) = read_metadata("run")["training"]["amendments"]
    assert amendment["amended"] == {"recipe": {"was": "delayed", "now": "none"}}


def test_scores_on_other_held_out_data_do_not_compete():
    def launch(score, steps, **more):
        options = {"evaluate": lambda _: {"loss": score}, "keep_checkpoints": 4, "eval_every": 1}
        fit(Line(), "run", steps=steps, settings=Settings({}, **more), **options)
        return read_metadata("run")["training"]["best_score"], read_metadata("run@best")["step"]

    assert launch(1.0, 2) == (1.0, 1)
    assert launch(5.0, 4, scores_differ=True) == (5.0, 3)
    assert launch(6.0, 5) == (5.0, 3)
