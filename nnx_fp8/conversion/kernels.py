"""Choosing the kernels that `compress` and `add_lora` act on."""

import collections
from typing import Any, NamedTuple

from flax import nnx

from nnx_fp8.conversion import filters, layers
from nnx_fp8.conversion.filters import Filter
from nnx_fp8.errors import UserError, warn_once
from nnx_fp8.layers.grouped import Fp8GroupedLinear
from nnx_fp8.layers.hooks import einsum_axes
from nnx_fp8.layers.own_params import ParamSite
from nnx_fp8.numerics.stored import KernelAxes


class Kernel(NamedTuple):
    layer: Any
    variable: nnx.Variable
    axes: KernelAxes


def chosen_kernels(model: nnx.Module, include: Filter, exclude: Filter) -> dict[str, Kernel]:
    """By their layers' paths. A layer that cannot take part is named in a warning."""
    found, aliases = layers.matmul_layers(model), filters.aliases_in(model)
    chosen = found if include is None else filters.matching("include", include, found, aliases)
    excluded = () if exclude is None else filters.matching("exclude", exclude, found, aliases)
    variables, holders = layers.kernels_in(model), _holders(model)
    kernels, left, normalized = {}, [], normalized_params(model)
    for path, layer in found.items():
        if path not in chosen or path in excluded:
            continue
        if isinstance(layer, layers.NO_FP8_FORM):
            continue
        variable, axes = variables.get(id(layer)), _axes(layer)
        if variable is None or axes is None:
            left.append(f"{path} (its kernel is not used as one plain matrix product)")
        elif holders[id(variable)] > 1:
            left.append(f"{path} (its kernel is tied to another layer's)")
        elif id(variable) in normalized:
            left.append(f"{path} ({normalized[id(variable)]} rewrites its kernel in each call)")
        elif obstacle := layers.obstacle(layer, 0):
            left.append(f"{path} ({obstacle})")
        elif layers.fp8_part(layer) is None and layers.calls_hook(layer) is False:
            left.append(f"{path} (its __call__ does its own matmul)")
        else:
            kernels[path] = Kernel(layer, variable, axes)
    if not kernels:
        raise UserError(
            f"No chosen layer has a kernel to act on{': ' * bool(left)}{'; '.join(left)}. If the "
            "model multiplies by its own Params, call fp8.convert(model, recipe, trace=...) first."
        )
    if left:
        warn_once(f"Left as they are: {'; '.join(left)}. exclude= silences this.")
    return kernels


def normalized_params(model: nnx.Module) -> dict[int, str]:
    """By their ids, the Params that a wrapper normalizes in place, with the wrapper's kind.

    Such a Param can be neither frozen nor compressed: the wrapper would pass it over, or fail.
    """
    found = {}
    for _, module in nnx.iter_modules(model, graph=True):
        if isinstance(module, nnx.SpectralNorm | nnx.WeightNorm):
            for _, node in nnx.iter_graph(module.layer_instance, graph=True):
                if isinstance(node, nnx.Param) and node.ndim > 1:
                    found[id(node)] = type(module).__name__
    return found


def _holders(model: nnx.Module) -> collections.Counter[int]:
    """How many modules hold each Variable, by its id."""
    modules = {id(module): module for _, module in nnx.iter_modules(model, graph=True)}
    return collections.Counter(id(x) for module in modules.values() for x in vars(module).values())


def _axes(layer: Any) -> KernelAxes | None:
    if isinstance(layer, ParamSite):
        return layer.axes
    if isinstance(layer, Fp8GroupedLinear):
        return KernelAxes(batch=(-3,))
    if isinstance(layer, nnx.Einsum):
        return einsum_axes(*layer.einsum_str.replace("->", ",").split(","))
    if isinstance(layer, nnx.LinearGeneral):
        batch, summed = len(layer.batch_axis), len(layer.in_features)
        rank = batch + summed + len(layer.out_features)
        return KernelAxes.of(rank, range(batch, batch + summed), range(batch))
    return KernelAxes() if isinstance(layer, nnx.Linear) else None
