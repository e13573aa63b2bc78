"""Parses the text of an HLO module into instructions, with their sizes and how often they run.

This is the lowest level of the folder: `matmuls.py`, `schedule.py` and `hlo.py` build on it.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from nnx_fp8.ops.hints import expected_runs_in

_INSTRUCTION = re.compile(r"%([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)")
_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_NAME = re.compile(r"%([\w.-]+)")
# The operations that launch a GPU kernel.
KERNELS = {"fusion", "copy", "transpose", "custom-call"}
# The call target of a GPU kernel of ours: after compiling, or before it is partitioned.
_OWN_TARGET = re.compile(r'custom_call_target="(mosaic_gpu_v2|CustomSPMDPartitioning)"')
_OWN_NAME = re.compile(r'op_name="[^"]*\b(fp8_(?:product|cast)\w*)/[^"/]*"')


@dataclasses.dataclass(frozen=True)
class Instruction:
    """One line of HLO text: `%name = shape op(operands) rest`."""

    name: str
    shape: str
    op: str
    operands: list[str]  # their shapes
    operand_names: list[str]
    rest: str  # the attributes and the metadata
    calls: list[str]  # the names of the computations that it calls
    literal: str  # a constant's value

    @property
    def own_kernel(self) -> str:
        """The name of the Hopper kernel of ours that this instruction launches, or else ""."""
        name = _OWN_TARGET.search(self.rest) and _OWN_NAME.search(self.rest)
        return name[1] if name else ""

    @property
    def scope(self) -> str:
        """The named scopes of the JAX operation that it came from, joined by slashes."""
        return "".join(re.findall(r'op_name="([^"]*)"', self.rest))

    @property
    def target(self) -> str:
        """The name of the function that a custom call calls, or "" for any other instruction."""
        return "".join(re.findall(r'custom_call_target="([^"]*)"', self.rest))

    @property
    def is_matmul(self) -> bool:
        """Whether it is an HLO dot, a cuBLAS call, or one of our Hopper matmul kernels."""
        by_xla = self.op in ("dot", "scaled-dot") or self.target.startswith("__cublas")
        return by_xla or self.own_kernel.startswith("fp8_product")

    @property
    def kernel_name(self) -> str:
        """The name of its GPU kernel in the PTX. Identical fusions share the first one's kernel."""
        shared = re.search(r'deduplicated_name="([^"]+)"', self.rest)
        return re.sub(r"\W", "_", shared[1] if shared else self.name)


class Visit(NamedTuple):
    """An instruction as `Module.walk` reaches it, with how often it runs and its full scope."""

    instruction: Instruction
    runs: float
    scope: str
    kernel: str  # the name of the GPU kernel that it is part of


class Module:
    """A parsed HLO module: the instructions of each computation in `bodies`, and the `entry` one's.

    A compiled module lists its instructions in the order in which they run.
    """

    def __init__(self, text: str) -> None:
        computations = _COMPUTATION.findall(text)
        names = {name for _, name, _ in computations}
        self.bodies = {name: _parse(body, names) for _, name, body in computations}
        self.entry = self.bodies[next(name for entry, name, _ in computations if entry)]

    def walk(
        self, instructions: list[Instruction], runs: float = 1, scope: str = "", kernel: str = ""
    ) -> Iterator[Visit]:
        """Yields a `Visit` for each instruction, and for those of every computation that it calls.

        A loop or a branch that is expected never to run is skipped.
        """
        for i in instructions:
            # A scope extends its caller's, except inside a fusion, whose own scope is that of just
            # one of its members.
            path = f"{scope}/{i.scope}" if not (kernel and i.scope) else i.scope
            inside = kernel or (i.kernel_name if i.op in KERNELS else "")
            yield Visit(i, runs, path, inside)
            for callee in i.calls:
                count = self.runs_of(i, callee)
                if count != 0:
                    yield from self.walk(self.bodies[callee], runs * (count or 1), path, inside)

    def runs_of(self, caller: Instruction, callee: str) -> float | None:
        """Returns how often a loop or a conditional runs its body `callee`, or None if unknown.

        The count comes from the compiler, or else from a hint that `ops/hints.py` left in a scope.
        """
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', caller.rest):
            return int(known[1])
        if caller.op not in ("while", "conditional"):
            return None
        if (limit := self._limit_of(caller)) is not None:
            return limit
        # The hints of enclosing loops and branches come first in a scope, and do not count here.
        outer = len(expected_runs_in(caller.scope))
        hints = (expected_runs_in(i.scope)[outer:] for i in self.bodies[callee])
        own = min(filter(None, hints), key=len, default=None)
        return own[0] if own else None

    def _limit_of(self, loop: Instruction) -> int | None:
        """Returns the `n` of a loop whose condition is `counter < n`, or None for any other loop.

        XLA drops the trip count of a loop that it pipelines, so this reads it from the condition.
        """
        condition = re.search(r"condition=%([\w.-]+)", loop.rest)
        if not condition or "known_induction_variable" not in loop.rest:
            return None
        members = [visit.instruction for visit in self.walk(self.bodies[condition[1]])]
        limits = [i.literal for i in members if i.literal.isdecimal()]
        tests = ["direction=LT" in i.rest for i in members if i.op == "compare"]
        return int(limits[0]) if len(limits) == 1 and tests == [True] else None

    def bytes_moved(self, kernel: Instruction) -> float:
        """Returns the bytes that a GPU kernel reads and writes.

        Of an array that it only slices, just the slices count.
        """
        body = self.bodies[kernel.calls[0]] if kernel.op == "fusion" else [kernel]
        # The last result of cuBLAS is a workspace, also where XLA has fused the call with slices.
        is_cublas = any(i.target.startswith("__cublas") for i in body)
        results = re.sub(r"s8\[\d+\]", "", kernel.shape) if is_cublas else kernel.shape
        if kernel.op != "fusion":
            return bytes_in(" ".join([results, *kernel.operands]))
        users = collections.defaultdict(list)
        for i in body:
            for name in set(i.operand_names):
                users[name].append(i)

        def read(value: Instruction) -> float:
            parts = [read_by(user, value) for user in users[value.name]]
            return min(sum(parts), bytes_in(value.shape))

        def read_by(user: Instruction, value: Instruction) -> float:
            if user.op in ("bitcast", "reshape") and users[user.name]:
                return read(user)
            if user.op in ("slice", "dynamic-slice") and user.operand_names[0] == value.name:
                return bytes_in(user.shape)
            if user.op == "dynamic-update-slice" and user.operand_names[0] == value.name:
                return 0
            return bytes_in(value.shape)

        # An update is in place, so the rest of its array is not written.
        updates = (i for i in body if i.op == "dynamic-update-slice")
        untouched = sum(bytes_in(i.shape) - bytes_in(i.operands[1]) for i in updates)
        written = max(bytes_in(results) - untouched, 0)
        return written + sum(read(i) for i in body if i.op == "parameter")


def _parse(body: str, computations: set[str]) -> list[Instruction]:
    """Parses one computation's text. `computations` has the names that an instruction may call."""
    lines = _INSTRUCTION.findall(body)
    shapes = {variable: shape for variable, shape, *_ in lines}
    return [
        Instruction(
            variable,
            shape,
            op,
            [shapes.get(operand, "") for operand in _NAME.findall(args)],
            _NAME.findall(args),
            rest,
            [n for n in _NAME.findall(rest.split("metadata=")[0]) if n in computations],
            args if op == "constant" else "",
        )
        for variable, shape, op, args, rest in lines
    ]


def arrays_in(shapes: str) -> list[tuple[str, tuple[int, ...]]]:
    """Returns the dtype and the shape of each array in HLO text such as "(f32[8,4], s32[])"."""
    found = re.findall(r"\b([a-z]\w*)\[([\d,]*)\]", shapes)
    return [(dtype, tuple(int(n) for n in dims.split(",") if n)) for dtype, dims in found]


def size_of(shape: str) -> int:
    """Returns the number of elements of the first array in an HLO shape such as "f32[8,4]"."""
    return math.prod(arrays_in(shape)[0][1])


def bytes_in(shapes: str) -> float:
    """Returns the total bytes of all arrays in HLO text such as "(f32[8,4], s32[])"."""
    total = 0.0
    for dtype, shape in arrays_in(shapes):
        bits = re.search(r"\d+", dtype)
        total += (int(bits[0]) / 8 if bits else 1) * math.prod(shape)
    return total
