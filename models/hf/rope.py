"""Translates the settings of rotary positions between a Hugging Face config.json and our config.

The families call these functions from their `read` and `write`. transformers 5 has one
`rope_parameters`. Version 4 had `rope_theta` beside `rope_scaling`, and every version reads that
form, so exports have it where they can.
"""

import math
from collections.abc import Mapping
from typing import Any

from nnx_fp8.models.config import GPTConfig, yarn_gain
from nnx_fp8.models.hf.family import Fields, refusal

ORIGINAL, SHARE = "original_max_position_embeddings", "partial_rotary_factor"
_LLAMA3_BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_SUPPORTED = f"plain, linear, yarn or longrope positions, or llama3's with {_LLAMA3_BANDS}"


def rope_field(theirs: Mapping[str, Any]) -> str:
    """Returns which of `rope_scaling` and `rope_parameters` has a config.json's rotary settings."""
    return "rope_scaling" if theirs.get("rope_scaling") else "rope_parameters"


def read_rope(
    theirs: Mapping[str, Any], default_base: float = 10_000, default_share: float | None = None
) -> Fields:
    """Reads a config.json's rotary base, stretching and share of a head, as our config's fields.

    The defaults are the family's. Only a family that has a `default_share` may rotate just a part
    of each head.
    """
    field = rope_field(theirs)
    rope = theirs.get(field) or {}
    ours = {"rope_base": float(rope.get("rope_theta", theirs.get("rope_theta", default_base)))}
    share = rope.get(SHARE, theirs.get(SHARE) or default_share or 1)
    if share != 1 and default_share is None:
        raise refusal(field, rope, "rotary positions on the whole of a head, in this family")
    longest = theirs.get("max_position_embeddings")
    stretch = _read_stretch(rope, theirs.get(ORIGINAL) or rope.get(ORIGINAL, longest), longest)
    if stretch is None:
        raise refusal(field, rope, _SUPPORTED)
    return ours | stretch | {"rope_share": float(share)}


def _read_stretch(rope: Mapping[str, Any], context: Any, longest: Any) -> Fields | None:
    """Reads the context stretching in `rope` as our fields. Returns None for a kind that we lack.

    `context` is the length of the context before stretching, and `longest` the length after.
    """
    kind, stretch = rope.get("rope_type", rope.get("type", "default")), rope.get("factor")
    gain = rope.get("attention_factor")
    if kind == "default":
        return {}
    if kind == "linear" and stretch:
        return {"rope_stretch": stretch, "rope_scaling": "linear"}
    if kind == "llama3" and stretch and _LLAMA3_BANDS.items() <= rope.items():
        return {"rope_stretch": stretch, "rope_context": context}
    if kind == "yarn":
        stretch = stretch or longest / context
        if gain is None and rope.get("mscale") and rope.get("mscale_all_dim"):
            gain = yarn_gain(stretch, rope["mscale"]) / yarn_gain(stretch, rope["mscale_all_dim"])
        return {
            "rope_scaling": "yarn",
            "rope_stretch": stretch,
            "rope_context": context,
            # The usual gain is left to follow the stretch, which a run may change.
            "rope_gain": None if gain == yarn_gain(stretch) else gain,
            "rope_turns": (float(rope.get("beta_slow") or 1), float(rope.get("beta_fast") or 32)),
            "rope_truncate": bool(rope.get("truncate", True)),
        }
    if kind == "longrope" and rope.get("short_factor") and rope.get("long_factor"):
        usual = _longrope_gain(stretch or longest / context, context)
        return {
            "rope_context": context,
            "rope_gain": usual if gain is None else gain,
            "rope_short_factors": rope["short_factor"],
            "rope_long_factors": rope["long_factor"],
        }
    return None


def write_rope(config: GPTConfig) -> Fields:
    """Returns our rotary settings as a config.json's `rope_theta` and `rope_scaling`."""
    return {"rope_theta": config.rope_base, "rope_scaling": write_stretch(config)}


def write_stretch(config: GPTConfig) -> Fields | None:
    """Returns the `rope_scaling` for a config.json, or None if the positions are not stretched.

    A field with its usual value is left out, since servers refuse fields that they do not know.
    """
    kind, variant, gain = config.rope_kind, config.variant, config.rotary_gain
    if kind == "default":
        return None
    theirs: Fields = {"rope_type": kind, "factor": float(config.rope_stretch)}
    if kind != "linear":
        theirs[ORIGINAL] = config.rope_context
    if kind == "llama3":
        return theirs | _LLAMA3_BANDS
    usual: Fields = {"attention_factor": 1.0, "beta_slow": 1, "beta_fast": 32, "truncate": True}
    own: Fields = {"attention_factor": float(gain)}
    if kind == "yarn":
        usual["attention_factor"] = yarn_gain(config.rope_stretch)
        slow, fast = variant.rope_turns
        own |= {"beta_slow": slow, "beta_fast": fast, "truncate": variant.rope_truncate}
    elif kind == "longrope":
        theirs["factor"] = config.longest / config.rope_context
        usual["attention_factor"] = _longrope_gain(theirs["factor"], config.rope_context)
        theirs["short_factor"] = list(variant.rope_short_factors)
        theirs["long_factor"] = list(variant.rope_long_factors)
    return theirs | {name: value for name, value in own.items() if value != usual[name]}


def read_rope_by_type(theirs: Mapping[str, Any], base: float, window_base: float) -> Fields:
    """Reads our rotary fields from a config.json whose windowed layers have settings of their own.

    `base` and `window_base` are the default rotary bases of the full and the windowed layers.
    """
    by_type, longest = theirs.get("rope_parameters") or {}, theirs.get("max_position_embeddings")
    full = (by_type.get("full_attention") or {}) | (theirs.get("rope_scaling") or {})
    ours, local = (
        read_rope({"rope_parameters": rope, "max_position_embeddings": longest}, default)
        for rope, default in ((full, base), (by_type.get("sliding_attention"), window_base))
    )
    if by_type.keys() - {"full_attention", "sliding_attention"}:
        raise refusal("rope_parameters", by_type, "an entry for each type of layer")
    if not ours.get("rope_truncate", True):  # transformers ignores it here, but servers do not.
        raise refusal(rope_field(theirs), full, "truncate=True in this family")
    if "rope_context" not in local and "rope_stretch" not in local:
        return ours | {"window_rope_base": local["rope_base"]}
    if local != ours:
        supported = "windowed layers whose rotary positions are plain, or those of the others"
        raise refusal("rope_parameters", by_type, supported)
    return ours


def write_rope_by_type(config: GPTConfig, window_base: float) -> Fields:
    """Returns the config.json's rotary fields, for a family whose windowed layers have their own.

    `rope_theta` and `rope_scaling` alone imply that those layers are unstretched, with the base
    `window_base`. Where that is wrong, `rope_parameters` is added, with an entry for each type.
    """
    plain = {"rope_type": "default", "rope_theta": config.rope_base}
    full = plain | (write_stretch(config) or {})
    local = plain | {"rope_theta": config.window_rope_base} if config.window_rope_base else full
    if local == plain | {"rope_theta": window_base} or not any(config.windowed):
        return write_rope(config)
    by_type = {"full_attention": full, "sliding_attention": local}
    return write_rope(config) | {"rope_parameters": by_type}


def _longrope_gain(stretch: float, context: int) -> float:
    """Returns LongRoPE's default factor on rotated features, given the original `context`."""
    return math.sqrt(1 + math.log(max(stretch, 1)) / math.log(context))
