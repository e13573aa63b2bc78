"""Phi-3 and Phi-4: a Mistral with fused tensors, LongRoPE, and partial rotary positions.

Its `FAMILY` maps Hugging Face's config and tensors to ours, as changes to `mistral.py`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from nnx_fp8.models.config import GPTConfig
from nnx_fp8.models.hf.families import llama, mistral
from nnx_fp8.models.hf.family import BLOCK, Fields, Part, refusal, separate_qkv, transposed
from nnx_fp8.models.hf.rope import ORIGINAL, SHARE, read_rope, rope_field, write_rope


def _read(theirs: Mapping[str, Any]) -> Fields:
    """Reads a config.json's rotary settings as our fields. They must be plain or LongRoPE."""
    field = rope_field(theirs)
    rope = theirs.get(field) or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "longrope", "su", "yarn"):  # The last two are LongRoPE's old names.
        raise refusal(field, rope, "plain or longrope positions in this family")
    rope = rope if kind == "default" else rope | {"rope_type": "longrope"}
    return read_rope({ORIGINAL: 4096, **theirs, field: rope}, default_share=1)


def _write(config: GPTConfig) -> Fields:
    """Returns the config.json's rotary fields, in the spelling of the published Phi models."""
    theirs: Fields = {**write_rope(config), SHARE: config.variant.rope_share}
    if config.rope_kind == "longrope":  # As published: transformers 4 takes no other spelling.
        rope = theirs["rope_scaling"]
        theirs[ORIGINAL], rope["type"] = rope.pop(ORIGINAL), rope.pop("rope_type")
        del rope["factor"]
    return theirs


def _queries_keys_values(w: np.ndarray, config: Any) -> list[Part]:
    """The layout of Phi's `qkv_proj`: one tensor whose rows are all queries, keys, then values."""
    return [([view for view, _ in separate_qkv(w, config)], w.T.shape)]


FAMILY = dataclasses.replace(
    mistral.FAMILY,
    model_type="phi3",
    model_class="Phi3ForCausalLM",
    fields=llama.with_defaults(
        vocab_size=32064,
        max_position_embeddings=4096,
        hidden_size=3072,
        intermediate_size=8192,
        rms_norm_eps=1e-5,
    )
    | {"sliding_window": ("window", None)},
    unsupported={"layer_types": None},
    dropouts={**llama.FAMILY.dropouts, "embd_pdrop": "dropout", "resid_pdrop": "dropout"},
    read=_read,
    write=_write,
    adopted_code="modeling_phi3.Phi3ForCausalLM",
    tensors={
        **llama.FAMILY.tensors,
        BLOCK + "attention.qkv": (_queries_keys_values, llama.LAYER + "self_attn.qkv_proj"),
        BLOCK + "mlp.up": (transposed, llama.LAYER + "mlp.gate_up_proj"),
    },
)
