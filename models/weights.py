"""Reads and writes a model's weights by name, in a form that does not depend on its layout.

A name is a weight's path in the unrolled model, such as `transformer.blocks.0.mlp.up.kernel`.
Scanned layers are taken apart, shards are joined, and the vocabulary has no padding. Adapters are
merged into their kernels, and bfloat16 parameters are joined with their optimizer's remainders.
All loading and export in `io/` passes through this form, one NumPy array at a time.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils

import nnx_fp8 as fp8
from nnx_fp8.conversion import compression, lora
from nnx_fp8.conversion.report import without_numbers
from nnx_fp8.data.messages import some
from nnx_fp8.errors import UserError
from nnx_fp8.layers.kinds import matmul_layers
from nnx_fp8.layers.weights import WEIGHTS, Compressed
from nnx_fp8.models.card import Card
from nnx_fp8.models.config import GPTConfig, TransformerConfig, ViTConfig
from nnx_fp8.models.fp8_weights import Fp8Weight
from nnx_fp8.models.gpt import GPT
from nnx_fp8.models.merging import AdapterLoss, Merged, squared
from nnx_fp8.models.resampling import resample_positions
from nnx_fp8.models.vit import ViT
from nnx_fp8.numerics.stored import StoredKernel
from nnx_fp8.optim import remainder
from nnx_fp8.recipes import RecipeLike
from nnx_fp8.sharding import create
from nnx_fp8.training.checkpoint.entries import entries_of

Model = GPT | ViT
# Reads one weight. They are read one at a time, so a host need not hold a whole model.
Weights = Callable[[str], Any]

BLOCKS = "transformer.blocks."
_VOCAB_TABLES = ("tokens.embedding", "head.embedding")


def build(card: Card) -> Any:
    """Builds the GPT or ViT that a card describes, with random weights from seed 0."""
    model = _new_model(card.config, card.recipe)
    card.apply(model, nnx.Rngs(0))
    return model


def clear_weights(model: Model, chosen: Callable[[str], bool] = lambda name: True) -> Model:
    """Zeroes, in place, the weights whose names `chosen` accepts, and returns the model.

    Inside the jit that builds the model, XLA then never draws their random values.
    """
    for names, _, variable in _named_weights(model):
        if chosen(names[0]):
            variable.set_value(jax.tree.map(jnp.zeros_like, variable.get_value()))
    return model


def plain_card(config: TransformerConfig, recipe: RecipeLike) -> Card:
    """Returns the card of a fresh `GPT(config, recipe)` or `ViT`, and allocates no weights."""
    return Card.of(nnx.eval_shape(lambda: _new_model(config, recipe)))


def blank_model(
    config: TransformerConfig, recipe: RecipeLike, mesh: jax.sharding.Mesh | None = None
) -> Any:
    """Builds a GPT or ViT whose weights are zeros, sharded over any `mesh`, to load weights into.

    Drawing random weights only to replace them would be slow.
    """
    return create(lambda: clear_weights(_new_model(config, recipe)), mesh=mesh)


def blank_model_of(card: Card) -> Any:
    """Builds the model that a card describes, with zeros for weights, to load weights into."""
    return create(lambda: clear_weights(build(card)), mesh=None)


@functools.cache
def weight_shapes(config: TransformerConfig) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each weight of a model of `config` by name, unrolled and unpadded."""
    shapes = {}
    for names, _, param in _named_weights(_abstract_model(config)):
        for name in names:
            shape = param.shape[1:] if _is_stacked(config, name) else param.shape
            shapes[name] = (_rows(config, name) or shape[0], *shape[1:])
    return shapes


@functools.cache
def fp8_kernels(config: TransformerConfig) -> tuple[str, ...]:
    """Returns the unrolled names of the kernels that a recipe applies to: those in the blocks."""
    paths = (path for path in matmul_layers(_abstract_model(config)) if path.startswith(BLOCKS))
    return tuple(f"{name}.kernel" for path in paths for name in unrolled(config, path))


def by_kind(names: Iterable[str]) -> list[str]:
    """Sorts weights' names so that the same weight of every block comes together.

    That is the order to read them in, since a checkpoint may hold those in one stacked array.
    """
    return sorted(names, key=without_numbers)


def unrolled(config: TransformerConfig, path: str) -> list[str]:
    """Translates a path in the model as it is built into its paths in the unrolled model.

    A path inside a scanned stack gives one for each block of the stack. Any other gives itself.
    """
    if not _is_stacked(config, path):
        return [path]
    blocks, rest = range(config.layers), path.removeprefix(BLOCKS)
    if config.period > 1:
        stack, _, rest = rest.partition(".")
        blocks = config.stacks[stack]
    return [f"{BLOCKS}{i}.{rest}" for i in blocks]


def with_new_tokens(read: Weights, vocab_size: int) -> Weights:
    """Wraps a reader of weights so that the embedding and the head have at least `vocab_size` rows.

    Each added row is the mean of the others, so that new tokens hardly disturb the old.
    """

    def grown(name: str) -> Any:
        weight = read(name)
        if name not in _VOCAB_TABLES or len(weight) >= vocab_size:
            return weight
        mean = np.mean(weight, axis=0, dtype=np.float64).astype(np.float32)
        return np.vstack([weight, np.tile(mean, (vocab_size - len(weight), 1))])

    return grown


def at_image_size(read: Weights, config: TransformerConfig) -> Weights:
    """Wraps a reader of weights so that a ViT's positions are resampled to `config`'s size."""
    if not isinstance(config, ViTConfig):
        return read
    return lambda name: (
        resample_positions(read(name), config) if name == "positions" else read(name)
    )


def get_weights(model: Model, optimizer: nnx.Optimizer | None = None) -> Weights:
    """Returns a function that reads each of a live model's weights by name, onto the host.

    It reads the arrays that the model has at this call, even if they are replaced later. The
    `optimizer` supplies the remainders of bfloat16 parameters.
    """
    nodes = {"model": model, "optimizer": optimizer}
    arrays = {
        item: {name: entry.value for name, entry in entries_of(node).items()}
        for item, node in nodes.items()
        if node is not None
    }
    return weights_from(model, arrays, lambda item, name: arrays[item][name])


def weights_from(model: Model, stored: Any, fetch: Callable[[str, str], Any]) -> Weights:
    """Returns a function that reads weights by name, from arrays named as a checkpoint names them.

    `model` gives only the structure, and may be abstract. `stored[item][name]` has the dtype of
    each array, for the items "model" and "optimizer", and `fetch(item, name)` gives the array. A
    weight comes as float32, as an `Fp8Weight` if compressed, or as `Merged` if it has an adapter.
    """
    config, adapters = model.config, lora.adapters_in(model)
    places = {
        name: ("/".join(map(str, path)), layer, variable.get_value())
        for names, path, variable in _named_weights(model)
        for layer, name in enumerate(names)
    }
    remainders = {
        name.partition("/remainder/")[2]: name
        for name, array in stored.get("optimizer", {}).items()
        if "/remainder/" in name and array.dtype == np.int8
    }

    def read(name: str) -> Any:
        path, layer, value = places[name]

        def array(key: str, item: str = "model") -> np.ndarray:
            whole = fetch(item, key)
            part = whole[layer] if _is_stacked(config, name) else whole
            if not getattr(part, "is_fully_addressable", True):
                part = multihost_utils.process_allgather(part, tiled=True)
            return np.asarray(part)

        weight: Any
        if isinstance(value, StoredKernel):
            parts: dict[str, Any] = {key: array(f"{path}/{key}") for key in ("data", "scale")}
            weight = Fp8Weight.of(dataclasses.replace(value, **parts))
        elif path in remainders:
            weight = np.asarray(_join(array(path), array(remainders[path], "optimizer")))
        else:
            weight = array(path).astype(np.float32, copy=False)
        layer_path, _, leaf = path.rpartition("/")
        adapter = adapters.get(layer_path.replace("/", ".")) if leaf == "kernel" else None
        if adapter is not None:
            a, b = (array(f"{layer_path}/adapter/lora_{factor}") for factor in "ab")
            scale = adapter.alpha / adapter.rank
            weight = Merged.of(weight, a @ b * np.float32(scale))
            weight.factors = a, b, scale
        return weight[: _rows(config, name)] if _rows(config, name) else weight

    return read


def set_weights(
    model: Model, read: Weights, keep: Collection[str] = (), optimizer: nnx.Optimizer | None = None
) -> None:
    """Replaces a model's weights in place by what `read` gives, except for those named in `keep`.

    Each keeps its dtype and sharding. The model's amax histories are emptied, and its adapters are
    zeroed. An embedding table that is longer than the model's is cut. What bfloat16 parameters
    cannot hold goes to the remainders of the `optimizer`. Merged adapters that the model's kernels
    would round away are an error, after which the model is of no use.
    """
    config = model.config
    remainders = dict(remainder.remainders_in(optimizer)) if optimizer else {}
    loss = AdapterLoss()
    weights = {entry[0][0]: entry for entry in _named_weights(model)}
    for names, path, variable in (weights[name] for name in by_kind(weights) if name not in keep):
        old, stacked = variable.get_value(), _is_stacked(config, names[0])
        targets = [variable, remainders[path]] if path in remainders else [variable]
        olds, structure = jax.tree.flatten([target.get_value() for target in targets])
        news = [np.zeros(array.shape, array.dtype) for array in olds]
        for layer, name in enumerate(names):
            weight = read(name)
            if path not in remainders:
                loss.add(weight, functools.partial(_rounding_error, like=old))
            if isinstance(variable, Compressed):
                parts = _compressed(weight, old)
            else:
                rows = _rows(config, name) or old.shape[stacked]
                parts = [np.asarray(weight)[:rows]]
                parts = _split(parts[0].astype(np.float32)) if path in remainders else parts
            for new, part in zip(news, parts, strict=True):
                (new[layer] if stacked else new)[: len(part)] = part
        placed = jax.tree.unflatten(structure, map(_placed_like, olds, news))
        for target, value in zip(targets, placed, strict=True):
            target.set_value(value)
    loss.refuse(
        "this model's kernels",
        "To train them further, keep their rank and the run's other settings. To merge them, use "
        "float32 parameters that are not compressed.",
    )
    # Zero the adapters, since they were learned for the weights that have just been replaced.
    for adapter in lora.adapters_in(model).values():
        adapter.lora_b[...] *= 0
    fp8.reset(model)


def refuse_unknown_weights(model: Model) -> None:
    """Raises if the model has weights that its config lacks, since an export would drop them."""
    known = weight_shapes(model.config)
    unknown = [names[0] for names, _, _ in _named_weights(model) if names[0] not in known]
    if unknown:
        raise UserError(
            f"The model has parameters that its architecture has no place for: {some(unknown, 3)}. "
            "Merge them into its weights and remove them. The adapters of fp8.add_lora are merged "
            "for you."
        )


_join, _split = jax.jit(remainder.join), jax.jit(remainder.split)


def _compressed(weight: Any, like: StoredKernel) -> Any:
    """Returns `[values, scales]`: one weight in the FP8 format and scaling of the kernel `like`.

    A weight that is FP8 already keeps its values and scales, if that scaling can hold them exactly.
    """
    scale = weight.scale_for(like.cast) if isinstance(weight, Fp8Weight) else None
    if scale is not None:
        return [weight.data, scale]
    stored = compression.quantize_kernel(np.asarray(weight, np.float32), like.cast, like.axes)
    return [stored.data, stored.scale]


def _rounding_error(kernel: np.ndarray, like: Any) -> float:
    """Returns the sum of squared errors from storing `kernel` in the format that `like` has."""
    if isinstance(like, StoredKernel):
        stored = compression.quantize_kernel(kernel, like.cast, like.axes)
        return squared(np.asarray(stored.astype(np.float32)) - kernel)
    return squared(kernel.astype(like.dtype).astype(np.float32) - kernel)


def _placed_like(old: jax.Array, value: np.ndarray) -> jax.Array:
    """Puts a host array on the devices, with the sharding of `old` if that is committed to any."""
    if not old.committed:  # Left uncommitted, it can follow a jit's other arguments.
        return jnp.asarray(value)
    return jax.make_array_from_callback(value.shape, old.sharding, lambda index: value[index])


def _new_model(config: Any, recipe: RecipeLike) -> Model:
    return (ViT if isinstance(config, ViTConfig) else GPT)(config, recipe, rngs=nnx.Rngs(0))


@functools.lru_cache(maxsize=1)
def _abstract_model(config: TransformerConfig) -> Model:
    return nnx.eval_shape(lambda: _new_model(config, None))


def _named_weights(model: Model) -> Iterator[tuple[list[str], tuple, Any]]:
    """Yields `(names, path, variable)` for each of a model's weights, but not for its adapters.

    `names` has the weight's one unrolled name, or for a scanned stack one name for each layer.
    """
    config = model.config
    adapters = {f"{path}.adapter" for path in lora.adapters_in(model)}
    for path, variable in nnx.to_flat_state(nnx.state(model, WEIGHTS)):
        name = ".".join(map(str, path))
        if name.rpartition(".")[0] in adapters:
            continue
        yield unrolled(config, name), path, variable


def _is_stacked(config: TransformerConfig, name: str) -> bool:
    """Whether the weight `name` lies in a scanned stack, which has a leading axis of layers."""
    return config.scan_layers and name.startswith(BLOCKS)


def _rows(config: TransformerConfig, name: str) -> int | None:
    """Returns the unpadded number of rows of a GPT's embedding or head, and None for any other."""
    return config.vocab_size if isinstance(config, GPTConfig) and name in _VOCAB_TABLES else None
