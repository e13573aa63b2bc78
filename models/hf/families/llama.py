"""Llama 1 to 3 and SmolLM. The later families are described by how they differ from it.

Its `FAMILY` maps Hugging Face's config and tensors to ours. Its helpers serve those families too.
"""

from collections.abc import Mapping
from typing import Any

from nnx_fp8.models.config import GPTConfig
from nnx_fp8.models.hf.family import (
    BLOCK,
    Family,
    Fields,
    gate_and_up,
    same,
    separate_qkv,
    transposed,
)
from nnx_fp8.models.hf.rope import read_rope, write_rope

LAYER = "model.layers.{block}."


def read_attention_bias(theirs: Mapping[str, Any], mlp_bias: bool = False) -> Fields:
    """Reads a config.json's `attention_bias` as our field: "same" if it equals `mlp_bias`."""
    biased = bool(theirs.get("attention_bias"))
    return {"attention_bias": "same" if biased == mlp_bias else "all" if biased else "none"}


def write_attention_bias(config: GPTConfig) -> Fields:
    """Returns a config.json's `attention_bias`: whether all of attention's layers have a bias."""
    return {"attention_bias": config.biased_attention == "all"}


def _read(theirs: Mapping[str, Any]) -> Fields:
    """Reads the biases and the rotary settings from a config.json, as our fields."""
    bias = bool(theirs.get("mlp_bias"))
    return {"bias": bias} | read_attention_bias(theirs, bias) | read_rope(theirs)


def _write(config: GPTConfig) -> Fields:
    """Returns the config.json's fields for the biases and the rotary settings."""
    return {"mlp_bias": config.bias} | write_attention_bias(config) | write_rope(config)


FIELDS: dict[str, tuple[str, Any]] = {
    "vocab_size": ("vocab_size", 32000),
    "max_position_embeddings": ("context", 2048),
    "num_hidden_layers": ("layers", 32),
    "num_attention_heads": ("heads", 32),
    "num_key_value_heads": ("kv_heads", None),
    "head_dim": ("head_dim", None),
    "hidden_size": ("width", 4096),
    "intermediate_size": ("hidden", 11008),
    "hidden_act": ("activation", "silu"),
    "rms_norm_eps": ("norm_epsilon", 1e-6),
    "tie_word_embeddings": ("tie_head", False),
}


def with_defaults(fields: Mapping[str, tuple[str, Any]] = FIELDS, **defaults: Any) -> Fields:
    """Copies a `Family.fields` table, by default Llama's, with other `defaults` for some fields."""
    return {name: (ours, defaults.get(name, value)) for name, (ours, value) in fields.items()}


FAMILY = Family(
    model_type="llama",
    model_class="LlamaForCausalLM",
    fields=FIELDS,
    implied={"positions": "rotary", "norm": "rmsnorm", "gated": True, "bias": False},
    unsupported={"rope_interleaved": False, "partial_rotary_factor": 1, "sliding_window": None},
    dropouts={"attention_dropout": "attention_dropout"},
    read=_read,
    write=_write,
    tensors={
        "tokens": (same, "model.embed_tokens"),
        BLOCK + "norm": (same, LAYER + "input_layernorm"),
        BLOCK + "attention.qkv": (separate_qkv, *(f"{LAYER}self_attn.{x}_proj" for x in "qkv")),
        BLOCK + "attention.out": (transposed, LAYER + "self_attn.o_proj"),
        BLOCK + "mlp.norm": (same, LAYER + "post_attention_layernorm"),
        BLOCK + "mlp.up": (gate_and_up, LAYER + "mlp.gate_proj", LAYER + "mlp.up_proj"),
        BLOCK + "mlp.down": (transposed, LAYER + "mlp.down_proj"),
        "transformer.norm": (same, "model.norm"),
        "head": (same, "lm_head"),
    },
)
