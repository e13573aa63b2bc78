"""Helpers for comparing a device's results with a reference's.

The checks before the first use of the Hopper GPU kernels and of cuDNN's attention are built on
them, as are the self-check and the benchmark.
"""

import concurrent.futures
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")


def decibels(actual: Any, expected: Any) -> float:
    """Returns the signal-to-noise ratio of `actual` against `expected`, in dB. 6 dB is one bit.

    For pytrees it is the lowest ratio among their leaves. A NaN in either gives NaN.
    """

    def ratio(*pair: Any) -> float:
        got, wanted = (np.asarray(array).astype(np.float64) for array in pair)
        return np.sum(wanted**2) / np.sum((got - wanted) ** 2)

    with np.errstate(all="ignore"):
        return float(10 * np.log10(np.min(jax.tree.leaves(jax.tree.map(ratio, actual, expected)))))


def outside_traces(function: Callable[..., T], *args: Any) -> T:
    """Runs `function(*args)` on the default device at once, even while the caller is being traced.

    It uses a new thread, which has neither the caller's trace nor its mesh.
    """
    device = jax.config.jax_default_device

    def run() -> T:
        with jax.default_device(device):
            return function(*args)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()
