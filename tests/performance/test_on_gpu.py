"""A GPU's own FP8 against the emulation, which the other tests hold to the oracle."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from attention_oracle import Case, lowest_db, positions_of
from flax import nnx
from oracle import RECIPES

import nnx_fp8 as fp8
from nnx_fp8.diagnostics.selfcheck import MIN_AGREEMENT_DB, agreement
from nnx_fp8.numerics.formats import Format

pytestmark = pytest.mark.filterwarnings("ignore:.*only emulated")
needs_gpu = pytest.mark.skipif(
    not fp8.hardware.current().fp8, reason="needs an FP8 GPU, and -m gpu"
)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("shape", [(256, 512, 384), (197, 50, 10)])
def test_the_gpu_agrees_with_the_emulation(recipe, dtype, shape):
    assert agreement(recipe, shape, dtype, jax.devices()[0]) >= MIN_AGREEMENT_DB


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
def test_a_gradient_over_many_rows_with_a_mean_is_accumulated_in_full(recipe):
    db = agreement(recipe, (32768, 256, 256), "bfloat16", jax.devices()[0], mean=1)
    assert db >= MIN_AGREEMENT_DB


@pytest.mark.gpu
@needs_gpu
def test_the_autotuned_program_has_fp8_instructions():
    layer = fp8.Fp8Linear(4096, 4096, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    step = fp8.grad(lambda m, x: (m(x) ** 2).sum(), argnums=(0, 1))
    report = fp8.verify(step, layer, jnp.ones((4096, 4096), jnp.bfloat16))
    assert report.ok, report


@pytest.mark.gpu
@pytest.mark.skipif(fp8.hardware.current().name != "sm_90", reason="needs a Hopper GPU")
@pytest.mark.parametrize("recipe", ["delayed", "block"])
def test_our_kernels_pass_their_own_check_and_agree_with_the_emulation(recipe):
    with fp8.hardware.use_kernels():
        assert agreement(recipe, (256, 512, 384), "bfloat16", jax.devices()[0]) >= MIN_AGREEMENT_DB


WIDE = {"heads": 4, "kv_heads": 2, "size": 128}
PACKED = positions_of([100, 1, 27, 128], [200] + [1] * 56)


@pytest.mark.gpu
@pytest.mark.skipif(fp8.hardware.current().platform != "cuda", reason="needs an NVIDIA GPU")
@pytest.mark.parametrize(
    "case",
    [
        Case(256, window=100, **WIDE),
        Case(197, causal=False, size=64),
        Case(256, size=256),
        Case(256, positions=PACKED, **WIDE),
        Case(256, positions=PACKED, window=50, **WIDE),
        Case(256, positions=positions_of([4] * 64, [256]), **WIDE),
    ],
    ids=["window", "vit", "heads of 256", "packed", "packed, window", "too many documents"],
)
def test_cudnns_attention_and_ours_agree_with_numpy(case):
    expected = case.expected("bfloat16")
    assert lowest_db(case.run("blockwise", "bfloat16"), expected) > 35
    if fp8.hardware.current().name != "sm_90" and (case.size > 128 or case.positions is not None):
        pytest.skip("cuDNN is known to take this on Hopper only")
    assert lowest_db(case.run("cudnn", "bfloat16"), expected) > 35


def second_cpu_as(name, monkeypatch):
    device = jax.devices("cpu")[1]
    gpu, real = fp8.hardware.lookup(name), fp8.hardware.current

    def current(operand=None):
        return gpu if jax.config.jax_default_device == device else real(operand)

    monkeypatch.setattr(fp8.hardware, "current", current)
    return device


def test_the_check_passes_a_device_with_fnuz_formats(monkeypatch):
    device = second_cpu_as("mi300x", monkeypatch)
    assert agreement("delayed", (32, 64, 16), "bfloat16", device, mean=1) > MIN_AGREEMENT_DB + 6


def test_the_check_passes_the_gpu_lowering_and_fails_a_broken_one(monkeypatch):
    device = second_cpu_as("h100", monkeypatch)
    assert MIN_AGREEMENT_DB + 6 < agreement("delayed", (32, 64, 16), "bfloat16", device) < 90
    monkeypatch.setattr(Format, "cast", lambda self, x: (0.9 * x).astype(self.dtype))
    assert agreement("current", (31, 63, 15), "bfloat16", device) < MIN_AGREEMENT_DB - 6


def python(code, **environment):
    root, env = Path(__file__).parents[2], os.environ | environment
    run = subprocess.run([sys.executable, "-c", code], cwd=root, env=env, capture_output=True)
    assert run.returncode == 0, run.stdout.decode() + run.stderr.decode()
    return run.stdout.decode()


@pytest.mark.slow
@pytest.mark.release
def test_the_command_for_a_new_gpu_is_rehearsed(tmp_path, monkeypatch, capfd):
    from nnx_fp8.scripts import check_gpu

    monkeypatch.chdir(Path(__file__).parents[2])
    check_gpu.main(["--suites", "long", "--seconds", "0", "--out", str(tmp_path)])
    said, rows = capfd.readouterr().out, json.loads((tmp_path / "results.json").read_text())["rows"]
    assert "rehearsal" in said and " skipped" in said and "The benchmark: done." in said
    assert [row["contender"] for row in rows] == ["baseline", "delayed, one pass"] * 2
    assert all(row["ms"] > 0 and row["modelled_ms"] is None for row in rows)


@pytest.mark.slow
def test_that_command_keeps_to_its_time_and_fails_on_unfinished_tests(tmp_path, monkeypatch, capfd):
    from nnx_fp8.scripts import check_gpu

    monkeypatch.chdir(Path(__file__).parents[2])
    with pytest.raises(SystemExit, match="1"):
        check_gpu.main(["--minutes", "0.001", "--out", str(tmp_path)])
    assert capfd.readouterr().out.count("stopped for lack of time") == 2


@pytest.mark.slow
def test_the_gpu_tests_are_collected_without_grain():
    blocked = "import pytest, sys; sys.modules['grain'] = None; "
    listed = python(blocked + "sys.exit(pytest.main(['-m', 'gpu', '--collect-only', '-q']))")
    assert "test_the_gpu_agrees" in listed


@pytest.mark.slow
def test_other_tests_and_the_reference_get_a_cpu_whatever_jax_platforms_says():
    test = "tests/core/test_quantization.py::test_up_rule_never_clips"
    python(f"import pytest, sys; sys.exit(pytest.main([{test!r}]))", JAX_PLATFORMS="cuda")
    keep = "import jax, nnx_fp8.diagnostics.selfcheck as s; s.keep_the_cpu(); "
    assert python(keep + "print(jax.config.jax_platforms)", JAX_PLATFORMS="cuda") == "cuda,cpu\n"
