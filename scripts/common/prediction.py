"""What a job's compiled step says of it: its memory, its arithmetic, and its modelled time."""

import dataclasses
from typing import Any

import jax

from nnx_fp8.diagnostics.compiled import cost, hlo, offline, ptx
from nnx_fp8.diagnostics.compiled.gpus import GPUS, gpu_named
from nnx_fp8.ops.attention import Choice
from nnx_fp8.scripts.common.flags import RunOptions
from nnx_fp8.scripts.common.job import Job

# JAX takes this share of a GPU's memory by default. Above the second, CUDA itself runs short.
DEFAULT_SHARE, LARGEST_SHARE = 0.75, 0.95


@dataclasses.dataclass(frozen=True)
class Prediction:
    """All figures are for one device and one step."""

    job: Job
    program: hlo.Program
    attention: Choice
    gpu: str | None
    """Its row of `GPUS`. Without one, there is no time and no verdict on memory."""

    @classmethod
    def of(cls, job: Job) -> "Prediction":
        """Compiles the job's step, for its --target if it has one."""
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
        assert self.gpu is not None
        return cost.price(self.gpu, self.program.schedule)

    @property
    def memory_share(self) -> float:
        assert self.gpu is not None
        return self.program.total_mib / GPUS[self.gpu].memory_mib

    def figures(self, baseline: "Prediction | None" = None) -> dict[str, Any]:
        """The object that --json prints. `baseline` is the same job in BF16."""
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
    return mib * 2**20 / 1e9
