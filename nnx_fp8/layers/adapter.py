"""`Adapter`, the two small matrices that LoRA trains beside a frozen kernel.

`conversion.lora.add_lora` puts one in a layer's `Site`, which adds the adapter's output to its own
product. An adapter's products are never in FP8.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnx_fp8.errors import UserError
from nnx_fp8.numerics.stored import KernelAxes
from nnx_fp8.ops import dots, ragged
from nnx_fp8.ops.matmul import Request
from nnx_fp8.scaling.transforms import sharded_like
from nnx_fp8.sharding import annotate


class Adapter(nnx.Module):
    """A LoRA adapter, which adds `(alpha / rank) * A @ B` to what a kernel computes.

    A is `(..., inputs, rank)` and starts He-uniform. B is `(..., rank, outputs)` and starts at
    zero. Both are float32. If `parts` is set, to indices into the widths of a fused kernel, the
    adapter changes only those of the kernel's matrices.
    """

    def __init__(
        self, kernel: nnx.Variable, axes: KernelAxes, rank: int, alpha: float, rngs: nnx.Rngs
    ):
        *leading, inputs, outputs = axes.matrix_shape(kernel.shape)
        limit = (6 / inputs) ** 0.5
        a = jax.random.uniform(rngs.params(), (*leading, inputs, rank), jnp.float32, -limit, limit)
        self.lora_a = nnx.LoRAParam(a)
        self.lora_b = nnx.LoRAParam(jnp.zeros((*leading, rank, outputs), jnp.float32))
        self.axes, self.rank, self.alpha = axes, rank, alpha
        self.widths = kernel.get_metadata("fused_widths", (outputs,))
        self.parts: tuple[int, ...] = ()
        names = kernel.get_metadata("logical_axes", ())
        if names and axes[1:] == KernelAxes()[1:]:
            annotate(self.lora_a, *names[:-1], None)
            annotate(self.lora_b, *names[:-2], None, names[-1])

    def add_to(self, y: jax.Array, x: jax.Array, dimensions: dots.Dimensions) -> jax.Array:
        """Returns `y` plus the adapter's output. `y` is the `dot_general` of `x` and the kernel."""
        if KernelAxes.in_dot(sum(map(len, self.axes)), dimensions) != self.axes:
            raise UserError(
                "This call contracts other axes of the kernel than its adapter was made for. "
                "Leave the layer out of add_lora, with exclude=."
            )
        return _add(y, x, *self._factors(), dimensions=dimensions)

    def add_to_groups(self, y: jax.Array, x: jax.Array, sizes: jax.Array) -> jax.Array:
        """Returns `y` plus the adapter's output. `y` is the `ragged_dot` of `x` and the kernel."""
        x = x.astype(y.dtype)
        for factor in self._factors():
            x = ragged.grouped_dot(x, factor, sizes, None, Request(x.dtype), 0)
        return y + x

    def change(self, shape: tuple[int, ...]) -> jax.Array:
        """Returns `(alpha / rank) * A @ B` in float32, in the kernel's `shape`, for merging."""
        return self.axes.to_kernel(jnp.matmul(*self._factors(), precision="highest"), shape)

    def _factors(self) -> tuple[jax.Array, jax.Array]:
        """Returns A, and B times `alpha / rank` with the columns outside `parts` set to zero."""
        b = self.lora_b[...] * (self.alpha / self.rank)
        if self.parts:  # The other columns get no gradient, so they stay zero.
            chosen = np.isin(np.arange(len(self.widths)), self.parts).repeat(self.widths)
            b = jnp.where(np.broadcast_to(np.resize(chosen, b.shape[-1]), b.shape), b, 0)
        return self.lora_a[...], b


@functools.partial(jax.jit, static_argnames="dimensions")
def _add(
    y: jax.Array, x: jax.Array, a: jax.Array, b: jax.Array, *, dimensions: dots.Dimensions
) -> jax.Array:
    """Returns `y + x @ a @ b`, with `x` arranged as the matrices that `dimensions` multiply."""

    def added(y: jax.Array, x: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        x = dots.input_matrices(x, dimensions).astype(y.dtype)
        return y + (x @ a.astype(y.dtype) @ b.astype(y.dtype)).reshape(y.shape)

    return sharded_like(lambda y, *_: y, added, y, x, a, b)
