"""The protocol between the matmul and a back end: one method casts, and one multiplies.

`ops/matmul.py` calls it. `Emulated` and its subclasses implement it, as does `ops/ragged.py`.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import jax
from jax.typing import DTypeLike

from nnx_fp8.numerics.quantization import Computed, Matrix, Operand
from nnx_fp8.recipes import Cast, Role
from nnx_fp8.scaling.records import Record

# Which of the last two axes each operand contracts. The axes before those are batch axes.
Contraction = tuple[int, int]
# Takes an array and the axes to reduce, or None for the whole tensor, and returns the amax.
FindAmax = Callable[[jax.Array, Sequence[int] | None], jax.Array]

KERNEL_GRAD: Contraction = (-2, -2)  # dw = x^T dy
AMAX = "fp8_amax"
"""The `checkpoint_name` of a whole tensor's amax."""


class Backend(Protocol):
    """A device's way to cast matrices to FP8, and to multiply them."""

    def cast(
        self,
        x: jax.Array | Computed,
        role: Role,
        casts: tuple[Cast | None, Cast | None],
        record: Record | None,
        *,
        seed: jax.Array | None = None,
    ) -> Operand:
        """Casts `x`, `(..., rows, columns)`, for the two products that it takes part in.

        `casts` are for the product that sums along its rows and the one along its columns. None
        leaves that copy uncast. A per-tensor cast asks `record`, if given, which amax to scale by.
        """

    def product(
        self, a: Matrix, b: Matrix, contract: Contraction, fast: bool, dtype: DTypeLike
    ) -> jax.Array:
        """Multiplies two cast matrices, or two plain ones, over the axes in `contract`.

        The result has the scales applied. `fast` allows accumulation at reduced precision.
        """
