"""`diagnose` and its report: which layers FP8 hurts, by how much, and what to do about it.

`taps.py` takes the measurements in a backward pass, `measurements.py` turns them into figures for
each layer, and `remedies.py` judges those and proposes other recipes.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from flax import nnx

from nnx_fp8.conversion import coverage
from nnx_fp8.conversion.converting import convert
from nnx_fp8.conversion.report import collapsed
from nnx_fp8.diagnostics import measurements, remedies, taps
from nnx_fp8.diagnostics.measurements import LayerHealth
from nnx_fp8.diagnostics.tables import Tabular, as_text
from nnx_fp8.errors import UserError
from nnx_fp8.layers.kinds import matmul_layers
from nnx_fp8.layers.site import sites_in
from nnx_fp8.numerics import hardware
from nnx_fp8.recipes import RECIPES, ROLES, Recipe, RecipeLike, resolve

_SHOWN = 8


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis(Tabular):
    """The result of `fp8.diagnose`: how much FP8 harms each layer, and which recipes would help.

    It prints its verdict, what `apply` would do, and a table of the 8 worst layers. A notebook
    shows it as HTML. The table has these columns:

    - Error: the largest relative error of the layer's three products, or the share of its input or
      kernel that is clipped or flushed to zero. Rounding alone gives 0.04 to 0.08.
    - Of loss noise: the layer's share of the squared first-order change in the loss. It finds
      layers that round like any other, but matter more.
    - Cosine: between the kernel's gradient in the whole FP8 model and in full precision.

    Examples:
        >>> model = nnx.Sequential(nnx.Linear(16, 16, rngs=nnx.Rngs(0)))
        >>> x = np.random.default_rng(0).normal(size=(16, 16)).astype(np.float32)
        >>> report = fp8.diagnose(lambda model, x: model(x).mean(), model, x, candidates=[])
        >>> report.to_dict()["layers"][0]["recipe"]
        'delayed'
        >>> print(report.details())
        | Layer | Recipe | Error | Of loss noise | Cosine | Tensor | Amax | Clipped | Flushed | ...
    """

    layers: list[LayerHealth]
    """The measurements of each layer that ran, the worst first."""
    worst: list[str]
    """The names of the layers that are damaged or, where rounding adds up, add the most to it."""
    proposal: dict[str, Recipe | None]
    """A better recipe for some layers, by path. None means no FP8. A sound model has none."""
    loss: float
    """The loss on the batch in full precision."""
    fp8_loss: float
    """The loss on the batch with the recipes that were judged."""
    proposed_loss: float | None = None
    """The loss with the proposal applied, or `None` if there is no proposal."""
    weight_share: float = 1.0
    """The share of the model's weights that the judged layers multiply by, from 0 to 1."""

    def apply(self, model: nnx.Module) -> None:
        """Converts `model` in place to the proposed recipes, and elsewhere to the judged ones.

        Diagnose again afterwards, to see what is left. The example of `fp8.diagnose` shows a call.

        Args:
            model: The model that was diagnosed, or one with the same paths. It need not be
                converted yet.
        """
        convert(model, {layer.path: layer.recipe for layer in self.layers} | self.proposal)

    def to_dict(self) -> dict[str, Any]:
        """Returns the whole report as dicts, lists, numbers and strings. Recipes go by name."""

        def plain(x: Any) -> Any:
            if isinstance(x, Recipe):
                return x.name
            if isinstance(x, list | tuple):
                return [plain(item) for item in x]
            fields = vars(x) if dataclasses.is_dataclass(x) else x
            return {k: plain(v) for k, v in fields.items()} if isinstance(fields, dict) else x

        return plain(self)

    def details(self) -> str:
        """Returns a text table with rows for every layer's input, kernel and output gradient.

        A row has the tensor's amax, the shares of its values that are clipped and flushed to zero,
        and its signal-to-noise ratio. Sound E4M3 has about 31 dB, and E5M2 25.
        """
        rows = [[*self._rows()[0][:5], "Tensor", "Amax", "Clipped", "Flushed", "SNR (dB)"]]
        for x in self.layers:
            head = self._cells(x)
            for operand in ROLES:
                t = getattr(x, operand)
                cells = f"{t.amax:.3g}", f"{t.clipped:.2%}", f"{t.flushed:.2%}", f"{t.snr_db:.1f}"
                rows.append([*head, operand, *cells])
                head = [""] * len(head)
        return as_text(rows)

    def _cells(self, x: LayerHealth) -> list[str]:
        """Returns one layer's table cells: name, recipe, error, share of noise and cosine."""
        share = x.loss_noise / (sum(layer.loss_noise for layer in self.layers) or 1)
        cosine = "-" if x.cosine is None else f"{x.cosine:.4f}"
        error = f"{x.error:.3f}" if x.is_measured or remedies.is_damaged(x) else "-"
        return [x.name, x.recipe.name, error, f"{share:.1%}", cosine]

    def _verdict(self) -> list[str]:
        losses = (
            f"The loss is {self.loss:.5g} in full precision and {self.fp8_loss:.5g} in FP8, give "
            f"or take {remedies.chance(self.layers):.2g} by the luck of rounding."
        )
        if not math.isfinite(self.loss):
            return ["The loss is not finite even without FP8. Mend that first.", losses]
        damaged = [x.name for x in self.layers if remedies.is_damaged(x)]
        verdict = [f"FP8 damages {len(damaged)} of {len(self.layers)} layers."] if damaged else []
        if remedies.far_apart(self.loss, self.fp8_loss):
            verdict.append(f"FP8 changes the loss by {self.fp8_loss - self.loss:+.3g}.")
        if self.proposal and not damaged:
            cosine = remedies.mean_cosine(self.layers)
            verdict.append(f"Rounding adds up over the layers: their mean cosine is {cosine:.3f}.")
        elif verdict and not damaged:
            verdict.append("That may be chance: try a larger batch. No layer stands out.")
        if unmeasured := [x.name for x in self.layers if not x.is_measured]:
            verdict.append(
                f"{len(unmeasured)} of {len(self.layers)} layers cannot be judged, since their "
                f"gradients are all zero: {', '.join(unmeasured[:4])}"
                f"{', ...' * (len(unmeasured) > 4)}. Diagnose again after a few steps of training, "
                "or on a batch that reaches them."
            )
        healthy = "FP8 does this model no harm on this batch. No layer stands out."
        return [" ".join(verdict) or healthy, losses, *(self._advice() if self.proposal else ())]

    def _advice(self) -> list[str]:
        """Returns the lines that say what `apply` would change, and which loss it would give."""
        changed = collections.Counter(
            self.proposal[x.path] for x in self.layers if x.path in self.proposal
        )
        in_part = sum(n for r, n in changed.items() if r and not all(p.lhs for p in r.table()))
        lines = [
            f".apply(model) would give a loss of {self.proposed_loss:.5g}, and keep "
            f"{len(self.layers) - changed[None]} of {len(self.layers)} layers in FP8, "
            f"{in_part} of them only in part:"
        ]
        for recipe, count in changed.items():
            paths = [path for path, chosen in self.proposal.items() if chosen == recipe]
            names = paths if len(paths) <= 3 else collapsed(paths)
            shown = ", ".join(
                [path or "(the model)" for path in names[:4]] + ["..."] * (len(names) > 4)
            )
            lines.append(f"  {count} to {_spelled(recipe)}: {shown}")
        if any(recipe and recipe.name == "block" for recipe in changed):
            lines.append("On an H100, block scaling is fast only with fp8.hardware.use_kernels().")
        return lines

    def _rows(self) -> list[list[str]]:
        titles = ["Layer", "Recipe", "Error", "Of loss noise", "Cosine"]
        return [titles, *map(self._cells, self.layers[:_SHOWN])]

    def _sentences(self) -> list[str]:
        shown = min(_SHOWN, len(self.layers))
        lines = [f"The worst {shown} of {len(self.layers)}. print(report.details()) shows all."]
        if self.weight_share < 0.995:
            lines.append(
                f"The judged layers hold {self.weight_share:.0%} of the weights. "
                "fp8.convert's report lists the rest, and says how to reach them."
            )
        return lines


def diagnose(
    loss_fn: Callable[..., Any],
    model: nnx.Module,
    *batch: Any,
    recipe: RecipeLike = None,
    candidates: Sequence[RecipeLike] | None = None,
) -> Diagnosis:
    """Measures how much FP8 harms each layer in one training step, and proposes better recipes.

    It takes one gradient in full precision, measuring what each recipe would do to each layer's
    true tensors, and one in FP8. It works on copies, so it changes no state. It judges a training
    step even after `eval()`, unless `fp8.freeze` has fixed the scales. Matmuls on a module's own
    Params are judged only if they were converted first.

    - A layer is damaged if its error is above 0.15, or 0.35 with NVFP4. The proposal is the first
      candidate that mends it, or else its own recipe without the damaged products, or else no FP8.
    - If no layer is damaged, rounding may still add up to a higher loss. The proposal is then a
      finer recipe for all layers, if that helps, with the noisiest forward products out of FP8.
    - A layer whose input or output gradient is all zeros cannot be judged. Diagnose again after a
      few steps of training.

    A stack of scanned layers shares one recipe, so a proposal for it is coarser.

    Args:
        loss_fn: A function `loss_fn(model, *batch)` that returns the loss, or `(loss, aux)`.
        model: Any NNX model, with or without FP8 layers.
        *batch: The other arguments of `loss_fn`: a typical batch.
        recipe: A recipe under which to judge all layers. By default each keeps its own, and a model
            without FP8 layers is judged under "delayed".
        candidates: Recipes to measure as well, and to propose, in order of preference. By default
            rowwise, MXFP8 and block, on an accelerator only where they are native.

    Returns:
        A `Diagnosis`. Print it, read `.worst`, `.proposal` or `.details()`, or call
        `.apply(model)`.

    Raises:
        UserError: If the loss depends on no FP8 layer of the model.

    Examples:
        One huge row takes the whole range of a shared scale, and the other rows round to zero:

        >>> model = nnx.Sequential(nnx.Linear(16, 16, rngs=nnx.Rngs(0)))
        >>> x = np.random.default_rng(0).normal(size=(16, 16)).astype(np.float32)
        >>> x[0] *= 1e6
        >>> def loss_fn(model, x):
        ...     return model(x).mean()
        >>> report = fp8.diagnose(loss_fn, model, x, candidates=["rowwise"])
        >>> report.worst
        ['layers.0']
        >>> report.apply(model)
        >>> model.layers[0].recipe.name
        'rowwise'
    """
    if not isinstance(model, nnx.Module) and isinstance(loss_fn, nnx.Module):
        raise UserError("The loss function comes first: diagnose(loss_fn, model, *batch).")
    subject = nnx.clone(model, graph=True)
    if recipe is not None or not any(sites_in(subject)):
        convert(subject, recipe or "delayed")
    for _, site in sites_in(subject):  # Evaluation's scales would hide what hurts a training step.
        site.deterministic = site.deterministic and site.fixed_scales
    layers, loss, fp8_loss = _measure(loss_fn, subject, batch, _candidates(candidates))
    if not layers:
        raise UserError("The loss depends on no FP8 layer of the model that loss_fn is given.")
    layers.sort(key=lambda x: (x.error * remedies.is_damaged(x), x.loss_noise), reverse=True)

    worst, proposal = remedies.propose(layers, loss, fp8_loss)
    proposed_loss = None
    if proposal:
        trial = nnx.clone(subject, graph=True)
        convert(trial, proposal)
        proposed_loss = float(taps.run(loss_fn, trial, *batch, wrt=nnx.Nothing())[0])
    share = coverage.weight_share(subject)
    return Diagnosis(layers, worst, proposal, loss, fp8_loss, proposed_loss, share)


def _measure(
    loss_fn: Callable, model: nnx.Module, batch: tuple, candidates: list[Recipe]
) -> tuple[list[LayerHealth], float, float]:
    """Takes one gradient without FP8 and one with it, on copies of `model`.

    Returns each layer's measurements, the loss without FP8, and the loss with it.
    """
    tapped, found = taps.tapped_copy(model, candidates)
    rounding = nnx.clone(model, graph=True)
    loss, exact = taps.run(loss_fn, tapped, *batch, wrt=(taps.Sums, nnx.Param))
    fp8_loss, rounded = taps.run(loss_fn, rounding, *batch, wrt=nnx.Param)
    # The copies are ours, so each can hold its gradient in place of its values.
    nnx.update(tapped, exact)
    nnx.update(rounding, rounded)
    grads = matmul_layers(tapped), matmul_layers(rounding)
    layers: list[LayerHealth] = []
    for path, tap in found.items():
        layers += measurements.read(path, tap, [copy[path].kernel for copy in grads])
    return layers, float(loss), float(fp8_loss)


def _candidates(given: Sequence[RecipeLike] | None) -> list[Recipe]:
    """Resolves the `candidates` of `diagnose`. None gives the finer recipes for this device."""
    if given is not None:
        return [r for r in map(resolve, [given] if isinstance(given, str | Recipe) else given) if r]
    device = hardware.current()
    finer = _candidates(["rowwise", "mxfp8", "block"])
    return [r for r in finer if device.platform == "cpu" or device.runs_natively(r)]


def _spelled(recipe: Recipe | None) -> str:
    """Returns a recipe as one would type it for `convert`: a quoted name or a constructor."""
    if recipe is None:
        return "no FP8"
    fields = (f for f in dataclasses.fields(recipe) if getattr(recipe, f.name) != f.default)
    options = ", ".join(f"{f.name}={getattr(recipe, f.name)!r}" for f in fields)
    if type(recipe) not in RECIPES.values():
        return f"{type(recipe).__name__}({options})"
    return f"fp8.{type(recipe).__name__}({options})" if options else repr(recipe.name)
