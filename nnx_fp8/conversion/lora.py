"""`add_lora` and `merge_lora`: training small adapters beside frozen weights."""

import fnmatch
from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from nnx_fp8.conversion.filters import Filter
from nnx_fp8.conversion.kernels import chosen_kernels, normalized_params
from nnx_fp8.conversion.readers import other_readers
from nnx_fp8.errors import UserError, warn_once
from nnx_fp8.layers.adapter import Adapter
from nnx_fp8.layers.kinds import matmul_layers
from nnx_fp8.layers.site import path_name
from nnx_fp8.layers.weights import Compressed, Frozen, retype


def add_lora(
    model: nnx.Module,
    rank: int,
    *,
    alpha: float | None = None,
    include: Filter = None,
    exclude: Filter = None,
    trainable: Sequence[str] = (),
    rngs: nnx.Rngs,
) -> list[str]:
    """Gives each layer an adapter, in place, and returns those layers' paths.

    A layer then computes x W + (alpha / rank) x A B. A and B are `nnx.LoRAParam`s, and B starts at
    zero, so no output changes. All other Params are frozen: make the optimizer afterwards.

    Args:
        model: Any NNX model: plain, converted or compressed.
        rank: The number of columns of A.
        alpha: By default, the rank.
        include: Only these layers get an adapter, as for `convert`.
        exclude: Not these.
        trainable: Globs of Params that go on training, such as "head" for a new classifier. A layer
            whose kernel trains gets no adapter.
        rngs: For the initial values of A.

    >>> model = nnx.Sequential(nnx.Linear(64, 64, rngs=nnx.Rngs(0)))
    >>> add_lora(model, 4, rngs=nnx.Rngs(1))
    ['layers.0']
    >>> [param.shape for _, param in nnx.to_flat_state(nnx.state(model, nnx.Param))]
    [(64, 4), (4, 64)]
    """
    alpha = rank if alpha is None else alpha
    if not isinstance(rank, int) or rank < 1 or not alpha > 0:
        raise UserError(
            f"rank must be an integer from 1 up, and alpha positive, not {rank, alpha}."
        )
    kernels = chosen_kernels(model, include, exclude)
    if adapted := [path for path in adapters_in(model) if path in kernels]:
        raise UserError(f"{adapted[0]} has an adapter already. Call merge_lora first.")
    to_freeze = _params_to_freeze(model, trainable)
    kernels = {
        path: layer
        for path, layer in kernels.items()
        if id(layer.kernel) in to_freeze or isinstance(layer.kernel, Frozen)
    }
    if not kernels:
        raise UserError(f"trainable={trainable!r} names every kernel, so none takes an adapter.")
    for param in to_freeze.values():
        if type(param) is not nnx.Param:
            param.set_metadata(param_type=type(param))
        retype(param, Frozen)
    for layer in kernels.values():
        assert layer.axes is not None
        layer.hook().adapter = nnx.data(Adapter(layer.kernel, layer.axes, rank, float(alpha), rngs))
    return list(kernels)


def merge_lora(model: nnx.Module, dtype: DTypeLike = jnp.float32) -> None:
    """Adds each adapter to its kernel and removes it, in place. The weights are Params again.

    The merged kernels have `dtype`, compressed ones too. The default keeps an adapter whole, where
    bfloat16 would lose a sixth of one that is 1% of its kernel, and FP8 most of it.

    An adapter stays, with a warning, if another module reads its kernel too, as a tied embedding
    does. That module has never seen the adapter, so a merge would change the model's outputs.
    """
    adapters = adapters_in(model)
    if not adapters:
        raise UserError("This model has no adapter from add_lora to merge.")
    layers = matmul_layers(model)
    shared = {path: reader for path, reader in other_readers(model).items() if path in adapters}
    if shared:
        named = "; ".join(f"{path} ({reader} reads its kernel)" for path, reader in shared.items())
        warn_once(f"These keep their adapters, since a merge would change the outputs: {named}.")
    stay_frozen = {id(layers[path].kernel) for path in shared}
    for path, adapter in adapters.items():
        if path in shared:
            continue
        kernel = layers[path].kernel
        merged = kernel[...].astype(jnp.float32) + adapter.change(kernel.shape)
        kernel.set_raw_value(merged.astype(dtype))
        retype(kernel, Frozen)
        del layers[path].hook().adapter
        layers[path].unhook_if_idle()
    for _, variable in nnx.iter_graph(model, graph=True):
        is_plain = isinstance(variable, Frozen) and not isinstance(variable, Compressed)
        if is_plain and id(variable) not in stay_frozen:
            retype(variable, variable.get_metadata("param_type", nnx.Param))
            if variable.has_metadata("param_type"):
                variable.del_metadata("param_type")


def adapters_in(model: nnx.Module) -> dict[str, Adapter]:
    """By their layers' paths."""
    return {p: x.site.adapter for p, x in matmul_layers(model).items() if x.site and x.site.adapter}


def _params_to_freeze(model: nnx.Module, trainable: Sequence[str]) -> dict[int, nnx.Param]:
    """By their ids."""
    params = {
        path_name(path): node
        for path, node in nnx.iter_graph(model, graph=True)
        if isinstance(node, nnx.Param) and not isinstance(node, nnx.LoRAParam)
    }
    spared = set()
    for glob in [trainable] if isinstance(trainable, str) else trainable:
        matches = {*fnmatch.filter(params, glob), *fnmatch.filter(params, f"{glob}.*")}
        if not matches:
            raise UserError(f"trainable={glob!r} matches no Param. They are: {', '.join(params)}.")
        spared |= {id(params[path]) for path in matches}
    normalized = normalized_params(model)
    if stuck := [path for path, p in params.items() if id(p) in normalized.keys() - spared]:
        raise UserError(
            f"{normalized[id(params[stuck[0]])]} normalizes only Params, so freezing {stuck[0]} "
            f"would change the model. Add {stuck} to trainable=, or take the wrapper off."
        )
    return {id(param): param for param in params.values() if id(param) not in spared}
