"""Turning the matmuls of an existing model to FP8, and back."""

import dataclasses
import fnmatch
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import lax

from nnx_fp8.errors import UserError
from nnx_fp8.layers.base import Fp8Layer, path_name
from nnx_fp8.layers.dot_general import Fp8DotGeneral
from nnx_fp8.layers.einsum import Fp8EinsumOp
from nnx_fp8.layers.grouped import Fp8GroupedLinear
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

    def __repr__(self) -> str:
        goal = f"FP8 ({self.recipe.name})" if self.recipe else "full precision"
        lines = [f"Converted to {goal}: {len(self.converted)}"]
        lines += [f"  {path or '(the model itself)'}" for path in self.converted]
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
            _convert_layer(layer, resolved)
            report.converted.append(path)
    return report


def matmul_layers(model: Any) -> dict[str, nnx.Module]:
    """Each layer that multiplies by a kernel, once, by its path. A hook counts as its layer."""
    kinds = (Fp8Layer, *_STOCK_LAYERS, *_NO_FP8_FORM)
    found = [(p, node) for p, node in nnx.iter_graph(model, graph=True) if isinstance(node, kinds)]
    hooks = {id(getattr(node, hook_name(node), None)) for _, node in found}
    return {path_name(path): node for path, node in found if id(node) not in hooks}


def fp8_part(layer: nnx.Module) -> Fp8Layer | None:
    """The module that holds a layer's recipe: the layer itself, or its hook."""
    part = layer if isinstance(layer, Fp8Layer) else getattr(layer, hook_name(layer), None)
    return part if isinstance(part, Fp8Layer) else None


def _convert_layer(layer: Any, recipe: Recipe | None) -> None:
    part, hook = fp8_part(layer), hook_name(layer)
    if recipe is None and part is not None and part is not layer:
        setattr(layer, hook, nnx.static(stock_hook(layer)))
    elif part is None and recipe is not None:
        part = Fp8EinsumOp(None) if isinstance(layer, nnx.Einsum) else Fp8DotGeneral(None)
        setattr(layer, hook, nnx.data(part))
    # The same recipe again keeps its histories.
    if part is not None and part.recipe != recipe:
        part._set_recipe(recipe, stack_shape(layer))


def _obstacle(layer: Any, min_size: int) -> str | None:
    if isinstance(layer, _NO_FP8_FORM):
        return f"{type(layer).__name__} has no FP8 form"
    if fp8_part(layer) is None:
        if getattr(layer, hook_name(layer)) not in (None, lax.dot_general, jnp.einsum):
            return f"has a {hook_name(layer)} of its own"
        if getattr(layer, "dot_general_cls", None) is not None:
            return "has a dot_general_cls of its own"
        if not _reaches_hook(layer):
            return f"{type(layer).__name__}.__call__ does its own matmul: use Fp8DotGeneral there"
    if hasattr(layer, "kernel"):
        shape = _kernel_shape(layer)
        if layer.kernel.shape[layer.kernel.ndim - len(shape) :] != shape:
            return "is stacked on an axis other than the first"
        if jnp.iscomplexobj(layer.kernel):
            return "has complex weights"
        if min(sides := _sides(layer)) < min_size:
            return f"{sides[0]} x {sides[1]} is below min_size={min_size}"
    return None


def _reaches_hook(layer: nnx.Module) -> bool:
    """False for a subclass whose methods mention neither the hook nor the inherited call."""
    own = [cls for cls in type(layer).__mro__ if not cls.__module__.startswith("flax.")]
    if not any("__call__" in vars(cls) for cls in own):
        return True
    methods = [m for cls in own for m in vars(cls).values() if hasattr(m, "__code__")]
    methods += [m.__wrapped__ for m in methods if hasattr(getattr(m, "__wrapped__", 0), "__code__")]
    return any({"__call__", hook_name(layer)} & set(m.__code__.co_names) for m in methods)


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


def hook_name(layer: nnx.Module) -> str:
    return "einsum_op" if isinstance(layer, nnx.Einsum) else "dot_general"


def stock_hook(layer: nnx.Module) -> Callable | None:
    if isinstance(layer, nnx.Einsum):
        return jnp.einsum
    return None if isinstance(layer, nnx.LinearGeneral) else lax.dot_general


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
    return layer.input_meta.shape[:-1] if layer._metas() else ()


def _sides(layer: Any) -> tuple[int, int]:
    """The numbers of input and output features."""
    if isinstance(layer, nnx.LinearGeneral):
        return math.prod(layer.in_features), math.prod(layer.out_features)
    if not isinstance(layer, nnx.Einsum):
        return layer.in_features, layer.out_features
    x, w, out = layer.einsum_str.replace("->", ",").split(",")
    before, _, after = w.partition("...")
    sizes = dict(zip(before, layer.kernel_shape, strict=False))
    sizes |= dict(zip(after[::-1], layer.kernel_shape[::-1], strict=False))
    contracted = math.prod(size for name, size in sizes.items() if name not in out)
    return contracted, math.prod(size for name, size in sizes.items() if name not in x)
