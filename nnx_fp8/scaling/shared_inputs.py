"""One cast for an input that several layers read in turn, as a query, a key and a value layer do.

Each has a history of its own, so the compiler cannot know that their scales are equal. If they all
scale by the first layer's record, their casts are the same computation, and it keeps only one.

Stock layers have no argument to say that they share an input, and the parent is the user's code.
So this file remembers the thread's latest input, until the next gradient begins.
"""

import dataclasses
import threading
import weakref

import jax
from jax.extend.core import get_opaque_trace_state

from nnx_fp8.recipes import Cast
from nnx_fp8.scaling.records import Record

# The latest input and its history. The references are weak, so that no tracer outlives its trace.
_latest = threading.local()


def forget() -> None:
    """Call this before each gradient, so that none borrows a history from the one before."""
    vars(_latest).clear()


def shared(x: jax.Array, record: Record, cast: Cast | None) -> Record:
    """`record`, which scales by the previous layer's history if that layer read the same `x`."""
    # These two rules check that a record fits, so it does not matter whose record it is.
    if record.rule not in ("safe", "checked") or not isinstance(x, jax.Array):
        return record
    key = get_opaque_trace_state(), record.rule, cast, jax.typeof(record.history)
    if getattr(_latest, "key", None) == key and _latest.input() is x:
        return dataclasses.replace(record, borrowed=_latest.history())
    # Inside an eager `custom_vjp` the history is no tracer, and takes no weak reference.
    traced = isinstance(record.history, jax.core.Tracer)
    history = weakref.ref(record.history) if traced else lambda: record.history
    _latest.key, _latest.input, _latest.history = key, weakref.ref(x), history
    return record
