"""Runs the jitted step on a model's arrays, and reuses their memory from one step to the next.

The loop calls a `Stepper` in place of the `Programs` that it wraps. While steps run, the stepper
holds the arrays as a flat list, and puts them into the model only when the loop asks.
"""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnx_fp8.errors import UserError, warn_once
from nnx_fp8.sharding import copy_to
from nnx_fp8.training.programs import Programs
from nnx_fp8.training.step import Metrics

# The number of recent attempts in which misses are counted. A redone step may take up two: its own,
# and that of the step queued behind it.
_RECENT = 100
_OFTEN_REDONE = (
    "Many steps miss their amax records and are taken twice, as when the uses of a shared layer "
    "differ much in size. This run would be faster with one_pass='never', or --one-pass never."
)


class Stepper:
    """Runs training steps on a model's arrays in place.

    Each step donates the arrays of the one before, so the model and the optimizer are only valid
    between `release()` and the next step. If the user's code runs in that time, call `take_back()`.
    """

    def __init__(self, nodes: tuple, programs: Programs) -> None:
        """Takes over the arrays of `nodes`: the model, its optimizer and any further state.

        The arrays must be fresh from `place`, so that nothing else holds them.
        """
        self._nodes, self._programs = nodes, programs
        self._arrays, self._treedef = jax.tree.flatten(nnx.state(self._nodes, graph=True))
        self._layouts = [array.sharding for array in self._arrays]
        self._copy = {to: jax.jit(jnp.copy, out_shardings=to) for to in {*self._layouts}}
        self._released = True
        self._in_turn = self._no_miss()
        self._missed: collections.deque[bool] = collections.deque(maxlen=_RECENT)

    @property
    def can_miss(self) -> bool:
        """Whether steps cast in one pass, so that one with `finite=False` must go to `redo`."""
        return self._programs.redo is not None

    def compile(self, batch: Any, limits: Any = None) -> None:
        """Compiles the step without running it, so that an interrupt meanwhile harms nothing."""
        self._programs.lower(self._arrays, batch, limits).compile()

    def __call__(self, batch: Any, limits: Any = None) -> Metrics:
        """Starts a step, and returns its metrics without waiting for them."""
        self._arrays, metrics = self._programs.usual(self._arrays, batch, limits, self._in_turn)
        self._in_turn = metrics["finite"] if self.can_miss else None
        self._released = False
        self._missed.append(False)
        return metrics

    def redo(self, batch: Any, limits: Any = None) -> Metrics:
        """Takes a missed step again without one pass, and returns its metrics.

        Any step that was started after the miss has changed nothing. The host redoes a miss, a step
        late, because both ways of doing so inside the step are slow: XLA copies the whole state
        through a `cond`, and for a `while` it makes the host wait in every step.
        """
        assert self._programs.redo is not None
        self._arrays, metrics = self._programs.redo(self._arrays, batch, limits)
        self._in_turn, self._released = self._no_miss(), False
        self._missed[-1] = True
        if sum(self._missed) > _RECENT / 4:
            warn_once(_OFTEN_REDONE)
        return metrics

    def _no_miss(self) -> jax.Array | None:
        """Returns the `in_turn` argument that lets a step count: True, or None if none can miss."""
        return jax.device_put(np.True_, self._programs.replicated) if self.can_miss else None

    def wait(self) -> None:
        """Blocks until the devices have finished every step that was started."""
        jax.block_until_ready(self._arrays)

    def release(self) -> None:
        """Puts the arrays into the model and the optimizer, to be read until the next step."""
        if not self._released:
            nnx.update(self._nodes, jax.tree.unflatten(self._treedef, self._arrays))
            self._released = True

    def take_back(self) -> None:
        """Copies the model's arrays for the next step, after the user's code has seen them.

        That code may have replaced any array, or kept one that a step must then not destroy. The
        model is invalid until the next `release()`.
        """
        state = nnx.state(self._nodes, graph=True)
        current, treedef = jax.tree.flatten(state)
        if len(current) != len(self._arrays):
            raise UserError("A callback may change the model's values, but not add or remove any.")
        own, self._arrays, self._treedef, self._released = self._arrays, current, treedef, False
        # The model lets go of its arrays, so that each is freed as soon as it is copied.
        for _, variable in nnx.to_flat_state(state):
            if isinstance(variable, nnx.Variable):
                variable.set_raw_value(None)
        for i, layout in enumerate(self._layouts):
            # `copy_to` takes whatever the user has put there, but is ten times as slow.
            is_own = own.pop(0) is current[i]
            current[i] = self._copy[layout](current[i]) if is_own else copy_to(current[i], layout)
