"""What a run records of itself, and `nnx-fp8 compare`."""

import io
import json
import math
import shutil
from pathlib import Path

import jax
import pytest
from toy_training import Line, fit, rewrite_metadata

import nnx_fp8 as fp8
from nnx_fp8.scripts import compare
from nnx_fp8.training import read_metrics

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(run, *lines, settings=None):
    Path(run).mkdir()
    Path(run, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    launch = {"version": 1, "step": 0, "settings": settings or {}}
    Path(run, "launches.jsonl").write_text(json.dumps(launch) + "\n")


def tables(capsys, *arguments):
    """Each printed table, as its rows by their first cells."""
    capsys.readouterr()
    compare.main(list(map(str, arguments)))
    blocks = [text.splitlines() for text in capsys.readouterr().out.split("\n\n") if "|" in text]
    cells = ([[x.strip() for x in line.split("|")[1:-1]] for line in lines] for lines in blocks)
    return [{row[0]: row[1:] for row in rows[2:]} for rows in cells]


def test_a_run_records_each_launch_and_the_time_of_all(capsys):
    fit(Line(), "a", steps=2, settings={"rate": 0.1})
    rewrite_metadata("a", lambda metadata: metadata["training"].update(elapsed_seconds=7200))
    fit(Line(), "a", steps=3, settings={"rate": 0.1}, mesh="data=2")
    first, second, third = (line["elapsed_seconds"] for line in read_metrics("a"))
    assert 0 < first < second < 7200 < third < 7800
    launches = list(map(json.loads, Path("a/launches.jsonl").read_text().splitlines()))
    assert [(x["step"], x["versions"]["jax"]) for x in launches] == [
        (0, jax.__version__),
        (2, jax.__version__),
    ]

    fit(Line(), "b", steps=2, settings={"rate": 0.3})
    shutil.rmtree("b/checkpoints/step-00000002")  # So that launch no longer counts.
    fit(Line(), "b", steps=2, settings={"rate": 0.2})
    *_, settings = tables(capsys, "a", "b")
    assert settings.pop("elapsed")[0].startswith("2:0")
    assert settings == {
        "last step": ["3", "2"],
        "steps": ["2, then 3", "2"],
        "rate": ["0.1", "0.2"],
        "devices": ["1 x cpu, then 2 x cpu", "1 x cpu"],
        "mesh": ["None, then data=2", "None"],
    }


def test_runs_are_compared_at_the_last_step_that_all_logged(capsys):
    write(
        "a", {"step": 1, "loss": 9}, {"step": 2, "loss": 4, "val_fid": -2}, {"step": 3, "loss": 1}
    )
    write("b", {"step": 1, "loss": 9, "val_fid": 7}, {"step": 2, "loss": 5})
    write("c", {"step": 1, "loss": 1}, {"step": 2, "loss": None, "val_fid": -1})
    loss, fid, _ = tables(capsys, "a", "b", "c")
    assert loss == {
        "a": ["2", "4", "", ""],
        "b": ["2", "5", "+1", "+25.00%"],
        "c": ["2", "nan", "+nan", "+nan%"],
    }
    # No gap is taken between two different steps.
    assert fid["b"] == ["1", "7", "", ""] and fid["c"] == ["2", "-1", "+1", "+50.00%"]
    values, gaps = fp8.plots.compare("a", "b").axes
    assert values.lines[0].get_xydata().tolist() == [[1, 9], [2, 4], [3, 1]]
    assert gaps.lines[1].get_xydata().tolist() == [[1, 0], [2, 1]]


def test_a_recipes_defaults_are_not_listed_as_differences(capsys):
    delayed = {"recipe": "delayed", "history_len": 16, "margin": 2, "decay": 0.9}
    write("a", {"step": 1, "loss": 1}, settings={"recipe": "none"})
    write("b", {"step": 1, "loss": 1}, settings=delayed)
    assert list(tables(capsys, "a", "b")[-1])[2:] == ["recipe", "margin", "decay"]


def test_released_runs_give_their_settings_and_their_flags(capsys):
    shutil.copytree(STORED / "chat_run", "chat")
    settings = tables(capsys, "chat", STORED / "lora_run")[-1]
    assert settings["lora_rank"][0] == "0" != settings["lora_rank"][1]
    assert settings["elapsed"] == ["-", "-"] and "data path" in settings and "out" not in settings


def test_users_text_stays_text(capsys):
    names, metric = ["_first", "$5_a_b vs $6", "[red]\x1b[2J\nx"], "$_$\x1b"
    for name in names:
        write(name, {"step": 1, metric: 1.0}, settings={"note": name})
    shown = ["_first", "$5_a_b vs $6", r"[red]\x1b[2J\nx"]
    values, settings = tables(capsys, *names, "--metric", metric, "--plot", "plots/all.png")
    assert list(values) == settings["note"] == shown
    assert Path("plots/all.png").read_bytes().startswith(b"\x89PNG")
    figure, losses = fp8.plots.compare(*names, metrics=metric), fp8.plots.losses(*names)
    losses.savefig(io.BytesIO())
    for legend in (figure.legends[0], losses.axes[0].get_legend()):
        assert [text.get_text() for text in legend.get_texts()] == shown
    assert figure.axes[0].get_title() == r"$_$\x1b"


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["a", "--metric", "los"], "No run has logged 'los'. Choose from: loss."),
        (["a", "nothing"], "Name a run's --out folder"),
        (["a", "--plot", "a.xyz"], "Cannot write a.xyz"),
        ([], "Name the runs"),
    ],
)
def test_mistakes_are_named(arguments, named, capsys):
    write("a", {"step": 1, "loss": 1})
    with pytest.raises(SystemExit, match="2"):
        compare.main(arguments)
    assert named in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["", "\r\n", '\n{"step": 3, "lo'])
def test_a_log_is_read_as_an_editor_or_a_running_job_leaves_it(encoding, end):
    text = '{"step": 1, "loss": null}\r\n\r\n{"step": 2.0, "loss": 0.5}' + end
    Path("metrics.jsonl").write_bytes(text.encode(encoding))
    first, second = read_metrics(".")
    assert math.isnan(first["loss"]) and second == {"step": 2, "loss": 0.5}


@pytest.mark.parametrize("line", ["{", "[1]", '{"loss": 1}'])
def test_a_broken_line_is_named(line):
    Path("metrics.jsonl").write_text('{"step": 1}\n' + line + "\n")
    with pytest.raises(fp8.UserError, match=r"Line 2 of metrics\.jsonl"):
        read_metrics(".")
