"""DINOv2: a ViT with layer scale, whose head also reads the patches. The largest has SwiGLU.

Its `FAMILY` maps Hugging Face's config and tensors to ours, as changes to `vit.py`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from nnx_fp8.models.config import ViTConfig
from nnx_fp8.models.hf.families import vit
from nnx_fp8.models.hf.family import BLOCK, Family, Fields, Part, refusal, same, transposed


def _hidden(width: int, ratio: float, gated: bool) -> int:
    """Returns the MLP's hidden features for DINOv2's `mlp_ratio`, which is `ratio` times the width.

    SwiGLU (`gated`) takes two thirds of those, rounded up to a multiple of 8.
    """
    plain = int(width * ratio)
    return (int(plain * 2 / 3) + 7) // 8 * 8 if gated else plain


def _read(theirs: Mapping[str, Any]) -> Fields:
    """Reads from a config.json the classes, the MLP's size, and SwiGLU's activation."""
    ratio, gated = theirs.get("mlp_ratio", 4), theirs["use_swiglu_ffn"]
    if not isinstance(ratio, int | float):
        raise refusal("mlp_ratio", ratio, "a single number")
    ours = vit.read_head(theirs) | {"hidden": _hidden(theirs["hidden_size"], ratio, gated)}
    return ours | {"activation": "silu"} if gated else ours


def _ratio(config: ViTConfig) -> float:
    """Returns the `mlp_ratio` for a config.json that gives our MLP's hidden features.

    It is a whole number where one fits, since transformers 5 takes no other.
    """
    exact = config.hidden_size * (1.5 if config.gated else 1) / config.width
    fits = _hidden(config.width, int(exact), config.gated) == config.hidden_size
    return int(exact) if fits else exact


def _row(w: np.ndarray, config: Any) -> list[Part]:
    """The layout of a vector that Hugging Face stores as one row, `(1, width)`."""
    return [(w, (1, *w.shape))]


def family(model_type: str, stem: str, fields: Mapping[str, tuple[str, Any]]) -> Family:
    """Builds the `Family` of one form of DINOv2, with further config `fields` of its own.

    The names of its classes in transformers begin with `stem`, as in `Dinov2Model`.
    """
    layer = model_type + ".encoder.layer.{block}."
    shared = {k: v for k, v in vit.FAMILY.fields.items() if k != "intermediate_size"}
    swiglu = {
        BLOCK + "mlp.up": (transposed, layer + "mlp.weights_in"),
        BLOCK + "mlp.down": (transposed, layer + "mlp.weights_out"),
    }
    return dataclasses.replace(
        vit.FAMILY,
        model_type=model_type,
        model_class=f"{stem}ForImageClassification",
        fields={
            **shared,
            "layer_norm_eps": ("norm_epsilon", 1e-6),
            "use_swiglu_ffn": ("gated", False),
            **fields,
        },
        implied={
            **vit.FAMILY.implied,
            "layer_scale": True,
            "mask_token": True,
            "readout": "class_and_mean",
        },
        read=_read,
        write=lambda config: vit.write_head(config, f"{stem}Model") | {"mlp_ratio": _ratio(config)},
        tensors=vit.tensors_under(model_type)
        | {
            "mask_token": (_row, f"{model_type}.embeddings.mask_token"),
            "registers": (vit.rank_three, f"{model_type}.embeddings.register_tokens"),
            BLOCK + "norm": (same, layer + "norm1"),
            BLOCK + "attention_scale": (same, layer + "layer_scale1.lambda1"),
            BLOCK + "mlp.norm": (same, layer + "norm2"),
            BLOCK + "mlp.up": (transposed, layer + "mlp.fc1"),
            BLOCK + "mlp.down": (transposed, layer + "mlp.fc2"),
            BLOCK + "mlp_scale": (same, layer + "layer_scale2.lambda1"),
        },
        other_tensors=lambda config: swiglu if config.gated else {},
        takes_any_size=True,
    )


FAMILY = family(
    "dinov2", "Dinov2", {"patch_size": ("patch_size", 14), "use_mask_token": ("mask_token", True)}
)
