"""Sums up a compiled program as a `Program`: its matmuls, collectives, memory and memory traffic.

`verify`, the dry run and the benchmark start here. `instructions.py` parses the HLO text, and
`matmuls.py` and `schedule.py` interpret it.
"""

import dataclasses
import re

import jax

from nnx_fp8.diagnostics.compiled.instructions import Module, arrays_in
from nnx_fp8.diagnostics.compiled.matmuls import Matmul, TensorCoreInstructions, matmul_at
from nnx_fp8.diagnostics.compiled.schedule import Event, Kernel, Reader, Transfer, flattened


@dataclasses.dataclass(frozen=True)
class Launch:
    """A GPU kernel that is neither a matmul nor fused attention, such as a cast or a norm."""

    arrays: str  # its large operands and results, as in "bf16[8,4] -> f8e4m3fn[8,4]"
    scope: str
    runs: float
    mib: float  # read and written, over all of its runs


@dataclasses.dataclass(frozen=True)
class Program:
    """A summary of a compiled program. Sizes are for one device."""

    matmuls: list[Matmul]
    all_gathers: list[tuple[str, tuple[int, ...]]]  # dtype and shape of each result
    schedule: list[Event]
    temp_mib: float  # the compiler's scratch memory
    total_mib: float  # that, plus the arguments and the outputs that do not reuse them

    @property
    def launches(self) -> list[Launch]:
        """The GPU kernels that are neither matmuls nor fused attention, with their traffic."""
        return [
            Launch(event.arrays, event.scope, runs, runs * event.bytes / 2**20)
            for runs, event in flattened(self.schedule)
            if isinstance(event, Kernel) and event.unit is None
        ]

    @property
    def other_kernels(self) -> int:
        """The number of times that the program launches a GPU kernel of `launches`."""
        return round(sum(launch.runs for launch in self.launches))

    @property
    def other_mib(self) -> float:
        """The MiB that the GPU kernels other than matmuls and fused attention read and write."""
        return sum(launch.mib for launch in self.launches)

    @property
    def flops(self) -> float:
        """The FLOPs of all matmuls and fused attention, in one execution of the program."""
        events = flattened(self.schedule)
        fused = (runs * e.flops for runs, e in events if isinstance(e, Kernel) and e.is_attention)
        return sum(matmul.flops for matmul in self.matmuls) + sum(fused)

    @property
    def link_mib(self) -> float:
        """The MiB that one device sends to the others, in one execution of the program."""
        events = flattened(self.schedule)
        return sum(runs * e.bytes for runs, e in events if isinstance(e, Transfer)) / 2**20

    @property
    def fp8_matmuls(self) -> int:
        """The number of matmuls whose operands are FP8 or FP4, whatever their instructions."""
        return sum(matmul.fp8 for matmul in self.matmuls)


def inspect(compiled: jax.stages.Compiled, ptx: TensorCoreInstructions | None = None) -> Program:
    """Reads a compiled function's HLO text and memory analysis into a `Program`.

    `ptx` holds each GPU kernel's tensor-core instructions. Without it, no Triton matmul can be
    proven to run in FP8.
    """
    text = compiled.as_text() or ""
    module, ptx = Module(text), ptx or {}
    devices = re.search(r"num_partitions=(\d+)", text)
    everything = list(module.walk(module.entry))
    memory = compiled.memory_analysis()
    assert memory is not None
    resident = memory.argument_size_in_bytes + memory.output_size_in_bytes
    return Program(
        matmuls=[matmul_at(visit, ptx) for visit in everything if visit.instruction.is_matmul],
        all_gathers=[
            array
            for i, *_ in everything
            if i.op in ("all-gather", "all-gather-start")
            for array in arrays_in(i.shape)[-len(i.operands) :]
        ],
        schedule=Reader(module, ptx, int(devices[1]) if devices else 1).events(module.entry),
        temp_mib=memory.temp_size_in_bytes / 2**20,
        total_mib=(resident + memory.temp_size_in_bytes - memory.alias_size_in_bytes) / 2**20,
    )


def requested_matmuls(lowered: jax.stages.Lowered) -> list[Matmul]:
    """Returns the matmuls of a lowered program, before the compiler has merged or rewritten any."""
    module = Module(lowered.compiler_ir("hlo").as_hlo_module().to_string())  # type: ignore[union-attr]
    return [matmul_at(v, {}) for v in module.walk(module.entry) if v.instruction.is_matmul]
