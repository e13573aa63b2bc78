"""`Fp8DotGeneral`."""

import weakref
from typing import Any

import jax
from jax.typing import DTypeLike

from nnx_fp8.layers.hooks import DotHook
from nnx_fp8.layers.site import common_dtype
from nnx_fp8.recipes import Product

# `jnp.einsum` caches its trace by the identity of its `_dot_general`, with that module's recipe,
# mode and scales inside. JAX cannot drop one entry, so a change to one of these drops them all.
_traced: "weakref.WeakSet[Fp8DotGeneral]" = weakref.WeakSet()


class Fp8DotGeneral(DotHook):
    """A module that is called like `lax.dot_general`, for any `dot_general=` hook.

    `lhs` is scaled as an input and `rhs` as a kernel. Give each call site a module of its own,
    or they share their histories. The recipe chooses the accumulation, not `precision`. Either side
    may be an activation, so after `eval()` both have a scale for each vector that is summed over.

    >>> dot = Fp8DotGeneral("current")
    >>> jnp.einsum("ab,bc->ac", jnp.ones((2, 3)), jnp.ones((3, 4)), _dot_general=dot).shape
    (2, 4)
    """

    def __call__(self, lhs: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        if isinstance(lhs, jax.core.Tracer):
            _traced.add(self)
        return super().__call__(lhs, *args, **kwargs)

    def _compute_dtype(self, lhs: jax.Array, rhs: jax.Array) -> DTypeLike:
        return common_dtype(lhs, rhs)

    def _evaluated(self, forward: Product) -> Product:
        lhs, rhs, fast = super()._evaluated(forward)
        assert lhs is not None and rhs is not None
        return Product(lhs, rhs if lhs.per_tensor else rhs.by_row(), fast)

    def __setattr__(self, name: str, value: Any) -> None:
        # `fixed_scales` is set for a new recipe too, and again for new scales.
        new_mode = name == "deterministic" and value != vars(self).get(name)
        if (new_mode or name == "fixed_scales") and self in _traced:
            _traced.discard(self)
            jax.clear_caches()
        super().__setattr__(name, value)
