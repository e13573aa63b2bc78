"""How well a run uses its devices: throughput, share of their peak, memory, and a profile.

The loop adds `Usage.figures` to each log line, and with `profile` takes its steps from `profiled`.
"""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
from jax.sharding import Mesh

from nnx_fp8.diagnostics.compiled.gpus import GPUS, gpu_named
from nnx_fp8.processes import say

# The profile leaves out the first steps, which compile and fill the allocator.
_STEPS_BEFORE_PROFILE, _PROFILED_STEPS = 2, 3


class Usage:
    """Computes a log line's throughput, peak memory and model FLOPs utilization (MFU)."""

    def __init__(
        self, throughput: tuple[str, int] | None, step_flops: float | None, mesh: Mesh | None
    ) -> None:
        self._throughput, self._step_flops = throughput, step_flops
        self._devices = mesh.local_devices if mesh else jax.local_devices()[:1]
        gpu = gpu_named(self._devices[0].device_kind)
        # Every recipe is measured against BF16's peak, so FP8's MFU compares with the baseline's.
        self._peak = gpu and GPUS[gpu].tflops["bf16"] * 1e12 * (mesh.size if mesh else 1)

    def figures(self, units: int, seconds: float) -> dict[str, float]:
        """Returns those metrics that can be known, given the units so far and one step's time."""
        figures: dict[str, float] = {}
        if self._throughput:
            unit, count = self._throughput
            figures = {unit: units, f"{unit}_per_second": count / seconds}
            if peak := self._peak_bytes():
                figures["peak_memory_mib"] = peak / 2**20
        if self._peak and self._step_flops:
            figures["mfu"] = self._step_flops / seconds / self._peak
        return figures

    def _peak_bytes(self) -> int:
        """Returns the peak memory of this process's fullest device, or on a CPU of the process."""
        if self._devices[0].platform != "cpu" or sys.platform == "win32":
            return max((d.memory_stats() or {}).get("peak_bytes_in_use", 0) for d in self._devices)
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def profiled(steps: range, folder: Path, wait: Callable[[], object]) -> Iterator[int]:
    """Yields the step numbers, and writes a profiler trace of three early steps to `folder`.

    `wait` blocks until the devices are idle, so that the trace holds just those steps.
    """
    first = min(_STEPS_BEFORE_PROFILE, len(steps) - 1)
    yield from steps[:first]
    wait()
    with jax.profiler.trace(folder, create_perfetto_trace=True):
        yield from steps[first : first + _PROFILED_STEPS]
        wait()
    say(f"Wrote a profile to {folder}.")
    yield from steps[first + _PROFILED_STEPS :]
