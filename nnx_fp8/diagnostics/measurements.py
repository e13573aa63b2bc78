"""The figures that `diagnose` reports for each layer: errors, clipped shares and loss noise.

They are computed on the host, from the sums that `taps.py` collects. `remedies.py` judges them.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from flax import nnx

from nnx_fp8.diagnostics import taps
from nnx_fp8.recipes import ROLES, Recipe


@dataclasses.dataclass(frozen=True)
class TensorHealth:
    """What casting does to one operand: a layer's input, kernel or output gradient."""

    amax: float
    """The largest magnitude over all uses of the layer. NaN if the tensor is not finite."""
    clipped: float
    """The share of all values that lie beyond the format's range."""
    flushed: float
    """The share of all values that are not zero, but become zero."""
    snr_db: float
    """The signal-to-noise ratio of the cast values, in decibels."""
    wastes_range: bool = False
    """Whether its scale is so large that no value comes near the top of the format."""


@dataclasses.dataclass(frozen=True)
class Measurement:
    """What one recipe does to one layer, on the tensors of the full-precision model."""

    recipe: Recipe
    input: TensorHealth
    kernel: TensorHealth
    grad: TensorHealth
    error: float
    """The largest relative error of the three products, or share of an input or kernel lost."""
    loss_noise: float
    """The squared first-order change of the loss, summed over rows. Compare it between layers."""
    product_errors: tuple[float, ...]
    """The `error` of each product: forward, the input's gradient and the kernel's gradient."""


@dataclasses.dataclass(frozen=True)
class LayerHealth(Measurement):
    """One layer's measurement under its own recipe, with its place and the candidates' results."""

    path: str
    index: tuple[int, ...]
    """The layer's position in its stack, or `()` if it is not stacked."""
    cosine: float | None
    """The cosine between the kernel's gradients in the whole FP8 model and in full precision.
    None if the kernel has no gradient, or one of all zeros."""
    candidates: list[Measurement]
    """What each candidate recipe would do to the same tensors."""

    @property
    def is_measured(self) -> bool:
        """Whether the layer can be judged: neither its input nor its output gradient is all zeros.

        Zeros round with no error, whatever the recipe.
        """
        return self.input.amax != 0 and self.grad.amax != 0

    @property
    def wastes_range(self) -> bool:
        """Whether the scale of any of its three tensors is far too large for the values."""
        return any(tensor.wastes_range for tensor in (self.input, self.kernel, self.grad))

    @property
    def name(self) -> str:
        """The layer's path, followed by its index if it is one of a stack: "blocks.up[3]"."""
        return (self.path or "(the model)") + (str(list(self.index)) if self.index else "")


def read(path: str, tap: taps.Tap, kernel_grads: list[Any]) -> Iterator[LayerHealth]:
    """Yields a `LayerHealth` from a tap's sums: one for a plain layer, or one for each of a stack.

    Layers that did not run are skipped. `kernel_grads` holds the kernel's gradient without FP8 and
    with it.
    """
    sums = {name: np.asarray(x[...]) for name, x in tap.sums.items()}
    for index in np.ndindex(sums["kernel_count"].shape[:-1]):
        amaxes = {name: float(np.asarray(x[...])[index][0]) for name, x in tap.amaxes.items()}
        own, *others = (
            _measurement(recipe, {name: float(x[index][i]) for name, x in sums.items()}, amaxes)
            for i, recipe in enumerate(tap.recipes)
        )
        if sums["kernel_count"][index].any():
            cosine = _cosine(kernel_grads, index)
            yield LayerHealth(**vars(own), path=path, index=index, cosine=cosine, candidates=others)


def _measurement(recipe: Recipe, sums: dict[str, float], amaxes: dict[str, float]) -> Measurement:
    """Turns the sums that a tap kept for one recipe into relative errors and shares of values."""

    def error(name: str) -> float:
        noise, energy = sums[f"{name}_noise"], sums[f"{name}_energy"]
        if noise == 0:
            return 0.0
        return math.sqrt(noise / energy) if energy and math.isfinite(noise) else math.inf

    def tensor(name: str) -> TensorHealth:
        count = sums[f"{name}_count"] or 1
        return TensorHealth(
            amax=amaxes[name] if math.isfinite(sums[f"{name}_energy"]) else math.nan,
            clipped=sums[f"{name}_clipped"] / count,
            flushed=sums[f"{name}_flushed"] / count,
            snr_db=-20 * math.log10(error(name)) if error(name) else math.inf,
            wastes_range=amaxes[name] > 0 and not sums[f"{name}_high"],
        )

    x, w, dy = map(tensor, ROLES)
    # Count the share of lost values as an error too. One huge row dominates a relative error, and
    # can hide that all the other rows became zero.
    x_lost, w_lost = x.clipped + x.flushed, w.clipped + w.flushed
    lost = max(x_lost, w_lost), w_lost, x_lost
    errors = tuple(
        max(error(name), share) if product.lhs else 0.0
        for name, share, product in zip(taps.PRODUCTS, lost, recipe.table(), strict=True)
    )
    return Measurement(recipe, x, w, dy, max(errors), sums["loss_noise"], errors)


def _cosine(kernels: list[Any], index: tuple) -> float | None:
    """Returns the cosine between two gradients of a kernel, for the layer at `index` of its stack.

    It is None if the kernel does not train, or if both gradients are all zeros.
    """
    if not all(isinstance(kernel, nnx.Param) for kernel in kernels):
        return None
    a, b = (np.asarray(kernel[...])[index].astype(np.float64).ravel() for kernel in kernels)
    lengths = np.linalg.norm(a) * np.linalg.norm(b)
    if lengths:
        return float(a @ b / lengths)
    return 0.0 if a.any() or b.any() else None
