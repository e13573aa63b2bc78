"""How well a run uses its devices: its pace, its share of their peak, its memory, and a profile."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
from jax.sharding import Mesh

from nnx_fp8.diagnostics.compiled.gpus import GPUS, gpu_named
from nnx_fp8.processes import say

# The first steps compile, and fill the allocator.
_STEPS_BEFORE_PROFILE, _PROFILED_STEPS = 2, 3


class Usage:
    def __init__(
        self, throughput: tuple[str, int] | None, step_flops: float | None, mesh: Mesh | None
    ) -> None:
        self._throughput, self._step_flops = throughput, step_flops
        self._devices = mesh.local_devices if mesh else jax.local_devices()[:1]
        gpu = gpu_named(self._devices[0].device_kind)
        # BF16's peak for every recipe, so that FP8's figure can be compared with the baseline's.
        self._peak = gpu and GPUS[gpu].tflops["bf16"] * 1e12 * (mesh.size if mesh else 1)

    def figures(self, units: int, seconds: float) -> dict[str, float]:
        """For a line of the log, given the units so far and the time that a step takes."""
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
        """Of this process's fullest device. On a CPU, of the process itself."""
        if self._devices[0].platform != "cpu" or sys.platform == "win32":
            return max((d.memory_stats() or {}).get("peak_bytes_in_use", 0) for d in self._devices)
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def profiled(steps: range, folder: Path, wait: Callable[[], object]) -> Iterator[int]:
    """Yields the steps, and traces what happens during a few. `wait` lets the devices finish."""
    first = min(_STEPS_BEFORE_PROFILE, len(steps) - 1)
    yield from steps[:first]
    wait()
    with jax.profiler.trace(folder, create_perfetto_trace=True):
        yield from steps[first : first + _PROFILED_STEPS]
        wait()
    say(f"Wrote a profile to {folder}.")
    yield from steps[first + _PROFILED_STEPS :]
