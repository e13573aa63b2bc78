"""Chooses the kernels, or weight matrices, that `compress` and `add_lora` can act on.

Both need more than `convert` does: a kernel that one layer alone uses, as a plain matrix product.
"""

import collections

from flax import nnx

from nnx_fp8.conversion import filters
from nnx_fp8.conversion.filters import Filter
from nnx_fp8.conversion.survey import reaches_its_site
from nnx_fp8.errors import UserError, warn_once
from nnx_fp8.layers.kinds import Conv, LayerKind, NoFp8Form, matmul_layers
from nnx_fp8.layers.weights import WEIGHTS


def chosen_kernels(model: nnx.Module, include: Filter, exclude: Filter) -> dict[str, LayerKind]:
    """Returns, by path, the layers that pass the filters and can be compressed or adapted.

    Convolutions and layers with no FP8 form are passed over. A warning names any other chosen layer
    that cannot take part. If none is left, it raises `UserError`.
    """
    found, holders, normalized = matmul_layers(model), _holders(model), normalized_params(model)
    kernels, left, left_out = {}, [], filters.left_out(model, found, include, exclude)
    for path, layer in found.items():
        if path in left_out or isinstance(layer, NoFp8Form | Conv):
            continue
        if not isinstance(layer.kernel, WEIGHTS) or layer.axes is None:
            left.append(f"{path} (its kernel is not used as one plain matrix product)")
        elif holders[id(layer.kernel)] > 1:
            left.append(f"{path} (its kernel is tied to another layer's)")
        elif id(layer.kernel) in normalized:
            left.append(f"{path} ({normalized[id(layer.kernel)]} rewrites its kernel in each call)")
        elif obstacle := layer.obstacle():
            left.append(f"{path} ({obstacle})")
        elif reaches_its_site(layer) is False:
            left.append(f"{path} (its __call__ does its own matmul)")
        else:
            kernels[path] = layer
    if not kernels:
        raise UserError(
            f"No chosen layer has a kernel to act on{': ' * bool(left)}{'; '.join(left)}. If the "
            "model multiplies by its own Params, call fp8.convert(model, recipe, trace=...) first."
        )
    if left:
        warn_once(f"Left as they are: {'; '.join(left)}. exclude= silences this.")
    return kernels


def normalized_params(model: nnx.Module) -> dict[int, str]:
    """Maps the id of each matrix under `nnx.SpectralNorm` or `nnx.WeightNorm` to that class's name.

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
    """Counts the module attributes that hold each Variable, by its id. Two or more are a tie."""
    modules = {id(module): module for _, module in nnx.iter_modules(model, graph=True)}
    return collections.Counter(id(x) for module in modules.values() for x in vars(module).values())
