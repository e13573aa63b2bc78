"""Llama 1 to 3 and SmolLM. The later families are described by how they differ from it."""

from collections.abc import Mapping
from typing import Any

from nnx_fp8.models.config import GPTConfig
from nnx_fp8.models.hf.family import (
    BLOCK,
    Family,
    Fields,
    gate_and_up,
    refusal,
    same,
    separate_qkv,
    transposed,
)

LAYER = "model.layers.{block}."
_LLAMA3_BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def read_rope(theirs: Mapping[str, Any], default_base: float = 10_000) -> Fields:
    """transformers 5 has one `rope_parameters`; 4 had `rope_theta` beside `rope_scaling`."""
    field = "rope_scaling" if theirs.get("rope_scaling") else "rope_parameters"
    rope = theirs.get(field) or {}
    ours = {"rope_base": float(rope.get("rope_theta", theirs.get("rope_theta", default_base)))}
    kind = rope.get("rope_type", rope.get("type", "default"))
    stretch, context = rope.get("factor"), rope.get("original_max_position_embeddings")
    if rope.get("partial_rotary_factor", 1) == 1:
        if kind == "default":
            return ours
        if kind == "linear" and stretch:
            return ours | {"rope_stretch": stretch, "rope_scaling": "linear"}
        if kind == "llama3" and stretch and context and _LLAMA3_BANDS.items() <= rope.items():
            return ours | {"rope_stretch": stretch, "rope_context": context}
    raise refusal(
        field, rope, f"plain or linear rotary positions, or llama3's with {_LLAMA3_BANDS}"
    )


def write_rope(config: GPTConfig) -> Fields:
    """The older form, which every version reads."""
    scaling: Fields = {"rope_type": config.rope_scaling, "factor": float(config.rope_stretch)}
    if config.rope_scaling == "llama3":
        scaling |= _LLAMA3_BANDS | {"original_max_position_embeddings": config.rope_context}
    stretched = config.rope_stretch != 1
    return {"rope_theta": config.rope_base, "rope_scaling": scaling if stretched else None}


def read_attention_bias(theirs: Mapping[str, Any], mlp_bias: bool = False) -> Fields:
    biased = bool(theirs.get("attention_bias"))
    return {"attention_bias": "same" if biased == mlp_bias else "all" if biased else "none"}


def write_attention_bias(config: GPTConfig) -> Fields:
    return {"attention_bias": config.biased_attention == "all"}


def _read(theirs: Mapping[str, Any]) -> Fields:
    bias = bool(theirs.get("mlp_bias"))
    return {"bias": bias} | read_attention_bias(theirs, bias) | read_rope(theirs)


def _write(config: GPTConfig) -> Fields:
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
    """The same fields, for a family that assumes other values where a file has none."""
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
