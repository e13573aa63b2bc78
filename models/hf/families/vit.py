"""The vision transformer, with a classifier."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nnx_fp8.models.config import ViTConfig
from nnx_fp8.models.hf.family import BLOCK, Family, Part, same, separate_qkv, transposed


def class_names(theirs: Mapping[str, Any]) -> list[str]:
    labels = theirs.get("id2label") or {}
    count = len(labels) or theirs.get("num_labels", 2)
    return [labels.get(str(i), f"LABEL_{i}") for i in range(count)]


def _convolution(w: np.ndarray, config: Any) -> list[Part]:
    if w.ndim > 1:
        w = w.reshape(config.patch_size, config.patch_size, -1, config.width).transpose(3, 2, 0, 1)
    return [(w, w.shape)]


def _rank_three(w: np.ndarray, config: Any) -> list[Part]:
    return [(w, (1,) * (3 - w.ndim) + w.shape)]


_LAYER = "vit.encoder.layer.{block}."
_QKV = [f"{_LAYER}attention.attention.{name}" for name in ("query", "key", "value")]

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
    read=lambda theirs: {"classes": len(class_names(theirs))},
    write=lambda config: {"id2label": {str(i): f"LABEL_{i}" for i in range(config.classes)}},
    tensors={
        "patches": (_convolution, "vit.embeddings.patch_embeddings.projection"),
        "class_token": (_rank_three, "vit.embeddings.cls_token"),
        "positions": (_rank_three, "vit.embeddings.position_embeddings"),
        BLOCK + "norm": (same, _LAYER + "layernorm_before"),
        BLOCK + "attention.qkv": (separate_qkv, *_QKV),
        BLOCK + "attention.out": (transposed, _LAYER + "attention.output.dense"),
        BLOCK + "mlp.norm": (same, _LAYER + "layernorm_after"),
        BLOCK + "mlp.up": (transposed, _LAYER + "intermediate.dense"),
        BLOCK + "mlp.down": (transposed, _LAYER + "output.dense"),
        "transformer.norm": (same, "vit.layernorm"),
        "head": (transposed, "classifier"),
    },
)
