"""Weights that do not train: as they were, or stored in FP8."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx

from nnx_fp8.numerics.stored import StoredKernel


class Frozen(nnx.Variable):
    """A weight that does not train. It is no `Param`, so it gets no gradient and no moments."""


class Compressed(Frozen):
    """A kernel that is stored in FP8. `kernel[...]` gives its real values, so any code can use it.

    An FP8 layer recognizes the array that it was given, and multiplies by the stored values. Under
    jit the real ones are then never computed.
    """

    def __getitem__(self, index: Any) -> jax.Array:
        stored = self.get_raw_value()
        values = _pinned.get(id(stored))
        if values is None:
            values = _dequantize(stored)
            _sources[id(values)] = weakref.ref(stored)
            weakref.finalize(values, _sources.pop, id(values), None)
        return values if index is ... else values[index]

    def __jax_array__(self) -> jax.Array:
        return self[...]

    value = property(__jax_array__)  # type: ignore[assignment]

    @contextlib.contextmanager
    def pinned(self) -> Iterator[None]:
        """In this context every read gives one and the same array, so that it can be followed."""
        key = id(self.get_raw_value())
        outermost, _pinned[key] = key not in _pinned, self[...]
        try:
            yield
        finally:
            if outermost:
                del _pinned[key]


# By the id of an array that is alive: the kernel that it was read from.
_sources: dict[int, "weakref.ref[StoredKernel]"] = {}
# By the id of a stored kernel: the array that its reads give for now.
_pinned: dict[int, jax.Array] = {}

WEIGHTS = (nnx.Param, Frozen)
"""The types of a model's weights, whether they train or not."""


@jax.jit
def _dequantize(stored: StoredKernel) -> jax.Array:
    return stored.astype(stored.dtype)


def source_of(values: jax.Array) -> StoredKernel | None:
    """The stored kernel that `values` were just read from, if any."""
    reference = _sources.get(id(values))
    return reference() if reference else None


def retype(variable: nnx.Variable, cls: type) -> None:
    """Changes a Variable's type in place, so that ties and sharding metadata stay."""
    object.__setattr__(variable, "__class__", cls)
