"""A step bound to a model, which reuses the memory of the model's arrays from call to call."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from nnx_fp8.errors import UserError
from nnx_fp8.sharding import copy_to, place
from nnx_fp8.training.config import TrainConfig
from nnx_fp8.training.programs import Programs
from nnx_fp8.training.slots import Slots
from nnx_fp8.training.step import Arrays, LossFn, Metrics


class Stepper:
    """Runs steps on a model's arrays in place.

    Each step destroys the arrays of the one before, so the model and the optimizer are only
    valid between `release()` and the next step.
    """

    def __init__(
        self,
        model: nnx.Module,
        optimizer: nnx.Optimizer,
        loss_fn: LossFn,
        config: TrainConfig,
        mesh: Mesh | None,
        microbatch_weight: Callable[[Any], Any] | None = None,
    ) -> None:
        # This copies: the user may hold these arrays too, and two Variables may hold the same one.
        place((model, optimizer), mesh)
        self._slots = Slots((model, optimizer))
        self._arrays = self._slots.read()
        self._shardings = [array.sharding for array in self._arrays]
        self._released = True
        self._programs = Programs.build(model, optimizer, loss_fn, config, mesh, microbatch_weight)
        self._in_turn = self._no_miss()

    @property
    def can_miss(self) -> bool:
        """Whether a step that is not finite has changed nothing, and must be given to `redo`."""
        return self._programs.redo is not None

    def compile(self, batch: Any, limits: Any = None) -> None:
        """Compiles the step without running it, so that an interrupt meanwhile harms nothing."""
        self._programs.lower(self._arrays, batch, limits).compile()

    def __call__(self, batch: Any, limits: Any = None) -> Metrics:
        """Starts a step, and returns its metrics without waiting for them."""
        self._arrays, metrics = self._programs.usual(self._arrays, batch, limits, self._in_turn)
        self._in_turn = metrics["finite"] if self.can_miss else None
        self._released = False
        return metrics

    def redo(self, batch: Any, limits: Any = None) -> Metrics:
        """Takes a missed step in the safe way. Steps that were started after it did nothing."""
        assert self._programs.redo is not None
        self._arrays, metrics = self._programs.redo(self._arrays, batch, limits)
        self._in_turn, self._released = self._no_miss(), False
        return metrics

    def _no_miss(self) -> jax.Array | None:
        return jax.device_put(np.True_, self._programs.replicated) if self.can_miss else None

    def wait(self) -> None:
        jax.block_until_ready(self._arrays)

    def release(self) -> None:
        """Puts the arrays into the model and the optimizer, to be read until the next step."""
        if not self._released:
            self._slots.write(self._arrays)
            self._released = True

    @contextlib.contextmanager
    def lend(self) -> Iterator[None]:
        """After `release()`, lets the user's code keep or replace any of the arrays.

        The next step gets a copy of each such array, and destroys only the others.
        """
        older = {id(array): array for array in jax.live_arrays()}
        references = _reference_counts(self._arrays)
        yield
        # An array is kept if it has gained a reference, or if a new array shares its memory.
        counts = zip(references, _reference_counts(self._arrays), strict=True)
        kept = [before != after for before, after in counts]
        shared = _addresses([array for array in jax.live_arrays() if id(array) not in older])

        current = self._slots.read()
        if len(current) != len(self._arrays):
            raise UserError("A callback may change the model's values, but not add or remove any.")
        for i, array in enumerate(current):
            # A random key only wraps its array, so a reference to that is not counted.
            is_key = jax.dtypes.issubdtype(self._arrays[i].dtype, jax.dtypes.prng_key)
            replaced = array is not self._arrays[i]
            if replaced or is_key or kept[i] or (shared and shared & _addresses([array])):
                self._arrays[i] = copy_to(array, self._shardings[i])
                self._released = False


def _reference_counts(arrays: Arrays) -> list[int]:
    return [sys.getrefcount(array) for array in arrays]


def _addresses(arrays: Arrays) -> set[int]:
    """Where the shards of these arrays lie in their devices' memory."""
    shards = (shard for array in arrays for shard in array.addressable_shards)
    return {shard.data.unsafe_buffer_pointer() for shard in shards}
