import errno
import fcntl
import os
import resource
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from toy_training import (
    Line,
    Net,
    assert_same_bits,
    batch_at,
    compile_quickly,
    dataset,
    fit,
    records,
    saved_arrays,
)

from nnx_fp8 import UserError
from nnx_fp8.training import read_metadata, restore, save
from nnx_fp8.training.checkpoint import storage


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    compile_quickly()
    run = tmp_path_factory.mktemp("finished")
    fit(Line(), run, checkpoint_every=2)
    return run


@pytest.fixture
def run(finished, tmp_path):
    """A moved copy of a run that has checkpoints at steps 2, 4 and 6."""
    return shutil.copytree(finished, tmp_path / "a run, déplacé")


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


def test_a_finished_run_says_so_and_changes_nothing(run, capsys):
    before, model = contents(run), Line()
    result = fit(model, run)
    assert (result.step, result.history) == (6, [])
    assert "already finished" in capsys.readouterr().out
    assert contents(run) == before
    np.testing.assert_array_equal(model.weight[...], saved_arrays(run)["model/weight"])


@pytest.mark.parametrize(("name", "sign"), [("loss", 1), ("accuracy", -1)])
def test_the_newest_few_and_the_best_are_kept_across_a_resume(tmp_path, name, sign):
    scores = iter([5, 4, 1, np.nan, 3, 2, 6, 7])
    options = {"steps": 8, "eval_every": 1, "checkpoint_every": 2, "keep_checkpoints": 2}
    options["evaluate"] = lambda model: {name: sign * next(scores)}
    fit(Line(), tmp_path, stop_at=4, **options)
    fit(Line(), tmp_path, **options)
    assert storage.saved_steps(tmp_path) == [3, 6, 8]
    assert restore(f"{tmp_path}@best", Line()).step == 3


def largest_data_file(folder):
    return max(folder.glob("arrays/model/ocdbt.process_0/d/*"), key=lambda p: p.stat().st_size)


def flip_a_bit(folder):
    path = largest_data_file(folder)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def change_the_step(folder):
    path = folder / "metadata.json"
    path.write_text(path.read_text().replace('"step": 6', '"step": 7'))


DAMAGE = {
    "bit": flip_a_bit,
    "truncated": lambda folder: largest_data_file(folder).write_bytes(b""),
    "deleted": lambda folder: shutil.rmtree(folder / "arrays" / "optimizer"),
    "metadata": change_the_step,
    "manifest": lambda folder: (folder / "manifest.json").write_text("{"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_newest_checkpoint_is_kept_aside_and_the_one_before_used(
    run, finished, damage, capsys
):
    DAMAGE[damage](storage.folder_of(run, 6))
    assert restore(run, Line()).step == 4
    assert "step-00000006 is damaged" in capsys.readouterr().err
    with pytest.raises(UserError, match="is damaged"):
        restore(run, Line(), step=6)

    assert [record["step"] for record in fit(Line(), run).history] == [5, 6]
    assert "step-00000006.damaged-1" in capsys.readouterr().err
    assert (run / "checkpoints" / "step-00000006.damaged-1" / "metadata.json").exists()
    assert records(run) == records(finished)
    assert_same_bits(saved_arrays(run), saved_arrays(finished))


def test_with_no_whole_checkpoint_nothing_is_touched(run):
    for step in (2, 4, 6):
        flip_a_bit(storage.folder_of(run, step))
    before = contents(run)
    with pytest.raises(UserError, match="step-00000002 is damaged"):
        fit(Line(), run)
    assert contents(run) == before


def test_what_a_crash_leaves_is_cleared_away(run, finished):
    last = storage.folder_of(run, 6)
    last.rename(storage.unfinished(last))
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    fit(Line(), run)
    assert records(run) == records(finished)
    assert not list(run.rglob("*.partial"))


@pytest.mark.parametrize("deleted", [(6,), (2, 4, 6)])
def test_a_log_whose_checkpoints_were_deleted_is_kept(run, finished, deleted):
    for step in deleted:
        shutil.rmtree(storage.folder_of(run, step))
    fit(Line(), run, steps=5)
    assert records(run) == records(finished)[:5]
    assert (run / "earlier/1/metrics.jsonl").read_text() == (finished / "metrics.jsonl").read_text()


def test_a_file_that_a_resume_rewrites_is_kept_and_stays_private(tmp_path):
    fit(Line(), tmp_path, steps=1, files={"config.yaml": "ours"})
    fit(Line(), tmp_path, steps=2, files={"config.yaml": "ours"})
    assert not (tmp_path / "earlier").exists()
    (tmp_path / "config.yaml").chmod(0o600)
    for steps in (3, 4):
        (tmp_path / "config.yaml").write_text(f"note {steps}")
        fit(Line(), tmp_path, steps=steps, files={"config.yaml": "ours"})
    paths = sorted(tmp_path.rglob("config.yaml"))
    assert [path.read_text() for path in paths] == ["ours", "note 3", "note 4"]
    assert {path.stat().st_mode & 0o777 for path in paths} == {0o600}


def test_a_checkpoint_that_was_saved_by_hand_is_not_pruned(run):
    save(run, Line(), step=1)
    fit(Line(), run, steps=7, keep_checkpoints=1)
    assert storage.saved_steps(run) == [1, 7]


def test_a_second_run_is_refused_while_the_first_lives(tmp_path):
    def start_another(record):
        with pytest.raises(UserError, match="Another run is using"):
            fit(Line(), tmp_path)

    assert len(fit(Line(), tmp_path, steps=2, callback=start_another).history) == 2
    assert fit(Line(), tmp_path, steps=3).step == 3


def test_other_files_in_the_folder_survive(tmp_path):
    for name in (
        "notes.txt",
        "checkpoints/1/mine",
        "checkpoints/step-1/mine",
        "checkpoints/step-x.partial/mine",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    fit(Line(), tmp_path, checkpoint_every=2, keep_checkpoints=1)
    assert before.items() <= contents(tmp_path).items()


@pytest.mark.parametrize("name", ["metrics.jsonl", "config.yaml"])
def test_a_file_that_a_run_would_replace_is_protected(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=f"holds {name} but no run"):
        fit(Line(), tmp_path, files={"config.yaml": "ours"})
    assert contents(tmp_path) == {tmp_path / name: b"mine"}


def test_checkpoints_from_save_are_not_taken_for_a_run(tmp_path):
    save(tmp_path, Line())
    with pytest.raises(UserError, match="come from `save`"):
        fit(Line(), tmp_path)


def test_a_folder_that_cannot_be_written_stops_the_run_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"Cannot write to .*Not a directory"):
        fit(Line(), tmp_path / "file" / "run")


def test_a_checkpoint_that_does_not_fit_on_disk_stops_the_run(tmp_path):
    shape = (2**16, 4)
    fit(Line(shape), tmp_path, stop_at=2)
    before = contents(tmp_path / "checkpoints")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, limits[1]))
    try:
        with pytest.raises(UserError, match=r"step-00000004: File too large"):
            fit(Line(shape), tmp_path, checkpoint_every=2, keep_checkpoints=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path / "checkpoints") == before
    assert fit(Line(shape), tmp_path).history[0]["step"] == 3


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_under_the_log_stops_the_run(run):
    def fill_the_disk(record):
        (run / "metrics.jsonl").unlink()
        (run / "metrics.jsonl").symlink_to("/dev/full")

    with pytest.raises(UserError, match="No space left on device"):
        fit(Line(), run, steps=9, callback=fill_the_disk)
    assert restore(run, Line()).step == 6


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"data": dataset(lambda i: batch_at(i + 1))}, "first batch: was"),
        ({"data": dataset(lambda i: batch_at(i, rows=4))}, r"was .*\(8, 4\).* is now .*\(4, 4\)"),
        ({"microbatches": 2, "settings": {"microbatches": 2}}, "microbatches: was 1, is now 2"),
        ({"model": Net()}, "recipe: was 'none', is now 'delayed'"),
        ({"model": Line((2, 4))}, r"weight is float32\[4\] there and float32\[2, 4\] here"),
    ],
)
def test_a_change_that_the_loop_can_see_is_refused(run, change, named):
    before, change = contents(run), {"model": Line()} | change
    with pytest.raises(UserError, match=named):
        fit(out=run, steps=8, **change)
    assert contents(run) == before


def test_the_users_settings_are_held_fixed_and_their_metadata_kept(tmp_path):
    options = {"settings": {"betas": (0.9, 0.99)}, "metadata": {"note": "mine"}}
    fit(Line(), tmp_path, stop_at=1, **options)
    assert fit(Line(), tmp_path, stop_at=1, **options).history == []
    assert read_metadata(tmp_path)["note"] == "mine"
    with pytest.raises(UserError, match=r"betas: was \[0.9, 0.99\], is now \[0.9, 0.95\]"):
        fit(Line(), tmp_path, settings={"betas": (0.9, 0.95)})


def test_tensorboard_gets_what_the_log_does(tmp_path):
    event_pb2 = pytest.importorskip("tensorboardX.proto.event_pb2")
    fit(Line(), tmp_path, tensorboard=True)
    (path,) = (tmp_path / "tensorboard").iterdir()
    data, losses = path.read_bytes(), []
    while data:  # Each record: its length, a checksum, the event and a checksum.
        (length,) = struct.unpack_from("<Q", data)
        event, data = event_pb2.Event.FromString(data[12 : 12 + length]), data[16 + length :]
        losses += [(event.step, v.simple_value) for v in event.summary.value if v.tag == "loss"]
    assert losses == [(record["step"], record["loss"]) for record in records(tmp_path)]


def test_a_save_reads_no_earlier_checkpoint(tmp_path, monkeypatch):
    read, read_bytes = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path) or read_bytes(path))
    fit(Line(), tmp_path, steps=3, checkpoint_every=1)
    assert not [path for path in read if path.name == "metadata.json"]
    read_metadata(tmp_path)
    assert [path for path in read if path.name == "metadata.json"]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_gets_a_warning(run, monkeypatch, capsys, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    (run / "checkpoints" / ".lock").touch()  # As a killed run leaves it.
    assert fit(Line(), run).step == 6
    assert "has no locks" in capsys.readouterr().err


def test_a_copy_without_its_hidden_files_resumes(run):
    for path in run.rglob(".*"):
        path.unlink()
    assert fit(Line(), run, steps=7, checkpoint_every=2).history[0]["step"] == 7


@pytest.mark.parametrize("harm", ["cut short", "score edited", "arrays", "deleted"])
@pytest.mark.parametrize("best", [2, 4])
def test_best_is_never_another_step(tmp_path, harm, best):
    options = {"eval_every": 1, "checkpoint_every": 1, "keep_checkpoints": 4}
    options["evaluate"] = lambda model, step: {"loss": abs(step - best) + step / 8}
    fit(Line(), tmp_path, steps=4, **options)
    folder = storage.folder_of(tmp_path, best)
    text = (folder / "metadata.json").read_text()
    if harm == "arrays":
        largest_data_file(folder).unlink()
    elif harm == "deleted":
        shutil.rmtree(folder)
    else:
        edited = text[:50] if harm == "cut short" else text.replace('"score": 0', '"score": 9')
        (folder / "metadata.json").write_text(edited)
    if (harm, best) == ("deleted", 4):  # That is a run which was put back by a step.
        assert restore(f"{tmp_path}@best", Line()).step == 3
        return
    with pytest.raises(UserError, match=r"Put back a copy"):
        restore(f"{tmp_path}@best", Line())


def test_a_checkpoint_whose_score_cannot_be_read_is_not_pruned(run):
    (storage.folder_of(run, 2) / "metadata.json").write_text("{")
    fit(Line(), run, steps=7, keep_checkpoints=1)
    assert storage.saved_steps(run) == [2, 7]
