"""`Fp8Einsum`, the FP8 replacement for `nnx.Einsum`.

It is an `nnx.Einsum` that converts itself when built: `kinds.Einsum` installs the same hook that
`convert` would.
"""

from typing import Any

import jax.numpy as jnp
from flax import nnx

from nnx_fp8.layers import kinds
from nnx_fp8.recipes import Recipe, RecipeLike


class Fp8Einsum(nnx.Einsum):
    """An `nnx.Einsum` that multiplies its input by its kernel in FP8, forward and backward.

    It has the parameters of `nnx.Einsum`. With delayed scaling its amax histories are in its hook,
    as in `layer.einsum_op.input_meta`.

    Args:
        *args: The positional arguments of `nnx.Einsum`: `einsum_str`, with the input first and the
            kernel second, `kernel_shape`, and optionally `bias_shape`.
        recipe: A recipe's name, a recipe object, or `None` for no FP8.
        **kwargs: The other arguments of `nnx.Einsum`, such as `dtype` and the required `rngs`, but
            not `einsum_op`. With a recipe, `precision` is ignored.

    Examples:
        >>> layer = fp8.Fp8Einsum("btd,dhk->bthk", (8, 2, 4), rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((3, 5, 8))).shape
        (3, 5, 2, 4)
        >>> layer.recipe.name
        'delayed'
    """

    kernel_grad = "full"
    """The kernel's gradient keeps the kernel's precision, as in `Fp8Linear`. A converted
    `nnx.Einsum` rounds it to the compute dtype."""

    def __init__(self, *args: Any, recipe: RecipeLike = "delayed", **kwargs: Any):
        super().__init__(*args, einsum_op=jnp.einsum, **kwargs)
        self.recipe = recipe

    @property
    def recipe(self) -> Recipe | None:
        """The layer's recipe, or `None`. Assigning a new one empties the histories."""
        return getattr(self.einsum_op, "recipe", None)

    @recipe.setter
    def recipe(self, recipe: RecipeLike) -> None:
        kinds.Einsum(self).set_recipe(recipe)
