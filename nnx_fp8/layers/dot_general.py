"""`Fp8DotGeneral`."""

import weakref
from typing import Any

import jax
from jax import lax
from jax.typing import DTypeLike

from nnx_fp8.layers.site import Site, common_dtype
from nnx_fp8.recipes import Product, RecipeLike, resolve

# The modules that have been called in a trace, which `jnp.einsum` may have cached.
_traced: "weakref.WeakSet[Fp8DotGeneral]" = weakref.WeakSet()


class Fp8DotGeneral(Site):
    """A module that is called like `lax.dot_general`, for any `dot_general=` hook.

    `lhs` is scaled as an input and `rhs` as a kernel. Give each call site a module of its own,
    or they share their histories. The recipe chooses the accumulation, not `precision`. Either side
    may be an activation, so after `eval()` both have a scale for each vector that is summed over.

    >>> dot = Fp8DotGeneral("current")
    >>> jnp.einsum("ab,bc->ac", jnp.ones((2, 3)), jnp.ones((3, 4)), _dot_general=dot).shape
    (2, 4)
    """

    def __init__(self, recipe: RecipeLike = "delayed"):
        self._init_site(recipe)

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
        dtype = self._compute_dtype(lhs, rhs)
        if isinstance(lhs, jax.core.Tracer):
            _traced.add(self)
        if self.recipe is None:
            y = lax.dot_general(
                lhs.astype(dtype),
                rhs.astype(dtype),
                dimension_numbers,
                precision,
                preferred_element_type,
                out_sharding=out_sharding,
            )
        else:
            y = self._dot(lhs, rhs, dimension_numbers, dtype, preferred_element_type, out_sharding)
        return self._adapted(y, lhs, dimension_numbers)

    def _compute_dtype(self, lhs: jax.Array, rhs: jax.Array) -> DTypeLike:
        return common_dtype(lhs, rhs)

    def _evaluated(self, forward: Product) -> Product:
        lhs, rhs, fast = super()._evaluated(forward)
        assert lhs is not None and rhs is not None
        return Product(lhs, rhs if lhs.per_tensor else rhs.by_row(), fast)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "deterministic" and value != vars(self).get(name, value):
            self._drop_cached_traces()
        super().__setattr__(name, value)

    def set_recipe(self, recipe: RecipeLike, stack: tuple[int, ...] | None = None) -> None:
        changes = "recipe" in vars(self) and resolve(recipe) != self.recipe
        super().set_recipe(recipe, stack)
        if changes:
            self._drop_cached_traces()

    def set_frozen(self, frozen: bool) -> None:
        if frozen or self.frozen:
            self._drop_cached_traces()
        super().set_frozen(frozen)

    def _drop_cached_traces(self) -> None:
        """`jnp.einsum` caches a trace of this module, with its recipe, mode and scales inside."""
        if self in _traced:
            _traced.discard(self)
            jax.clear_caches()
