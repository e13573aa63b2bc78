"""SmolLM3: a Llama in which some blocks have no rotary positions, and some may have a window.

Its `FAMILY` maps Hugging Face's config and tensors to ours, as changes to `llama.py`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from nnx_fp8.models.config import GPTConfig
from nnx_fp8.models.hf.families import llama
from nnx_fp8.models.hf.family import Fields, layer_types, read_layer_types, refusal


def _read(theirs: Mapping[str, Any]) -> Fields:
    """Reads from a config.json Llama's fields, and which blocks are rotary and which windowed."""
    layers, turning = theirs["num_hidden_layers"], theirs.get("no_rope_layers")
    if turning is None:
        turning = [(i + 1) % theirs.get("no_rope_layer_interval", 4) > 0 for i in range(layers)]
    if len(turning) < layers or not set(turning) <= {0, 1}:
        raise refusal("no_rope_layers", turning, "0 or 1 for each layer")
    # In spite of the name `no_rope_layers`, a 1 means that the block has rotary positions.
    turning = [bool(entry) for entry in turning[:layers]]
    windowed = [bool(theirs.get("use_sliding_window")) and not turns for turns in turning]
    ours = {"rope_layers": turning, "global_layers": read_layer_types(theirs, windowed)}
    return llama.FAMILY.read({"rope_theta": 2e6, **theirs}) | ours


def _write(config: GPTConfig) -> Fields:
    """Returns Llama's config.json fields, and which blocks are rotary and which windowed."""
    return llama.FAMILY.write(config) | {
        "no_rope_layers": [int(turns) for turns in config.turning],
        "use_sliding_window": any(config.windowed),
        "layer_types": layer_types(config),
    }


FAMILY = dataclasses.replace(
    llama.FAMILY,
    model_type="smollm3",
    model_class="SmolLM3ForCausalLM",
    fields=llama.with_defaults(
        vocab_size=128256,
        max_position_embeddings=32768,
        num_hidden_layers=36,
        num_attention_heads=16,
        num_key_value_heads=4,
        hidden_size=2048,
        tie_word_embeddings=True,
    )
    | {"sliding_window": ("window", None)},
    unsupported={"partial_rotary_factor": 1},
    read=_read,
    write=_write,
)
