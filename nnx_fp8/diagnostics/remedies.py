"""Judges the measurements of `diagnose`, and proposes the smallest change that mends a model.

`health.py` calls `propose`. A finer recipe is tried first, and a product leaves FP8 only where that
is not enough.
"""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence

from nnx_fp8.diagnostics.measurements import LayerHealth, Measurement
from nnx_fp8.recipes import Recipe

# A layer with a larger relative error is damaged. Rounding alone gives 0.04 to 0.08.
_DAMAGED = 0.15
# The limit for four bits, where rounding gives 0.13 to 0.18, and zeroes a tenth of the values.
_DAMAGED_FP4 = 0.35
# The losses with and without FP8 are far apart if they differ by this share.
_FAR_APART = 0.01
# One batch's gap in the loss is mostly noise, so the gradients are consulted too. If the mean
# cosine between those with and without FP8 is below this, a quarter of `_FAR_APART` is enough.
_TURNED = 0.98
# A proposal for sound layers leaves at most this share of their noise in the loss. It gains less
# than that on other batches, since the noisiest layers of one batch are partly so by chance.
_GOAL = 0.25
# A finer recipe for all layers is worth proposing if it leaves at most this share of the noise.
_WORTHWHILE = 0.8
_SWITCHES = ("quantize_forward", "quantize_input_grad", "quantize_kernel_grad")

Proposal = dict[str, Recipe | None]
# The layers at each path. A stack of scanned layers has one path, and so one recipe.
_Stacks = dict[str, list[LayerHealth]]


def is_damaged(layer: Measurement) -> bool:
    """Returns whether a layer's error is well above what rounding alone gives in its recipe."""
    return layer.error > _limit(layer.recipe)


def _limit(recipe: Recipe) -> float:
    """Returns the relative error above which a layer in this recipe counts as damaged."""
    return _DAMAGED_FP4 if recipe.has_four_bits else _DAMAGED


def far_apart(loss: float, fp8_loss: float) -> bool:
    """Returns whether the two losses differ by more than 1% of `loss`, or either is NaN."""
    return not abs(fp8_loss - loss) <= _FAR_APART * abs(loss)


def mean_cosine(layers: Sequence[LayerHealth]) -> float:
    """Returns the mean cosine between the layers' gradients with and without FP8, or else 1."""
    cosines = [layer.cosine for layer in layers if layer.cosine is not None]
    return sum(cosines) / len(cosines) if cosines else 1.0


def chance(layers: Sequence[LayerHealth]) -> float:
    """Estimates the standard deviation that random rounding errors give this batch's FP8 loss."""
    return math.sqrt(sum(layer.loss_noise for layer in layers))


def rounding_adds_up(layers: Sequence[LayerHealth], loss: float, fp8_loss: float) -> bool:
    """Returns whether FP8 raises the loss by more than chance, though no one layer may show it."""
    gap = fp8_loss - loss
    if mean_cosine(layers) < _TURNED:
        return gap > _FAR_APART / 4 * abs(loss)
    return far_apart(loss, fp8_loss) and gap > 2 * chance(layers)


def propose(
    layers: Sequence[LayerHealth], loss: float, fp8_loss: float
) -> tuple[list[str], Proposal]:
    """Returns the names of the worst layers, and better recipes by path.

    If any layer is damaged, only that damage is mended. Otherwise it looks for rounding that adds
    up over the layers. A sound model gives an empty list and an empty proposal.
    """
    stacks: _Stacks = collections.defaultdict(list)
    for layer in layers:
        stacks[layer.path].append(layer)
    if not math.isfinite(loss):
        return [], {}
    if damaged := [layer for layer in layers if is_damaged(layer)]:
        return [x.name for x in damaged], {x.path: _cure(stacks[x.path]) for x in damaged}
    if not rounding_adds_up(layers, loss, fp8_loss):
        return [], {}
    mean = sum(layer.loss_noise for layer in layers) / len(layers)
    return [x.name for x in layers if x.loss_noise > 2 * mean], _quieter(stacks)


def _cure(stack: list[LayerHealth]) -> Recipe | None:
    """Returns the recipe that mends a damaged layer, or a whole stack of them.

    That is the first candidate under which none is damaged; or else their own recipe, with the
    damaged products out of FP8; or else None, for no FP8.
    """
    for i, candidate in enumerate(stack[0].candidates):
        if not any(is_damaged(layer.candidates[i]) for layer in stack):
            return candidate.recipe
    errors = map(max, zip(*(layer.product_errors for layer in stack), strict=True))
    limit = _limit(stack[0].recipe)
    off = [name for name, error in zip(_SWITCHES, errors, strict=True) if error > limit]
    return _without(stack[0].recipe, off)


def _without(recipe: Recipe, switches: Sequence[str]) -> Recipe | None:
    """Returns `recipe` with these `quantize_*` fields off, or None if no product is left in FP8."""
    rest = dataclasses.replace(recipe, **dict.fromkeys(switches, False))  # type: ignore[arg-type]
    return rest if any(product.lhs for product in rest.table()) else None


def _quieter(stacks: _Stacks) -> Proposal:
    """Proposes recipes that cut the layers' total loss noise to at most `_GOAL` of what it is.

    It takes a finer recipe everywhere if that helps, and then takes the noisiest forward products
    out of FP8. Only the forward product bears on the loss, so the other two stay in FP8.
    """

    def noise(measured: Mapping[str, Sequence[Measurement]]) -> dict[str, float]:
        return {path: sum(x.loss_noise for x in stack) for path, stack in measured.items()}

    count = len(next(iter(stacks.values()))[0].candidates)
    finer = [{p: [x.candidates[i] for x in s] for p, s in stacks.items()} for i in range(count)]
    before = sum(noise(stacks).values())
    # Take the first candidate that reaches the goal, or else the least noisy one.
    best = min(finer, key=lambda m: max(sum(noise(m).values()), _GOAL * before), default=stacks)
    chosen = best if sum(noise(best).values()) <= _WORTHWHILE * before else stacks

    recipes: Proposal = {path: stack[0].recipe for path, stack in chosen.items()}
    left = noise(chosen)
    for path in sorted(left, key=lambda path: -left[path] / len(stacks[path])):
        if sum(left.values()) > _GOAL * before:
            recipes[path], left[path] = _without(chosen[path][0].recipe, _SWITCHES[:1]), 0
    return {path: recipe for path, recipe in recipes.items() if recipe != stacks[path][0].recipe}
