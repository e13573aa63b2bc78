"""Qwen3-MoE: a Qwen3 with experts in all or some of its blocks.

Its `FAMILY` maps Hugging Face's config and tensors to ours, as changes to `qwen3.py`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from nnx_fp8.models.config import GPTConfig
from nnx_fp8.models.hf.families import llama, qwen3
from nnx_fp8.models.hf.family import (
    BLOCK,
    OF_AN_EXPERT,
    Fields,
    gate_and_up,
    transposed,
    unstack_experts,
)

_EXPERT = llama.LAYER + "mlp.experts.{expert}."


def _read(theirs: Mapping[str, Any]) -> Fields:
    """Reads from a config.json the dense blocks, expert weighting, window, positions and bias."""
    step, named = theirs.get("decoder_sparse_step", 1), theirs.get("mlp_only_layers") or ()
    dense = [i for i in range(theirs.get("num_hidden_layers", 24)) if i in named or (i + 1) % step]
    ours = {
        "dense_layers": dense,
        "expert_weights": "normalized" if theirs.get("norm_topk_prob") else "raw",
        "window": theirs.get("sliding_window", 4096) if theirs.get("use_sliding_window") else None,
    }
    return ours | llama.read_rope(theirs) | llama.read_attention_bias(theirs)


def _write(config: GPTConfig) -> Fields:
    """Returns the config.json's fields for dense blocks, experts, window, positions and bias."""
    theirs = {
        "intermediate_size": config.dense_hidden or config.hidden_size,
        "decoder_sparse_step": 1,
        "mlp_only_layers": list(config.dense_layers),
        "norm_topk_prob": config.normalizes_experts,
        "use_sliding_window": config.window is not None,
        "sliding_window": config.window,
    }
    return theirs | llama.write_rope(config) | llama.write_attention_bias(config)


FAMILY = dataclasses.replace(
    qwen3.FAMILY,
    model_type="qwen3_moe",
    model_class="Qwen3MoeForCausalLM",
    fields=llama.with_defaults(
        qwen3.FAMILY.fields,
        num_hidden_layers=24,
        num_key_value_heads=4,
        head_dim=None,
        hidden_size=2048,
    )
    | {
        "intermediate_size": ("dense_hidden", 6144),
        "moe_intermediate_size": ("hidden", 768),
        "num_experts": ("experts", 128),
        "num_experts_per_tok": ("experts_per_token", 8),
    },
    aliases={"num_local_experts": "num_experts"},
    read=_read,
    write=_write,
    respell=unstack_experts,
    tensors={
        **qwen3.FAMILY.tensors,
        BLOCK + "mlp.router": (transposed, llama.LAYER + "mlp.gate"),
        BLOCK + "mlp.up" + OF_AN_EXPERT: (gate_and_up, _EXPERT + "gate_proj", _EXPERT + "up_proj"),
        BLOCK + "mlp.down" + OF_AN_EXPERT: (transposed, _EXPERT + "down_proj"),
    },
)
