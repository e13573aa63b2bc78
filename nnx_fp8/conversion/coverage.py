"""How much of a model is in FP8, what is not, and what perhaps should not be."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from flax import nnx

from nnx_fp8.conversion.survey import Survey
from nnx_fp8.layers.kinds import LayerKind, matmul_layers
from nnx_fp8.layers.site import path_name
from nnx_fp8.layers.weights import WEIGHTS

# Below this many features, the casts cost an H100 more than the matmul saves.
_NARROW = 512
_HEAD = re.compile(r"(^|[._])(head|logits?|classifier|(un)?embed(der|dings?)?)([._@]|$)")
_ROUTER = re.compile(r"(^|[._])(router|gate|gating)([._@]|$)")
_NORMS = (nnx.BatchNorm, nnx.GroupNorm, nnx.InstanceNorm, nnx.LayerNorm, nnx.RMSNorm)

_NOT_TRACED = (
    "not a layer's kernel. If the model multiplies by it, pass trace=lambda model: model(x)"
)
_NOT_REACHED = "trace= reached no matmul on it. If it has one, call that method in trace= too"
_OUT_OF_REACH = (
    "its matmul cannot be converted: it is a vector, or meets another Param, or is changed first, "
    "or lies outside a method or in a shard_map, while loop or custom gradient. Use Fp8DotGeneral"
)


def weights_in(model: Any) -> dict[str, nnx.Variable]:
    """The Params of rank 2 or more, but for biases and norms that only heads or a stack made so."""
    vectors: set[int] = set()
    for _, module in nnx.iter_modules(model, graph=True):
        if isinstance(module, _NORMS) or hasattr(module, "kernel"):
            vectors |= {id(getattr(module, name, None)) for name in ("bias", "scale")}
    return {
        path: param
        for path, param in _params_in(model).items()
        if getattr(param.get_raw_value(), "ndim", 0) > 1 and id(param) not in vectors
    }


def in_fp8(model: Any, survey: Survey | None = None) -> set[int]:
    """The ids of the Params that are multiplied in FP8. Only a trace shows a bare hook's."""
    found: set[int] = set()
    for path, layer in matmul_layers(model).items():
        if layer.recipe is not None:
            traced = survey.kernels.get(path, set()) if survey else set()
            found |= traced if layer.kernel is None else {id(layer.kernel)}
    return found


def weight_share(model: Any, survey: Survey | None = None) -> float:
    weights, quantized = weights_in(model).values(), in_fp8(model, survey)
    return sum(w.size for w in weights if id(w) in quantized) / max(sum(w.size for w in weights), 1)


def flop_share(model: Any, survey: Survey) -> float:
    paths = [p for p, x in matmul_layers(model).items() if x.recipe and x.recipe.quantize_forward]
    return sum(survey.flops.get(path, 0) for path in paths) / max(sum(survey.flops.values()), 1)


def left_out(model: Any, listed: Iterable[nnx.Variable], survey: Survey | None) -> dict[str, str]:
    """The weights that are neither in FP8 nor `listed` already, and matmuls that have no site."""
    accounted = in_fp8(model, survey) | set(map(id, listed))
    reasons = {
        path: _NOT_REACHED if survey else _NOT_TRACED
        for path, param in weights_in(model).items()
        if id(param) not in accounted
    }
    for path, param in _params_in(model).items():
        if survey and id(param) in survey.kernels.get(None, ()):
            reasons[f"{path} (another matmul)" if id(param) in accounted else path] = _OUT_OF_REACH
    return reasons


def doubts(converted: Mapping[str, LayerKind]) -> dict[str, str]:
    """These go by names and sizes, so they are only hints."""
    found = {}
    for path, layer in converted.items():
        inputs, outputs = layer.sides or (_NARROW, _NARROW)
        # A `gate` that is wider than its input belongs to a gated MLP.
        if _ROUTER.search(path) and outputs < inputs:
            found[path] = "looks like a router, where rounding changes which experts are chosen"
        elif _HEAD.search(path):
            found[path] = "looks like a head or an embedding, which usually stays out of FP8"
        elif min(inputs, outputs) < _NARROW:
            found[path] = f"too narrow to gain speed. min_size={_NARROW} leaves these out"
    return found


def _params_in(model: Any) -> dict[str, nnx.Variable]:
    nodes = nnx.iter_graph(model, graph=True)
    params = {
        id(node): (path, node)
        for path, node in nodes
        if isinstance(node, WEIGHTS) and not isinstance(node, nnx.LoRAParam)
    }
    return {path_name(path): param for path, param in params.values()}
