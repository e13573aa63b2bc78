"""Weights & Biases, offline, and trackers that fail."""

import json
import sys
from unittest import mock

import pytest
from toy_training import Line, fit, records

from nnx_fp8 import UserError
from nnx_fp8.training import TrainConfig


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))


def sent(path):
    """The records in one of W&B's files: 32 KiB blocks of chunks, each behind a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, whole = path.read_bytes(), 7, b""
    while at < len(content):
        if -at % 32768 < 7:
            at += -at % 32768
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        whole, at = whole + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or the last part of one
            yield Record.FromString(whole)
            whole = b""


def as_dict(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_resume_continues_the_same_run_with_the_same_figures(tmp_path):
    wandb = pytest.importorskip("wandb")

    options = {"wandb": "team/fp8", "settings": {"width": 4}}
    try:
        fit(Line(), tmp_path / "run", stop_at=3, **options)
        fit(Line(), (tmp_path / "run").rename(tmp_path / "moved"), **options)
        fit(Line(), tmp_path / "other", **options)
    finally:
        wandb.teardown()
    lines = [x for path in sorted(tmp_path.glob("moved/wandb/o*/*.wandb")) for x in sent(path)]
    runs = [x.run for x in lines if x.HasField("run")]
    assert {(run.entity, run.project) for run in runs} == {("team", "fp8")}
    (identity,) = {run.run_id for run in runs}
    assert not list(tmp_path.glob(f"other/wandb/*{identity}"))
    assert as_dict(runs[-1].config.update).items() >= {"width": 4, "steps": 6}.items()
    logged = [as_dict(x.history.item) for x in lines if x.HasField("history")]
    expected = [(line["step"], line["loss"]) for line in records(tmp_path / "moved")]
    assert [(line["step"], line["loss"]) for line in logged] == expected


@pytest.mark.parametrize("failing", ["init", "log", "finish", "add_scalar"])
def test_a_tracker_that_fails_is_reported_once_and_stops_nothing(
    tmp_path, monkeypatch, capsys, failing
):
    library = mock.Mock()
    library.init.return_value = library.SummaryWriter.return_value = library
    getattr(library, failing).side_effect = ConnectionError("No route")
    for name in ("wandb", "tensorboardX"):
        monkeypatch.setitem(sys.modules, name, library)
    assert fit(Line(), tmp_path, wandb="fp8", tensorboard=True).step == 6
    assert capsys.readouterr().err.count("failed: No route") == 1
    assert len(records(tmp_path)) == 6
    assert library.log.call_count == (0 if failing == "init" else 6)


def test_mistakes_are_refused_before_the_run(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="PROJECT or TEAM/PROJECT"):
        TrainConfig(out="run", wandb="https://wandb.ai/team/fp8")
    with pytest.raises(UserError, match="set `out`"):
        TrainConfig(wandb="fp8")
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match=r"\.\[wandb\]"):
        fit(Line(), tmp_path / "run", wandb="fp8")
    assert not (tmp_path / "run").exists()
