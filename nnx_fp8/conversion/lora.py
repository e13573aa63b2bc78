"""`add_lora` and `merge_lora`: training small adapters beside frozen weights.

The adapter itself is in `layers/adapter.py`, and lives in a layer's site. `kernels.py` chooses the
layers, and `readers.py` finds those whose adapters cannot be merged.
"""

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
    """Adds a LoRA adapter to each chosen layer, and freezes the model's other Params, in place.

    A layer then computes `x @ W + (alpha / rank) * x @ A @ B`. A and B are float32
    `nnx.LoRAParam`s, and their products stay out of FP8. B starts at zero, so no output changes at
    first. A frozen weight is no `nnx.Param`, so it costs no gradient and no optimizer state: make
    the optimizer after this call.

    It reaches the same layers as `fp8.compress`, and likewise warns of those that it leaves out.

    Args:
        model: Any NNX model: plain, converted or compressed.
        rank: The inner size of an adapter. A is `(inputs, rank)`, and B is `(rank, outputs)`.
        alpha: An adapter's output is multiplied by `alpha / rank`. By default it equals `rank`.
        include: The layers to adapt, by default all: globs or a function, as for `convert`.
        exclude: The layers that get no adapter, in the same forms. They are still frozen.
        trainable: Globs of the Params that go on training, such as "head" for a new classifier. A
            layer whose kernel trains gets no adapter.
        rngs: The random streams for the initial values of A.

    Returns:
        The paths of the layers that got an adapter.

    Raises:
        UserError: If a chosen layer has an adapter already, or a glob matches nothing. Also if a
            kernel under `nnx.SpectralNorm` or `nnx.WeightNorm` is not in `trainable`, since it
            cannot be frozen.

    Examples:
        >>> model = nnx.Sequential(nnx.Linear(32, 32, rngs=nnx.Rngs(0)))
        >>> fp8.add_lora(model, rank=4, rngs=nnx.Rngs(1))
        ['layers.0']
        >>> [param.shape for param in jax.tree.leaves(nnx.state(model, nnx.Param))]
        [(32, 4), (4, 32)]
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
    """Adds each LoRA adapter into its kernel and removes the adapter, in place.

    The frozen weights become Params again. A compressed kernel that had no adapter stays as it is.

    An adapter stays, with a warning, if one of the model's methods also reads its layer's
    `.kernel`, as for a tied embedding. That method has never seen the adapter, so a merge would
    change the model's outputs. A read in a function outside the model's classes is not detected, so
    leave such a layer out of `add_lora`.

    Args:
        model: A model that `fp8.add_lora` has given adapters.
        dtype: The dtype of the merged kernels, compressed ones too. A layer without a `dtype` of
            its own then computes in at least this precision. The default keeps an adapter whole,
            where bfloat16 would lose a sixth of one that is 1% of its kernel.

    Raises:
        UserError: If the model has no adapter.

    Examples:
        >>> model = nnx.Sequential(nnx.Linear(32, 32, rngs=nnx.Rngs(0)))
        >>> _ = fp8.add_lora(model, rank=4, rngs=nnx.Rngs(1))
        >>> fp8.merge_lora(model)
        >>> [param.shape for param in jax.tree.leaves(nnx.state(model, nnx.Param))]
        [(32,), (32, 32)]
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
    """Returns the model's LoRA adapters, by the paths of their layers."""
    return {p: x.site.adapter for p, x in matmul_layers(model).items() if x.site and x.site.adapter}


def _params_to_freeze(model: nnx.Module, trainable: Sequence[str]) -> dict[int, nnx.Param]:
    """Returns, by id, every Param that is no adapter and that no glob of `trainable` matches."""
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
