"""When a tensor is scaled by its record, the largest amax in its history, and when not."""

import jax

# A record this many times too large costs next to no accuracy. Beyond that, small values begin
# to lose bits, and then to become zero.
MAX_SHRINKAGE = 16


def fits(amax: jax.Array, record: jax.Array, margin: int) -> jax.Array:
    """Whether scaling by `record` neither clips the tensor nor wastes much of the format."""
    return (amax <= record * 2**margin) & (amax * MAX_SHRINKAGE >= record)
