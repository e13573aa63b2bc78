"""Qwen3.5's text model: Gated DeltaNet in most blocks, and gated attention in the others.

Its `FAMILY` maps Hugging Face's config and tensors to ours, as changes to `qwen3.py`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from nnx_fp8.models.config import GPTConfig
from nnx_fp8.models.hf.families import llama, qwen3
from nnx_fp8.models.hf.family import BLOCK, Fields, Part, gate_and_up, refusal, same, transposed
from nnx_fp8.models.hf.rope import SHARE, read_rope, write_stretch

_MIXERS = {"linear_attention": "delta_net", "full_attention": "attention"}
_OURS, _THEIRS = BLOCK + "delta_net.", llama.LAYER + "linear_attn."


def _read(theirs: Mapping[str, Any]) -> Fields:
    """Reads from a config.json each block's mixer, the rotary settings and attention's bias."""
    layers, types = theirs["num_hidden_layers"], theirs.get("layer_types")
    if types is None:
        interval = theirs.get("full_attention_interval", 4)
        types = [[*_MIXERS][(i + 1) % interval == 0] for i in range(layers)]
    if len(types) != layers or not set(types) <= _MIXERS.keys():
        raise refusal("layer_types", types, "linear_attention or full_attention for each layer")
    # Qwen3.5's rotary positions have three axes, for images. In a text all three are the token's
    # place, so plain rotary positions compute the same.
    ours = read_rope(theirs, default_share=0.25) | {"mixers": [_MIXERS[kind] for kind in types]}
    return ours | llama.read_attention_bias(theirs)


def _write(config: GPTConfig) -> Fields:
    """Returns the config.json's fields for rotary settings, layer types and attention's bias."""
    rope = {"rope_type": "default", "rope_theta": config.rope_base}
    rope |= {SHARE: config.variant.rope_share} | (write_stretch(config) or {})
    types = {ours: theirs for theirs, ours in _MIXERS.items()}
    theirs = {"rope_parameters": rope, "layer_types": [types[mixer] for mixer in config.mixers]}
    return theirs | llama.write_attention_bias(config)


def _by_head(w: np.ndarray, config: Any) -> list[np.ndarray]:
    """Splits a DeltaNet weight's columns into views of the queries, keys, values and output gates.

    Each is `(key_heads, its features, inputs)`. For the convolution, the gates' view is empty.
    """
    sizes = config.variant
    values = sizes.delta_value_heads // sizes.delta_key_heads * sizes.delta_value_size
    cuts = np.cumsum([sizes.delta_key_size, sizes.delta_key_size, values])
    return np.split(w.T.reshape(sizes.delta_key_heads, -1, len(w)), cuts, axis=1)


def _qkv_and_z(w: np.ndarray, config: Any) -> list[Part]:
    """The layout of a DeltaNet's `qkv` kernel: `in_proj_qkv`, and the output gates' `in_proj_z`."""
    *qkv, z = _by_head(w, config)
    gates = z.size // len(w)
    return [(qkv, (w.shape[1] - gates, len(w))), (z, (gates, len(w)))]


def _convolution(w: np.ndarray, config: Any) -> list[Part]:
    """The layout of a DeltaNet's convolution: Hugging Face stores `(channels, 1, taps)`."""
    return [(_by_head(w, config)[:3], (w.shape[1], 1, len(w)))]


FAMILY = dataclasses.replace(
    qwen3.FAMILY,
    model_type="qwen3_5_text",
    model_class="Qwen3_5ForCausalLM",
    fields=llama.with_defaults(
        vocab_size=248320,
        max_position_embeddings=32768,
        num_attention_heads=16,
        num_key_value_heads=4,
        head_dim=256,
        intermediate_size=12288,
    )
    | {
        "linear_num_key_heads": ("delta_key_heads", 16),
        "linear_num_value_heads": ("delta_value_heads", 32),
        "linear_key_head_dim": ("delta_key_size", 128),
        "linear_value_head_dim": ("delta_value_size", 128),
        "linear_conv_kernel_dim": ("delta_taps", 4),
    },
    implied={**qwen3.FAMILY.implied, "norm": "rmsnorm_offset", "attention_gate": True},
    unsupported={"attn_output_gate": True},
    read=_read,
    write=_write,
    tensors={
        **qwen3.FAMILY.tensors,
        _OURS + "qkv": (_qkv_and_z, _THEIRS + "in_proj_qkv", _THEIRS + "in_proj_z"),
        _OURS + "conv": (_convolution, _THEIRS + "conv1d.weight"),
        _OURS + "gates": (gate_and_up, _THEIRS + "in_proj_b", _THEIRS + "in_proj_a"),
        _OURS + "step_bias": (same, _THEIRS + "dt_bias"),
        _OURS + "log_speed": (same, _THEIRS + "A_log"),
        _OURS + "norm": (same, _THEIRS + "norm"),
        _OURS + "out": (transposed, _THEIRS + "out_proj"),
    },
)
