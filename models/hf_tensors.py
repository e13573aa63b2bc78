"""Where our parameters lie among a Hugging Face model's tensors. One table serves both ways."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from nnx_fp8.models.config import TransformerConfig
from nnx_fp8.models.weights import BLOCKS, Weights, weight_shapes

# A layout cuts one of our arrays into their tensors. It gives each as a view of our array and
# the shape that they store it in, so export reads the very views that loading writes.
Part = tuple[np.ndarray, tuple[int, ...]]
Layout = Callable[[np.ndarray, Any], list[Part]]


def _same(w: np.ndarray, config: Any) -> list[Part]:
    return [(w, w.shape)]


def _transposed(w: np.ndarray, config: Any) -> list[Part]:
    return [(w.T, w.T.shape)]


def _gate_and_up(w: np.ndarray, config: Any) -> list[Part]:
    return [(half, half.shape) for half in np.split(w.T, 2)]


def _separate_qkv(w: np.ndarray, config: Any) -> list[Part]:
    inputs = w.shape[:-1]  # Empty for a bias.
    heads = w.T.reshape(config.num_kv_heads, -1, config.head_size, *inputs)
    parts = np.split(heads, [-2, -1], axis=1)
    return [(part, (math.prod(part.shape[:3]), *inputs)) for part in parts]


def _concatenated_qkv(w: np.ndarray, config: Any) -> list[Part]:
    return [(w.reshape(-1, config.heads, 3, config.head_size).swapaxes(1, 2), w.shape)]


def _convolution(w: np.ndarray, config: Any) -> list[Part]:
    if w.ndim > 1:
        w = w.reshape(config.patch_size, config.patch_size, -1, config.width).transpose(3, 2, 0, 1)
    return [(w, w.shape)]


def _rank_three(w: np.ndarray, config: Any) -> list[Part]:
    return [(w, (1,) * (3 - w.ndim) + w.shape)]


# Our layer: its layout, and their layers. `{}` is a block's number.
_BLOCK = BLOCKS + "{}."
_TABLES: dict[str, dict[str, tuple]] = {
    "gpt2": {
        "tokens": (_same, "transformer.wte"),
        "positions": (_same, "transformer.wpe"),
        _BLOCK + "norm": (_same, "transformer.h.{}.ln_1"),
        _BLOCK + "attention.qkv": (_concatenated_qkv, "transformer.h.{}.attn.c_attn"),
        _BLOCK + "attention.out": (_same, "transformer.h.{}.attn.c_proj"),
        _BLOCK + "mlp.norm": (_same, "transformer.h.{}.ln_2"),
        _BLOCK + "mlp.up": (_same, "transformer.h.{}.mlp.c_fc"),
        _BLOCK + "mlp.down": (_same, "transformer.h.{}.mlp.c_proj"),
        "transformer.norm": (_same, "transformer.ln_f"),
        "head": (_same, "lm_head"),
    },
    "llama": {
        "tokens": (_same, "model.embed_tokens"),
        _BLOCK + "norm": (_same, "model.layers.{}.input_layernorm"),
        _BLOCK + "attention.qkv": (
            _separate_qkv,
            "model.layers.{}.self_attn.q_proj",
            "model.layers.{}.self_attn.k_proj",
            "model.layers.{}.self_attn.v_proj",
        ),
        _BLOCK + "attention.out": (_transposed, "model.layers.{}.self_attn.o_proj"),
        _BLOCK + "mlp.norm": (_same, "model.layers.{}.post_attention_layernorm"),
        _BLOCK + "mlp.up": (
            _gate_and_up,
            "model.layers.{}.mlp.gate_proj",
            "model.layers.{}.mlp.up_proj",
        ),
        _BLOCK + "mlp.down": (_transposed, "model.layers.{}.mlp.down_proj"),
        "transformer.norm": (_same, "model.norm"),
        "head": (_same, "lm_head"),
    },
    "vit": {
        "patches": (_convolution, "vit.embeddings.patch_embeddings.projection"),
        "class_token": (_rank_three, "vit.embeddings.cls_token"),
        "positions": (_rank_three, "vit.embeddings.position_embeddings"),
        _BLOCK + "norm": (_same, "vit.encoder.layer.{}.layernorm_before"),
        _BLOCK + "attention.qkv": (
            _separate_qkv,
            "vit.encoder.layer.{}.attention.attention.query",
            "vit.encoder.layer.{}.attention.attention.key",
            "vit.encoder.layer.{}.attention.attention.value",
        ),
        _BLOCK + "attention.out": (_transposed, "vit.encoder.layer.{}.attention.output.dense"),
        _BLOCK + "mlp.norm": (_same, "vit.encoder.layer.{}.layernorm_after"),
        _BLOCK + "mlp.up": (_transposed, "vit.encoder.layer.{}.intermediate.dense"),
        _BLOCK + "mlp.down": (_transposed, "vit.encoder.layer.{}.output.dense"),
        "transformer.norm": (_same, "vit.layernorm"),
        "head": (_transposed, "classifier"),
    },
}
_SUFFIXES = {"kernel": ".weight", "scale": ".weight", "embedding": ".weight", "bias": ".bias"}


class _Entry(NamedTuple):
    shape: tuple[int, ...]
    layout: Layout
    theirs: list[str]


class TensorTable:
    """The table of one model: each of our parameters, and the tensors that hold it."""

    def __init__(self, model_type: str, config: TransformerConfig):
        self.config = config
        layers = {
            ours.format(i): (layout, [name.format(i) for name in theirs])
            for ours, (layout, *theirs) in _TABLES[model_type].items()
            for i in range(config.layers)
        }
        self._entries = {}
        for name, shape in weight_shapes(config).items():
            layer, _, leaf = name.partition(".") if name in layers else name.rpartition(".")
            layout, theirs = layers[layer]
            suffix = _SUFFIXES[leaf] if leaf else ""
            self._entries[name] = _Entry(shape, layout, [their + suffix for their in theirs])

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def shapes(self, name: str) -> dict[str, tuple[int, ...]]:
        """The names and shapes of the tensors that hold one of our parameters."""
        nothing = np.broadcast_to(np.float32(0), self._entries[name].shape)
        return {their: shape for their, (_, shape) in self._parts(name, nothing)}

    def split(self, name: str, weight: np.ndarray) -> dict[str, np.ndarray]:
        """Their tensors for one of our parameters."""
        return {their: view.reshape(shape) for their, (view, shape) in self._parts(name, weight)}

    def weights(self, tensor: Callable[[str], np.ndarray]) -> Weights:
        """Our parameters, put together from their tensors."""

        def read(name: str) -> np.ndarray:
            weight = np.empty(self._entries[name].shape, np.float32)
            for their, (view, _) in self._parts(name, weight):
                view[...] = tensor(their).reshape(view.shape)
            return weight

        return read

    def _parts(self, name: str, weight: np.ndarray) -> Iterator[tuple[str, Part]]:
        entry = self._entries[name]
        return zip(entry.theirs, entry.layout(weight, self.config), strict=True)
