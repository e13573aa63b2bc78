"""Qwen3: a Qwen2 that normalizes each head's queries and keys, and needs no biases.

Its `FAMILY` maps Hugging Face's config and tensors to ours, as changes to `qwen2.py`.
"""

import dataclasses

from nnx_fp8.models.hf.families import llama, qwen2
from nnx_fp8.models.hf.family import BLOCK, same

FAMILY = dataclasses.replace(
    qwen2.FAMILY,
    model_type="qwen3",
    model_class="Qwen3ForCausalLM",
    fields=llama.with_defaults(qwen2.FAMILY.fields, head_dim=128),
    implied={**llama.FAMILY.implied, "qk_norm": True},
    read=lambda theirs: qwen2.FAMILY.read(theirs) | llama.read_attention_bias(theirs),
    write=lambda config: qwen2.FAMILY.write(config) | llama.write_attention_bias(config),
    tensors={
        **llama.FAMILY.tensors,
        BLOCK + "attention.q_norm": (same, llama.LAYER + "self_attn.q_norm"),
        BLOCK + "attention.k_norm": (same, llama.LAYER + "self_attn.k_norm"),
    },
)
