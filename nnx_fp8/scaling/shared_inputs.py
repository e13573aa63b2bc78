"""One cast for an input that several layers read, as a query, a key and a value layer do.

Each has a history of its own, so the compiler cannot know that their scales are equal. If they all
scale by the first layer's record, their casts are the same computation, and it keeps only one.

Stock layers have no argument to say that they share an input, and the parent is the user's code.
So `layers/site.py` notes each input here, for its thread, until the next gradient begins.
"""

import dataclasses
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend.core import get_opaque_trace_state

from nnx_fp8.recipes import Cast
from nnx_fp8.scaling.records import Record


class _Reading(NamedTuple):
    """Notes that a layer cast an input in some `way` (trace, rule and cast), by this history.

    The input and the history are weak references, so that no tracer outlives its trace.
    """

    input: Callable[[], Any]
    way: tuple
    history: Callable[[], Any]


class _Memory(threading.local):
    """One thread's notes: the inputs that layers have cast, and the latest copy made of one."""

    def __init__(self) -> None:
        self.readings: dict[int, list[_Reading]] = {}  # by the input's id
        self.latest_copy: tuple[weakref.ref, weakref.ref] | None = None  # (copy, original)


_memory = _Memory()


def forget() -> None:
    """Clears the thread's notes of inputs, so that no gradient borrows an earlier one's history."""
    _memory.readings.clear()


def note_copy(copy: Any, original: Any) -> None:
    """Notes that `copy` is a layer's promoted or rearranged `original`, which it is about to cast.

    `shared` then treats the two as the same input.
    """
    are_arrays = isinstance(copy, jax.Array) and isinstance(original, jax.Array)
    if are_arrays and copy is not original and copy.size == original.size:
        _memory.latest_copy = weakref.ref(copy), weakref.ref(_original_of(original))


def shared(x: jax.Array, record: Record, cast: Cast | None) -> Record:
    """Returns `record`, set to scale by an earlier layer's history if that layer cast the same `x`.

    For the first layer to cast `x` in this way, it notes the history and returns `record` as is.
    """
    # These two rules check that a record fits, so it does not matter whose record it is.
    if record.rule not in ("safe", "checked") or not isinstance(x, jax.Array):
        return record
    way = get_opaque_trace_state(), record.rule, cast, jax.typeof(record.history), x.dtype
    x = _original_of(x)
    readings = [reading for reading in _memory.readings.get(id(x), ()) if reading.input() is x]
    for reading in readings:
        if reading.way == way:
            return dataclasses.replace(record, borrowed=reading.history())
    # Inside an eager `custom_vjp` the history is no tracer, and takes no weak reference.
    traced = isinstance(record.history, jax.core.Tracer)
    history = weakref.ref(record.history) if traced else lambda: record.history
    _memory.readings[id(x)] = [*readings, _Reading(weakref.ref(x), way, history)]
    return record


def _original_of(x: jax.Array) -> jax.Array:
    """Returns the array that `x` was last noted to be a copy of, or else `x`."""
    copy, original = (ref() for ref in _memory.latest_copy) if _memory.latest_copy else (None, None)
    return original if copy is x and original is not None else x
