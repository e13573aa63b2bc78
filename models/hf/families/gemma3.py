"""Gemma 3's text model: four norms in a block, and windowed blocks with their own rotary base.

Its `FAMILY` maps Hugging Face's config and tensors to ours, as changes to `llama.py`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from nnx_fp8.models.config import GPTConfig
from nnx_fp8.models.hf.families import llama, qwen3
from nnx_fp8.models.hf.family import BLOCK, Fields, layer_types, read_layer_types, same
from nnx_fp8.models.hf.rope import read_rope_by_type, write_rope_by_type


def _read(theirs: Mapping[str, Any]) -> Fields:
    """Reads from a config.json the rotary settings, the unwindowed blocks and attention's bias."""
    bases = theirs.get("rope_theta", 1e6), theirs.get("rope_local_base_freq", 1e4)
    ours = read_rope_by_type(theirs, *bases)
    period = theirs.get("sliding_window_pattern", 6)
    windowed = [(i + 1) % period > 0 for i in range(theirs.get("num_hidden_layers", 26))]
    ours |= {"global_layers": read_layer_types(theirs, windowed)}
    return ours | llama.read_attention_bias(theirs)


def _write(config: GPTConfig) -> Fields:
    """Returns the config.json's fields for layer types, rotary settings and attention's bias."""
    base = config.window_rope_base or config.rope_base
    theirs = {"layer_types": layer_types(config), "rope_local_base_freq": base}
    return theirs | write_rope_by_type(config, base) | llama.write_attention_bias(config)


_FIELDS = llama.with_defaults(
    vocab_size=262208,
    max_position_embeddings=131072,
    num_hidden_layers=26,
    num_attention_heads=8,
    num_key_value_heads=4,
    head_dim=256,
    hidden_size=2304,
    intermediate_size=9216,
    tie_word_embeddings=True,
)

FAMILY = dataclasses.replace(
    llama.FAMILY,
    model_type="gemma3_text",
    model_class="Gemma3ForCausalLM",
    fields={name: field for name, field in _FIELDS.items() if name != "hidden_act"}
    | {
        "hidden_activation": ("activation", "gelu_pytorch_tanh"),
        "query_pre_attn_scalar": ("score_size", 256),
        "sliding_window": ("window", 4096),
    },
    implied={
        **qwen3.FAMILY.implied,
        "norm": "rmsnorm_offset",
        "post_norms": True,
        "scale_embeddings": True,
    },
    unsupported={"final_logit_softcapping": None, "attn_logit_softcapping": None},
    read=_read,
    write=_write,
    tensors={
        **qwen3.FAMILY.tensors,
        BLOCK + "attention_post_norm": (same, llama.LAYER + "post_attention_layernorm"),
        BLOCK + "mlp.norm": (same, llama.LAYER + "pre_feedforward_layernorm"),
        BLOCK + "mlp_post_norm": (same, llama.LAYER + "post_feedforward_layernorm"),
    },
)
