"""When a tensor is scaled by its record, the largest amax in its history, and when not."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from nnx_fp8.numerics.formats import nan_unless
from nnx_fp8.scaling import max_dtype
from nnx_fp8.scaling.max_dtype import Rule

# A record this many times too large costs next to no accuracy. Beyond that, small values begin
# to lose bits, and then to become zero.
MAX_SHRINKAGE = 16
# How far a tensor may outgrow its record before a one-pass step has to be taken again.
HEADROOM = 2


def fits(amax: jax.Array, record: jax.Array, margin: int, headroom: int = 1) -> jax.Array:
    """Whether scaling by `record` neither clips the tensor nor wastes much of the format."""
    return (amax <= record * headroom * 2**margin) & (amax * MAX_SHRINKAGE >= record)


def missed(observed: Sequence[jax.Array]) -> jax.Array:
    """Whether any cast of a one-pass gradient missed its record, from the amaxes that it observed.

    Such a cast reports an infinity, which survives every merge by max. See `Record.reported`.
    """
    return ~jnp.isfinite(jnp.concatenate([amaxes[..., 0].ravel() for amaxes in observed])).all()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Record:
    """An amax history, and the rule by which a cast uses it.

    - "safe": where the record fits the tensor. Elsewhere the tensor's own amax takes its place.
    - "classic": always, so the cast need not wait for the amax. Larger values are clipped.
    - "fixed": whenever there is a record, so that no row depends on the others. This clips too.
    - "checked": always, with headroom. A tensor that does not fit is reported, so that the gradient
      can be taken again by the safe rule.
    """

    history: jax.Array
    rule: Rule = dataclasses.field(metadata={"static": True})
    borrowed: jax.Array | None = None
    """Another layer's history of the same tensor, to scale by. The amax still goes to `history`."""

    def detached(self) -> "Record":
        """The same as plain floats, which no gradient reaches."""
        history = self.history if self.borrowed is None else self.borrowed
        return Record(lax.stop_gradient(max_dtype.unwrap(history)), self.rule)

    @property
    def one_pass(self) -> bool:
        """Whether the scale is known before the tensor is, so that one pass can cast it."""
        return self.rule in ("classic", "checked")

    def marked(self, x: jax.Array) -> jax.Array:
        """`x` for the cast. A fixed scale serves every row, so it cannot report an infinity.

        The infinity itself then becomes NaN, which clipping keeps and which spoils only its row.
        """
        return nan_unless(jnp.isfinite(x), x) if self.rule == "fixed" else x

    def amax_to_scale_by(self, amax: jax.Array, margin: int) -> jax.Array:
        """In one pass, only the shape of `amax` is read."""
        record = self._largest(amax)
        if self.one_pass:
            return record
        usable = fits(amax, record, margin) if self.rule == "safe" else record > 0
        return jnp.where(usable, record, amax)

    def checked(self, scale: jax.Array, amax: jax.Array) -> jax.Array:
        """The scale, or NaN where clipping would hide an infinity or a missing record."""
        if self.rule in ("safe", "fixed"):
            return scale
        valid = jnp.isfinite(amax)
        if self.rule == "classic":
            valid &= (self._largest(amax) > 0) | (amax == 0)
        return nan_unless(valid, scale)

    def reported(self, amax: jax.Array, margin: int) -> jax.Array:
        """What the history observes: the amax, or an infinity if a checked cast has missed."""
        if self.rule != "checked":
            return amax
        # The headroom extends the safe rule's range upwards, and takes nothing off its bottom.
        fitted = fits(amax, self._largest(amax) / HEADROOM, margin, HEADROOM) | (amax == 0)
        return jnp.where(fitted | jnp.isnan(amax), amax, jnp.inf)

    def _largest(self, amax: jax.Array) -> jax.Array:
        entries = self.history
        while entries.shape[-1] % 2 == 0:  # Halving fuses into its users. `max` is a launch.
            entries = jnp.maximum(*jnp.split(entries, 2, axis=-1))
        record = entries.max(-1).reshape(amax.shape)
        return record * HEADROOM if self.rule == "checked" else record
