"""Lists what one device does in a compiled program, in order: GPU kernels, transfers and waits.

`Reader` makes these events from the instructions of `instructions.py`. `cost.py` estimates their
time, and `hlo.py` adds up their bytes.
"""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from nnx_fp8.diagnostics.compiled.instructions import (
    KERNELS,
    Instruction,
    Module,
    arrays_in,
    bytes_in,
)
from nnx_fp8.diagnostics.compiled.matmuls import TensorCoreInstructions, matmul_at

_COLLECTIVES = {
    *("all-gather", "all-reduce", "reduce-scatter"),
    *("all-to-all", "ragged-all-to-all", "collective-permute"),
}
_FUSED_ATTENTION = re.compile(r"fmha\w*Softmax")


class Kernel(NamedTuple):
    """One launch of a GPU kernel, with its FLOPs and the bytes that it reads and writes."""

    unit: str | None
    """A matmul's format, "attention" or "attention_backward". None: it only moves bytes."""
    flops: float
    bytes: float
    arrays: str  # its large operands and results, as in "bf16[8,4] -> f8e4m3fn[8,4]"
    scope: str

    @property
    def is_attention(self) -> bool:
        return self.unit in ("attention", "attention_backward")


class Transfer(NamedTuple):
    """One collective, such as an all-gather, as one of the devices that take part sees it."""

    name: str
    op: str
    bytes: float  # that this device sends
    devices: int  # that take part
    span: int
    """How many consecutive devices it takes to cover those that take part."""
    blocks: bool
    """Whether the device does nothing else meanwhile. Otherwise a `Wait` of this name follows."""
    memory_bytes: float = 0
    """The bytes of its operands and results, which it reads and writes in the device's memory."""


class Wait(NamedTuple):
    """The point at which the program needs the result of the `Transfer` with this name."""

    name: str


class Repeat(NamedTuple):
    """The events of a loop's body, a branch or a call, and how often they are expected to run."""

    runs: float
    events: list["Event"]


Event: TypeAlias = Kernel | Transfer | Wait | Repeat


def flattened(events: list[Event], runs: float = 1) -> Iterator[tuple[float, Event]]:
    """Yields `(count, event)` for each event, inside loops too, with how often it happens."""
    for event in events:
        if isinstance(event, Repeat):
            yield from flattened(event.events, runs * event.runs)
        else:
            yield runs, event


@dataclasses.dataclass
class Reader:
    """Turns the instructions of a compiled module into the events of one device."""

    module: Module
    ptx: TensorCoreInstructions
    devices: int

    def events(self, instructions: list[Instruction]) -> list[Event]:
        """Returns the events of one computation's instructions, in the order in which they run."""
        return [event for i in instructions for event in self._events_of(i)]

    def _events_of(self, i: Instruction) -> list[Event]:
        """Returns the events of one instruction. One that launches and sends nothing has none."""
        bodies = self.module.bodies
        if i.op in ("while", "conditional", "call"):
            counts = {callee: self.module.runs_of(i, callee) for callee in i.calls}
            parts: list[Event] = [
                Repeat(1 if count is None else count, self.events(bodies[callee]))
                for callee, count in counts.items()
                if count != 0
            ]
            if i.op == "conditional" and set(counts.values()) == {None}:
                return [max(parts, key=_bytes_of)]  # The branch is unknown: take the costliest.
            return parts
        if i.op.endswith("-done"):
            return [Wait(i.operand_names[0])]
        inner = [j for callee in i.calls for j in bodies[callee]] if "-start" in i.op else []
        for j in (i, *inner):
            if j.op.removesuffix("-start") in _COLLECTIVES:
                return [self._transfer(i, j)]
        if i.op == "fusion-start":  # Its own shape lists its operands too.
            i = dataclasses.replace(i, op="fusion", shape=inner[-1].shape)
        return [self._kernel(i)] if i.op in KERNELS else []

    def _kernel(self, i: Instruction) -> Kernel:
        """Describes the GPU kernel that an instruction launches, with the matmuls fused into it."""
        visits = list(self.module.walk([i]))
        matmuls = [matmul_at(visit, self.ptx) for visit in visits if visit.instruction.is_matmul]
        unit, flops = matmuls[0].format if matmuls else None, sum(m.flops for m in matmuls)
        if _FUSED_ATTENTION.search(i.target):
            unit, flops = _attention(i)
        return Kernel(unit, flops, self.module.bytes_moved(i), _large_arrays(i), i.scope)

    def _transfer(self, start: Instruction, collective: Instruction) -> Transfer:
        """Describes a collective. `start` launches it, and is `collective` or its wrapper."""
        op = collective.op.removesuffix("-start")
        devices, span = _group(collective.rest, self.devices)
        operands = collective.operands[:1] if op == "ragged-all-to-all" else collective.operands
        # In a ring, each device passes on all shares but its own, and twice for an all-reduce.
        others = (devices - 1) / devices
        factors = {"all-gather": devices - 1, "all-reduce": 2 * others, "collective-permute": 1}
        given = bytes_in(" ".join(operands))
        sent = factors.get(op, others) * given
        received = given * {"all-gather": devices, "reduce-scatter": 1 / devices}.get(op, 1)
        blocks = "-start" not in start.op or '"is_sync":true' in start.rest + collective.rest
        return Transfer(start.name, op, sent, devices, span, blocks, given + received)


def _bytes_of(event: Event) -> float:
    """Returns the bytes that the GPU kernels in an event read and write, over all their runs."""
    return sum(runs * e.bytes for runs, e in flattened([event]) if isinstance(e, Kernel))


def _large_arrays(i: Instruction) -> str:
    """Formats an instruction as "operands -> results", without arrays under 1% of the largest."""

    def large(shapes: str) -> str:
        arrays = [a for a in arrays_in(shapes) if math.prod(a[1]) * 100 >= largest]
        return " ".join(f"{dtype}[{','.join(map(str, shape))}]" for dtype, shape in arrays)

    operands = " ".join(i.operands)
    largest = max((math.prod(shape) for _, shape in arrays_in(operands + i.shape)), default=0)
    return f"{large(operands)} -> {large(i.shape)}"


def _attention(i: Instruction) -> tuple[str, float]:
    """Returns the `Kernel.unit` and the FLOPs of a call of cuDNN's fused attention.

    A packed row counts as one document, which is its worst case.
    """
    queries, (_, keys, _, _) = (arrays_in(shape)[0][1] for shape in i.operands[:2])
    found = re.search(r"sliding_window_length\W+([1-9]\d*)", i.rest)
    window = min(int(found[1]), keys) if found else keys
    seen = window * (1 - window / keys / 2) if "CAUSAL" in i.rest else keys
    # Two products forward, and five backward, of which one gives the scores again.
    unit, products = ("attention_backward", 5) if "Backward" in i.target else ("attention", 2)
    return unit, 2 * products * math.prod(queries) * seen


def _group(text: str, devices: int) -> tuple[int, int]:
    """Returns how many devices are in a collective's first group, and the range of ids they span.

    `text` holds the collective's attributes, in which XLA writes its groups in one of three ways.
    Without any, the group is all `devices`.
    """

    def numbers(text: str | None) -> list[int]:
        return [int(n) for n in re.findall(r"\d+", text or "")]

    def ordered(found: re.Match | None) -> np.ndarray:
        """The devices in the order of a text such as "[2,4]T(1,0)"."""
        if found is None:
            return np.arange(devices)
        grid = np.arange(math.prod(numbers(found[1]))).reshape(numbers(found[1]))
        return grid.transpose(numbers(found[2]) or range(grid.ndim)).ravel()

    order = r"\[([\d,]+)\](?:T\(([\d,]+)\))?"
    members = np.arange(devices)
    if found := re.search(r"(?:replica_groups|source_target_pairs)=\{\{([\d,]+)\}", text):
        members = np.array(numbers(found[1]))
    elif found := re.search(r"replica_groups=\[\d+,(\d+)\]<=(\S+)", text):
        members = ordered(re.match(order, found[2]))[: int(found[1])]
    elif found := re.search(r"replica_groups=mesh\[([^\]]*)\]([^{]*)\{([^}]*)\}", text):
        sizes = {axis: int(n) for axis, n in re.findall(r"'?(\w+)'?=(\d+)", found[1])}
        grid = ordered(re.search(order, found[2])).reshape(list(sizes.values()))
        # A part of an axis is written 'name':(size of the parts before it)its own size.
        used = {a: part for a, *part in re.findall(r"'(\w+)'(?::\((\d+)\)(\d+))?", found[3])}

        def along(axis: str, size: int) -> slice:
            before, own = used.get(axis, (size, 1))
            before, own = int(before or 1), int(own or size)
            return slice(0, size // before, size // before // own)

        members = grid[tuple(along(axis, size) for axis, size in sizes.items())].ravel()
    return len(members), int(np.ptp(members)) + 1
