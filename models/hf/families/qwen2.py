"""Qwen2 and 2.5: a Llama with biases on its queries, keys and values, and an optional window.

Its `FAMILY` maps Hugging Face's config and tensors to ours, as changes to `llama.py`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from nnx_fp8.models.config import GPTConfig
from nnx_fp8.models.hf.families import llama
from nnx_fp8.models.hf.family import Fields, layer_types, read_layer_types


def read_window(theirs: Mapping[str, Any]) -> Fields:
    """Reads a Qwen config.json's sliding window, and the blocks that ignore it, as our fields.

    Files name a window even where they use none, so `use_sliding_window` decides. Unless there are
    `layer_types`, the first `max_window_layers` blocks ignore it.
    """
    if not (theirs.get("use_sliding_window") and theirs.get("sliding_window", 4096)):
        return {}
    first = theirs.get("max_window_layers", 28)
    windowed = [i >= first for i in range(theirs.get("num_hidden_layers", 32))]
    window = theirs.get("sliding_window", 4096)
    return {"window": window, "global_layers": read_layer_types(theirs, windowed)}


def write_window(config: GPTConfig) -> Fields:
    """Returns a Qwen config.json's fields for the sliding window and the blocks that have it."""
    return {
        "use_sliding_window": config.window is not None,
        "sliding_window": config.window,
        "max_window_layers": [*config.windowed, True].index(True),
        "layer_types": layer_types(config),
    }


FAMILY = dataclasses.replace(
    llama.FAMILY,
    model_type="qwen2",
    model_class="Qwen2ForCausalLM",
    fields=llama.with_defaults(
        vocab_size=151936,
        max_position_embeddings=32768,
        num_key_value_heads=32,
        intermediate_size=22016,
    ),
    implied={**llama.FAMILY.implied, "attention_bias": "qkv"},
    unsupported={"partial_rotary_factor": 1, "use_mrope": False},
    read=lambda theirs: llama.read_rope(theirs) | read_window(theirs),
    write=lambda config: llama.write_rope(config) | write_window(config),
)
