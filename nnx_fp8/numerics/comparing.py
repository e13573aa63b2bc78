"""Comparing a device's results with a reference's, as the checks before a kernel's first use do."""

import concurrent.futures
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")


def decibels(actual: Any, expected: Any) -> float:
    """The signal-to-noise ratio of an array, or the lowest among a pytree's. A NaN gives NaN."""

    def ratio(*pair: Any) -> float:
        got, wanted = (np.asarray(array).astype(np.float64) for array in pair)
        return np.sum(wanted**2) / np.sum((got - wanted) ** 2)

    with np.errstate(all="ignore"):
        return float(10 * np.log10(np.min(jax.tree.leaves(jax.tree.map(ratio, actual, expected)))))


def outside_traces(function: Callable[..., T], *args: Any) -> T:
    """Really runs `function` on the default device, even while the caller is being traced.

    The caller may also be under a mesh. A new thread has neither context.
    """
    device = jax.config.jax_default_device

    def run() -> T:
        with jax.default_device(device):
            return function(*args)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()
