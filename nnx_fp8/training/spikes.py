"""Loss spikes: telling one from the steps before it, and finding out whether FP8 caused it.

With `skip_spikes`, the loop gives each step the detector's limits, and the step rejects its own
update if it exceeds them. `shadow.py` then runs that batch again without FP8.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from nnx_fp8.diagnostics import remedies
from nnx_fp8.training.metrics import LogLine
from nnx_fp8.training.shadow import Comparison

# A spike lies SIGMAS standard deviations above the mean of the last WINDOW steps, which is the rule
# of OLMo-core and MaxText. Nothing is a spike until FEWEST steps have been seen.
WINDOW, FEWEST, SIGMAS = 128, 64, 6
_MOST_LAYERS_NAMED = 5


@dataclasses.dataclass
class SpikeDetector:
    """Keeps the recent losses and gradient norms, and derives from them the limits for a spike.

    A checkpoint stores its fields, so a resumed run judges as an unbroken one would.
    """

    recent: list[list[float]] = dataclasses.field(default_factory=list)
    """The loss and the gradient norm of each recent step."""
    count: int = 0
    """How many steps the run has skipped as spikes."""

    def limits(self) -> np.ndarray:
        """Returns the largest loss and gradient norm that are no spike, with shape `(2,)`.

        Both are infinite until `FEWEST` steps have been seen.
        """
        if len(self.recent) < FEWEST:
            return np.full(2, np.inf, np.float32)
        return (np.mean(self.recent, 0) + SIGMAS * np.std(self.recent, 0)).astype(np.float32)

    def observe(self, loss: float, grad_norm: float) -> None:
        """Adds a finite step to the window. Spikes count too, so a lasting change is accepted."""
        if math.isfinite(loss) and math.isfinite(grad_norm):
            self.recent = [*self.recent, [loss, grad_norm]][-WINDOW:]


def find_cause(found: Comparison, limits: np.ndarray) -> dict[str, Any]:
    """Returns a spike's entry for the log, given `found`, the same step taken without FP8.

    The cause is "fp8" if that step is within the `limits`, and the worst layers are then named.
    Otherwise the cause is "data".
    """
    by_fp8 = bool(found.layers) and found.loss <= limits[0] and found.grad_norm <= limits[1]
    damaged = sorted(filter(remedies.is_damaged, found.layers), key=lambda x: -x.error)
    worst = damaged or sorted(found.layers, key=lambda x: -x.loss_noise)[:1]
    return {
        "cause": "fp8" if by_fp8 else "data",
        "layers": [layer.name for layer in worst[:_MOST_LAYERS_NAMED] if by_fp8],
        "loss_without_fp8": found.loss,
        "grad_norm_without_fp8": found.grad_norm,
    }


def describe_spike(line: LogLine) -> str:
    """Returns the message for a step that was skipped as a spike, from its log line."""
    spike = line["spike"]
    verdict = "So FP8 is not the cause: look at that batch, or at the learning rate."
    if spike["cause"] == "fp8":
        verdict = f"So FP8 caused it, in {', '.join(spike['layers'])}."
    return (
        f"Skipped step {line['step']} as a spike: loss {line['loss']:.4g}, gradient norm "
        f"{line['grad_norm']:.4g}. Without FP8 they are {spike['loss_without_fp8']:.4g} and "
        f"{spike['grad_norm_without_fp8']:.4g}. {verdict}"
    )
