"""Encodes the state of a Grain iterator as JSON, and decodes it without any change of type.

JSON alone would turn tuples into lists and integer keys into strings, and an iterator given such
a state may go on with other batches. So those values are stored as {"$type": ..., "value": ...}.
`training/batches.py` uses this for a run's position in its data.
"""

import base64
from typing import Any

import numpy as np

from nnx_fp8.errors import UserError

VERSION = 2
_TYPE = "$type"


def encode(state: Any) -> Any:
    """Returns an iterator's state as JSON-able values, with a tag on each type that JSON lacks."""
    if isinstance(state, np.ndarray | np.generic):
        value = [state.dtype.str, list(state.shape), encode(state.ravel().tolist())]
        return _tagged("array" if isinstance(state, np.ndarray) else "scalar", value)
    if state is None or isinstance(state, str | int | float):
        return state
    if isinstance(state, list):
        return [encode(item) for item in state]
    if isinstance(state, dict):
        if all(isinstance(key, str) and key != _TYPE for key in state):
            return {key: encode(item) for key, item in state.items()}
        return _tagged("dict", [[encode(key), encode(item)] for key, item in state.items()])
    if isinstance(state, bytes):
        return _tagged("bytes", base64.b64encode(state).decode())
    if type(state) is tuple:
        return _tagged("tuple", encode(list(state)))
    raise UserError(
        f"The state of the dataset's iterator holds a {type(state).__name__}, which a checkpoint "
        "cannot store. Use dicts, lists, tuples, numbers, strings, bytes and NumPy arrays."
    )


def decode(stored: Any) -> Any:
    """Returns the iterator state that `encode` was given, with its original types."""
    if isinstance(stored, list):
        return [decode(item) for item in stored]
    if not isinstance(stored, dict):
        return stored
    if _TYPE not in stored:
        return {key: decode(item) for key, item in stored.items()}
    kind, value = stored[_TYPE], decode(stored["value"])
    if kind == "bytes":
        return base64.b64decode(value)
    if kind in ("array", "scalar"):
        dtype, shape, items = value
        array = np.array(items, dtype).reshape(shape)
        return array if kind == "array" else array[()]
    return dict(value) if kind == "dict" else tuple(value)


def decode_untagged(stored: Any, fresh: Any) -> Any:
    """Reads a state that was stored as plain JSON, as in checkpoints without a `data_version`.

    `fresh` is the state of a new iterator. It tells which lists were tuples, and the keys' types.
    """
    if isinstance(fresh, bytes):
        return stored["utf8"].encode()
    if isinstance(stored, dict) and isinstance(fresh, dict):
        own_keys = {str(key): key for key in fresh}
        stored = {own_keys.get(key, key): item for key, item in stored.items()}
        return {key: decode_untagged(item, fresh.get(key)) for key, item in stored.items()}
    if isinstance(stored, list) and isinstance(fresh, list | tuple):
        if len(stored) == len(fresh):
            stored = list(map(decode_untagged, stored, fresh))
        return tuple(stored) if isinstance(fresh, tuple) else stored
    return stored


def _tagged(kind: str, value: Any) -> dict[str, Any]:
    return {_TYPE: kind, "value": value}
