"""Flattens a model's state into named arrays, as checkpoints store them, and rebuilds its values.

`saving.py` and `restoring.py` see a model only as such entries. The special cases are all here:
random keys, Python numbers, 64-bit values, and amax histories of another length.
"""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnx_fp8.errors import UserError
from nnx_fp8.optim.arrays import STARTS_AT_ZERO
from nnx_fp8.scaling.meta import Fp8Meta

# The keys that lead from a model to one of its arrays, each as text.
Keys = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Entry:
    """One leaf of a model's state: its path (`keys`), its `value` and its Variable (`owner`).

    The value is an array, a Python number, or in an abstract model a shape and a dtype.
    """

    keys: Keys
    value: Any
    owner: Any

    def stored(self) -> Any:
        """Returns the value as an array to write. A random key becomes its uint32 data."""
        if _is_key(self.value):
            return jax.random.key_data(self.value)
        if isinstance(self.value, np.generic):
            return np.asarray(self.value)
        if hasattr(self.value, "shape"):
            return self.value
        # A Python number takes JAX's 32 bits only where those hold it exactly.
        wide = np.asarray(self.value)
        with np.errstate(over="ignore"):
            narrow = wide.astype(jax.dtypes.canonicalize_dtype(wide.dtype))
        return narrow if narrow.item() == self.value else wide

    @property
    def stored_type(self) -> Any:
        """An array or a struct with the shape and the dtype of `stored()`."""
        if _is_key(self.value):
            return jax.eval_shape(jax.random.key_data, self.value)
        return self.stored()

    def fits(self, saved: Any) -> bool:
        """Whether a stored array can take this one's place. A history may have another length."""
        own = self.stored_type
        axes = slice(-1 if isinstance(self.owner, Fp8Meta) else None)
        if own.shape[axes] != saved.shape[axes]:
            return False
        if self._is_number and (_is_wide(own) or _is_wide(saved)):  # A number fits any width.
            return own.dtype.kind == saved.dtype.kind
        return own.dtype == saved.dtype

    def target(self, saved: Any) -> Any:
        """Returns what to ask Orbax for: the saved shape and dtype, with this entry's sharding.

        A 64-bit array is asked for as NumPy's, since JAX would cut it down to 32 bits.
        """
        if _is_wide(saved):
            return np.empty(saved.shape, saved.dtype)
        return jax.ShapeDtypeStruct(saved.shape, saved.dtype, sharding=self._sharding)

    def restored(self, loaded: Any | None) -> Any:
        """Returns this entry's value after a restore, given the array that was read for it.

        `loaded` is None if the checkpoint has none. A history, or optimizer state that starts at
        zero, is then zeroed, and anything else keeps its value.
        """
        old = self.value
        if loaded is None and (isinstance(self.owner, Fp8Meta) or STARTS_AT_ZERO & {*self.keys}):
            # The old values belong to the weights that are being replaced.
            return jnp.zeros(old.shape, old.dtype, device=self._sharding)
        if isinstance(self.owner, Fp8Meta) and loaded is not None:
            return loaded if loaded.shape == old.shape else _resize(loaded, old.shape[-1])
        if loaded is None:
            return old
        if _is_key(old):
            return jax.random.wrap_key_data(loaded, dtype=old.dtype)
        if self._is_number:
            # As a typed array, a number would promote the bfloat16 arrays that it multiplies.
            number = loaded.item()
            return number if _is_wide(loaded) else jax.device_put(number, self._sharding)
        return loaded

    @property
    def _is_number(self) -> bool:
        """Whether this is a Python number, or the weakly typed scalar that JAX makes of one."""
        if not hasattr(self.value, "shape"):
            return True
        return self.value.shape == () and getattr(self.value, "weak_type", False)

    @property
    def _sharding(self) -> jax.sharding.Sharding:
        """The value's sharding, or the first local device if it has none on real devices."""
        sharding = getattr(self.value, "sharding", None)
        if sharding is None or isinstance(
            getattr(sharding, "mesh", None), jax.sharding.AbstractMesh
        ):
            return jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
        return sharding


def entries_of(node: Any) -> dict[str, Entry]:
    """Returns a model's or an optimizer's entries by name: their keys, joined by slashes.

    The key "enc/proj" would share its name with the attribute `enc.proj`. Where a model has both,
    the slash inside the key is written as %2F.
    """
    found: list[Entry] = []
    map_entries(found.append, node)
    uses = collections.Counter("/".join(entry.keys) for entry in found)
    named: dict[str, Entry] = {}
    for entry in found:
        name = "/".join(entry.keys)
        if uses[name] > 1:
            name = "/".join(key.replace("/", "%2F") for key in entry.keys)
        if name in named:
            raise UserError(f"Two arrays would both be stored as {name}. Rename one of them.")
        named[name] = entry
    return named


def map_entries(f: Callable[[Entry], Any], node: Any) -> nnx.State:
    """Returns a node's state, with each array that is not empty replaced by `f(entry)`."""

    def visit(path: Sequence[Any], owner: Any) -> Any:
        def apply(inner: Sequence[Any], value: Any) -> Any:
            # The first key leads into the Variable; any others, into a pytree that it holds.
            keys = tuple(jax.tree_util.keystr((key,), simple=True) for key in (*path, *inner[1:]))
            # Orbax refuses an empty array, and there is nothing in one to keep.
            return value if 0 in getattr(value, "shape", ()) else f(Entry(keys, value, owner))

        return jax.tree.map_with_path(apply, owner)

    state = nnx.state(node, graph=True)
    return jax.tree.map_with_path(visit, state, is_leaf=lambda x: isinstance(x, nnx.Variable))


def _resize(history: jax.Array, length: int) -> jax.Array:
    """Cuts a history's last axis to `length`, or pads it with zeros. The newest entries stay."""
    padding = max(length - history.shape[-1], 0)
    return jnp.pad(history[..., :length], [(0, 0)] * (history.ndim - 1) + [(0, padding)])


def _is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _is_wide(x: Any) -> bool:
    """Whether JAX, as it is configured, has no dtype as wide as this array's."""
    return jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype
