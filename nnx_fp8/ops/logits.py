"""An einsum with a float32 result, for products that go into a softmax.

Plain attention uses it for its scores, and the zoo's models for their logits. It is not FP8.
"""

import functools

import jax
import jax.numpy as jnp


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def logits_einsum(equation: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """Computes `jnp.einsum(equation, a, b)` with a float32 result, whatever the operands' dtype.

    Rounding a logit near 100 to bfloat16 would cost up to 0.25. The gradients are still products in
    the operands' dtype, where JAX's own would run in float32.
    """
    return jnp.einsum(equation, a, b, preferred_element_type=jnp.float32)


@logits_einsum.defjvp
def _logits_einsum_jvp(equation: str, operands: tuple, tangents: tuple) -> tuple:
    """Computes the tangent in the operands' dtype, and only then widens it to float32."""
    (a, b), (da, db) = operands, tangents
    tangent = jnp.einsum(equation, da, b) + jnp.einsum(equation, a, db)
    return logits_einsum(equation, a, b), tangent.astype(jnp.float32)
