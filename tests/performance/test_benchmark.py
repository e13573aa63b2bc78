import json
import subprocess
import sys

import jax
import pytest
from flax import nnx

from nnx_fp8.scripts import benchmark
from nnx_fp8.scripts.benchmarking import measuring, peers, report, suites, workloads

WITHOUT_GRAIN = (
    "import sys; sys.modules['grain'] = None; from nnx_fp8.scripts import cli; cli.main()"
)


def rows_in(folder):
    return json.loads((folder / "results.json").read_text())["rows"]


@pytest.mark.slow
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


def test_earlier_results_are_kept(tmp_path, monkeypatch):
    (tmp_path / "ratios.png").write_text("old")
    for name in "ab":
        tables = [[{"contender": name}]] * 2
        monkeypatch.setattr(suites, "run", lambda *_, tables=tables, **__: tables)
        monkeypatch.setattr(report, "table", str)
        benchmark.benchmark(suites=("eager",), out=tmp_path, reuse_memory=False)
    assert [row["contender"] for row in rows_in(tmp_path / "earlier/2")] == ["a", "a"]
    assert [row["contender"] for row in rows_in(tmp_path)] == ["b", "b"]
    assert list(tmp_path.rglob("ratios.png")) == [tmp_path / "earlier/1/ratios.png"]


def test_on_a_known_gpu_each_timing_has_its_modelled_time_beside_it(monkeypatch):
    monkeypatch.setattr(measuring.gpus, "gpu_named", lambda kind: "h100")
    monkeypatch.setattr(measuring, "_matmul_rate", lambda: 1e9)
    (row,) = measuring.timed(workloads.linear(8, 8, 8, "float32"), ["baseline"], 0, {})
    assert row["ms"] > 0 and 2.5e-3 <= row["modelled_ms"] < 0.1  # A few launches.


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


@pytest.mark.parametrize(
    "flags",
    [
        "--shapes 3x4",
        "--recipes fp9",
        "--suites kept",
        "--kernels",
        "--suites kernels",
        "--suites jobs",
        "--target h9",
        "--jobs none",
    ],
)
def test_bad_flags_get_a_short_error(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        benchmark.main(flags.split())
    assert capsys.readouterr().err.startswith("error: ")


def test_contenders_that_do_not_fit_together_are_timed_in_pairs(monkeypatch, capsys):
    def small_card(workload, names, seconds, extra):
        if len(names) > 2 or "block" in names:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return [{"contender": name} for name in names]

    monkeypatch.setattr(measuring, "_timed_together", small_card)
    names = ["baseline", "block", "delayed", "flax"]
    rows = measuring.timed(workloads.linear(8, 8, 8, "float32"), names, 0, {})
    assert [row["contender"] for row in rows] == ["baseline", "delayed", "flax"]
    assert "block and the baseline do not fit" in capsys.readouterr().out


@pytest.mark.parametrize("stock", [False, True])
def test_every_contender_gets_the_same_mlp(stock):
    workload = workloads.mlp(8, 8, "float32", stock=stock)
    bodies = {
        (type(model), *nnx.to_flat_state(nnx.state(model, nnx.Param)).paths)
        for name in ("baseline", "delayed", workloads.WARM, "flax")
        for model in [nnx.eval_shape(lambda name=name: workload.model(name))]
    }
    assert len(bodies) == 1


@pytest.mark.compiled
def test_a_target_models_only_fp8_instructions_at_the_fp8_rate(tmp_path):
    flags = "--target h100 --suites linear --shapes 8192x4096x4096 --recipes current --no-peers"
    benchmark.main([*flags.split(), "--out", str(tmp_path)])
    rows = {(row["contender"], row["path"]): row for row in rows_in(tmp_path)}
    assert rows["baseline", "cublas"]["fp8_matmuls"] == 0
    # Untuned, Triton's kernels for an H100 take FP8 operands and widen them.
    for path, at_fp8_rate, tflops in [("cublas", 3, 1300), ("triton", 0, 700)]:
        ours = rows["current", path]
        assert (ours["fp8_matmuls"], ours["at_fp8_rate"]) == (3, at_fp8_rate)
        expected = 6 * 8192 * 4096**2 / tflops / 1e9 + ours["other_mib"] * 2**20 / 2900e6
        expected += (ours["other_kernels"] + 3) * 2.5e-3
        assert (ours["basis"], ours["modelled_ms"]) == ("modelled", pytest.approx(expected))


@pytest.mark.transformers
@pytest.mark.parametrize("fnuz", [False, True])
def test_the_pytorch_peer_pads_and_is_waited_for_once_a_sample(monkeypatch, fnuz):
    import torch

    calls, waits = [], []
    monkeypatch.setattr(torch, "_scaled_mm", lambda a, b, *_, **__: calls.append((a, b)))
    monkeypatch.setattr(torch.cpu, "synchronize", lambda: waits.append(len(calls)))
    run = peers.torch_matmuls((60, 32, 10), fnuz, device="cpu")
    run()
    jax.block_until_ready(run())
    assert waits == [6]
    assert [(*a.shape, b.shape[1]) for a, b in calls[:3]] == [
        (64, 32, 16),
        (64, 16, 32),
        (32, 64, 16),
    ]
    assert calls[0][0].dtype == (torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn)


@pytest.mark.transformers
def test_pytorch_accepts_the_peers_calls(monkeypatch):
    import torch

    real, results = torch._scaled_mm, []
    monkeypatch.setattr(torch, "_scaled_mm", lambda *a, **k: results.append(real(*a, **k)))
    peers.torch_matmuls((64, 32, 16), device="cpu")()
    assert [tuple(y.shape) for y in results] == [(64, 16), (64, 32), (32, 16)]
