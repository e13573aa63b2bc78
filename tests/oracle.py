"""FP8 in plain NumPy, by loops and logarithms. It shares no code with the library."""

import math
from pathlib import Path

import ml_dtypes
import numpy as np

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
RECIPES = ["delayed", "current", "rowwise", "block", "mxfp8"]
REFERENCE = Path(__file__).parent / "reference"


def normal(seed, *shape, amax=None):
    x = np.random.default_rng(seed).standard_normal(shape).astype(np.float32)
    return x if amax is None else x / np.abs(x).max() * np.float32(amax)


def round_trip(x, dtype, amax=None, power_of_two=False):
    """`x` after quantizing with one scale and dequantizing, in float64."""
    x = np.asarray(x, np.float32)
    top = np.float32(ml_dtypes.finfo(dtype).max)
    amax = np.float32(np.abs(x).max(initial=0) if amax is None else amax)
    if amax == 0:
        return np.zeros(x.shape)
    factor = top / amax
    if power_of_two:
        factor = np.float32(2.0 ** -math.ceil(math.log2(float(amax) / float(top))))
    return np.clip(x * factor, -top, top).astype(dtype).astype(np.float64) / float(factor)


def quantized(x, recipe, operand, axis, dtype=None):
    """The real values that a matrix has in a product that contracts `axis`."""
    if recipe in ("delayed", "current"):
        return round_trip(x, dtype or (E5M2 if operand == "grad" else E4M3))
    x = np.asarray(x, np.float32)
    x = x.T if axis == 0 else x
    width = {"rowwise": max(x.shape[1], 1), "block": 128, "mxfp8": 32}[recipe]
    height = 128 if (recipe, operand) == ("block", "kernel") else 1
    out = np.zeros(x.shape)
    for i in range(0, x.shape[0], height):
        for j in range(0, x.shape[1], width):
            block = np.s_[i : i + height, j : j + width]
            out[block] = round_trip(x[block], dtype or E4M3, power_of_two=recipe != "block")
    return out.T if axis == 0 else out


def linear(x, w, dy, recipe, dtypes=(None, None)):
    """The output, the input's gradient and the kernel's gradient."""

    def q(a, operand, axis):
        return quantized(a, recipe, operand, axis, dtypes[operand == "grad"])

    return (
        q(x, "input", 1) @ q(w, "kernel", 0),
        q(dy, "grad", 1) @ q(w, "kernel", 1).T,
        q(x, "input", 0).T @ q(dy, "grad", 0),
    )


def decibels(actual, expected):
    """Signal to noise. FP8 itself is near 28; float32 rounding is above 120."""
    actual, expected = (np.asarray(a).astype(np.float64) for a in (actual, expected))
    assert actual.shape == expected.shape
    noise = np.sum((actual - expected) ** 2)
    return math.inf if noise == 0 else 10 * np.log10(np.sum(expected**2) / noise)


def assert_same(actual, expected, db=110):
    """Equal but for float32 rounding, unless `db` asks for less."""
    for a, e in (
        zip(actual, expected, strict=True) if type(actual) is tuple else [(actual, expected)]
    ):
        assert decibels(a, e) >= db
