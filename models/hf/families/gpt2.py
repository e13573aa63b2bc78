"""GPT-2. Its layers are `Conv1D`s, which store a weight as `(inputs, outputs)`, as we do.

Its `FAMILY` maps Hugging Face's config and tensors to ours. No other family builds on it.
"""

from typing import Any

import numpy as np

from nnx_fp8.models.hf.family import BLOCK, Family, Part, same


def _concatenated_qkv(w: np.ndarray, config: Any) -> list[Part]:
    """The layout of GPT-2's `c_attn`, whose columns are all queries, then keys, then values.

    Our `qkv` has the same shape, with its columns grouped by head.
    """
    return [(w.reshape(-1, config.heads, 3, config.head_size).swapaxes(1, 2), w.shape)]


_LAYER = "transformer.h.{block}."

FAMILY = Family(
    model_type="gpt2",
    model_class="GPT2LMHeadModel",
    fields={
        "vocab_size": ("vocab_size", 50257),
        "n_positions": ("context", 1024),
        "n_layer": ("layers", 12),
        "n_head": ("heads", 12),
        "n_embd": ("width", 768),
        "n_inner": ("hidden", None),
        "activation_function": ("activation", "gelu_new"),
        "layer_norm_epsilon": ("norm_epsilon", 1e-5),
        "tie_word_embeddings": ("tie_head", True),
    },
    aliases={
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    implied={"positions": "learned", "norm": "layernorm", "gated": False, "bias": True},
    unsupported={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
    dropouts={"embd_pdrop": "dropout", "resid_pdrop": "dropout", "attn_pdrop": "attention_dropout"},
    tensors={
        "tokens": (same, "transformer.wte"),
        "positions": (same, "transformer.wpe"),
        BLOCK + "norm": (same, _LAYER + "ln_1"),
        BLOCK + "attention.qkv": (_concatenated_qkv, _LAYER + "attn.c_attn"),
        BLOCK + "attention.out": (same, _LAYER + "attn.c_proj"),
        BLOCK + "mlp.norm": (same, _LAYER + "ln_2"),
        BLOCK + "mlp.up": (same, _LAYER + "mlp.c_fc"),
        BLOCK + "mlp.down": (same, _LAYER + "mlp.c_proj"),
        "transformer.norm": (same, "transformer.ln_f"),
        "head": (same, "lm_head"),
    },
    linear_class="Conv1D",
)
