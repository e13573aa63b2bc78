"""Loss spikes: telling one from the steps before it, and finding out whether FP8 caused it."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from nnx_fp8.diagnostics import measurements, remedies, taps
from nnx_fp8.training.metrics import Record
from nnx_fp8.training.step import LossFn

# The rule of OLMo-core and MaxText.
WINDOW, FEWEST, SIGMAS = 128, 64, 6
_MOST_LAYERS_NAMED = 5


@dataclasses.dataclass
class SpikeDetector:
    """A checkpoint stores its fields."""

    recent: list[list[float]] = dataclasses.field(default_factory=list)
    """The loss and the gradient norm of each recent step."""
    count: int = 0

    def limits(self) -> np.ndarray:
        """The largest loss and gradient norm that are no spike."""
        if len(self.recent) < FEWEST:
            return np.full(2, np.inf, np.float32)
        return (np.mean(self.recent, 0) + SIGMAS * np.std(self.recent, 0)).astype(np.float32)

    def observe(self, loss: float, grad_norm: float) -> None:
        """Spikes count too, so that a lasting change is soon accepted."""
        if math.isfinite(loss) and math.isfinite(grad_norm):
            self.recent = [*self.recent, [loss, grad_norm]][-WINDOW:]


@dataclasses.dataclass
class Replay:
    """Takes a skipped step's gradient again without FP8. It compiles at the first spike."""

    loss_fn: LossFn
    model: nnx.Module
    wrt: Any
    grad_options: Mapping[str, Any]
    others: Sequence[Any]
    """NNX objects that the loss takes after the batch."""

    def __call__(self, batch: Any, limits: np.ndarray) -> dict[str, Any]:
        """The cause is "fp8" if the same step is no spike without it, and otherwise "data"."""
        nodes = self.model, *self.others
        loss, grad_norm, found = self._measure(*nnx.split(nodes, graph=True), batch)
        loss, grad_norm = float(loss), float(grad_norm)
        by_fp8 = bool(found) and loss <= limits[0] and grad_norm <= limits[1]
        layers = [x for path, tap in found.items() for x in measurements.read(path, tap, [None])]
        damaged = sorted(filter(remedies.is_damaged, layers), key=lambda x: -x.error)
        worst = damaged or sorted(layers, key=lambda x: -x.loss_noise)[:1]
        return {
            "cause": "fp8" if by_fp8 else "data",
            "layers": [layer.name for layer in worst[:_MOST_LAYERS_NAMED] if by_fp8],
            "loss_without_fp8": loss,
            "grad_norm_without_fp8": grad_norm,
        }

    @functools.cached_property
    def _measure(self) -> Any:
        def measure(graphdef: nnx.GraphDef, state: nnx.State, batch: Any) -> tuple:
            model, *others = nnx.merge(graphdef, state)
            model.train()
            copy, found = taps.tapped_copy(model)
            wrt = taps.Sums, self.wrt
            loss, grads = taps.run(self.loss_fn, copy, batch, *others, wrt=wrt, **self.grad_options)
            sums, grads = nnx.split_state(grads, taps.Sums, ...)
            nnx.update(copy, sums)
            results = loss, optax.tree.norm(optax.tree.cast(grads, jnp.float32)), found
            if jax.sharding.get_abstract_mesh().empty:
                return results
            return jax.lax.with_sharding_constraint(results, jax.P())  # Every process reads them.

        return jax.jit(measure, static_argnums=0)


def describe_spike(record: Record) -> str:
    spike = record["spike"]
    verdict = "So FP8 is not the cause: look at that batch, or at the learning rate."
    if spike["cause"] == "fp8":
        verdict = f"So FP8 caused it, in {', '.join(spike['layers'])}."
    return (
        f"Skipped step {record['step']} as a spike: loss {record['loss']:.4g}, gradient norm "
        f"{record['grad_norm']:.4g}. Without FP8 they are {spike['loss_without_fp8']:.4g} and "
        f"{spike['grad_norm_without_fp8']:.4g}. {verdict}"
    )
