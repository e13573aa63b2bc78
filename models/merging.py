"""Detects when rounding a kernel would erase the LoRA adapter that was merged into it.

An adapter is small beside its kernel, so bfloat16 or FP8 can round most of it away. `weights.py`
and `io/exporting.py` add up that error with `AdapterLoss`, and refuse such a merge.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from nnx_fp8.errors import UserError

MOST_LOST = 0.05
"""The largest error that rounding may give the adapters, as a share of their size."""


class Merged(np.ndarray):
    """A float32 kernel with an adapter merged in. `change` is what the adapter added."""

    change: np.ndarray
    factors: tuple[np.ndarray, np.ndarray, float] | None = None
    """A, B and the scale of their product, where the change is one adapter of ours."""

    @classmethod
    def of(cls, kernel: Any, change: np.ndarray) -> "Merged":
        """Returns `kernel + change`, as a `Merged` that remembers `change`."""
        merged = (np.asarray(kernel) + change).view(cls)
        merged.change = change
        return merged


class AdapterLoss:
    """Adds up, kernel by kernel, how much of the merged adapters is lost by rounding to a format.

    A kernel that the format held exactly is rounded back to where it was, so its adapter is lost.
    Any other kernel has that rounding error with or without an adapter, and does not count.
    """

    def __init__(self) -> None:
        self._lost = self._size = 0.0

    def add(self, weight: Any, rounding_error: Callable[[np.ndarray], float]) -> None:
        """Counts a `Merged` weight's adapter and its rounding error. Other weights are ignored.

        `rounding_error(kernel)` gives the sum of squares of what the format changes in a kernel.
        """
        if isinstance(weight, Merged):
            merged = np.asarray(weight)
            error = rounding_error(merged)
            self._lost += error if rounding_error(merged - weight.change) < error / 4 else 0
            self._size += squared(weight.change)

    def refuse(self, what: str, remedy: str) -> None:
        """Raises `UserError` if the error so far exceeds `MOST_LOST` of the adapters' norm.

        In the message, `what` names the format, and `remedy` says what to do.
        """
        if self._size and (share := (self._lost / self._size) ** 0.5) > MOST_LOST:
            raise UserError(
                f"Merged and rounded to {what}, the adapters would be off by {share:.0%}, since "
                f"they are small beside their kernels. {remedy}"
            )


def squared(x: Any) -> float:
    """Returns the sum of the squares of `x`, accumulated in float64."""
    return float(np.square(x).sum(dtype=np.float64))
