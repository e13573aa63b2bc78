"""Qwen3.5's text model with experts in every block, beside one that all tokens share.

Its `FAMILY` maps Hugging Face's config and tensors to ours, as changes to `qwen3_5.py`.
"""

import dataclasses

from nnx_fp8.models.hf.families import llama, qwen3_5, qwen3_moe
from nnx_fp8.models.hf.family import BLOCK, gate_and_up, transposed, unstack_experts

_OURS, _THEIRS = BLOCK + "mlp.shared.", llama.LAYER + "mlp.shared_expert"
_FIELDS = llama.with_defaults(
    qwen3_5.FAMILY.fields, num_hidden_layers=40, num_key_value_heads=2, hidden_size=2048
)

FAMILY = dataclasses.replace(
    qwen3_5.FAMILY,
    model_type="qwen3_5_moe_text",
    model_class="Qwen3_5MoeForCausalLM",
    fields={name: field for name, field in _FIELDS.items() if name != "intermediate_size"}
    | {
        "moe_intermediate_size": ("hidden", 512),
        "shared_expert_intermediate_size": ("shared_hidden", 512),
        "num_experts": ("experts", 256),
        "num_experts_per_tok": ("experts_per_token", 8),
    },
    implied={**qwen3_5.FAMILY.implied, "expert_weights": "normalized"},
    respell=unstack_experts,
    tensors={
        **qwen3_moe.FAMILY.tensors,
        **qwen3_5.FAMILY.tensors,
        _OURS + "mlp.up": (gate_and_up, _THEIRS + ".gate_proj", _THEIRS + ".up_proj"),
        _OURS + "mlp.down": (transposed, _THEIRS + ".down_proj"),
        _OURS + "router": (transposed, _THEIRS + "_gate"),
    },
)
