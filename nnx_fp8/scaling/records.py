"""Decides when a tensor is scaled by its record, the largest amax in its history, and when not.

A layer wraps each history in a `Record`, with the rule of the gradient around it. The back ends ask
the `Record` which amax to scale by, and `ops/matmul.py` asks it which amax to report.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from nnx_fp8.numerics.formats import nan_unless
from nnx_fp8.scaling import max_dtype
from nnx_fp8.scaling.max_dtype import Rule

# How many times larger than a tensor's amax a record may be, and still fit. Up to this, it costs
# next to no accuracy. Beyond it, small values begin to lose bits, and then to become zero.
MAX_SHRINKAGE = 16
# How far a tensor may outgrow its record before a one-pass step has to be taken again.
HEADROOM = 2


def fits(amax: jax.Array, record: jax.Array, margin: int, headroom: int = 1) -> jax.Array:
    """Whether scaling by `record` neither clips a tensor with this amax nor wastes much range.

    The amax may be from `record / MAX_SHRINKAGE` up to `record * headroom * 2**margin`.
    """
    return (amax <= record * headroom * 2**margin) & (amax * MAX_SHRINKAGE >= record)


def missed(observed: Sequence[jax.Array]) -> jax.Array:
    """Whether any cast of a one-pass gradient missed its record, from the amaxes that it observed.

    Such a cast reports an infinity, which survives every merge by max. See `Record.reported`.
    """
    return ~jnp.isfinite(jnp.concatenate([amaxes[..., 0].ravel() for amaxes in observed])).all()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Record:
    """An amax history, and the rule that says when a cast scales by its largest entry, the record.

    - "safe": where the record fits the tensor. Elsewhere the tensor's own amax takes its place.
    - "classic": always, so the cast need not wait for the amax. Larger values are clipped.
    - "fixed": whenever there is a record, so that no row depends on the others. This clips too.
    - "checked": always, with headroom. A tensor that does not fit is reported, so that the gradient
      can be taken again by the safe rule.

    The first is the default. The others serve `assume_warm`, `fp8.freeze` and `one_pass`.
    """

    history: jax.Array
    rule: Rule = dataclasses.field(metadata={"static": True})
    borrowed: jax.Array | None = None
    """Another layer's history of the same tensor, to scale by. The amax still goes to `history`."""

    def detached(self) -> "Record":
        """Returns a record of the history to scale by, in plain float32 and without a gradient."""
        history = self.history if self.borrowed is None else self.borrowed
        return Record(lax.stop_gradient(max_dtype.unwrap(history)), self.rule)

    @property
    def one_pass(self) -> bool:
        """Whether the scale is known before the tensor is, so that one pass can cast it."""
        return self.rule in ("classic", "checked")

    def marked(self, x: jax.Array) -> jax.Array:
        """Returns `x`, in which under the fixed rule each infinity has become NaN.

        The cast would clip an infinity, and a fixed scale serves every row, so cannot become NaN
        to report it. A NaN survives the clipping, and spoils only its own row.
        """
        return nan_unless(jnp.isfinite(x), x) if self.rule == "fixed" else x

    def amax_to_scale_by(self, amax: jax.Array, margin: int) -> jax.Array:
        """Returns the record or the tensor's own `amax`, whichever the rule says to scale by.

        Under a one-pass rule only the shape of `amax` is read, so the cast does not wait for it.
        """
        record = self._largest(amax)
        if self.one_pass:
            return record
        usable = fits(amax, record, margin) if self.rule == "safe" else record > 0
        return jnp.where(usable, record, amax)

    def checked(self, scale: jax.Array, amax: jax.Array) -> jax.Array:
        """Returns `scale`, or NaN where a one-pass cast would hide an error by clipping.

        That is a tensor whose `amax` is not finite, or under the classic rule an empty history.
        """
        if self.rule in ("safe", "fixed"):
            return scale
        valid = jnp.isfinite(amax)
        if self.rule == "classic":
            valid &= (self._largest(amax) > 0) | (amax == 0)
        return nan_unless(valid, scale)

    def reported(self, amax: jax.Array, margin: int) -> jax.Array:
        """Returns the amax to send to the history: `amax`, or infinity if a checked cast missed."""
        if self.rule != "checked":
            return amax
        # The headroom extends the safe rule's range upwards, and takes nothing off its bottom.
        fitted = fits(amax, self._largest(amax) / HEADROOM, margin, HEADROOM) | (amax == 0)
        return jnp.where(fitted | jnp.isnan(amax), amax, jnp.inf)

    def _largest(self, amax: jax.Array) -> jax.Array:
        """Returns the history's maximum in the shape of `amax`, doubled by the checked rule."""
        entries = self.history
        # An elementwise maximum of halves fuses into its users, where a reduction takes a launch.
        while entries.shape[-1] % 2 == 0:
            entries = jnp.maximum(*jnp.split(entries, 2, axis=-1))
        record = entries.max(-1).reshape(amax.shape)
        return record * HEADROOM if self.rule == "checked" else record
