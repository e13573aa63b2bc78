"""Small config.json files of the later families, with every option away from its default."""

from nnx_fp8.models.hf import configs

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
    "eos_token_id": None,
}
OTHERS = {"hidden_act": "gelu", "rms_norm_eps": 1e-3, "pad_token_id": None, "rope_theta": 300.0}
# The tests' prompts have 8 tokens, so generation crosses this context.
ORIGINAL = {"original_max_position_embeddings": 12}
YARN = {"rope_type": "yarn", "factor": 4.0, "beta_fast": 1.5, "beta_slow": 0.2} | ORIGINAL
LONGROPE = {"short_factor": [1.1, 1.3, 1.7], "long_factor": [1.5, 4.0, 9.0]}
DELTA_NET = {
    "head_dim": 12,
    "attention_bias": True,
    "partial_rotary_factor": 0.5,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
    "linear_conv_kernel_dim": 3,
}
_FIELDS = {
    "mixtral": {
        "head_dim": 12,
        "sliding_window": 5,
        "num_local_experts": 4,
        "num_experts_per_tok": 3,
        "rope_scaling": YARN | {"truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5},
    },
    "phi3": {
        "sliding_window": 7,
        "partial_rotary_factor": 0.75,
        "tie_word_embeddings": True,
        "rope_scaling": {"type": "longrope", **LONGROPE},
        **ORIGINAL,
    },
    "smollm3": {
        "num_hidden_layers": 3,
        "no_rope_layers": [1, 0, 1],
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "use_sliding_window": True,
        "sliding_window": 5,
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": False,
        "rope_scaling": YARN,
    },
    "olmo2": {"attention_bias": True, "tie_word_embeddings": True},
    "olmo3": {
        "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 40.0},
            "full_attention": YARN | {"attention_factor": 1.4, "rope_theta": 300.0},
        },
    },
    "qwen3_5_text": DELTA_NET
    | {
        "num_hidden_layers": 4,
        "full_attention_interval": 2,
        "rope_parameters": YARN | {"mrope_section": [1, 1, 1], "mrope_interleaved": True},
    },
    "qwen3_5_moe_text": DELTA_NET
    | {
        "layer_types": ["full_attention", "linear_attention"],
        "tie_word_embeddings": True,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "shared_expert_intermediate_size": 40,
    },
}
FILES = {name: {"model_type": name} | SIZES | OTHERS | own for name, own in _FIELDS.items()}


def config_of(name, **changes):
    return configs.from_hf(FILES[name] | changes)
