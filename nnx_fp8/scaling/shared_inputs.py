"""One cast for an input that several layers read, as a query, a key and a value layer do.

Each has a history of its own, so the compiler cannot know that their scales are equal. If they all
scale by the first layer's record, their casts are the same computation, and it keeps only one.

Stock layers have no argument to say that they share an input, and the parent is the user's code.
So this file remembers the thread's inputs, until the next gradient begins.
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
    """The first cast of an input in one way. Weak references let no tracer outlive its trace."""

    input: Callable[[], Any]
    way: tuple
    history: Callable[[], Any]


class _Memory(threading.local):
    def __init__(self) -> None:
        self.readings: dict[int, list[_Reading]] = {}  # by the input's id
        self.latest_copy: tuple[weakref.ref, weakref.ref] | None = None  # and its original


_memory = _Memory()


def forget() -> None:
    """Call this before each gradient, so that none borrows a history from the one before."""
    _memory.readings.clear()


def note_copy(copy: Any, original: Any) -> None:
    """Says that a layer is about to cast `copy`, its own promoted or rearranged `original`."""
    are_arrays = isinstance(copy, jax.Array) and isinstance(original, jax.Array)
    if are_arrays and copy is not original and copy.size == original.size:
        _memory.latest_copy = weakref.ref(copy), weakref.ref(_original_of(original))


def shared(x: jax.Array, record: Record, cast: Cast | None) -> Record:
    """`record`, which scales by an earlier layer's history if that layer read the same `x`."""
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
    copy, original = (ref() for ref in _memory.latest_copy) if _memory.latest_copy else (None, None)
    return original if copy is x and original is not None else x
