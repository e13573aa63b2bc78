"""Weights that do not train: as they were, or stored in FP8."""

import functools
import weakref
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
        with jax.disable_jit(False):  # See `READ`.
            values = read_stored_kernel(stored)
        note_source(values, stored)
        return values if index is ... else values[index]

    def __jax_array__(self) -> jax.Array:
        return self[...]

    value = property(__jax_array__)  # type: ignore[assignment]


WEIGHTS = (nnx.Param, Frozen)
"""The types of a model's weights, whether they train or not."""

# Flax hands a hook only the array that its layer read, and a tracer takes no attribute. So this
# gives, by the id of such an array, weak references to it and to the kernel that it was read from.
_sources: dict[int, tuple[weakref.ref, weakref.ref]] = {}


READ = "read_stored_kernel"
"""The name of the jit below, by which `interception` knows a read of a compressed kernel."""


@jax.jit
def read_stored_kernel(stored: StoredKernel) -> jax.Array:
    return stored.astype(stored.dtype)


def note_source(values: jax.Array, stored: StoredKernel | None) -> None:
    """Notes, for as long as `values` live, that they stand for the whole of this kernel."""
    if stored is not None and values.shape == stored.shape:
        forget = functools.partial(_sources.pop, id(values))
        _sources[id(values)] = weakref.ref(values, forget), weakref.ref(stored)


def source_of(values: jax.Array) -> StoredKernel | None:
    """The stored kernel that `values` were read from, if any."""
    return _sources[id(values)][1]() if id(values) in _sources else None


def retype(variable: nnx.Variable, cls: type) -> None:
    """Changes a Variable's type in place, so that ties and sharding metadata stay."""
    object.__setattr__(variable, "__class__", cls)
