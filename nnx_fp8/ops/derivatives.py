"""Forward mode and higher derivatives of an FP8 matmul, which pass straight through the rounding.

`Matmul`'s custom gradient serves a single reverse pass: it keeps only FP8 values, which carry no
derivative of their own. Under any other derivative, `layers/site.py` uses `StraightThrough`.
"""

import dataclasses
from typing import Any

import jax
from jax._src.interpreters import ad, partial_eval
from jax.extend.core import take_current_trace

from nnx_fp8.numerics.quantization import Matrix, Operand, rotated_for
from nnx_fp8.ops.matmul import Matmul, Request, plain
from nnx_fp8.recipes import Cast, Table


def beyond_one_gradient() -> bool:
    """Whether the code being traced is under `jax.jvp`, or under more than one derivative.

    It does not look past a `jit`, `scan` or `checkpoint`. JAX caches their traces, and would use
    the answer again under other derivatives. What is missed in that way ends in an error.
    """
    with take_current_trace() as current:
        trace: Any = current
    forward = reverse = 0
    while trace is not None and not isinstance(trace, partial_eval.DynamicJaxprTrace):
        forward += isinstance(trace, ad.JVPTrace)
        reverse += isinstance(trace, ad.LinearizeTrace)
        trace = getattr(trace, "parent_trace", None)
    if not jax.config.jax_use_direct_linearize:  # Then a gradient begins as a `jvp` too.
        return forward > 1
    return forward > 0 or reverse > 1


def _rotated(x: Operand, cast: Cast, axis: int) -> Operand:
    """Returns `x` with the cast's Hadamard rotation, if it has one, applied to the handle too."""
    handle = None if x.handle is None else rotated_for(x.handle, cast, axis)
    return dataclasses.replace(x, handle=handle)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StraightThrough(Matmul):
    """A matmul with an FP8 forward product, which can be differentiated in any mode and order.

    Its derivatives are those of a plain product of the rounded operands, with the rounding treated
    as the identity.
    """

    def __call__(self, x: Any, w: Any, request: Request) -> jax.Array:
        """Multiplies `(..., rows, in)` by `(..., in, out)`, with only the forward product cast."""
        x, w = dataclasses.replace(self, table=Table(self.table.forward))._operands(x, w, request)

        if cast := self.table.forward.lhs:  # The derivatives are rotated as the values are.
            x, w = _rotated(x, cast, -1), _rotated(w, cast, -2)

        def rounded(matrix: Matrix, source: jax.Array | None) -> jax.Array:
            values = plain(matrix, self.compute_dtype)
            return values if source is None else moving_as(source.astype(values.dtype), values)

        lhs, rhs = rounded(x.along_rows, x.handle), rounded(w.along_columns, w.handle)
        y = self.product("forward", x.along_rows, w.along_columns, request.dtype)
        return moving_as(self.product("forward", lhs, rhs, request.dtype), y)


@jax.custom_jvp
def moving_as(source: jax.Array, values: jax.Array) -> jax.Array:
    """Returns `values`, but differentiates as if it were `source`: a straight-through estimator."""
    return values


moving_as.defjvp(lambda primals, tangents: (moving_as(*primals), tangents[0]))
