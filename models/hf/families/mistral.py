"""Mistral: a Llama without biases, whose blocks may all see only a window.

Its `FAMILY` maps Hugging Face's config and tensors to ours, as changes to `llama.py`.
"""

import dataclasses

from nnx_fp8.models.hf.families import llama

FAMILY = dataclasses.replace(
    llama.FAMILY,
    model_type="mistral",
    model_class="MistralForCausalLM",
    fields=llama.with_defaults(
        max_position_embeddings=131072, num_key_value_heads=8, intermediate_size=14336
    )
    | {"sliding_window": ("window", 4096)},
    unsupported={"partial_rotary_factor": 1, "layer_types": None},
    read=llama.read_rope,
    write=llama.write_rope,
)
