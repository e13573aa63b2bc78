"""Describes a compiled program's matmuls: their formats, FLOPs, and whether they run in FP8.

`hlo.py` lists them for `verify`, and `schedule.py` passes their formats on to the cost model.
"""

import dataclasses
import math
import re
from collections.abc import Mapping

from nnx_fp8.diagnostics.compiled.instructions import Visit, arrays_in, size_of

_FP8_INSTRUCTION = re.compile(r"e4m3|e5m2|f8f6f4|mxf4")
_FULL_ACCUMULATION = re.compile(r"operand_precision\W+highest|any_f8_any_f8_f32\b", re.I)
_WGMMA = re.compile(r"wgmma\.mma_async[\w.]*")

TensorCoreInstructions = Mapping[str, frozenset[str]]
"""The tensor-core instructions in the PTX of each GPU kernel, by the kernel's name."""


@dataclasses.dataclass(frozen=True)
class Matmul:
    """A description of one matmul in an HLO program, not the callable `ops.matmul.Matmul`."""

    dtypes: tuple[str, str]  # of the operands, such as "f8e4m3fn"
    kind: str  # "cublas", "dot", "scaled-dot", or "mosaic" for a kernel of ours
    full_accumulation: bool
    scope: str  # the named scopes around it in the traced function
    kernel: str  # the name of the GPU kernel that it is part of
    flops: float  # over all the times that it runs
    instructions: frozenset[str] = frozenset()  # of the tensor cores, where the PTX was read

    @property
    def fp8(self) -> bool:
        """Whether both operands are FP8 or FP4. That does not prove `runs_in_fp8`."""
        return all(dtype.startswith(("f8", "f4")) for dtype in self.dtypes)

    @property
    def runs_in_fp8(self) -> bool:
        """Whether it is proven to have FP8 instructions. Triton may widen FP8 operands first."""
        proven = self.kind == "cublas" or any(map(_FP8_INSTRUCTION.search, self.instructions))
        return self.fp8 and proven

    @property
    def format(self) -> str:
        """The format that the GPU really multiplies in, as a key of `Gpu.tflops`."""
        if self.runs_in_fp8:
            return "fp4" if any("mxf4" in name for name in self.instructions) else "fp8"
        if "f32" in self.dtypes:  # By default a GPU rounds float32 operands to 10 bits.
            return "f32" if self.full_accumulation else "tf32"
        return "bf16"


def matmul_at(visit: Visit, ptx: TensorCoreInstructions) -> Matmul:
    """Describes the matmul at `visit`, with its GPU kernel's instructions from `ptx`."""
    i, runs, scope, kernel = visit
    if i.own_kernel:
        return _own_matmul(visit)
    (lhs_dtype, lhs_shape), (rhs_dtype, _) = (arrays_in(shape)[0] for shape in i.operands[:2])
    axes = re.search(r"lhs_contracting_dim\w*\W+([\d,\" ]*)", i.rest)
    contracted = [lhs_shape[int(a)] for a in re.findall(r"\d+", axes[1] if axes else "")]
    return Matmul(
        dtypes=(lhs_dtype, rhs_dtype),
        kind="cublas" if i.op == "custom-call" else i.op,
        full_accumulation=bool(_FULL_ACCUMULATION.search(i.rest)),
        scope=scope,
        kernel=kernel,
        flops=2.0 * runs * math.prod(contracted) * size_of(i.shape),
        instructions=ptx.get(kernel, frozenset()),
    )


def _own_matmul(visit: Visit) -> Matmul:
    """Describes a call of one of our Hopper matmul kernels.

    Its two FP8 operands are stacks of matrices that share a contracted axis. Each matrix of the
    first stack is multiplied by one of the second, which gives the FLOPs.
    """
    i = visit.instruction
    arrays = arrays_in(" ".join(i.operands))
    (lhs_dtype, lhs_shape), (rhs_dtype, _) = (a for a in arrays if a[0].startswith("f8"))
    return Matmul(
        dtypes=(lhs_dtype, rhs_dtype),
        kind="mosaic",
        full_accumulation=True,
        scope=visit.scope,
        kernel=i.own_kernel,
        flops=2.0 * visit.runs * math.prod(lhs_shape) * arrays_in(i.shape)[0][1][-1],
        # The call carries the kernel's code, in which these are inline assembly.
        instructions=frozenset(_WGMMA.findall(i.rest)),
    )
