"""The programs in examples/."""

import ast
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from toy_training import assert_same_bits, records, saved_arrays

import nnx_fp8 as fp8
from nnx_fp8 import training

DIFFUSION = Path(__file__).parents[1] / "examples" / "diffusion.py"
# Runs the example, and dies without warning when it asks for batch 45.
KILLED = """
import os, signal, diffusion

def dying(read, batches=diffusion.batches):
    for index, batch in enumerate(batches(read)):
        if index == 45:
            os.kill(os.getpid(), signal.SIGKILL)
        yield batch

diffusion.batches = dying
diffusion.main()
"""


def test_the_diffusion_example_uses_public_names_and_names_its_recipe_once():
    source = DIFFUSION.read_text("utf-8")
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and "nnx_fp8" in node.module:
            assert node.module == "nnx_fp8.training"
            assert {alias.name for alias in node.names} <= {*training.__all__}
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "fp8":
            assert node.attr in fp8.__all__
    assert source.count("delayed") == 1


@pytest.mark.slow
def test_the_diffusion_example_resumes_bit_for_bit_after_a_kill(tmp_path, monkeypatch, capsys):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    flags = ["--steps", "80", "--out"]
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", jax.config.jax_compilation_cache_dir)
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", str(jax.device_count()))  # It is in the cache's key.
    command = [sys.executable, "-c", KILLED, *flags, broken]
    assert subprocess.run(command, cwd=DIFFUSION.parent).returncode == -signal.SIGKILL
    for out in (broken, whole):  # This process shares nothing but the folder with the killed one.
        monkeypatch.setattr(sys, "argv", ["diffusion.py", *flags, str(out)])
        example = runpy.run_path(str(DIFFUSION), run_name="__main__")

    assert capsys.readouterr().out.count("Resuming") == 1
    assert records(broken) == records(whole)
    assert_same_bits(saved_arrays(broken), saved_arrays(whole))
    assert "state_average/blocks/0/kernel" in saved_arrays(whole)
    points = np.load(whole / "samples.npy")
    np.testing.assert_array_equal(np.load(broken / "samples.npy"), points)
    noise = np.random.default_rng(0).normal(size=points.shape)  # what sampling starts from
    assert example["distance"](points) < 0.6 * example["distance"](noise)
