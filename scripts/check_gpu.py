"""`nnx-fp8 check-gpu`: checks a new GPU with the GPU tests and the benchmark, within a time limit.

It runs pytest and `benchmark.py`, each in a process of its own, so it needs a clone of the project.
"""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from nnx_fp8.errors import UserError, require
from nnx_fp8.scripts.common import arguments
from nnx_fp8.scripts.common.help_pages import Help

_TESTS = Path("tests/performance/test_on_gpu.py")
_TESTS_SHARE = 0.35  # The most of --minutes that the tests may take.
# The jobs that matter most come first, since the time may not suffice for all.
_SUITES = ("long", "attention", "step", "linear")
_PROBE = "import jax, nnx_fp8; print(jax.default_backend(), nnx_fp8.hardware.current().name)"


def check_gpu(
    minutes: float = 10.0,
    out: Path = Path("runs/check-gpu"),
    suites: tuple[str, ...] = _SUITES,
    seconds: float = 2.0,
) -> None:
    """Runs the GPU tests and the timed benchmark, from the root of a clone.

    Each timing stands beside the dry run's modelled time. Without a GPU this is a rehearsal: the
    tests are skipped, and small workloads are timed on the CPU.

    Args:
        minutes: The time limit for everything. What has not finished by then is stopped, and
            finished tables are kept.
        out: A folder for the benchmark's results.
        suites: The benchmark's suites to run, in order. `nnx-fp8 benchmark --help-all` describes
            them.
        seconds: How long to time each workload.
    """
    require("pytest", "test")
    if not _TESTS.is_file():
        raise UserError(f"There is no {_TESTS} here. Run this in the root of a clone of nnx-fp8.")
    if not minutes > 0:
        raise UserError(f"--minutes must be positive, not {minutes}.")
    deadline = time.monotonic() + 60 * minutes
    # Each stage is a process of its own, since JAX holds a GPU's memory until its process ends.
    probe = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, text=True)
    if probe.returncode:
        raise UserError(f"JAX does not start here: {probe.stderr.strip().splitlines()[-1]}")
    platform, device = probe.stdout.split()[-2:]
    print("No GPU is here, so this is a rehearsal." if platform == "cpu" else f"On {device}.")

    benchmark = ["-m", "nnx_fp8.scripts.benchmark", "--out", str(out), "--suites", *suites]
    benchmark += ["--seconds", str(seconds), "--minutes", str(minutes), "--recipes", "delayed"]
    stages = {
        "tests": (["-m", "pytest", "-m", "gpu", "-q", "-rs", str(_TESTS)], _TESTS_SHARE),
        "benchmark": (benchmark, 1),
    }
    outcomes = {
        name: _run(command, min(60 * minutes * share, deadline - time.monotonic()))
        for name, (command, share) in stages.items()
    }
    print("", *(f"The {name}: {outcome}." for name, outcome in outcomes.items()), sep="\n")
    # A benchmark that is cut short has still given figures. Tests that are cut short prove nothing.
    if outcomes["tests"] != "done" or outcomes["benchmark"] == "failed":
        raise SystemExit(1)


def _run(command: Sequence[str], seconds: float) -> str:
    """Runs Python with these arguments for at most `seconds`, and says in words how that ended."""
    sys.stdout.flush()
    try:
        environment = os.environ | {"PYTHONUNBUFFERED": "1"}
        status = subprocess.run([sys.executable, *command], timeout=seconds, env=environment)
    except subprocess.TimeoutExpired:
        return "stopped for lack of time. Raise --minutes for the rest"
    return "failed" if status.returncode else "done"


HELP = Help(
    examples="""
    # Spend at most five minutes
    nnx-fp8 check-gpu --minutes 5
    """,
)
main = arguments.command(check_gpu, HELP, tidies_up=True)

if __name__ == "__main__":
    main()
