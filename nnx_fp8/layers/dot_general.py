"""`Fp8DotGeneral`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnx_fp8.layers.base import Fp8Layer
from nnx_fp8.recipes import RecipeLike


class Fp8DotGeneral(Fp8Layer):
    """A module that is called like `lax.dot_general`, for any `dot_general=` hook.

    `lhs` is scaled as an input and `rhs` as a kernel. Give each call site a module of its own,
    or they share their histories. The recipe chooses the accumulation, not `precision`.

    >>> dot = Fp8DotGeneral("current")
    >>> jnp.einsum("ab,bc->ac", jnp.ones((2, 3)), jnp.ones((3, 4)), _dot_general=dot).shape
    (2, 4)
    """

    def __init__(self, recipe: RecipeLike = "delayed"):
        self._init_scaling(recipe)

    def __call__(
        self,
        lhs: jax.Array,
        rhs: jax.Array,
        dimension_numbers: lax.DotDimensionNumbers,
        precision: lax.PrecisionLike = None,
        preferred_element_type: Any = None,
        *,
        out_sharding: Any = None,
    ) -> jax.Array:
        if self.recipe is None:
            return lax.dot_general(
                lhs,
                rhs,
                dimension_numbers,
                precision,
                preferred_element_type,
                out_sharding=out_sharding,
            )
        dtype = preferred_element_type or jnp.result_type(lhs, rhs)
        return self._dot(lhs, rhs, dimension_numbers, dtype, out_sharding)

    def __hash__(self) -> int:
        # jnp.einsum caches its trace by this hash, with frozen scales baked in. By identity
        # alone, it would go on using old scales after freeze, reset or convert.
        values = [meta.get_value() for meta in self._metas().values() if self.frozen]
        scales = [np.asarray(v).tobytes() for v in values if not isinstance(v, jax.core.Tracer)]
        return hash((id(self), self.recipe, self.deterministic, *scales))
