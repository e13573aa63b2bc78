"""Turning the matmuls of an existing model to FP8, and back."""

import dataclasses
import fnmatch
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from nnx_fp8.errors import UserError
from nnx_fp8.layers import hooks
from nnx_fp8.layers.grouped import Fp8GroupedLinear
from nnx_fp8.layers.hooks import hook_name
from nnx_fp8.layers.site import Site, path_name
from nnx_fp8.recipes import Recipe, RecipeLike, resolve

Filter = str | Sequence[str] | Callable[[str, nnx.Module], bool] | None

_STOCK_LAYERS = (nnx.Linear, nnx.LinearGeneral, nnx.Einsum)
_NO_FP8_FORM = (nnx.Conv, nnx.ConvTranspose, nnx.Embed, nnx.LoRA)


@dataclasses.dataclass(frozen=True)
class ConversionReport:
    """What `convert` did, by path: the layers that now have the recipe, and why others do not."""

    recipe: Recipe | None
    converted: list[str]
    skipped: dict[str, str]
    unchecked: list[str] = dataclasses.field(default_factory=list)
    """Converted subclasses whose own `__call__` could not be tried, and may bypass FP8."""

    def __repr__(self) -> str:
        goal = f"FP8 ({self.recipe.name})" if self.recipe else "full precision"
        lines = [f"Converted to {goal}: {len(self.converted)}"]
        lines += [f"  {path or '(the model itself)'}" for path in self.converted]
        if self.unchecked:
            lines.append(
                f"Check with fp8.verify that these reach FP8, since their own __call__ could not "
                f"be tried: {', '.join(self.unchecked)}"
            )
        if self.skipped:
            width = max(map(len, self.skipped))
            lines.append(f"Skipped: {len(self.skipped)}")
            lines += [f"  {path:{width}}  {why}" for path, why in self.skipped.items()]
        return "\n".join(lines)


def convert(
    model: nnx.Module,
    recipe: RecipeLike = "delayed",
    *,
    include: Filter = None,
    exclude: Filter = None,
    min_size: int = 0,
) -> ConversionReport:
    """Gives the linear layers of `model` this recipe, in place. `recipe=None` converts back.

    Layers keep their class and their Param objects, so ties, shardings and an existing
    optimizer stay valid. Call it again with other filters to mix recipes.

    Args:
        model: Any NNX model.
        recipe: A name or a recipe.
        include: Convert only these. A glob such as "blocks.*.mlp", which takes in everything
            under a path that it matches; a list of globs; or a function of path and layer.
        exclude: Leave these as they are.
        min_size: Leave layers with fewer input or output features than this.

    >>> model = nnx.Sequential(nnx.Linear(8, 8, rngs=nnx.Rngs(0)))
    >>> convert(model, "rowwise")
    Converted to FP8 (rowwise): 1
      layers.0
    """
    resolved = resolve(recipe)
    layers = matmul_layers(model)
    if not layers:
        raise UserError(
            "This model has no nnx.Linear, nnx.LinearGeneral, nnx.Einsum or FP8 layer to "
            "convert. For a matmul of your own, use Fp8DotGeneral."
        )
    aliases = _aliases(model)
    included = _matching("include", include, layers, aliases) if include is not None else layers
    excluded = _matching("exclude", exclude, layers, aliases) if exclude is not None else ()

    report = ConversionReport(resolved, [], {})
    for path, layer in layers.items():
        if path not in included or path in excluded:
            report.skipped[path] = "excluded" if path in excluded else "not included"
        elif obstacle := _obstacle(layer, min_size):
            report.skipped[path] = obstacle
        else:
            _convert_if_possible(path, layer, report)
    return report


def matmul_layers(model: Any) -> dict[str, nnx.Module]:
    """Each layer that multiplies by a kernel, once, by its path. A hook counts as its layer."""
    kinds = (Site, *_STOCK_LAYERS, *_NO_FP8_FORM)
    found = [(p, node) for p, node in nnx.iter_graph(model, graph=True) if isinstance(node, kinds)]
    hooked = {id(getattr(node, hook_name(node), None)) for _, node in found}
    return {path_name(path): node for path, node in found if id(node) not in hooked}


def fp8_part(layer: nnx.Module) -> Site | None:
    """The module that holds a layer's recipe: the layer itself, or its hook."""
    part = layer if isinstance(layer, Site) else getattr(layer, hook_name(layer), None)
    return part if isinstance(part, Site) else None


def _convert_if_possible(path: str, layer: nnx.Module, report: ConversionReport) -> None:
    reaches = fp8_part(layer) is not None or _calls_hook(layer)
    if reaches is False:
        name = type(layer).__name__
        report.skipped[path] = f"{name}.__call__ does its own matmul: use Fp8DotGeneral there"
        return
    _convert_layer(layer, report.recipe)
    report.converted.append(path)
    if reaches is None and report.recipe is not None:
        report.unchecked.append(path)


def _convert_layer(layer: Any, recipe: Recipe | None) -> None:
    site = fp8_part(layer)
    if recipe is None and site is not layer:
        if site is not None:
            hooks.remove(layer)
        return
    (site or hooks.install(layer)).set_recipe(recipe, stack_shape(layer))


def _obstacle(layer: Any, min_size: int) -> str | None:
    if isinstance(layer, _NO_FP8_FORM):
        return f"{type(layer).__name__} has no FP8 form"
    if fp8_part(layer) is None:
        if getattr(layer, hook_name(layer)) not in (None, lax.dot_general, jnp.einsum):
            return f"has a {hook_name(layer)} of its own"
        if getattr(layer, "dot_general_cls", None) is not None:
            return "has a dot_general_cls of its own"
    if hasattr(layer, "kernel"):
        shape = _kernel_shape(layer)
        if layer.kernel.shape[layer.kernel.ndim - len(shape) :] != shape:
            return "is stacked on an axis other than the first"
        if jnp.iscomplexobj(layer.kernel):
            return "has complex weights"
        if min(sides := _sides(layer)) < min_size:
            return f"{sides[0]} x {sides[1]} is below min_size={min_size}"
    return None


class _Reached(Exception):
    """Ends a trial call at the hook."""


def _calls_hook(layer: Any) -> bool | None:
    """Whether a subclass's own `__call__` gets to the hook. None if a trial call cannot tell.

    The trial is traced on a copy, so it computes and changes nothing.
    """
    if type(layer).__call__ in [stock.__call__ for stock in _STOCK_LAYERS]:
        return True
    stack = stack_shape(layer)
    graphdef, state = nnx.split(layer, graph=True)

    def hook(*args: object, **kwargs: object) -> NoReturn:
        raise _Reached

    def unstacked(x: jax.Array) -> jax.Array:
        return x[(0,) * len(stack)] if x.shape[: len(stack)] == stack else x

    def trial(state: nnx.State) -> None:
        copy = nnx.merge(graphdef, jax.tree.map(unstacked, state))
        setattr(copy, hook_name(layer), nnx.static(hook))
        parameters = inspect.signature(copy).parameters.values()
        required = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
        copy(*[jnp.zeros(_input_shape(layer))] * max(len(required), 1))

    try:
        jax.eval_shape(trial, state)
    except _Reached:
        return True
    except Exception:  # The user's code may fail in any way on arguments that we made up.
        return None
    return False


def _input_shape(layer: Any) -> tuple[int, ...]:
    """The shape of an input that a stock layer of these sizes usually takes."""
    if isinstance(layer, nnx.LinearGeneral):
        return (*(layer.batch_axis.values() or (1,)), *layer.in_features)
    if isinstance(layer, nnx.Einsum):
        sizes = _einsum_sizes(layer)
        return tuple(sizes.get(name, 1) for name in layer.einsum_str.split(",")[0].strip("."))
    return (1, layer.in_features)


def _matching(
    name: str, wanted: Filter, layers: dict[str, nnx.Module], aliases: dict[int, list[str]]
) -> set[str]:
    tests = [wanted] if isinstance(wanted, str) or callable(wanted) else list(wanted or ())

    def matches(test: Any, path: str, layer: nnx.Module) -> bool:
        if callable(test):
            return test(path, layer)
        return any(fnmatch.fnmatchcase(path, glob) for glob in (test, f"{test}.*"))

    found: set[str] = set()
    for test in tests:
        hits = {
            path
            for path, layer in layers.items()
            if any(matches(test, alias, layer) for alias in aliases.get(id(layer), [path]))
        }
        if not hits:
            raise UserError(f"{name}={test!r} matches no layer. The layers: {', '.join(layers)}.")
        found |= hits
    return found


def _aliases(model: nnx.Module) -> dict[int, list[str]]:
    """Every path of each module, since a filter may name a shared layer by any of them."""
    paths: dict[int, list[str]] = {}

    def visit(node: Any, path: tuple, ancestors: frozenset[int]) -> None:
        paths.setdefault(id(node), []).append(path_name(path))
        for key, child in nnx.iter_children(node, graph=True):
            if isinstance(child, nnx.Pytree) and id(child) not in ancestors:
                visit(child, (*path, key), ancestors | {id(child)})

    visit(model, (), frozenset([id(model)]))
    return paths


def _kernel_shape(layer: Any) -> tuple[int, ...]:
    """The shape that the layer gave its kernel, before any stacking."""
    if isinstance(layer, nnx.Einsum):
        return tuple(layer.kernel_shape)
    if isinstance(layer, nnx.LinearGeneral):
        return (*layer.batch_axis.values(), *layer.in_features, *layer.out_features)
    groups = (layer.num_groups,) if isinstance(layer, Fp8GroupedLinear) else ()
    return (*groups, layer.in_features, layer.out_features)


def stack_shape(layer: Any) -> tuple[int, ...]:
    """The leading axes that `nnx.vmap` added, over which each layer needs its own history."""
    if hasattr(layer, "kernel"):
        return layer.kernel.shape[: layer.kernel.ndim - len(_kernel_shape(layer))]
    return layer.stack_shape() or ()


def _sides(layer: Any) -> tuple[int, int]:
    """The numbers of input and output features."""
    if isinstance(layer, nnx.LinearGeneral):
        return math.prod(layer.in_features), math.prod(layer.out_features)
    if not isinstance(layer, nnx.Einsum):
        return layer.in_features, layer.out_features
    x, _, out = layer.einsum_str.replace("->", ",").split(",")
    sizes = _einsum_sizes(layer)
    contracted = math.prod(size for name, size in sizes.items() if name not in out)
    return contracted, math.prod(size for name, size in sizes.items() if name not in x)


def _einsum_sizes(layer: nnx.Einsum) -> dict[str, int]:
    """The size of each axis that the equation names in the kernel."""
    before, _, after = layer.einsum_str.replace("->", ",").split(",")[1].partition("...")
    sizes = dict(zip(before, layer.kernel_shape, strict=False))
    return sizes | dict(zip(after[::-1], layer.kernel_shape[::-1], strict=False))
