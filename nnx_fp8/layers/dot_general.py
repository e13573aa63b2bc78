"""`Fp8DotGeneral`."""

import weakref
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from nnx_fp8.layers.base import Fp8Layer
from nnx_fp8.recipes import RecipeLike

# jnp.einsum caches a trace by its module's identity, with the recipe and frozen scales baked in.
# A module that has been hashed may be such a key, so changing it has to drop the traces.
_cache_keys: "weakref.WeakValueDictionary[int, Fp8DotGeneral]" = weakref.WeakValueDictionary()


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
        _cache_keys[id(self)] = self
        return id(self)

    def _set_frozen(self, frozen: bool) -> None:
        super()._set_frozen(frozen)
        if _cache_keys.pop(id(self), None) is not None:
            jax.clear_caches()
