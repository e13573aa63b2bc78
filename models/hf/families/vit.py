"""The vision transformer, and what the other image families take from it.

Its `FAMILY` maps Hugging Face's config and tensors to ours. DeiT and DINOv2 are changes to it.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nnx_fp8.models.config import ViTConfig
from nnx_fp8.models.hf.family import BLOCK, Family, Fields, Part, same, separate_qkv, transposed


def class_names(theirs: Mapping[str, Any]) -> list[str]:
    """Reads the names of a classifier's classes from its config.json, in the order of its logits.

    The list is empty for a bare backbone, whose config may have labels all the same.
    """
    if any(name.endswith(("Model", "Backbone")) for name in theirs.get("architectures") or ()):
        return []
    labels = theirs.get("id2label") or {}
    count = len(labels) or theirs.get("num_labels", 2)
    return [labels.get(str(i), f"LABEL_{i}") for i in range(count)]


def read_head(theirs: Mapping[str, Any]) -> Fields:
    """Reads the number of classes from a config.json, as our field. A bare backbone has 0."""
    return {"classes": len(class_names(theirs))}


def write_head(config: ViTConfig, bare_class: str) -> Fields:
    """Returns the config.json's fields for a ViT's head: a placeholder label for each class.

    For a model without a head, they name `bare_class` as its architecture instead.
    """
    if not config.classes:
        return {"architectures": [bare_class]}
    return {"id2label": {str(i): f"LABEL_{i}" for i in range(config.classes)}}


def _convolution(w: np.ndarray, config: Any) -> list[Part]:
    """The layout of the patch embedding, which Hugging Face stores as a convolution.

    Our `(pixels, width)` kernel is its `(width, channels, patch, patch)`. The bias is the same.
    """
    if w.ndim > 1:
        w = w.reshape(config.patch_size, config.patch_size, -1, config.width).transpose(3, 2, 0, 1)
    return [(w, w.shape)]


def rank_three(w: np.ndarray, config: Any) -> list[Part]:
    """The layout of tokens or positions that Hugging Face stores as `(1, tokens, width)`."""
    return [(w, (1,) * (3 - w.ndim) + w.shape)]


def tensors_under(prefix: str) -> dict[str, tuple]:
    """Returns a ViT's `Family.tensors`, for a classifier that calls its backbone `prefix`."""
    layer = prefix + ".encoder.layer.{block}."
    qkv = [f"{layer}attention.attention.{name}" for name in ("query", "key", "value")]
    return {
        "patches": (_convolution, f"{prefix}.embeddings.patch_embeddings.projection"),
        "class_token": (rank_three, f"{prefix}.embeddings.cls_token"),
        "positions": (rank_three, f"{prefix}.embeddings.position_embeddings"),
        BLOCK + "norm": (same, layer + "layernorm_before"),
        BLOCK + "attention.qkv": (separate_qkv, *qkv),
        BLOCK + "attention.out": (transposed, layer + "attention.output.dense"),
        BLOCK + "mlp.norm": (same, layer + "layernorm_after"),
        BLOCK + "mlp.up": (transposed, layer + "intermediate.dense"),
        BLOCK + "mlp.down": (transposed, layer + "output.dense"),
        "transformer.norm": (same, f"{prefix}.layernorm"),
        "head": (transposed, "classifier"),
    }


FAMILY = Family(
    model_type="vit",
    model_class="ViTForImageClassification",
    config_class=ViTConfig,
    fields={
        "image_size": ("image_size", 224),
        "patch_size": ("patch_size", 16),
        "num_channels": ("channels", 3),
        "num_hidden_layers": ("layers", 12),
        "num_attention_heads": ("heads", 12),
        "hidden_size": ("width", 768),
        "intermediate_size": ("hidden", 3072),
        "hidden_act": ("activation", "gelu"),
        "layer_norm_eps": ("norm_epsilon", 1e-12),
    },
    implied={"norm": "layernorm", "gated": False, "bias": True},
    unsupported={"qkv_bias": True},
    dropouts={
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
    },
    read=read_head,
    write=lambda config: write_head(config, "ViTModel"),
    tensors=tensors_under("vit"),
)
