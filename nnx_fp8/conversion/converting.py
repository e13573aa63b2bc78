"""`convert`, which switches the matmuls of an existing model to FP8, or back.

It finds layers by `layers/kinds.py` and `survey.py`, chooses among them by `filters.py`, and fills
its report from `coverage.py`.
"""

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
    """Switches the matmuls of `model` to an FP8 recipe, in place. `recipe=None` switches them back.

    It converts `nnx.Linear`, `nnx.LinearGeneral` and `nnx.Einsum`, and so the projections of
    `nnx.MultiHeadAttention`. It also takes an `nnx.Conv` that is 1 x 1 or a patch embedding, and
    changes the recipe of this package's own layers. Layers that the call does not choose stay as
    they are, so call it again with other filters to mix recipes.

    Layers keep their Param objects and stay instances of their classes, so ties, shardings and an
    existing optimizer stay valid. A Flax layer gets a hook that holds its histories, as in
    `layer.dot_general.input_meta`, and `layer.recipe` then gets and sets its recipe. The kernel's
    gradient keeps the precision that it had. Call `model.eval()` after converting, since a stock
    layer has no mode to pass on to its hook.

    With `trace`, it also converts `@`, `jnp.dot`, `jnp.einsum`, `lax.dot_general` and
    `lax.ragged_dot` on a module's own Params. The Param may first be cast, sliced, reshaped,
    transposed or multiplied by a scalar, and the matmul may lie in a `jit`, `scan`, `cond`, `vmap`
    or `checkpoint`. Such a module keeps its histories in `module.fp8_sites`, and becomes an
    instance of a subclass of its class. Call its methods through the instance, since
    `Class.method(module, x)` is the unconverted function.

    Args:
        model: Any NNX model.
        recipe: A recipe's name, a recipe object, or `None` for no FP8. Or a map to those from
            layers' paths or globs, such as `{"blocks.*": "delayed", "blocks.0.mlp": None}`, in
            which later entries win.
        include: The layers to convert, by default all. A glob such as `"blocks.*.mlp"`, which takes
            in everything under a path that it matches; a list of globs; or a function
            `(path, layer) -> bool`.
        exclude: The layers to leave as they are, in the same forms. It overrides `include`.
        min_size: Layers with fewer input or output features than this are left as they are.
        trace: A call of the model, such as `lambda model: model(x)`, that reaches the matmuls on
            modules' own Params. Each goes by its Param's path, with `@2`, `@3` and so on if several
            modules multiply by one Param. The call is traced on a copy, so it computes and changes
            nothing.

    Returns:
        A `ConversionReport`. Print it, or read `.converted`, `.skipped`, `.doubtful`,
        `.weight_share` and, with `trace`, `.flop_share`.

    Raises:
        UserError: If a filter or a key of the map matches no layer, if the model has nothing to
            convert, or if Qwix has wrapped it.

    Examples:
        >>> rngs = nnx.Rngs(0)
        >>> model = nnx.Sequential(nnx.Linear(32, 32, rngs=rngs), nnx.Linear(32, 8, rngs=rngs))
        >>> report = fp8.convert(model, "rowwise", exclude="layers.1")
        >>> report.converted, report.skipped, report.weight_share
        (['layers.0'], {'layers.1': 'excluded'}, 0.8)
        >>> model.layers[0].recipe.name
        'rowwise'

        A module that multiplies by hand needs `trace`:

        >>> class Projection(nnx.Module):
        ...     def __init__(self):
        ...         self.w = nnx.Param(jnp.ones((32, 32)))
        ...
        ...     def __call__(self, x):
        ...         return x @ self.w[...]
        >>> fp8.convert(Projection(), trace=lambda model: model(jnp.ones((4, 32)))).converted
        ['w']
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
            if evaluating and layer.site:  # A new site joins the others in `eval()` mode.
                layer.site.deterministic = True
            converted[path] = layer
            unchecked += [path] if reaches is None and wanted[path] else []

    listed = [weight for layer in candidates.values() for weight in _weights_of(layer)]
    # A layer such as `nnx.Embed` has no site. It is not reported as skipped if a matmul by hand on
    # its Param was converted.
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
    """Expands a map from paths or globs to recipes into one recipe for each layer that it names.

    Later keys win. A key that is exactly a layer's path names that layer alone.
    """
    return {
        path: resolve(recipe)
        for key, recipe in recipes.items()
        for path in ([key] if key in layers else filters.matching(model, layers, "path", key))
    }


def _weights_of(layer: LayerKind) -> list[Any]:
    """Returns a layer's kernel in a list, or if it has none, all weights that it holds directly."""
    if layer.kernel is not None:
        return [layer.kernel]
    return [value for value in vars(layer.module).values() if isinstance(value, WEIGHTS)]
