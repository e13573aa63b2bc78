"""Which keys each query sees. They are always one run of consecutive keys."""

import dataclasses

import jax
import jax.numpy as jnp

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Window:
    """A token sees only `size` tokens, itself included."""

    size: int = dataclasses.field(metadata=_STATIC)
    share: float = dataclasses.field(default=1.0, metadata=_STATIC)
    """Below 1 in a loop over layers of which only this share have the window."""
    applies: bool | jax.Array = True
    """In such a loop, whether this layer is one of them."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mask:
    """The keys that each query sees. A `batch` of 1 stands for all rows."""

    causal: bool = dataclasses.field(default=True, metadata=_STATIC)
    """If False, every query sees every key, and the other fields do not count."""
    reach: jax.Array | None = None
    """For packed rows, `[batch, queries]`: how many tokens of its own document each query sees,
    counting back from itself."""
    window: Window | None = None
    start: int | jax.Array | None = None
    """With a cache, the place of the first query among the keys: a number, or `[batch]`."""

    def bounds(self, queries: int, keys: int) -> tuple[jax.Array, jax.Array]:
        """The first and the last key that each query sees, each `[batch, queries]`."""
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
    """Whether each query sees each of the keys with these indices: `[batch, queries, keys]`."""
    return (keys[None, None] >= first[..., None]) & (keys[None, None] <= last[..., None])
