"""`Fp8DotGeneral`, an FP8 `lax.dot_general` for matmuls that no layer owns.

It is the hook that `convert` installs, `hooks.DotHook`, adapted for use by hand: either operand may
be an activation, and `jnp.einsum` may cache a trace of it.
"""

import weakref
from typing import Any

import jax
from jax.typing import DTypeLike

from nnx_fp8.layers.hooks import DotHook
from nnx_fp8.layers.site import common_dtype
from nnx_fp8.recipes import Product

# The modules that have been traced. `jnp.einsum` caches its trace by the identity of its
# `_dot_general`, with that module's recipe, mode and scales inside. JAX cannot drop one cache
# entry, so changing any of the three on such a module clears all of JAX's caches.
_traced: "weakref.WeakSet[Fp8DotGeneral]" = weakref.WeakSet()


class Fp8DotGeneral(DotHook):
    """A module that is called like `lax.dot_general`, and multiplies in FP8.

    Pass it as a Flax layer's `dot_general=` or as the `_dot_general=` of `jnp.einsum`, or call it
    directly. Keep it as an attribute of your module, and make one for each call site, or the call
    sites share their histories. It ignores `precision`: the recipe chooses the accumulation.

    `lhs` is scaled as an input and `rhs` as a kernel. `jnp.einsum` may swap its operands, and with
    them these roles, which `Fp8Einsum` never does. So after `eval()`, both sides have a scale for
    each vector that is summed over. A product that sums over tokens, as attention's with its values
    does, still has scales that span them: leave it out of FP8 in a causal model.

    Changing its recipe, mode or fixed scales after it was traced calls `jax.clear_caches()`.

    Args:
        recipe: A recipe's name, a recipe object, or `None` for no FP8. By default, "delayed".

    Examples:
        >>> dot = fp8.Fp8DotGeneral("current")
        >>> y = jnp.einsum("ab,bc->ac", jnp.ones((2, 8)), jnp.ones((8, 4)), _dot_general=dot)
        >>> y.shape, round(float(y[0, 0]), 3)
        ((2, 4), 8.0)
    """

    def __call__(self, lhs: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        """Multiplies in FP8. The arguments and the result are those of `lax.dot_general`."""
        if isinstance(lhs, jax.core.Tracer):
            _traced.add(self)
        return super().__call__(lhs, *args, **kwargs)

    def _compute_dtype(self, lhs: jax.Array, rhs: jax.Array) -> DTypeLike:
        return common_dtype(lhs, rhs)

    def _evaluated(self, forward: Product) -> Product:
        """Gives `rhs` a scale for each row too, since either operand may be the activation."""
        lhs, rhs, fast = super()._evaluated(forward)
        assert lhs is not None and rhs is not None
        return Product(lhs, rhs if lhs.per_tensor else rhs.by_row(), fast)

    def __setattr__(self, name: str, value: Any) -> None:
        # `set_recipe` and `freeze` both assign `fixed_scales`, so that name catches a new recipe
        # and new scales alike.
        new_mode = name == "deterministic" and value != vars(self).get(name)
        if (new_mode or name == "fixed_scales") and self in _traced:
            _traced.discard(self)
            jax.clear_caches()
        super().__setattr__(name, value)
