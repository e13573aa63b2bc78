"""Reading a compiled program: its matmuls, its collectives and its traffic around them."""

import dataclasses
import math
import re
from collections.abc import Iterator

import jax

from nnx_fp8.scaling.records import REDO_SCOPE

_INSTRUCTION = re.compile(r"%([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)")
_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_NAME = re.compile(r"%([\w.-]+)")
_FP8_INSTRUCTION = re.compile(r"e4m3|e5m2|f8f6f4|mxf4")
_FULL_ACCUMULATION = re.compile(r"operand_precision\W+highest|any_f8_any_f8_f32\b", re.I)
_KERNELS = {"fusion", "copy", "transpose", "custom-call"}
# A kernel of ours: compiled, or still waiting to be cut into each device's share.
_OWN_TARGET = re.compile(r'custom_call_target="(mosaic_gpu_v2|CustomSPMDPartitioning)"')
_OWN_NAME = re.compile(r'op_name="[^"]*\b(fp8_(?:product|cast)\w*)/[^"/]*"')
_WGMMA = re.compile(r"wgmma\.mma_async[\w.]*")


@dataclasses.dataclass(frozen=True)
class Matmul:
    dtypes: tuple[str, str]  # of the operands, such as "f8e4m3fn"
    kind: str  # "cublas", "dot", "scaled-dot", or "mosaic" for a kernel of ours
    full_accumulation: bool
    scope: str  # the named scopes around it in the traced function
    kernel: str  # the name of the GPU kernel that it is part of
    flops: float  # over all the times that it runs
    instructions: frozenset[str] = frozenset()  # of the tensor cores, where the PTX was read

    @property
    def fp8(self) -> bool:
        return all(dtype.startswith(("f8", "f4")) for dtype in self.dtypes)

    @property
    def runs_in_fp8(self) -> bool:
        """Whether it is proven to have FP8 instructions. Triton may widen FP8 operands first."""
        proven = self.kind == "cublas" or any(map(_FP8_INSTRUCTION.search, self.instructions))
        return self.fp8 and proven


@dataclasses.dataclass(frozen=True)
class Launch:
    """One run of a kernel that is no matmul."""

    arrays: str  # its large operands and results, as in "bf16[8,4] -> f8e4m3fn[8,4]"
    scope: str
    mib: float


@dataclasses.dataclass(frozen=True)
class Program:
    """What the compiler made of a function. Sizes are per device."""

    matmuls: list[Matmul]
    all_gathers: list[tuple[str, tuple[int, ...]]]  # dtype and shape of each result
    launches: list[Launch]
    temp_mib: float
    total_mib: float  # with the arguments and the outputs that do not reuse them

    @property
    def other_kernels(self) -> int:
        return len(self.launches)

    @property
    def other_mib(self) -> float:
        """What the kernels other than matmuls read and write."""
        return sum(launch.mib for launch in self.launches)

    @property
    def fp8_matmuls(self) -> int:
        return sum(matmul.fp8 for matmul in self.matmuls)


@dataclasses.dataclass(frozen=True)
class _Instruction:
    name: str
    shape: str
    op: str
    operands: list[str]  # their shapes
    rest: str
    calls: list[str]

    @property
    def own_kernel(self) -> str:
        """Its name, if this launches one of our Hopper kernels."""
        name = _OWN_TARGET.search(self.rest) and _OWN_NAME.search(self.rest)
        return name[1] if name else ""

    @property
    def scope(self) -> str:
        return "".join(re.findall(r'op_name="([^"]*)"', self.rest))

    @property
    def is_matmul(self) -> bool:
        by_xla = self.op in ("dot", "scaled-dot") or 'target="__cublas' in self.rest
        return by_xla or self.own_kernel.startswith("fp8_product")


def inspect(compiled: jax.stages.Compiled) -> Program:
    bodies, entry = _parse(compiled.as_text() or "")

    def launches(name: str) -> list[Launch]:
        """With loops unrolled, and the costliest branch taken."""
        found: list[Launch] = []
        for i in bodies[name]:
            if i.op == "while":
                found += [launch for callee in i.calls for launch in launches(callee)] * _trips(i)
            elif i.op in ("conditional", "call"):
                found += max(map(launches, i.calls), key=lambda run: sum(x.mib for x in run))
            elif i.op in _KERNELS:
                members = [member for member, *_ in _walk([i], bodies)]
                if not any(member.is_matmul for member in members):
                    found.append(_launch(i, members))
        return found

    everything = list(_walk(bodies[entry], bodies))
    memory = compiled.memory_analysis()
    assert memory is not None
    resident = memory.argument_size_in_bytes + memory.output_size_in_bytes
    return Program(
        matmuls=[_matmul(*item) for item in everything if item[0].is_matmul],
        all_gathers=[
            array
            for i, *_ in everything
            if i.op in ("all-gather", "all-gather-start")
            for array in _arrays(i.shape)[-len(i.operands) :]
        ],
        launches=launches(entry),
        temp_mib=memory.temp_size_in_bytes / 2**20,
        total_mib=(resident + memory.temp_size_in_bytes - memory.alias_size_in_bytes) / 2**20,
    )


def requested_matmuls(lowered: jax.stages.Lowered) -> list[Matmul]:
    """The matmuls of a program before the compiler has touched it."""
    bodies, entry = _parse(lowered.compiler_ir("hlo").as_hlo_module().to_string())  # type: ignore[union-attr]
    return [_matmul(*item) for item in _walk(bodies[entry], bodies) if item[0].is_matmul]


def _parse(hlo: str) -> tuple[dict[str, list[_Instruction]], str]:
    computations = _COMPUTATION.findall(hlo)
    names = {name for _, name, _ in computations}
    bodies = {}
    for _, name, text in computations:
        lines = _INSTRUCTION.findall(text)
        shapes = {variable: shape for variable, shape, *_ in lines}
        bodies[name] = [
            _Instruction(
                variable,
                shape,
                op,
                [shapes.get(operand, "") for operand in _NAME.findall(args)],
                rest,
                [n for n in _NAME.findall(rest.split("metadata=")[0]) if n in names],
            )
            for variable, shape, op, args, rest in lines
        ]
    return bodies, next(name for entry, name, _ in computations if entry)


def _walk(
    instructions: list[_Instruction],
    bodies: dict[str, list[_Instruction]],
    runs: int = 1,
    scope: str = "",
    kernel: str = "",
) -> Iterator[tuple[_Instruction, int, str, str]]:
    """Each instruction and all that it calls, with its run count, its scope and its kernel."""
    for i in instructions:
        # Only a call is transparent. A fusion is named after just one of its members.
        path = f"{scope}/{i.scope}" if not (kernel and i.scope) else i.scope
        inside = kernel or (_kernel_name(i) if i.op in _KERNELS else "")
        yield i, runs, path, inside
        for callee in i.calls if _trips(i) else ():
            yield from _walk(bodies[callee], bodies, runs * _trips(i), path, inside)


def _kernel_name(i: _Instruction) -> str:
    """Its name in the PTX. Identical fusions share one kernel, named after the first of them."""
    shared = re.search(r'deduplicated_name="([^"]+)"', i.rest)
    return re.sub(r"\W", "_", shared[1] if shared else i.name)


def _matmul(i: _Instruction, runs: int, scope: str, kernel: str) -> Matmul:
    if i.own_kernel:
        return _own_matmul(i, runs, scope)
    (lhs_dtype, lhs_shape), (rhs_dtype, _) = (_arrays(shape)[0] for shape in i.operands[:2])
    axes = re.search(r"lhs_contracting_dim\w*\W+([\d,\" ]*)", i.rest)
    contracted = [lhs_shape[int(a)] for a in re.findall(r"\d+", axes[1] if axes else "")]
    return Matmul(
        dtypes=(lhs_dtype, rhs_dtype),
        kind="cublas" if i.op == "custom-call" else i.op,
        full_accumulation=bool(_FULL_ACCUMULATION.search(i.rest)),
        scope=scope,
        kernel=kernel,
        flops=2.0 * runs * math.prod(contracted) * _size(i.shape),
    )


def _own_matmul(i: _Instruction, runs: int, scope: str) -> Matmul:
    """Its FP8 operands are stacks that share a contracted axis, and each of the first meets one."""
    arrays = _arrays(" ".join(i.operands))
    (lhs_dtype, lhs_shape), (rhs_dtype, _) = (a for a in arrays if a[0].startswith("f8"))
    return Matmul(
        dtypes=(lhs_dtype, rhs_dtype),
        kind="mosaic",
        full_accumulation=True,
        scope=scope,
        kernel=i.own_kernel,
        flops=2.0 * runs * math.prod(lhs_shape) * _arrays(i.shape)[0][1][-1],
        # The call carries the kernel's code, in which these are inline assembly.
        instructions=frozenset(_WGMMA.findall(i.rest)),
    )


def _launch(i: _Instruction, members: list[_Instruction]) -> Launch:
    def large(shapes: str) -> str:
        arrays = [a for a in _arrays(shapes) if math.prod(a[1]) * 100 >= largest]
        return " ".join(f"{dtype}[{','.join(map(str, shape))}]" for dtype, shape in arrays)

    operands = " ".join(i.operands)
    largest = max((math.prod(shape) for _, shape in _arrays(operands + i.shape)), default=0)
    return Launch(f"{large(operands)} -> {large(i.shape)}", i.scope, _moved(i, members) / 2**20)


def _trips(i: _Instruction) -> int:
    if i.op == "while" and i.scope.endswith(f"{REDO_SCOPE}/while"):
        return 0
    found = re.search(r'"known_trip_count":\{"n":"(\d+)"', i.rest) if i.op == "while" else None
    return int(found[1]) if found else 1


def _arrays(shapes: str) -> list[tuple[str, tuple[int, ...]]]:
    found = re.findall(r"\b([a-z]\w*)\[([\d,]*)\]", shapes)
    return [(dtype, tuple(int(n) for n in dims.split(",") if n)) for dtype, dims in found]


def _moved(kernel: _Instruction, members: list[_Instruction]) -> float:
    """The bytes read and written. Of a stack that a loop indexes, only the slice counts."""
    touched: dict[int, float] = {}
    for i in members:
        if i.op == "dynamic-slice":
            touched[_size(i.operands[0])] = _size(i.shape)
        elif i.op == "dynamic-update-slice":  # in place: half as operand, half as result
            touched[_size(i.shape)] = _size(i.operands[1]) / 2

    def width(dtype: str) -> float:
        bits = re.search(r"\d+", dtype)
        return int(bits[0]) / 8 if bits else 1

    arrays = _arrays(" ".join([kernel.shape, *kernel.operands]))
    sizes = ((dtype, math.prod(shape)) for dtype, shape in arrays)
    return sum(width(dtype) * touched.get(size, size) for dtype, size in sizes)


def _size(shape: str) -> int:
    return math.prod(_arrays(shape)[0][1])
