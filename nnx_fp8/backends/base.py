"""What the matmul asks of a back end."""

from collections.abc import Callable, Sequence
from typing import Protocol

import jax
from jax.typing import DTypeLike

from nnx_fp8.numerics.quantization import Computed, Matrix, Operand
from nnx_fp8.recipes import Cast, Role
from nnx_fp8.scaling.records import Record

# Which of the last two axes each operand contracts. The axes before those are batch axes.
Contraction = tuple[int, int]
FindAmax = Callable[[jax.Array, Sequence[int] | None], jax.Array]

KERNEL_GRAD: Contraction = (-2, -2)
AMAX = "fp8_amax"
"""The `checkpoint_name` of a whole tensor's amax."""


class Backend(Protocol):
    def cast(
        self,
        x: jax.Array | Computed,
        role: Role,
        casts: tuple[Cast | None, Cast | None],
        record: Record | None,
        *,
        seed: jax.Array | None = None,
    ) -> Operand:
        """Casts `x` for the product that sums along its rows, and the one along its columns."""

    def product(
        self, a: Matrix, b: Matrix, contract: Contraction, fast: bool, dtype: DTypeLike
    ) -> jax.Array:
        """Multiplies two FP8 matrices, or two plain ones. `fast` allows reduced accumulation."""
