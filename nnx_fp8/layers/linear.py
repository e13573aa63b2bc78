"""`Fp8Linear`, and the mark of a kernel that holds several layers' matrices."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from nnx_fp8.errors import UserError
from nnx_fp8.layers.site import Site
from nnx_fp8.recipes import RecipeLike
from nnx_fp8.scaling.shared_inputs import note_copy


class Fp8Linear(Site, nnx.Linear):
    """`nnx.Linear` whose three matmuls, one forward and two backward, take FP8 operands.

    It has `nnx.Linear`'s arguments, parameters and initial values. The recipe chooses the
    accumulation, so `precision` counts only with `recipe=None`, which is the plain layer.

    >>> layer = Fp8Linear(16, 32, recipe="delayed", rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((4, 16))).shape
    (4, 32)
    """

    def __init__(
        self, in_features: int, out_features: int, *, recipe: RecipeLike = "delayed", **kwargs: Any
    ):
        nnx.Linear.__init__(self, in_features, out_features, **kwargs)
        Site.__init__(self, recipe)
        if self.recipe is not None and self.dot_general is not lax.dot_general:
            raise UserError("An FP8 recipe replaces dot_general. Drop it, or pass recipe=None.")

    def stack_shape(self) -> tuple[int, ...]:
        return self.kernel.shape[:-2]

    def _kernel_axes(self) -> tuple[str | None, ...]:
        return self.kernel.get_metadata("logical_axes", ())

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        dimensions = (((jnp.ndim(inputs) - 1,), (0,)), ((), ()))
        if self.recipe is None:
            return self._adapted(super().__call__(inputs, out_sharding), inputs, dimensions)
        if inputs.shape[-1:] != (self.in_features,):
            raise UserError(
                f"This layer takes inputs of shape (..., {self.in_features}), not {inputs.shape}."
            )
        kernel = self.kernel[...]
        bias = None if self.bias is None else self.bias[...]
        # The kernel goes to FP8 unpromoted, and its gradient comes back in its own precision.
        x, _, bias = self.promote_dtype((inputs, kernel, bias), dtype=self.dtype)
        note_copy(x, inputs)
        y = self._dot(x, kernel, dimensions, x.dtype, self.preferred_element_type, out_sharding)
        return y if bias is None else y + jnp.expand_dims(bias, range(y.ndim - 1))


def mark_fused(kernel: nnx.Variable, *widths: int) -> None:
    """Records that a kernel holds several matrices side by side, which Muon must treat apart.

    Its columns are a run of each of these widths in turn, and that pattern may repeat.
    """
    if not widths or min(widths) < 1 or kernel.shape[-1] % sum(widths):
        raise UserError(f"Runs of {widths} columns do not fill a kernel of shape {kernel.shape}.")
    kernel.set_metadata(fused_widths=widths)


def fused_widths(kernel: nnx.Variable) -> tuple[int, ...]:
    """What `mark_fused` recorded, or else the kernel's whole width."""
    return kernel.get_metadata("fused_widths", kernel.shape[-1:])
