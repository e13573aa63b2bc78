"""`Fp8Einsum`."""

from typing import Any

import jax.numpy as jnp
from flax import nnx

from nnx_fp8.layers import kinds
from nnx_fp8.recipes import Recipe, RecipeLike


class Fp8Einsum(nnx.Einsum):
    """`nnx.Einsum` in FP8, with its arguments and parameters. The metas are in `.einsum_op`.

    >>> layer = Fp8Einsum("btd,dhk->bthk", (8, 2, 4), rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((3, 5, 8))).shape
    (3, 5, 2, 4)
    """

    kernel_grad = "full"
    """As in `Fp8Linear`. A stock layer's hook asks for a narrow one."""

    def __init__(self, *args: Any, recipe: RecipeLike = "delayed", **kwargs: Any):
        super().__init__(*args, einsum_op=jnp.einsum, **kwargs)
        self.recipe = recipe

    @property
    def recipe(self) -> Recipe | None:
        return getattr(self.einsum_op, "recipe", None)

    @recipe.setter
    def recipe(self, recipe: RecipeLike) -> None:
        kinds.Einsum(self).set_recipe(recipe)
