"""Predicts a job's memory, arithmetic and time from its compiled training step, without running it.

The dry run and the benchmark's `jobs` suite report these figures. The program is built, read and
priced by `nnx_fp8.diagnostics.compiled`.
"""

import dataclasses
from typing import Any

import jax

from nnx_fp8.diagnostics.compiled import cost, hlo, offline, ptx
from nnx_fp8.diagnostics.compiled.gpus import GPUS, gpu_named
from nnx_fp8.ops.attention import Choice
from nnx_fp8.scripts.common.flags import RunOptions
from nnx_fp8.scripts.common.job import Job

# The share of a GPU's memory that JAX takes by default, and the most that leaves CUDA enough.
DEFAULT_SHARE, LARGEST_SHARE = 0.75, 0.95


@dataclasses.dataclass(frozen=True)
class Prediction:
    """A job's compiled step, and the figures that follow from it, for one device and one step."""

    job: Job
    program: hlo.Program
    attention: Choice
    gpu: str | None
    """The device's name in `GPUS`. None for any other device, which gets no time and no verdict."""

    @classmethod
    def of(cls, job: Job) -> "Prediction":
        """Compiles the job's step, for its --target if it has one, and returns the prediction."""
        target, recipe = job.flags.build(RunOptions).target, job.flags.recipe()
        # Without a GPU to time them on, only Triton has block-scaled matmuls, and cuBLAS the rest.
        path = "triton" if recipe and recipe.cast("input").scale_format != "float32" else "cublas"
        with offline.with_cudnn(target):
            attention = job.attention()
            program = ptx.compile_and_inspect(job.lower(), offline.PATHS[path] if target else {})
        device = job.mesh.devices.flat[0] if job.mesh else jax.devices()[0]
        return cls(job, program, attention, gpu_named(device.device_kind))

    @property
    def cost(self) -> cost.Cost:
        """The step's modelled time on `gpu`, in all and by part."""
        assert self.gpu is not None
        return cost.price(self.gpu, self.program.schedule)

    @property
    def memory_share(self) -> float:
        """The step's peak memory, as a fraction of the memory of `gpu`."""
        assert self.gpu is not None
        return self.program.total_mib / GPUS[self.gpu].memory_mib

    def figures(self, baseline: "Prediction | None" = None) -> dict[str, Any]:
        """Returns the figures that --json prints. Some are None without a known GPU.

        `baseline` is the same job in bfloat16 without FP8, from which the speed-up is taken.
        """
        job, program = self.job, self.program
        ms = self.cost.ms if self.gpu else None
        return {
            "memory_gb": gigabytes(program.total_mib),
            "fits": self.memory_share <= LARGEST_SHARE if self.gpu else None,
            "link_gb": gigabytes(program.link_mib),
            "tflop": program.flops / 1e12,
            "fp8_share": sum(m.flops for m in program.matmuls if m.runs_in_fp8) / program.flops,
            "attention": self.attention.name,
            "step_ms": ms,
            "tokens_per_second": ms and 1e3 * job.batch_size * job.tokens / job.devices / ms,
            "speedup": ms and baseline and baseline.cost.ms / ms,
        }


def gigabytes(mib: float) -> float:
    """Converts MiB to decimal gigabytes."""
    return mib * 2**20 / 1e9
