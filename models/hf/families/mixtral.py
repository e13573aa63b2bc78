"""Mixtral: a Mistral with experts in every block.

Its `FAMILY` maps Hugging Face's config and tensors to ours, as changes to `mistral.py`.
"""

import dataclasses

import numpy as np

from nnx_fp8.models.hf.families import llama, mistral
from nnx_fp8.models.hf.family import (
    BLOCK,
    OF_AN_EXPERT,
    gate_and_up,
    transposed,
    unstack_experts,
)
from nnx_fp8.models.hf.rope import read_rope

_MIXTURE = llama.LAYER + "block_sparse_moe."
_EXPERT = _MIXTURE + "experts.{expert}."


def _as_published(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Renames and unstacks a Mixtral's tensors to the form in which it was published.

    transformers 5 calls the mixture `mlp` and stacks its experts, and can save them that way.
    """
    renamed = {name.replace(".mlp.", ".block_sparse_moe."): t for name, t in tensors.items()}
    return unstack_experts(renamed, "w1", "w3", "w2")


FAMILY = dataclasses.replace(
    mistral.FAMILY,
    model_type="mixtral",
    model_class="MixtralForCausalLM",
    fields=llama.with_defaults(mistral.FAMILY.fields, rms_norm_eps=1e-5, sliding_window=None)
    | {"num_local_experts": ("experts", 8), "num_experts_per_tok": ("experts_per_token", 2)},
    aliases={"num_experts": "num_local_experts"},
    implied={**mistral.FAMILY.implied, "expert_weights": "normalized"},
    read=lambda theirs: read_rope(theirs, 1e6),
    respell=_as_published,
    tensors={
        **mistral.FAMILY.tensors,
        BLOCK + "mlp.router": (transposed, _MIXTURE + "gate"),
        BLOCK + "mlp.up" + OF_AN_EXPERT: (gate_and_up, _EXPERT + "w1", _EXPERT + "w3"),
        BLOCK + "mlp.down" + OF_AN_EXPERT: (transposed, _EXPERT + "w2"),
    },
)
