"""The product whose result goes into a softmax."""

import functools

import jax
import jax.numpy as jnp


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def logits_einsum(equation: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """A product with a float32 result, since rounding a logit near 100 to bf16 costs up to 0.25.

    Its gradients are products in the operands' dtype. JAX's own would run in float32.
    """
    return jnp.einsum(equation, a, b, preferred_element_type=jnp.float32)


@logits_einsum.defjvp
def _logits_einsum_jvp(equation: str, operands: tuple, tangents: tuple) -> tuple:
    (a, b), (da, db) = operands, tangents
    tangent = jnp.einsum(equation, da, b) + jnp.einsum(equation, a, db)
    return logits_einsum(equation, a, b), tangent.astype(jnp.float32)
