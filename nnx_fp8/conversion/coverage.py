"""Measures how much of a model is in FP8, and explains what is not, or perhaps should not be.

`convert` fills its report from these functions, and `diagnose` uses `weight_share`.
"""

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
    """Returns the model's weight matrices by path: its weights of rank 2 or more, frozen ones too.

    Adapters are left out. So are biases and norms' scales, which heads or stacking may give such a
    rank.
    """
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
    """Returns the ids of the Params that are multiplied in FP8.

    An `Fp8DotGeneral` holds no kernel, so the Params that it reads count only with a `survey`.
    """
    found: set[int] = set()
    for path, layer in matmul_layers(model).items():
        if layer.recipe is not None:
            traced = survey.kernels.get(path, set()) if survey else set()
            found |= traced if layer.kernel is None else {id(layer.kernel)}
    return found


def weight_share(model: Any, survey: Survey | None = None) -> float:
    """Returns the share, from 0 to 1, of the weight matrices' values that are multiplied in FP8."""
    weights, quantized = weights_in(model).values(), in_fp8(model, survey)
    return sum(w.size for w in weights if id(w) in quantized) / max(sum(w.size for w in weights), 1)


def flop_share(model: Any, survey: Survey) -> float:
    """Returns the share, from 0 to 1, of the surveyed call's matmul FLOPs that ask for FP8."""
    paths = [p for p, x in matmul_layers(model).items() if x.recipe and x.recipe.quantize_forward]
    return sum(survey.flops.get(path, 0) for path in paths) / max(sum(survey.flops.values()), 1)


def left_out(model: Any, listed: Iterable[nnx.Variable], survey: Survey | None) -> dict[str, str]:
    """Returns, by path, why each weight matrix that is neither in FP8 nor `listed` was left out.

    With a `survey`, it also lists each Param that is read by a matmul which cannot be converted.
    """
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
    """Returns, by path, why some converted layers may be better left out of FP8.

    It looks for routers, heads and narrow layers by name and size, so these are only hints.
    """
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
    """Returns all weights but adapters, whether they train or not, each under one of its paths."""
    nodes = nnx.iter_graph(model, graph=True)
    params = {
        id(node): (path, node)
        for path, node in nodes
        if isinstance(node, WEIGHTS) and not isinstance(node, nnx.LoRAParam)
    }
    return {path_name(path): param for path, param in params.values()}
