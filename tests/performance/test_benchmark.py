import json
import subprocess
import sys

import pytest

from nnx_fp8.scripts import benchmark
from nnx_fp8.scripts.benchmarking import measuring, peers, report

WITHOUT_GRAIN = (
    "import sys; sys.modules['grain'] = None; from nnx_fp8.scripts import cli; cli.main()"
)


def rows_in(folder):
    return json.loads((folder / "results.json").read_text())["rows"]


def test_a_race_gives_a_table_json_and_a_plot_without_grain(tmp_path):
    flags = "benchmark --suites linear --shapes 32x16x8 --recipes delayed --seconds 0 --out"
    command = [sys.executable, "-c", WITHOUT_GRAIN, *flags.split(), tmp_path]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rows = rows_in(tmp_path)
    assert [row["contender"] for row in rows][:3] == ["baseline", "delayed", "flax"]
    assert all(row["basis"] == "run" and row["ms"] > 0 for row in rows)
    assert rows[0]["ratio"] == 1
    assert "tokens per s" in printed
    assert (tmp_path / "ratios.png").read_bytes().startswith(b"\x89PNG")


def test_ratios_follow_the_clock(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(measuring.time, "perf_counter", lambda: clock[0])

    def taking(seconds):
        return lambda: clock.__setitem__(0, clock[0] + seconds)

    rows = measuring.interleaved({"first": taking(0.002), "second": taking(0.005)}, seconds=1)
    assert rows["second"] == pytest.approx({"ms": 5, "spread": 0, "ratio": 2.5}, abs=1e-6)


def test_break_even_is_where_the_last_winning_run_begins():
    ratios = {"baseline": [1, 1, 1, 1], "a": [0.9, 1.1, 0.9, 0.8], "b": [0.5, 2, 2, 1.1]}
    rows = [
        {"workload": f"size {i}", "contender": name, "ratio": ratio, "basis": "run"}
        for name in ratios
        for i, ratio in enumerate(ratios[name])
    ]
    assert report.break_even(rows) == [
        "a: pays from size 2 (run)",
        "b: pays at none of these sizes (run)",
    ]


@pytest.mark.parametrize("flags", ["--shapes 3x4", "--recipes fp9", "--suites kept"])
def test_bad_flags_get_a_short_error(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        benchmark.main(flags.split())
    assert capsys.readouterr().err.startswith("error: ")


@pytest.mark.compiled
def test_a_target_gives_modelled_rows(tmp_path):
    flags = (
        "--target b200 --suites linear --shapes 8192x4096x4096 --recipes delayed --no-peers --out"
    )
    benchmark.main([*flags.split(), str(tmp_path)])
    rows = {row["contender"]: row for row in rows_in(tmp_path) if row["path"] == "cublas"}
    assert (rows["baseline"]["fp8_matmuls"], rows["delayed"]["fp8_matmuls"]) == (0, 3)
    ours = rows["delayed"]
    expected = 6 * 8192 * 4096**2 / 4500e9 + ours["other_mib"] * 2**20 / 7700e6
    assert (ours["basis"], ours["modelled_ms"]) == ("modelled", pytest.approx(expected))


@pytest.mark.transformers
def test_the_pytorch_peer_makes_three_fp8_matmuls(monkeypatch):
    import torch

    real, results = torch._scaled_mm, []
    monkeypatch.setattr(torch, "_scaled_mm", lambda *a, **k: results.append(real(*a, **k)))
    peers.torch_matmuls((64, 32, 16), device="cpu")()
    assert [tuple(y.shape) for y in results] == [(64, 16), (64, 32), (32, 16)]
