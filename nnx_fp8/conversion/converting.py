"""`convert`."""

from collections.abc import Callable, Mapping
from typing import Any

from flax import nnx

from nnx_fp8.conversion import coverage, filters
from nnx_fp8.conversion.filters import Filter
from nnx_fp8.conversion.report import ConversionReport
from nnx_fp8.conversion.survey import reaches_its_site, survey
from nnx_fp8.errors import UserError
from nnx_fp8.layers.kinds import LayerKind, OwnParam, matmul_layers
from nnx_fp8.layers.site import QWIX_MARK, QWIX_REFUSAL, sites_in
from nnx_fp8.layers.weights import WEIGHTS
from nnx_fp8.recipes import Recipe, RecipeLike, resolve

_STAYS = ", and stays in FP8 ({}). convert(model, None, include=...) takes it out"


def convert(
    model: nnx.Module,
    recipe: RecipeLike | Mapping[str, RecipeLike] = "delayed",
    *,
    include: Filter = None,
    exclude: Filter = None,
    min_size: int = 0,
    trace: Callable[[Any], object] | None = None,
) -> ConversionReport:
    """Gives the matmuls of `model` this recipe, in place. `recipe=None` converts back.

    Layers keep their Param objects and stay instances of their classes, so ties, shardings and an
    existing optimizer stay valid. Call it again with other filters to mix recipes.

    Args:
        model: Any NNX model.
        recipe: A name or a recipe. Or a map to those from layers' paths or from globs, such as
            `{"blocks.*": "delayed", "blocks.0.mlp": None}`, in which later entries win.
        include: Convert only these. A glob such as "blocks.*.mlp", which takes in everything
            under a path that it matches; a list of globs; or a function of path and layer.
        exclude: Leave these as they are.
        min_size: Leave layers with fewer input or output features than this.
        trace: A call of the model, such as `lambda model: model(x)`. The matmuls that it reaches
            on modules' own Params, as in `x @ self.w[...]`, are converted too, and go by the
            Param's path. It is traced on a copy, so it computes and changes nothing.

    >>> model = nnx.Sequential(nnx.Linear(512, 512, rngs=nnx.Rngs(0)))
    >>> convert(model, "rowwise")
    Converted to FP8 (rowwise): 1
      layers.0
    In FP8 now: 100.0% of the weights
    """
    asked = recipe.values() if isinstance(recipe, Mapping) else [recipe]
    recipes = tuple(dict.fromkeys(map(resolve, asked)))
    to_fp8 = any(recipes)
    if to_fp8 and any(hasattr(m, QWIX_MARK) for _, m in nnx.iter_modules(model, graph=True)):
        raise UserError(QWIX_REFUSAL)
    if trace is not None and (isinstance(trace, nnx.Module) or not callable(trace)):
        raise UserError("trace must be a function of the model: trace=lambda model: model(x).")
    found = None if trace is None else survey(model, trace)
    candidates = matmul_layers(model) | (found.new_layers if found else {})
    if not candidates and found is None and to_fp8:
        raise UserError(
            "This model has no nnx.Linear, nnx.LinearGeneral, nnx.Einsum or FP8 layer to convert. "
            "If it multiplies by its own Params, pass trace=lambda model: model(x)."
        )
    if isinstance(recipe, Mapping):
        wanted = _by_path(model, candidates, recipe)
    else:
        wanted = dict.fromkeys(candidates, recipes[0])
    left_out = dict.fromkeys(candidates.keys() - wanted.keys(), filters.NOT_INCLUDED)
    left_out |= filters.left_out(model, candidates, include, exclude)

    evaluating = {site.deterministic for _, site in sites_in(model)} == {True}
    converted, skipped, unchecked, bypassed = {}, {}, [], set()
    for path, layer in candidates.items():
        if reason := left_out.get(path) or layer.obstacle(min_size):
            skipped[path] = reason + (_STAYS.format(layer.recipe.name) if layer.recipe else "")
        elif (reaches := (found and path in found.flops) or reaches_its_site(layer)) is False:
            name = type(layer.module).__name__
            skipped[path] = f"{name}.__call__ does its own matmul: pass trace="
            bypassed.add(path)
        else:
            if wanted[path] or layer.site:
                layer.set_recipe(wanted[path])
                layer.unhook_if_idle()
            if evaluating and layer.site:  # A new one joins the others' mode.
                layer.site.deterministic = True
            converted[path] = layer
            unchecked += [path] if reaches is None and wanted[path] else []

    listed = [weight for layer in candidates.values() for weight in _weights_of(layer)]
    # A layer such as `nnx.Embed` has no site, but a matmul on its Param may have one now.
    by_hand = {id(layer.kernel) for layer in converted.values() if isinstance(layer, OwnParam)}
    for path in list(skipped):
        has_no_site = path in bypassed or candidates[path].why_no_site()
        if has_no_site and by_hand & set(map(id, _weights_of(candidates[path]))):
            del skipped[path]
    return ConversionReport(
        {path: wanted[path] for path in converted} if isinstance(recipe, Mapping) else recipes[0],
        list(converted),
        skipped | (coverage.left_out(model, listed, found) if to_fp8 else {}),
        unchecked,
        doubtful=coverage.doubts({path: x for path, x in converted.items() if x.recipe}),
        weight_share=coverage.weight_share(model, found),
        flop_share=coverage.flop_share(model, found) if found else None,
    )


def _by_path(
    model: nnx.Module, layers: dict[str, LayerKind], recipes: Mapping[str, RecipeLike]
) -> dict[str, Recipe | None]:
    """The recipe of each layer that a key names. A layer's own path names no other layer."""
    return {
        path: resolve(recipe)
        for key, recipe in recipes.items()
        for path in ([key] if key in layers else filters.matching(model, layers, "path", key))
    }


def _weights_of(layer: LayerKind) -> list[Any]:
    if layer.kernel is not None:
        return [layer.kernel]
    return [value for value in vars(layer.module).values() if isinstance(value, WEIGHTS)]
