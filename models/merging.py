"""Kernels that an adapter was merged into, and what rounding them would cost the adapter."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nnx_fp8.errors import UserError

MOST_LOST = 0.05
"""The largest error that rounding may give the adapters, as a share of their size."""


class Merged(np.ndarray):
    """A float32 kernel that remembers the adapter's part in it."""

    change: np.ndarray
    factors: tuple[np.ndarray, np.ndarray, float] | None = None
    """A, B and the scale of their product, where the change is one adapter of ours."""

    @classmethod
    def of(cls, kernel: Any, change: np.ndarray) -> "Merged":
        merged = (np.asarray(kernel) + change).view(cls)
        merged.change = change
        return merged


class AdapterLoss:
    """Adds up what a narrow format loses of the adapters, kernel by kernel.

    A kernel that the format held exactly is rounded back to where it was, so its adapter is lost.
    Any other kernel has that rounding error with or without an adapter, and does not count.
    """

    def __init__(self) -> None:
        self._lost = self._size = 0.0

    def add(self, weight: Any, rounding_error: Callable[[np.ndarray], float]) -> None:
        """`rounding_error(kernel)` is the sum of squares of what the format changes in a kernel."""
        if isinstance(weight, Merged):
            merged = np.asarray(weight)
            error = rounding_error(merged)
            self._lost += error if rounding_error(merged - weight.change) < error / 4 else 0
            self._size += squared(weight.change)

    def refuse(self, what: str, remedy: str) -> None:
        """Raises if too much is lost. `what` names the format."""
        if self._size and (share := (self._lost / self._size) ** 0.5) > MOST_LOST:
            raise UserError(
                f"Merged and rounded to {what}, the adapters would be off by {share:.0%}, since "
                f"they are small beside their kernels. {remedy}"
            )


def squared(x: Any) -> float:
    return float(np.square(x).sum(dtype=np.float64))
