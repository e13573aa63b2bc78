"""`Fp8Linear`, the FP8 replacement for `nnx.Linear`, and the metadata that marks a fused kernel.

The layer is a thin wrapper: `Site` holds its FP8 state and runs its matmul. A fused kernel holds
several matrices side by side, which Muon and LoRA need to tell apart.
"""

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
    """An `nnx.Linear` whose three matmuls, one forward and two backward, take FP8 operands.

    It has the parameters and initial values of `nnx.Linear`. They stay in `param_dtype`, and are
    cast in each call. With delayed scaling the layer also keeps an amax history for each operand,
    in `input_meta`, `kernel_meta` and `grad_meta`. Take gradients with `fp8.grad` or
    `fp8.value_and_grad`, which update those histories.

    Assigning to `layer.recipe` changes the recipe and empties the histories. After `eval()`, each
    row of an input has scales of its own, so no row affects another row's output.

    Args:
        in_features: The size of the input's last axis.
        out_features: The size of the output's last axis.
        recipe: A recipe's name, a recipe object, or `None` for the plain layer.
        **kwargs: The other arguments of `nnx.Linear`, such as `use_bias`, `dtype` and the required
            `rngs`. With a recipe, `precision` is ignored, since the recipe chooses the
            accumulation, and `dot_general` is refused.

    Examples:
        >>> layer = fp8.Fp8Linear(16, 32, recipe="delayed", rngs=nnx.Rngs(0))
        >>> x = jnp.full((4, 16), 3.0)
        >>> layer(x).shape
        (4, 32)
        >>> grads = fp8.grad(lambda layer: layer(x).sum())(layer)
        >>> float(layer.input_meta.amax_history.max())  # The gradient recorded the input's amax.
        3.0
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
        """Computes `inputs @ kernel + bias`.

        Args:
            inputs: An array of shape `(..., in_features)`.
            out_sharding: The output's sharding on an explicit mesh, as for `nnx.Linear`.

        Returns:
            An array of shape `(..., out_features)`.
        """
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
    """Marks a kernel as several matrices side by side, such as a query's, a key's and a value's.

    Its columns are a run of each of `widths` in turn, and that pattern may repeat. Muon
    orthogonalizes each matrix by itself, and an adapter can be limited to some of them.

    Args:
        kernel: A kernel of shape `(..., in, out)`. Mark it before the optimizer is built.
        *widths: The number of columns of each part.

    Examples:
        >>> from nnx_fp8.layers.linear import fused_widths, mark_fused
        >>> qkv = fp8.Fp8Linear(8, 16, rngs=nnx.Rngs(0))
        >>> mark_fused(qkv.kernel, 8, 4, 4)
        >>> fused_widths(qkv.kernel)
        (8, 4, 4)
    """
    if not widths or min(widths) < 1 or kernel.shape[-1] % sum(widths):
        raise UserError(f"Runs of {widths} columns do not fill a kernel of shape {kernel.shape}.")
    kernel.set_metadata(fused_widths=widths)


def fused_widths(kernel: nnx.Variable) -> tuple[int, ...]:
    """Returns the widths that `mark_fused` noted, or else the kernel's whole width as a 1-tuple."""
    return kernel.get_metadata("fused_widths", kernel.shape[-1:])
