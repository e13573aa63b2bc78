"""A kernel's axes, and a kernel that is stored in FP8."""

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
    """What each axis of a kernel is to its matmul. They count from the end, past any stack."""

    batch: tuple[int, ...] = ()
    summed: tuple[int, ...] = (-2,)
    free: tuple[int, ...] = (-1,)

    @classmethod
    def of(cls, rank: int, summed: Sequence[int], batch: Sequence[int]) -> "KernelAxes":
        """The axes that are neither `summed` nor `batch` are free."""
        free = [axis for axis in range(rank) if axis not in (*summed, *batch)]
        return cls(*(tuple(axis - rank for axis in axes) for axes in (batch, summed, free)))

    @classmethod
    def in_dot(cls, rank: int, dimensions: Any) -> "KernelAxes":
        """For the right side of a `dot_general` with these dimension numbers."""
        (_, summed), (_, batch) = dimensions
        return cls.of(rank, summed, batch)

    def matrix_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """`(*stack, *batch, inputs, outputs)`."""
        leading = self._order(len(shape))[: len(shape) - len(self.summed + self.free)]
        sides = (math.prod(shape[axis] for axis in axes) for axes in (self.summed, self.free))
        return (*(shape[axis] for axis in leading), *sides)

    def to_matrices(self, kernel: jax.Array) -> jax.Array:
        return kernel.transpose(self._order(kernel.ndim)).reshape(self.matrix_shape(kernel.shape))

    def to_kernel(self, matrices: jax.Array, shape: Sequence[int]) -> jax.Array:
        order = self._order(len(shape))
        unflattened = matrices.reshape([shape[axis] for axis in order])
        return unflattened.transpose([order.index(axis) for axis in range(len(shape))])

    def _order(self, rank: int) -> list[int]:
        own = [rank + axis for axis in self.batch + self.summed + self.free]
        return [*range(rank - len(own)), *own]


GROUPED_AXES = KernelAxes(batch=(-3,))
"""For a kernel that has a matrix for each expert."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StoredKernel:
    """FP8 values in the kernel's own shape, and their scales in that of its matrices."""

    data: jax.Array
    scale: jax.Array
    cast: Cast = dataclasses.field(metadata=_STATIC)
    axes: KernelAxes = dataclasses.field(metadata=_STATIC)
    dtype: Any = dataclasses.field(metadata=_STATIC)
    """The dtype that the kernel had, and that reading it gives."""

    @classmethod
    def of(cls, kernel: jax.Array, cast: Cast, axes: KernelAxes) -> "StoredKernel":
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
        data, scale = self.axes.to_matrices(self.data), self.scale
        if self.cast.scale_format == "e8m0":
            scale = scale.view(jnp.float8_e8m0fnu)
        if self.cast.blocked:
            return Quantized(data, scale, (1,) * (data.ndim - 2) + self.cast.block[::-1])
        return Quantized(data, scale.reshape(()) if scale.size == 1 else scale)

    def astype(self, dtype: DTypeLike) -> jax.Array:
        """The real values."""
        return self.axes.to_kernel(self.matrices().dequantize(dtype), self.shape)
