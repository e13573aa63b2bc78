"""Lists the matmuls of a jaxpr, with their FLOPs, their source lines and the inputs that they read.

`survey.py` uses it to link matmuls to Params, and `verify` to list those that are not in FP8.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend import core, source_info_util

# Prefixes of the primitives whose result never counts as a copy of an operand, whatever its size.
_CONSUMING = ("gather", "scatter", "reduce_", "arg", "pallas_call")


@dataclasses.dataclass(frozen=True)
class Dot:
    """One matmul or convolution in a jaxpr."""

    shapes: str  # as in "[8,16] x [16,4]"
    flops: int  # over all iterations of the scans around it
    scope: str  # the named scopes around it
    source: str  # the user's file, line and function
    operands: tuple[frozenset[int], frozenset[int]]
    """For each operand, the indices of the jaxpr's inputs that it is a cast or changed copy of."""
    is_convolution: bool


def dots_in(jaxpr: Any) -> list[Dot]:
    """Returns every matmul and convolution in `jaxpr`, with those in nested jaxprs.

    The FLOPs count each iteration of a `scan`, but a `while` loop and each branch of a `cond` once.
    """
    dots: list[Dot] = []
    inputs = [frozenset([i]) for i in range(len(jaxpr.invars))]
    _walk(jaxpr, inputs, dots, runs=1, scope="", source="")
    return dots


def _walk(
    jaxpr: Any, inputs: Sequence[frozenset], dots: list[Dot], runs: int, scope: str, source: str
) -> list[frozenset]:
    """Appends the matmuls of `jaxpr` to `dots`, and returns the origins of the jaxpr's results.

    A value's origin is the set of the outermost jaxpr's inputs that it is a copy of. `inputs` holds
    the origins of this jaxpr's arguments, and `runs` says how often it runs.
    """
    # Pair them from the end, since extra operands, such as the index of a `cond`, come first.
    origins = dict(zip(jaxpr.invars[::-1], inputs[::-1], strict=False))

    def origin(variable: Any) -> frozenset:
        is_constant = isinstance(variable, core.Literal) or variable not in origins
        return frozenset() if is_constant else origins[variable]

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, list(map(origin, equation.invars))
        bodies = [] if name == "pallas_call" else list(core.jaxprs_in_params(equation.params))
        results = [frozenset[int]()] * len(equation.outvars)
        is_convolution = name == "conv_general_dilated"
        is_dot = is_convolution or name in ("dot_general", "ragged_dot_general")
        if is_dot or bodies:
            where = f"{scope}/{equation.source_info.name_stack}"
            line = source_info_util.summarize(equation.source_info) or source
        if is_dot:
            sizes = (",".join(map(str, v.aval.shape)) for v in equation.invars[:2])
            shapes = " x ".join(f"[{size}]" for size in sizes)
            flops = runs * (_convolution_flops if is_convolution else _flops)(equation)
            dots.append(Dot(shapes, flops, where, line, (operands[0], operands[1]), is_convolution))
        elif bodies:
            for body in bodies:
                found = _walk(body, operands, dots, runs * _turns(equation), where, line)
                results = found if len(found) == len(results) else results
        elif not name.startswith(_CONSUMING):
            results = list(_copies(equation, operands))
        origins.update(zip(equation.outvars, results, strict=True))
    return list(map(origin, jaxpr.outvars))


def _copies(equation: Any, operands: Sequence[frozenset]) -> Iterator[frozenset]:
    """Yields the origin of each result of `equation`: that of all operands at least as large as it.

    So an activation does not count as a copy of the bias or the norm's scale that went into it.
    """
    sizes = [getattr(variable.aval, "size", 0) for variable in equation.invars]
    for result in equation.outvars:
        size = getattr(result.aval, "size", 0)
        yield frozenset().union(*(o for o, n in zip(operands, sizes, strict=True) if n >= size))


def _flops(equation: Any) -> int:
    """Returns the FLOPs of one `dot_general` or ragged dot, at two for each multiply-add."""
    lhs, rhs = (variable.aval.shape for variable in equation.invars[:2])
    ragged = equation.params.get("ragged_dot_dimension_numbers")
    numbers = ragged.dot_dimension_numbers if ragged else equation.params["dimension_numbers"]
    (_, summed), (_, batch) = numbers
    shared = {*summed, *batch, *(ragged.rhs_group_dimensions if ragged else ())}
    return 2 * math.prod(lhs) * math.prod(n for axis, n in enumerate(rhs) if axis not in shared)


def _convolution_flops(equation: Any) -> int:
    """Returns a convolution's FLOPs, without the zeros that a transposed one inserts."""
    kernel, result, params = equation.invars[1].aval, equation.outvars[0].aval, equation.params
    features = kernel.shape[params["dimension_numbers"].rhs_spec[0]]
    return 2 * result.size * kernel.size // max(features * math.prod(params["lhs_dilation"]), 1)


def _turns(equation: Any) -> int:
    """Returns how often an equation's body runs: a scan's length, a `shard_map`'s shards, or 1."""
    if equation.primitive.name == "shard_map":
        axes = equation.params.get("newly_manual_axes") or equation.params.get("manual_axes", ())
        return math.prod(equation.params["mesh"].shape[axis] for axis in axes)
    return equation.params["length"] if equation.primitive.name == "scan" else 1
