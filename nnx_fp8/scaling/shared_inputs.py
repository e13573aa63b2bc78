"""One cast for an input that several layers read in turn, as a query, a key and a value layer do.

Each has a history of its own, so the compiler cannot know that their scales are equal. If they all
scale by the first layer's record, their casts are the same computation, and it keeps only one.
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


def shared(x: jax.Array, record: Record, cast: Cast | None) -> Record:
    """`record`, which scales by the previous layer's history if that layer read the same `x`."""
    # These two rules check that a record fits, so it does not matter whose record it is.
    if record.rule not in ("safe", "checked") or not isinstance(x, jax.Array):
        return record
    key = get_opaque_trace_state(), record.rule, cast, jax.typeof(record.history)
    if getattr(_latest, "key", None) == key and _latest.input() is x:
        return dataclasses.replace(record, borrowed=_latest.history())
    _latest.key, _latest.input, _latest.history = key, weakref.ref(x), weakref.ref(record.history)
    return record
