"""OLMo 2: a Llama that normalizes each branch's output, not its input, and all heads together.

Its `FAMILY` maps Hugging Face's config and tensors to ours, as changes to `llama.py`.
"""

import dataclasses

from nnx_fp8.models.hf.families import llama, qwen3
from nnx_fp8.models.hf.family import BLOCK, same
from nnx_fp8.models.hf.rope import read_rope, write_rope

FAMILY = dataclasses.replace(
    llama.FAMILY,
    model_type="olmo2",
    model_class="Olmo2ForCausalLM",
    fields=llama.with_defaults(vocab_size=50304, rms_norm_eps=1e-5),
    implied={**qwen3.FAMILY.implied, "pre_norms": False, "post_norms": True, "joint_qk_norm": True},
    read=lambda theirs: read_rope(theirs) | llama.read_attention_bias(theirs),
    write=lambda config: write_rope(config) | llama.write_attention_bias(config),
    tensors={
        **qwen3.FAMILY.tensors,
        BLOCK + "attention_post_norm": (same, llama.LAYER + "post_attention_layernorm"),
        BLOCK + "mlp_post_norm": (same, llama.LAYER + "post_feedforward_layernorm"),
    },
)
