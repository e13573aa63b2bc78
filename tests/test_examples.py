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
from flax import nnx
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


def test_the_minimal_example_learns_and_resumes_as_if_it_had_gone_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    minimal = DIFFUSION.with_name("minimal.py")
    first, second = (runpy.run_path(str(minimal)) for _ in range(2))
    assert (first["step"], second["step"]) == (100, 200) and second["loss"] < 0.02

    for step in range(101, 201):
        x = jax.random.normal(jax.random.key(step), first["x"].shape)
        first["train_step"](first["model"], first["optimizer"], x)
    unbroken, resumed = (nnx.state((run["model"], run["optimizer"])) for run in (first, second))
    jax.tree.map(np.testing.assert_array_equal, unbroken, resumed)
    assert len(minimal.read_text("utf-8").splitlines()) <= 45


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
