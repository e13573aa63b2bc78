"""`convert`."""

from collections.abc import Callable
from typing import Any

from flax import nnx

from nnx_fp8.conversion import coverage, filters, layers
from nnx_fp8.conversion.filters import Filter
from nnx_fp8.conversion.report import ConversionReport
from nnx_fp8.conversion.survey import Survey, Use, survey
from nnx_fp8.errors import UserError
from nnx_fp8.layers import hooks, own_params
from nnx_fp8.layers.own_params import ParamSite
from nnx_fp8.layers.site import QWIX_MARK, QWIX_REFUSAL, sites_in
from nnx_fp8.layers.weights import WEIGHTS
from nnx_fp8.recipes import Recipe, RecipeLike, resolve


def convert(
    model: nnx.Module,
    recipe: RecipeLike = "delayed",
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
        recipe: A name or a recipe.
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
    resolved = resolve(recipe)
    if resolved and any(hasattr(m, QWIX_MARK) for _, m in nnx.iter_modules(model, graph=True)):
        raise UserError(QWIX_REFUSAL)
    if trace is not None and (isinstance(trace, nnx.Module) or not callable(trace)):
        raise UserError("trace must be a function of the model: trace=lambda model: model(x).")
    found = None if trace is None else survey(model, trace)
    uses = found.uses if found else {}
    candidates = layers.matmul_layers(model) | {path: _site_for(use) for path, use in uses.items()}
    if not candidates and found is None and resolved is not None:
        raise UserError(
            "This model has no nnx.Linear, nnx.LinearGeneral, nnx.Einsum or FP8 layer to convert. "
            "If it multiplies by its own Params, pass trace=lambda model: model(x)."
        )
    aliases = filters.aliases_in(model)
    chosen = (
        candidates if include is None else filters.matching("include", include, candidates, aliases)
    )
    excluded = () if exclude is None else filters.matching("exclude", exclude, candidates, aliases)

    kernels = layers.kernels_in(model)
    kernels |= {id(candidates[path]): _param_of(use) for path, use in uses.items()}
    evaluating = {site.deterministic for _, site in sites_in(model)} == {True}
    converted, skipped, unchecked, bypassed = {}, {}, [], set()
    for path, layer in candidates.items():
        if path not in chosen or path in excluded:
            skipped[path] = "excluded" if path in excluded else "not included"
        elif obstacle := layers.obstacle(layer, min_size) or _oddly_stacked(uses.get(path)):
            skipped[path] = obstacle
        elif (reaches := _reaches_its_site(path, layer, found)) is False:
            skipped[path] = f"{type(layer).__name__}.__call__ does its own matmul: pass trace="
            bypassed.add(path)
        else:
            _set_recipe(model, path, layer, resolved, uses.get(path))
            if evaluating and (site := layers.fp8_part(layer)):  # A new one joins the others' mode.
                site.deterministic = True
            converted[path] = layer
            unchecked += [path] if reaches is None and resolved else []

    def params_of(path: str) -> list[nnx.Variable]:
        layer = candidates[path]
        own: list[nnx.Variable] = [
            value for value in vars(layer).values() if isinstance(value, WEIGHTS)
        ]
        return [kernels[id(layer)]] if id(layer) in kernels else own

    listed = [param for path in candidates for param in params_of(path)]
    # A layer such as `nnx.Embed` has no site, but a matmul on its Param may have one now.
    by_hand = {id(kernels[id(site)]) for site in converted.values() if isinstance(site, ParamSite)}
    for path in list(skipped):
        has_no_site = path in bypassed or layers.cannot_have_site(candidates[path])
        if has_no_site and any(id(param) in by_hand for param in params_of(path)):
            del skipped[path]
    return ConversionReport(
        resolved,
        list(converted),
        skipped | (coverage.left_out(model, listed, found) if resolved else {}),
        unchecked,
        doubtful=coverage.doubts(converted) if resolved else {},
        weight_share=coverage.weight_share(model, found),
        flop_share=coverage.flop_share(model, found) if found else None,
    )


def _param_of(use: Use) -> nnx.Param:
    return own_params.param_at(use.module, use.keys)


def _site_for(use: Use) -> ParamSite:
    """A site that is not yet part of the model."""
    site = ParamSite(use.keys, _param_of(use).shape[: -len(use.shape)], use.groups, use.sides)
    site.axes = use.axes
    return site


def _oddly_stacked(use: Use | None) -> str | None:
    if use is None or _param_of(use).ndim == len(use.shape):
        return None
    fits = _param_of(use).shape[-len(use.shape) :] == use.shape
    return None if fits else "is stacked on an axis other than the first"


def _reaches_its_site(path: str, layer: Any, found: Survey | None) -> bool | None:
    traced = found is not None and path in found.flops
    return traced or layers.fp8_part(layer) is not None or layers.calls_hook(layer)


def _set_recipe(
    model: nnx.Module, path: str, layer: Any, recipe: Recipe | None, use: Use | None
) -> None:
    site = layers.fp8_part(layer)
    if site is not None or recipe is not None:
        (site or hooks.install(layer)).set_recipe(recipe, layers.stack_shape(layer))
    if use is not None and recipe is not None:
        own_params.install(use.module, path.removeprefix(use.path).lstrip("."), layer)
    remove_idle_site(model, layer)


def remove_idle_site(model: nnx.Module, layer: Any) -> None:
    """Takes away a site that was added to a layer, if it has no recipe and no adapter any more."""
    site = layers.fp8_part(layer)
    if site is None or site.recipe is not None or site.adapter is not None:
        return
    if isinstance(site, ParamSite):
        for _, module in list(nnx.iter_modules(model, graph=True)):
            if site in own_params.sites_of(module).values():
                own_params.remove(module, site)
    elif site is not layer:
        hooks.remove(layer)
