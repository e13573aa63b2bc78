"""OLMo 3: an OLMo 2 with windowed blocks, which have rotary positions of their own.

Its `FAMILY` maps Hugging Face's config and tensors to ours, as changes to `olmo2.py`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from nnx_fp8.models.config import GPTConfig
from nnx_fp8.models.hf.families import llama, olmo2
from nnx_fp8.models.hf.family import Fields, layer_types, read_layer_types
from nnx_fp8.models.hf.rope import read_rope_by_type, write_rope_by_type

# The default base. transformers 5 gives `rope_theta` to the blocks without a window only.
_BASE = 500_000.0


def _read(theirs: Mapping[str, Any]) -> Fields:
    """Reads from a config.json the rotary settings, the unwindowed blocks and attention's bias."""
    windowed = [(i + 1) % 4 > 0 for i in range(theirs["num_hidden_layers"])]
    ours = read_rope_by_type(theirs, theirs.get("rope_theta", _BASE), _BASE)
    ours |= {"global_layers": read_layer_types(theirs, windowed)}
    return ours | llama.read_attention_bias(theirs)


def _write(config: GPTConfig) -> Fields:
    """Returns the config.json's fields for rotary settings, layer types and attention's bias."""
    theirs = write_rope_by_type(config, _BASE) | {"layer_types": layer_types(config)}
    return theirs | llama.write_attention_bias(config)


FAMILY = dataclasses.replace(
    olmo2.FAMILY,
    model_type="olmo3",
    model_class="Olmo3ForCausalLM",
    fields={**olmo2.FAMILY.fields, "sliding_window": ("window", 4096)},
    unsupported={"partial_rotary_factor": 1},
    read=_read,
    write=_write,
)
