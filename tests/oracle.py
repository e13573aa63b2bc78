"""FP8 in plain NumPy, by loops and logarithms. It shares no code with the library."""

import itertools
import math
from pathlib import Path

import ml_dtypes
import numpy as np

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
E2M1 = ml_dtypes.float4_e2m1fn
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


def nvfp4(x, height=1):
    """A matrix in NVFP4, with blocks of `height` x 16. Those of a stack share the outer scale."""
    x, out = np.asarray(x, np.float32), np.zeros(np.shape(x))
    if not x.any():
        return out
    encode = np.float32(448 * 6) / np.abs(x).max()
    rows, columns = range(0, x.shape[-2], height), range(0, x.shape[-1], 16)
    for matrix, i, j in itertools.product(np.ndindex(x.shape[:-2]), rows, columns):
        block = (*matrix, slice(i, i + height), slice(j, j + 16))
        scale = (np.abs(x[block]).max() * (encode * np.float32(1 / 6))).astype(E4M3)
        if scale := scale.astype(np.float32) * (1 / encode):
            out[block] = np.clip(x[block] * (1 / scale), -6, 6).astype(E2M1).astype(float) * scale
    return out


def rotated(x):
    """The rows of `x`, padded and turned in runs of 16, as NVFP4 does for the kernel's gradient."""
    signs = np.array([1, -1, -1, 1, 1, 1, -1, 1, -1, 1, -1, -1, -1, 1, 1, 1])
    hadamard = np.array([[(-1) ** (i & j).bit_count() for j in range(16)] for i in range(16)])
    x = np.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, -x.shape[-2] % 16), (0, 0)])
    return (hadamard * signs / 4 @ x.reshape(-1, 16, x.shape[-1])).reshape(x.shape)


def is_nvfp4(recipe):
    """Tests pass it as an object, since only rounding to nearest has an oracle."""
    return getattr(recipe, "name", recipe) == "nvfp4"


def quantized(x, recipe, operand, axis, dtype=None):
    """The real values that a matrix has in a product that contracts `axis`."""
    if is_nvfp4(recipe):
        height = 16 if operand == "kernel" else 1
        return nvfp4(x, height) if axis else nvfp4(np.asarray(x).mT, height).mT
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

    turned = rotated if is_nvfp4(recipe) else lambda a: a
    return (
        q(x, "input", 1) @ q(w, "kernel", 0),
        q(dy, "grad", 1) @ q(w, "kernel", 1).mT,
        q(turned(x), "input", 0).mT @ q(turned(dy), "grad", 0),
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
