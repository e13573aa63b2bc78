"""DeiT: a ViT with a distillation token, which may have a head of its own.

Its `FAMILY` maps Hugging Face's config and tensors to ours, as changes to `vit.py`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from nnx_fp8.models.config import ViTConfig
from nnx_fp8.models.hf.families import vit
from nnx_fp8.models.hf.family import Fields, transposed

_TWO_HEADS = "DeiTForImageClassificationWithTeacher"


def _read(theirs: Mapping[str, Any]) -> Fields:
    """Reads from a config.json the number of classes, and whether the model has two heads."""
    has_two = _TWO_HEADS in (theirs.get("architectures") or ())
    return vit.read_head(theirs) | {"readout": "two_heads" if has_two else "class"}


def _write(config: ViTConfig) -> Fields:
    """Returns the config.json's labels, and its class if the model has two heads or none."""
    own = {"architectures": [_TWO_HEADS]} if config.variant.readout == "two_heads" else {}
    return own | vit.write_head(config, "DeiTModel")


def _heads(config: ViTConfig) -> dict[str, tuple]:
    """Returns the tensor table's entries for a DeiT with two heads, and nothing for any other."""
    if config.variant.readout != "two_heads":
        return {}
    return {
        "head": (transposed, "cls_classifier"),
        "distillation_head": (transposed, "distillation_classifier"),
    }


FAMILY = dataclasses.replace(
    vit.FAMILY,
    model_type="deit",
    model_class="DeiTForImageClassification",
    implied={**vit.FAMILY.implied, "distillation_token": True},
    read=_read,
    write=_write,
    tensors=vit.tensors_under("deit")
    | {"distillation_token": (vit.rank_three, "deit.embeddings.distillation_token")},
    other_tensors=_heads,
)
