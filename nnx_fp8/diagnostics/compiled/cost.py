"""The cost model: estimates the time that a compiled program takes on a GPU. Nothing is timed.

The dry run and the benchmark give it the events that `schedule.py` reads. A GPU kernel takes a
launch, and then the longer of its arithmetic and its memory traffic. Transfers queue on one link
beside the kernels. Each costs its memory traffic, and the time that the program waits for it. The
model knows nothing of caches, or of how well a kernel is written.
"""

import collections
import dataclasses

from nnx_fp8.diagnostics.compiled.gpus import GPUS, GPUS_IN_A_MACHINE, Gpu
from nnx_fp8.diagnostics.compiled.schedule import (
    Event,
    Kernel,
    Repeat,
    Transfer,
    Wait,
)
from nnx_fp8.ops.attention import SCOPES

# What an H100 attains, as shares of its data sheet. Other GPUs are taken to attain the same shares.
# They describe the hardware, so do not tune them to make a job look faster.
_WIDE, _NARROW = 700 / 989, 1300 / 1979
_ATTAINED = {"f32": _WIDE, "tf32": _WIDE, "bf16": _WIDE, "fp8": _NARROW, "fp4": _NARROW}
_ATTENTION = {"attention": 550 / 989, "attention_backward": 450 / 989}  # of BF16's peak
_MEMORY, _LINK = 2900 / 3350, 350 / 450
_LAUNCH_SECONDS, _TRANSFER_SECONDS = 2.5e-6, 20e-6
_BETWEEN_MACHINES = 50e9  # bytes a second for each GPU

FP8, MATMULS, ATTENTION = "FP8 matmuls", "other matmuls", "attention"
TRAFFIC, LAUNCHES, LINKS = "casts, norms and the optimizer", "launches", "links"


@dataclasses.dataclass(frozen=True)
class Cost:
    """The modelled time of one execution of a program, on one device."""

    parts: dict[str, float]
    """Milliseconds by category, such as FP8 matmuls, attention or launches, the largest first."""

    @property
    def ms(self) -> float:
        """The total time, in milliseconds."""
        return sum(self.parts.values())


def price(gpu: str, schedule: list[Event]) -> Cost:
    """Estimates the time of a program's `schedule` on `gpu`, which is a key of `GPUS`."""
    seconds = _seconds(GPUS[gpu], schedule)
    return Cost({part: 1e3 * time for part, time in seconds.most_common() if time})


def _part(kernel: Kernel) -> str:
    """Returns the category of `Cost.parts` under which a GPU kernel's time is counted."""
    if kernel.is_attention or any(scope in kernel.scope for scope in SCOPES):
        return ATTENTION
    return TRAFFIC if kernel.unit is None else FP8 if kernel.unit in ("fp8", "fp4") else MATMULS


def _seconds(gpu: Gpu, events: list[Event]) -> collections.Counter[str]:
    """Plays through `events` in order, and returns the seconds that each category takes.

    A transfer overlaps with the GPU kernels after it, until the program waits for its result.
    """
    parts: dict[str, float] = collections.defaultdict(float)
    link_free = 0.0  # When the link will have finished all that it was given.
    arrivals: dict[str, float] = {}
    for event in events:
        now = sum(parts.values())
        if isinstance(event, Kernel):
            parts[LAUNCHES] += _LAUNCH_SECONDS
            parts[_part(event)] += _kernel_seconds(gpu, event)
        elif isinstance(event, Repeat):
            for part, seconds in _seconds(gpu, event.events).items():
                parts[part] += event.runs * seconds
        elif isinstance(event, Transfer):
            link_free = arrivals[event.name] = max(link_free, now) + _transfer_seconds(gpu, event)
            parts[LINKS] += _memory_seconds(gpu, event.memory_bytes)
            now = sum(parts.values())
        if isinstance(event, Wait) or (isinstance(event, Transfer) and event.blocks):
            parts[LINKS] += max(arrivals.pop(event.name, 0) - now, 0)
    parts[LINKS] += max(link_free - sum(parts.values()), 0)
    return collections.Counter(parts)


def _memory_seconds(gpu: Gpu, size: float) -> float:
    """Returns the time to read or write `size` bytes of the GPU's own memory."""
    return size / (_MEMORY * gpu.bandwidth_gbs * 1e9)


def _kernel_seconds(gpu: Gpu, kernel: Kernel) -> float:
    """Returns a GPU kernel's time without its launch: the longer of arithmetic and traffic."""
    moving = _memory_seconds(gpu, kernel.bytes)
    if kernel.unit is None:
        return moving
    if kernel.is_attention:
        tflops = _ATTENTION[kernel.unit] * gpu.tflops["bf16"]
    else:
        unit = kernel.unit if kernel.unit in gpu.tflops else "bf16"
        tflops = _ATTAINED[unit] * gpu.tflops[unit]
    return max(kernel.flops / tflops / 1e12, moving)


def _transfer_seconds(gpu: Gpu, transfer: Transfer) -> float:
    """Returns the time that a collective occupies the link: a fixed latency, and then its bytes.

    A group that spans several machines is limited by the slower network between them.
    """
    rate = _LINK * gpu.link_gbs * 1e9
    machines = min(-(-transfer.span // GPUS_IN_A_MACHINE), transfer.devices)
    if machines > 1 and "all-to-all" in transfer.op:  # All that leaves the machine is slow.
        rate = min(rate, _BETWEEN_MACHINES * machines / (machines - 1))
    elif machines > 1:  # Rings share out the crossing among the group's GPUs in each machine.
        rate = min(rate, _BETWEEN_MACHINES * transfer.devices / machines)
    return _TRANSFER_SECONDS + transfer.bytes / rate
