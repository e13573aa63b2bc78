"""The programs in examples/."""

import ast
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from toy_training import assert_same_bits, records, saved_arrays

import nnx_fp8 as fp8
from nnx_fp8 import training

DIFFUSION = Path(__file__).parents[1] / "examples" / "diffusion.py"
# Runs the example, and dies without warning when it asks for batch 130.
KILLED = """
import os, signal, diffusion

def dying(read, batches=diffusion.batches):
    for index, batch in enumerate(batches(read)):
        if index == 130:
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
def test_the_diffusion_example_learns_and_resumes_bit_for_bit_after_a_kill(tmp_path, monkeypatch):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    flags = ["--steps", "200", "--out"]
    command = [sys.executable, "-B", "-c", KILLED, *flags, broken]
    assert subprocess.run(command, cwd=DIFFUSION.parent).returncode == -signal.SIGKILL
    command = [sys.executable, DIFFUSION, *flags, broken]
    assert "Resuming" in subprocess.check_output(command, text=True)
    monkeypatch.setattr(sys, "argv", ["diffusion.py", *flags, str(whole)])
    example = runpy.run_path(str(DIFFUSION), run_name="__main__")

    assert records(broken) == records(whole)
    assert_same_bits(saved_arrays(broken), saved_arrays(whole))
    assert "state_average/blocks/0/kernel" in saved_arrays(whole)
    points = np.load(whole / "samples.npy")
    np.testing.assert_array_equal(np.load(broken / "samples.npy"), points)
    # The noise that sampling starts from is 0.95 away. All the centres must have been learnt.
    assert example["distance"](points) < 0.3
    nearest = np.linalg.norm(points[:, None] - example["CENTRES"], axis=2).argmin(axis=1)
    assert np.bincount(nearest, minlength=8).min() > len(points) / 16
