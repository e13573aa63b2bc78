"""What `diagnose` proposes: the least that mends a model, in FP8 for as long as that helps."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

from nnx_fp8.diagnostics.measurements import LayerHealth, Measurement
from nnx_fp8.recipes import Recipe

# Rounding alone gives a product a relative error of 0.04 to 0.08.
_DAMAGED = 0.15
# Two losses are far apart if they differ by this share.
_FAR_APART = 0.01
# A layer is sensitive if it adds this many times the mean layer's noise to the loss.
_SENSITIVE = 2
# The share of sound layers whose forward product a proposal may take out of FP8.
_SPARED = 0.1
_SWITCHES = ("quantize_forward", "quantize_input_grad", "quantize_kernel_grad")

Proposal = dict[str, Recipe | None]
# The layers at each path. A stack of scanned layers has one path, and so one recipe.
_Stacks = dict[str, list[LayerHealth]]


def is_damaged(layer: Measurement) -> bool:
    return layer.error > _DAMAGED


def far_apart(loss: float, fp8_loss: float) -> bool:
    return not abs(fp8_loss - loss) <= _FAR_APART * abs(loss)


def propose(
    layers: Sequence[LayerHealth],
    loss: float,
    fp8_loss: float,
    loss_with: Callable[[Proposal], float],
) -> tuple[list[str], Proposal, float | None]:
    """The names of the worst layers, a proposal, and the loss that `loss_with` measured for it."""
    stacks: _Stacks = collections.defaultdict(list)
    for layer in layers:
        stacks[layer.path].append(layer)
    worst = [x.name for x in layers if is_damaged(x)]
    if not math.isfinite(loss):
        return worst, {}, None
    cures = {path: _cure(stack) for path, stack in stacks.items() if any(map(is_damaged, stack))}
    cured_loss = loss_with(cures) if cures else fp8_loss
    gap = cured_loss - loss
    if not (far_apart(loss, cured_loss) and gap > 0):
        return worst, cures, cured_loss if cures else None

    # The measured noise predicts the loss only roughly, so each step is tried on the batch.
    tolerated = _SENSITIVE * sum(x.loss_noise for x in layers) / len(layers)
    sensitive = [x for x in layers if x.loss_noise > tolerated]
    worst += [x.name for x in sensitive if not is_damaged(x)]
    tried: list[tuple[float, Proposal]] = []
    for step in _steps(stacks, {x.path for x in sensitive}):
        if all(step | cures != earlier for _, earlier in tried) and step.keys() - cures.keys():
            tried.append((loss_with(step | cures), step | cures))
            if tried[-1][0] - loss <= gap / 3:
                break
    best_loss, best = min(tried, key=lambda trial: trial[0], default=(cured_loss, cures))
    if best_loss - loss <= gap / 2:
        return worst, best, best_loss
    return worst, cures, cured_loss if cures else None


def _cure(stack: list[LayerHealth]) -> Recipe | None:
    """A finer recipe; or else the layers' own, without the damaged products; or else no FP8."""
    for i, candidate in enumerate(stack[0].candidates):
        if not any(is_damaged(layer.candidates[i]) for layer in stack):
            return candidate.recipe
    errors = map(max, zip(*(layer.product_errors for layer in stack), strict=True))
    off = [name for name, error in zip(_SWITCHES, errors, strict=True) if error > _DAMAGED]
    return _without(stack[0].recipe, off)


def _without(recipe: Recipe, switches: Sequence[str]) -> Recipe | None:
    rest = dataclasses.replace(recipe, **dict.fromkeys(switches, False))  # type: ignore[arg-type]
    return rest if any(product.lhs for product in rest.table()) else None


def _steps(stacks: _Stacks, sensitive: set[str]) -> Iterator[Proposal]:
    """Proposals for layers that are sound one by one, from the smallest change to the largest."""
    layers = [layer for stack in stacks.values() for layer in stack]
    finer: list[Proposal] = [
        {path: candidate.recipe for path, s in stacks.items() if s[0].recipe != candidate.recipe}
        for candidate in layers[0].candidates
    ]
    for everywhere in finer:
        yield {path: recipe for path, recipe in everywhere.items() if path in sensitive}
        yield everywhere

    # Only the forward product bears on the loss, so the other two stay in FP8.
    room, spared = _SPARED * len(layers), []
    for path in sorted(sensitive, key=lambda p: -sum(x.loss_noise for x in stacks[p])):
        if len(stacks[path]) <= room:
            room -= len(stacks[path])
            spared.append(path)
    for base in [{}, *finer[:1]]:
        recipes = {path: base.get(path) or stacks[path][0].recipe for path in spared}
        yield base | {path: _without(r, _SWITCHES[:1]) for path, r in recipes.items()}
