"""What FP8 does to each layer, read from the sums that its tap kept."""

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
    amax: float
    clipped: float
    """The share of all values that lie beyond the format's range."""
    flushed: float
    """The share of all values that are not zero, but become zero."""
    snr_db: float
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
    """`error` for the forward product, the input's gradient and the kernel's gradient apart."""


@dataclasses.dataclass(frozen=True)
class LayerHealth(Measurement):
    path: str
    index: tuple[int, ...]
    """Which one of a stack of layers."""
    cosine: float | None
    """Between the kernel's gradients in the whole FP8 model and in the full-precision one.
    None if the kernel has no gradient, or one of all zeros."""
    candidates: list[Measurement]

    @property
    def is_measured(self) -> bool:
        """False if its input or its output's gradient is all zeros, which round to no error."""
        return self.input.amax != 0 and self.grad.amax != 0

    @property
    def wastes_range(self) -> bool:
        return any(tensor.wastes_range for tensor in (self.input, self.kernel, self.grad))

    @property
    def name(self) -> str:
        return (self.path or "(the model)") + (str(list(self.index)) if self.index else "")


def read(path: str, tap: taps.Tap, kernel_grads: list[Any]) -> Iterator[LayerHealth]:
    """One result for each layer of a stack that ran."""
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
    # One huge row can hide the loss of all the others from a relative error.
    x_lost, w_lost = x.clipped + x.flushed, w.clipped + w.flushed
    lost = max(x_lost, w_lost), w_lost, x_lost
    errors = tuple(
        max(error(name), share) if product.lhs else 0.0
        for name, share, product in zip(taps.PRODUCTS, lost, recipe.table(), strict=True)
    )
    return Measurement(recipe, x, w, dy, max(errors), sums["loss_noise"], errors)


def _cosine(kernels: list[Any], index: tuple) -> float | None:
    if not all(isinstance(kernel, nnx.Param) for kernel in kernels):
        return None
    a, b = (np.asarray(kernel[...])[index].astype(np.float64).ravel() for kernel in kernels)
    lengths = np.linalg.norm(a) * np.linalg.norm(b)
    if lengths:
        return float(a @ b / lengths)
    return 0.0 if a.any() or b.any() else None
