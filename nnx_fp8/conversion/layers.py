"""Finding the layers of a model that multiply by a kernel, and what can be known of each."""

import inspect
import math
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from nnx_fp8.layers import own_params
from nnx_fp8.layers.hooks import STOCK_LAYERS, hook_name, kernel_shape
from nnx_fp8.layers.site import Site, path_name
from nnx_fp8.layers.weights import WEIGHTS

NO_FP8_FORM = (nnx.Conv, nnx.ConvTranspose, nnx.Embed, nnx.LoRA)


def matmul_layers(model: Any) -> dict[str, nnx.Module]:
    """Each layer that multiplies by a kernel, once, by its path. A hook counts as its layer."""
    kinds = (Site, *STOCK_LAYERS, *NO_FP8_FORM)
    found = [(p, node) for p, node in nnx.iter_graph(model, graph=True) if isinstance(node, kinds)]
    hooked = {id(getattr(node, hook_name(node), None)) for _, node in found}
    return {path_name(path): node for path, node in found if id(node) not in hooked}


def fp8_part(layer: nnx.Module) -> Site | None:
    """The module that holds a layer's recipe: the layer itself, or its hook."""
    part = layer if isinstance(layer, Site) else getattr(layer, hook_name(layer), None)
    return part if isinstance(part, Site) else None


def kernels_in(model: Any) -> dict[int, nnx.Variable]:
    """The Param that each layer multiplies by, by the layer's id. A bare hook has none."""
    kernels: dict[int, nnx.Variable] = {}
    for _, module in nnx.iter_modules(model, graph=True):
        kernel = getattr(module, "kernel", None)
        if isinstance(kernel, WEIGHTS):
            kernels[id(module)] = kernel
        for site in own_params.sites_of(module).values():
            kernels[id(site)] = own_params.param_at(module, site.keys)
    return kernels


def label(layer: Any, scope: str) -> None:
    """Puts a layer's matmul in a named scope, which the compiler carries along."""
    part = fp8_part(layer)
    if part is not None:
        part.scope = scope
    hook = hook_name(layer)
    if part in (None, layer) and hasattr(layer, hook):
        plain = getattr(layer, hook) or lax.dot_general
        setattr(layer, hook, nnx.static(jax.named_call(plain, name=scope)))


def obstacle(layer: Any, min_size: int) -> str | None:
    if reason := cannot_have_site(layer):
        return reason
    if hasattr(layer, "kernel"):
        shape = kernel_shape(layer)
        if layer.kernel.shape[layer.kernel.ndim - len(shape) :] != shape:
            return "is stacked on an axis other than the first"
        if jnp.issubdtype(layer.kernel.dtype, jnp.complexfloating):
            return "has complex weights"
    sides = sides_of(layer)
    if sides and min(sides) < min_size:
        return f"{sides[0]} x {sides[1]} is below min_size={min_size}"
    return None


def cannot_have_site(layer: Any) -> str | None:
    """The reason, if so."""
    if isinstance(layer, NO_FP8_FORM):
        return f"{type(layer).__name__} has no FP8 form"
    if fp8_part(layer) is None:
        if getattr(layer, hook_name(layer)) not in (None, lax.dot_general, jnp.einsum):
            return f"has a {hook_name(layer)} of its own"
        if getattr(layer, "dot_general_cls", None) is not None:
            return "has a dot_general_cls of its own"
    return None


class _Reached(Exception):
    """Ends a trial call at the hook."""


def calls_hook(layer: Any) -> bool | None:
    """Whether a subclass's own `__call__` gets to the hook. None if a trial call cannot tell.

    The trial is traced on a copy, so it computes and changes nothing.
    """
    if own_params.own_class(layer).__call__ in [stock.__call__ for stock in STOCK_LAYERS]:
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


def stack_shape(layer: Any) -> tuple[int, ...]:
    """The leading axes that `nnx.vmap` added, over which each layer needs its own history."""
    if hasattr(layer, "kernel"):
        return layer.kernel.shape[: layer.kernel.ndim - len(kernel_shape(layer))]
    return layer.stack_shape() or ()


def sides_of(layer: Any) -> tuple[int, int] | None:
    """The numbers of input and output features, which a bare hook does not know."""
    if not hasattr(layer, "kernel"):
        return getattr(layer, "sides", None)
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
