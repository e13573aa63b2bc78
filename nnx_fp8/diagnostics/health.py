"""`diagnose`: which layers FP8 hurts, by how much, and what to do about it."""

import dataclasses
import glob
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from flax import nnx

from nnx_fp8 import conversion, hardware
from nnx_fp8.diagnostics import taps
from nnx_fp8.diagnostics.tables import Tabular
from nnx_fp8.errors import UserError
from nnx_fp8.layers.site import sites_in
from nnx_fp8.recipes import ROLES, Recipe, RecipeLike, resolve

# Rounding alone gives a product a relative error of 0.04 to 0.06.
_DAMAGED = 0.15
# A sound layer is named too if it adds this many times the mean layer's noise to the loss.
_SENSITIVE = 2


@dataclasses.dataclass(frozen=True)
class TensorHealth:
    amax: float
    clipped: float
    """The share of all values that lie beyond the format's range."""
    flushed: float
    """The share of all values that are not zero, but become zero."""
    snr_db: float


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


@dataclasses.dataclass(frozen=True)
class LayerHealth(Measurement):
    path: str
    index: tuple[int, ...]
    """Which one of a stack of layers."""
    cosine: float | None
    """Between the kernel's gradients in the whole FP8 model and in the full-precision one."""
    candidates: list[Measurement]

    @property
    def name(self) -> str:
        return (self.path or "(the model)") + (str(list(self.index)) if self.index else "")


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis(Tabular):
    layers: list[LayerHealth]
    """The layers that ran, the worst first."""
    worst: list[str]
    """The names of those that are damaged, or that the loss is most sensitive to."""
    proposal: dict[str, Recipe | None]
    """A better recipe for each of those, by path. None means no FP8."""
    loss: float
    fp8_loss: float

    def apply(self, model: nnx.Module) -> None:
        """Gives `model` the recipes that were judged, and those proposed in their place."""
        recipes = {layer.path: layer.recipe for layer in self.layers} | self.proposal
        for recipe in dict.fromkeys(recipes.values()):
            conversion.convert(model, recipe, include=_paths_with(recipe, recipes))

    def to_dict(self) -> dict[str, Any]:
        """The report as dicts, lists, numbers and strings."""

        def plain(x: Any) -> Any:
            if isinstance(x, Recipe):
                return x.name
            if isinstance(x, list | tuple):
                return [plain(item) for item in x]
            fields = vars(x) if dataclasses.is_dataclass(x) else x
            return {k: plain(v) for k, v in fields.items()} if isinstance(fields, dict) else x

        return plain(self)

    def _rows(self) -> list[list[str]]:
        titles = ["Layer", "Recipe", "Error", "Of loss noise", "Cosine"]
        rows = [[*titles, "Tensor", "Amax", "Clipped", "Flushed", "SNR (dB)"]]
        total = sum(layer.loss_noise for layer in self.layers) or 1
        for x in self.layers:
            cosine = "-" if x.cosine is None else f"{x.cosine:.4f}"
            head = [x.name, x.recipe.name, f"{x.error:.3f}", f"{x.loss_noise / total:.1%}", cosine]
            for operand in ROLES:
                t = getattr(x, operand)
                cells = f"{t.amax:.3g}", f"{t.clipped:.2%}", f"{t.flushed:.2%}", f"{t.snr_db:.1f}"
                rows.append([*head, operand, *cells])
                head = [""] * len(head)
        return rows

    def _sentences(self) -> list[str]:
        losses = f"The loss is {self.loss:.5g} in full precision and {self.fp8_loss:.5g} in FP8."
        if not math.isfinite(self.loss):
            return [losses, "It is not finite even without FP8. Mend that first."]
        if not self.worst:
            return [losses, "No layer stands out."]
        calls = [
            f"  fp8.convert(model, {_spelled(r)}, include={_paths_with(r, self.proposal)})"
            for r in dict.fromkeys(self.proposal.values())
        ]
        return [
            losses,
            f"Worst: {', '.join(self.worst)}.",
            "Proposed, as by .apply(model):",
            *calls,
        ]


def diagnose(
    loss_fn: Callable[..., Any],
    model: nnx.Module,
    *batch: Any,
    recipe: RecipeLike = None,
    candidates: Sequence[RecipeLike] | None = None,
) -> Diagnosis:
    """Measures what FP8 does to each layer in one training step. Changes no state.

    Args:
        loss_fn: `loss_fn(model, *batch)` returns the loss, or `(loss, aux)`.
        model: With or without FP8 layers.
        *batch: A typical batch.
        recipe: Judge all layers under this recipe. By default each keeps its own, and a model
            without FP8 layers is judged under "delayed".
        candidates: Recipes to measure as well, and to propose, in order of preference. By default
            rowwise and MXFP8, on an accelerator only where they are native.
    """
    subject = nnx.clone(model, graph=True)
    if recipe is not None or not any(sites_in(subject)):
        conversion.convert(subject, recipe or "delayed")
    tapped, found = taps.tapped_copy(subject, _candidates(candidates))
    loss, exact = taps.run(loss_fn, tapped, *batch, wrt=(taps.Sums, nnx.Param))
    fp8_loss, rounded = taps.run(loss_fn, subject, *batch, wrt=nnx.Param)
    # The copies are ours, so each can hold its gradient in place of its values.
    nnx.update(tapped, exact)
    nnx.update(subject, rounded)
    copies = [conversion.matmul_layers(copy) for copy in (tapped, subject)]
    layers = [
        layer
        for path, tap in found.items()
        for layer in _read(path, tap, [getattr(copy[path], "kernel", None) for copy in copies])
    ]
    if not layers:
        raise UserError("The loss depends on no FP8 layer of the model that loss_fn is given.")
    return _judge(layers, float(loss), float(fp8_loss))


def _judge(layers: list[LayerHealth], loss: float, fp8_loss: float) -> Diagnosis:
    layers.sort(key=lambda x: (x.error if x.error > _DAMAGED else 0, x.loss_noise), reverse=True)
    tolerated = _SENSITIVE * np.mean([layer.loss_noise for layer in layers])
    worst = [x for x in layers if x.error > _DAMAGED or x.loss_noise > tolerated]
    proposal = {x.path: _cure([y for y in worst if y.path == x.path], tolerated) for x in worst}
    return Diagnosis(layers, [x.name for x in worst], proposal, loss, fp8_loss)


def _candidates(given: Sequence[RecipeLike] | None) -> list[Recipe]:
    names = [given] if isinstance(given, str | Recipe) else given
    recipes = [r for r in map(resolve, ("rowwise", "mxfp8") if names is None else names) if r]
    device = hardware.current()
    if given is None and device.platform != "cpu":
        return [recipe for recipe in recipes if device.runs_natively(recipe)]
    return recipes


def _read(path: str, tap: taps.Tap, kernel_grads: list[Any]) -> Iterator[LayerHealth]:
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
        )

    x, w, dy = map(tensor, ROLES)
    # One huge row can hide the loss of all the others from a relative error.
    worst = max(*map(error, taps.PRODUCTS), x.clipped + x.flushed, w.clipped + w.flushed)
    return Measurement(recipe, x, w, dy, worst, sums["loss_noise"])


def _cosine(kernels: list[Any], index: tuple) -> float | None:
    if not all(isinstance(kernel, nnx.Param) for kernel in kernels):
        return None
    a, b = (np.asarray(kernel[...])[index].astype(np.float64).ravel() for kernel in kernels)
    lengths = np.linalg.norm(a) * np.linalg.norm(b)
    return float(a @ b / lengths) if lengths else float(np.array_equal(a, b))


def _cure(stack: list[LayerHealth], tolerated: float) -> Recipe | None:
    """The first candidate that mends each of these layers, or at least halves its noise."""

    def mends(layer: LayerHealth, result: Measurement) -> bool:
        allowed = layer.loss_noise / 2 if layer.loss_noise > tolerated else tolerated
        return result.error <= _DAMAGED and result.loss_noise <= allowed

    for i, candidate in enumerate(stack[0].candidates):
        if all(mends(layer, layer.candidates[i]) for layer in stack):
            return candidate.recipe
    return None


def _paths_with(recipe: Recipe | None, recipes: dict[str, Recipe | None]) -> list[str]:
    return [glob.escape(path) for path, chosen in recipes.items() if chosen == recipe]


def _spelled(recipe: Recipe | None) -> str:
    if recipe is None or recipe == type(recipe)():
        return repr(recipe and recipe.name)
    return f"fp8.{recipe!r}"
