"""A model's parameters by name, in a form that does not depend on how the model is laid out.

A name is a parameter's path in the unrolled model, such as `transformer.blocks.0.mlp.up.kernel`.
Scanned layers are taken apart, shards are joined, and the vocabulary has no padding.
"""

import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils

import nnx_fp8 as fp8
from nnx_fp8.models.config import GPTConfig, TransformerConfig, ViTConfig
from nnx_fp8.models.gpt import GPT
from nnx_fp8.models.vit import ViT
from nnx_fp8.recipes import RecipeLike
from nnx_fp8.sharding import create

Model = GPT | ViT
# Reads one parameter. They are read one at a time, so a host need not hold a whole model.
Weights = Callable[[str], np.ndarray]

BLOCKS = "transformer.blocks."
_VOCAB_TABLES = ("tokens.embedding", "head.embedding")


def blank_model(
    config: TransformerConfig, recipe: RecipeLike, mesh: jax.sharding.Mesh | None = None
) -> Any:
    """A model with zeros for parameters. Drawing weights only to replace them is slow."""

    def build() -> Model:
        model = _new_model(config, recipe)
        nnx.update(model, jax.tree.map(jnp.zeros_like, nnx.state(model, nnx.Param)))
        return model

    return create(build, mesh=mesh)


@functools.cache
def weight_shapes(config: TransformerConfig) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for names, param in _named_params(nnx.eval_shape(lambda: _new_model(config, None))):
        for name in names:
            shape = param.shape[1:] if _is_stacked(config, name) else param.shape
            shapes[name] = (_rows(config, name) or shape[0], *shape[1:])
    return shapes


def get_weights(model: Model) -> Weights:
    """The parameters as they are now. Replacing them later does not change what is read."""
    config = model.config
    places = {
        name: (param[...], layer)
        for names, param in _named_params(model)
        for layer, name in enumerate(names)
    }

    def read(name: str) -> np.ndarray:
        array, layer = places[name]
        array = array[layer] if _is_stacked(config, name) else array
        if not array.is_fully_addressable:
            array = multihost_utils.process_allgather(array, tiled=True)
        return np.asarray(array)[: _rows(config, name)]

    return read


def set_weights(model: Model, read: Weights, keep: Collection[str] = ()) -> None:
    """Replaces all parameters but those to `keep`, in their shards, and forgets the old scales.

    An embedding table that is longer than the model's is cut.
    """
    for names, param in _named_params(model):
        if names[0] in keep:
            continue
        value = np.zeros(param.shape, param.dtype)
        layers = value if _is_stacked(model.config, names[0]) else [value]
        for name, layer in zip(names, layers, strict=True):
            rows = read(name)[: _rows(model.config, name) or len(layer)]
            layer[: len(rows)] = rows
        param.set_value(_placed_like(param[...], value))
    fp8.reset(model)


def _placed_like(old: jax.Array, value: np.ndarray) -> jax.Array:
    if not old.committed:  # Then jit may still move it to wherever the other arguments are.
        return jnp.asarray(value)
    return jax.make_array_from_callback(value.shape, old.sharding, lambda index: value[index])


def _new_model(config: TransformerConfig, recipe: RecipeLike) -> Model:
    if isinstance(config, ViTConfig):
        return ViT(config, recipe, rngs=nnx.Rngs(0))
    assert isinstance(config, GPTConfig)
    return GPT(config, recipe, rngs=nnx.Rngs(0))


def _named_params(model: Model) -> Iterator[tuple[list[str], Any]]:
    """Each Param with its name, or with one name for each layer that is stacked in it."""
    config = model.config
    for path, param in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        name = ".".join(map(str, path))
        if _is_stacked(config, name):
            yield [name.replace(BLOCKS, f"{BLOCKS}{i}.") for i in range(config.layers)], param
        else:
            yield [name], param


def _is_stacked(config: TransformerConfig, name: str) -> bool:
    return config.scan_layers and name.startswith(BLOCKS)


def _rows(config: TransformerConfig, name: str) -> int | None:
    """How many rows of a padded table are real."""
    return config.vocab_size if isinstance(config, GPTConfig) and name in _VOCAB_TABLES else None
