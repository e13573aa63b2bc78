"""The Variable types of weights that do not train: `Frozen`, and `Compressed` for FP8 storage.

`add_lora` and `compress` give Params these types. This module also tracks which arrays were read
from a compressed kernel, so that a `Site` can multiply by the stored values.
"""

import functools
import weakref
from typing import Any

import jax
from flax import nnx

from nnx_fp8.numerics.stored import StoredKernel


class Frozen(nnx.Variable):
    """A weight that does not train. It is no `Param`, so it has no gradient or optimizer state."""


class Compressed(Frozen):
    """A frozen kernel that is stored in FP8. `kernel[...]` gives its real values, for any code.

    An FP8 layer recognizes the array that such a read returned, and multiplies by the stored values
    instead. Under jit the real ones are then never computed.
    """

    def __getitem__(self, index: Any) -> jax.Array:
        stored = self.get_raw_value()
        with jax.disable_jit(False):  # `interception` recognizes the read by its jit.
            values = read_stored_kernel(stored)
        note_source(values, stored)
        return values if index is ... else values[index]

    def __jax_array__(self) -> jax.Array:
        return self[...]

    value = property(__jax_array__)  # type: ignore[assignment]


WEIGHTS = (nnx.Param, Frozen)
"""The types of a model's weights, whether they train or not."""

# Maps the id of an array that was read from a compressed kernel to weak references to that array
# and to the stored kernel. Flax hands a hook only the array, and a tracer takes no attribute.
_sources: dict[int, tuple[weakref.ref, weakref.ref]] = {}


READ = "read_stored_kernel"
"""The name of the jitted function below, by which `interception` recognizes a call of it."""


@jax.jit
def read_stored_kernel(stored: StoredKernel) -> jax.Array:
    """Returns a compressed kernel's real values, in the dtype that it had before compression."""
    return stored.astype(stored.dtype)


def note_source(values: jax.Array, stored: StoredKernel | None) -> None:
    """Remembers that `values` were read from `stored`, so that `source_of` can find it.

    The note lasts as long as `values` do. An array of another shape, such as a slice, gets none.
    """
    if stored is not None and values.shape == stored.shape:
        forget = functools.partial(_sources.pop, id(values))
        _sources[id(values)] = weakref.ref(values, forget), weakref.ref(stored)


def source_of(values: jax.Array) -> StoredKernel | None:
    """Returns the compressed kernel that `values` were read from, or None for any other array."""
    return _sources[id(values)][1]() if id(values) in _sources else None


def retype(variable: nnx.Variable, cls: type) -> None:
    """Changes a Variable's type in place, so that ties and sharding metadata stay."""
    object.__setattr__(variable, "__class__", cls)
