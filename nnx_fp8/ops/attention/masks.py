"""Describes which keys each query sees: causal masks, windows, packed rows and caches.

A query always sees one run of consecutive keys, so a mask comes down to the first and the last.
Models build a `Mask`, and all three implementations of attention read it.
"""

import dataclasses

import jax
import jax.numpy as jnp

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Window:
    """A sliding window: each token sees only the last `size` tokens, itself included."""

    size: int = dataclasses.field(metadata=_STATIC)
    share: float = dataclasses.field(default=1.0, metadata=_STATIC)
    """In a scan over layers of which only some have the window, their share. Otherwise 1."""
    applies: bool | jax.Array = True
    """In such a scan, whether the current layer has the window."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mask:
    """Says which keys each query sees, with no full matrix. A `batch` of 1 stands for all rows."""

    causal: bool = dataclasses.field(default=True, metadata=_STATIC)
    """If False, every query sees every key, and the other fields do not count."""
    reach: jax.Array | None = None
    """For packed rows, `(batch, queries)`: how many tokens of its own document each query sees,
    counting back from itself."""
    window: Window | None = None
    start: int | jax.Array | None = None
    """With a cache, the place of the first query among the keys: a number, or `(batch,)`."""

    def bounds(self, queries: int, keys: int) -> tuple[jax.Array, jax.Array]:
        """Returns the first and the last key that each query sees, each `(batch, queries)`."""
        if not self.causal:
            return jnp.zeros((1, queries), jnp.int32), jnp.full((1, queries), keys - 1, jnp.int32)
        start = 0 if self.start is None else self.start
        last = (jnp.reshape(start, (-1, 1)) + jnp.arange(queries)[None]).astype(jnp.int32)
        reach = last + 1 if self.reach is None else self.reach.astype(jnp.int32)
        if self.window is not None:
            reach = jnp.where(self.window.applies, jnp.minimum(reach, self.window.size), reach)
        first, last = jnp.broadcast_arrays(jnp.maximum(last + 1 - reach, 0), last)
        return first, last


def visible(first: jax.Array, last: jax.Array, keys: jax.Array) -> jax.Array:
    """Returns whether each query sees each of the indices in `keys`, `(batch, queries, keys)`."""
    return (keys[None, None] >= first[..., None]) & (keys[None, None] <= last[..., None])
