"""Views a kernel of any rank as matrices, and stores a frozen kernel in FP8.

`ops/dots.py` uses `KernelAxes` to bring a contraction into the matmul's shape. `fp8.compress` turns
kernels into `StoredKernel`s, which the matmul multiplies without casting them again.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnx_fp8.numerics.quantization import Quantized, amax_of, quantize_along, quantize_by
from nnx_fp8.recipes import Cast

_STATIC = {"static": True}


class KernelAxes(NamedTuple):
    """Says which axes of a kernel are batch axes, which are summed over, and which are outputs.

    The last are called `free`. Axes are negative, so leading axes of stacked layers do not matter.
    """

    batch: tuple[int, ...] = ()
    summed: tuple[int, ...] = (-2,)
    free: tuple[int, ...] = (-1,)

    @classmethod
    def of(cls, rank: int, summed: Sequence[int], batch: Sequence[int]) -> "KernelAxes":
        """Builds it for an array of this rank, from axes that count from 0. The others are free."""
        free = [axis for axis in range(rank) if axis not in (*summed, *batch)]
        return cls(*(tuple(axis - rank for axis in axes) for axes in (batch, summed, free)))

    @classmethod
    def in_dot(cls, rank: int, dimensions: Any) -> "KernelAxes":
        """Builds it for the right operand of a `dot_general` with these dimension numbers."""
        (_, summed), (_, batch) = dimensions
        return cls.of(rank, summed, batch)

    def matrix_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Returns the shape of a kernel as matrices: `(*stack, *batch, inputs, outputs)`."""
        leading = self._order(len(shape))[: len(shape) - len(self.summed + self.free)]
        sides = (math.prod(shape[axis] for axis in axes) for axes in (self.summed, self.free))
        return (*(shape[axis] for axis in leading), *sides)

    def to_matrices(self, kernel: jax.Array) -> jax.Array:
        """Transposes and reshapes a kernel to `(*stack, *batch, inputs, outputs)`."""
        return kernel.transpose(self._order(kernel.ndim)).reshape(self.matrix_shape(kernel.shape))

    def to_kernel(self, matrices: jax.Array, shape: Sequence[int]) -> jax.Array:
        """Undoes `to_matrices`, for a kernel of this `shape`."""
        order = self._order(len(shape))
        unflattened = matrices.reshape([shape[axis] for axis in order])
        return unflattened.transpose([order.index(axis) for axis in range(len(shape))])

    def _order(self, rank: int) -> list[int]:
        """Returns the permutation that sorts a kernel's axes into stack, batch, summed and free."""
        own = [rank + axis for axis in self.batch + self.summed + self.free]
        return [*range(rank - len(own)), *own]


GROUPED_AXES = KernelAxes(batch=(-3,))
"""The axes of a kernel that has a matrix for each expert, `(experts, inputs, outputs)`."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StoredKernel:
    """A compressed kernel: FP8 values and their scales, in place of a frozen weight.

    `data` has the kernel's own shape, and `scale` is laid out for its matrices.
    """

    data: jax.Array
    scale: jax.Array
    cast: Cast = dataclasses.field(metadata=_STATIC)
    axes: KernelAxes = dataclasses.field(metadata=_STATIC)
    dtype: Any = dataclasses.field(metadata=_STATIC)
    """The dtype that the kernel had, and that reading it gives."""

    @classmethod
    def of(cls, kernel: jax.Array, cast: Cast, axes: KernelAxes) -> "StoredKernel":
        """Quantizes a kernel by `cast`, with scales for the forward product."""
        matrices = axes.to_matrices(kernel)
        if cast.per_tensor:  # Each layer of a stack, and each expert, is a tensor of its own.
            q = quantize_by(matrices, cast, amax_of(matrices, [-2, -1]))
        else:
            q = quantize_along(matrices, cast, -2)
        # Checkpoints cannot hold E8M0, so those scales are stored as bytes.
        scale = q.scale.view(jnp.uint8) if cast.scale_format == "e8m0" else q.scale
        return cls(axes.to_kernel(q.data, kernel.shape), scale, cast, axes, kernel.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def ndim(self) -> int:
        return self.data.ndim

    @property
    def size(self) -> int:
        return self.data.size

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.scale.nbytes

    def matrices(self) -> Quantized:
        """Returns the kernel as a `Quantized` of `(*stack, *batch, inputs, outputs)`."""
        data, scale = self.axes.to_matrices(self.data), self.scale
        if self.cast.scale_format == "e8m0":
            scale = scale.view(jnp.float8_e8m0fnu)
        if self.cast.blocked:
            return Quantized(data, scale, (1,) * (data.ndim - 2) + self.cast.block[::-1])
        return Quantized(data, scale.reshape(()) if scale.size == 1 else scale)

    def astype(self, dtype: DTypeLike) -> jax.Array:
        """Dequantizes the kernel to an array of `dtype`, in its own shape."""
        return self.axes.to_kernel(self.matrices().dequantize(dtype), self.shape)
