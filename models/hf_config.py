"""From a Hugging Face config.json to our configs, and back."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from nnx_fp8.errors import UserError
from nnx_fp8.models.config import GPTConfig, TransformerConfig, ViTConfig


@dataclasses.dataclass(frozen=True)
class _Architecture:
    model_class: str
    config_class: type[TransformerConfig]
    fields: dict[str, tuple[str, Any]]
    """Their field: ours, and the value that they assume where a file has none."""
    implied: dict[str, Any]
    """Our fields that the architecture fixes."""
    unsupported: dict[str, Any]
    """Their options that we lack, each with the one value that we compute."""
    dropouts: dict[str, str]
    """Their field: ours. Only written, since dropout is a choice of the next training run."""


_ARCHITECTURES = {
    "gpt2": _Architecture(
        "GPT2LMHeadModel",
        GPTConfig,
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
        implied={"positions": "learned", "norm": "layernorm", "gated": False, "bias": True},
        unsupported={
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
            "add_cross_attention": False,
        },
        dropouts={
            "embd_pdrop": "dropout",
            "resid_pdrop": "dropout",
            "attn_pdrop": "attention_dropout",
        },
    ),
    "llama": _Architecture(
        "LlamaForCausalLM",
        GPTConfig,
        fields={
            "vocab_size": ("vocab_size", 32000),
            "max_position_embeddings": ("context", 2048),
            "num_hidden_layers": ("layers", 32),
            "num_attention_heads": ("heads", 32),
            "num_key_value_heads": ("kv_heads", None),
            "hidden_size": ("width", 4096),
            "intermediate_size": ("hidden", 11008),
            "hidden_act": ("activation", "silu"),
            "rms_norm_eps": ("norm_epsilon", 1e-6),
            "attention_bias": ("bias", False),
            "tie_word_embeddings": ("tie_head", False),
        },
        implied={"positions": "rotary", "norm": "rmsnorm", "gated": True},
        unsupported={"rope_interleaved": False, "partial_rotary_factor": 1, "sliding_window": None},
        dropouts={"attention_dropout": "attention_dropout"},
    ),
    "vit": _Architecture(
        "ViTForImageClassification",
        ViTConfig,
        fields={
            "image_size": ("image_size", 224),
            "patch_size": ("patch_size", 16),
            "num_channels": ("channels", 3),
            "num_hidden_layers": ("layers", 12),
            "num_attention_heads": ("heads", 12),
            "hidden_size": ("width", 768),
            "intermediate_size": ("hidden", 3072),
            "hidden_act": ("activation", "gelu"),
            "layer_norm_eps": ("norm_epsilon", 1e-12),
        },
        implied={"norm": "layernorm", "gated": False, "bias": True},
        unsupported={"qkv_bias": True},
        dropouts={
            "hidden_dropout_prob": "dropout",
            "attention_probs_dropout_prob": "attention_dropout",
        },
    ),
}
_NEVER_SUPPORTED = ("quantization_config", "pruned_heads", "auto_map")
# Their name: ours. An export takes the first that fits.
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
}
_LLAMA3_BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def from_hf(theirs: Mapping[str, Any]) -> TransformerConfig:
    """Our config for theirs. A field that would change the result, and that we lack, is refused."""
    _expect(theirs, "model_type", None, *_ARCHITECTURES)
    architecture = _ARCHITECTURES[theirs["model_type"]]
    for field in _NEVER_SUPPORTED:
        if theirs.get(field):
            raise _refusal(field, theirs[field], "a model without it")
    for field, value in architecture.unsupported.items():
        _expect(theirs, field, value, value)

    ours = architecture.implied | {
        our: _read_field(theirs, field, our, default)
        for field, (our, default) in architecture.fields.items()
    }
    if theirs["model_type"] == "llama":
        _expect(theirs, "mlp_bias", False, ours["bias"])
        ours |= _read_rope(theirs)
    if theirs["model_type"] == "vit":
        ours["classes"] = len(class_names(theirs))
    config = architecture.config_class(**ours)
    _expect(theirs, "head_dim", None, config.head_size, None)
    return config


def to_hf(config: TransformerConfig) -> dict[str, Any]:
    """Their config for ours. A model that none of their architectures computes is refused."""
    model_type = _equivalent(config)
    architecture = _ARCHITECTURES[model_type]
    ours = dataclasses.asdict(config) | {
        "hidden": config.hidden_size,
        "kv_heads": config.num_kv_heads,
        "activation": next(k for k, v in _ACTIVATIONS.items() if v == config.activation),
    }
    theirs: dict[str, Any] = {"model_type": model_type, "architectures": [architecture.model_class]}
    theirs |= {field: ours[our] for field, (our, _) in architecture.fields.items()}
    theirs |= {field: ours[our] for field, our in architecture.dropouts.items()}
    if model_type == "llama":
        theirs |= {"mlp_bias": ours["bias"]} | _write_rope(ours)
    return theirs


def class_names(theirs: Mapping[str, Any]) -> list[str]:
    labels = theirs.get("id2label") or {}
    count = len(labels) or theirs.get("num_labels", 2)
    return [labels.get(str(i), f"LABEL_{i}") for i in range(count)]


def _equivalent(config: TransformerConfig) -> str:
    model_type = "vit"
    if isinstance(config, GPTConfig):
        model_type = "llama" if config.positions == "rotary" else "gpt2"
    needed = _ARCHITECTURES[model_type].implied | {"experts": 0}
    if model_type != "llama" and config.num_kv_heads != config.heads:
        needed["kv_heads"] = None
    wrong = [
        f"{field}={getattr(config, field)} (not {value})"
        for field, value in needed.items()
        if getattr(config, field) != value
    ]
    if wrong:
        raise UserError(
            "This model has no equivalent among Hugging Face's GPT-2, Llama and ViT: unlike the "
            f"nearest, {model_type}, it has {', '.join(wrong)}. Load it with load_run instead."
        )
    return model_type


def _read_field(theirs: Mapping[str, Any], field: str, our: str, default: Any) -> Any:
    if our == "activation":
        _expect(theirs, field, default, *_ACTIVATIONS)
        return _ACTIVATIONS[theirs.get(field, default)]
    value = theirs.get(field, default)
    if not isinstance(value, int | float) and value != default:
        raise _refusal(field, value, "a single number")
    return value


def _read_rope(theirs: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 5 has one `rope_parameters`; 4 had `rope_theta` beside `rope_scaling`."""
    field = "rope_scaling" if theirs.get("rope_scaling") else "rope_parameters"
    rope = theirs.get(field) or {}
    ours = {"rope_base": float(rope.get("rope_theta", theirs.get("rope_theta", 10_000)))}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if rope.get("partial_rotary_factor", 1) == 1:
        if kind == "default":
            return ours
        stretch, context = rope.get("factor"), rope.get("original_max_position_embeddings")
        if kind == "llama3" and stretch and context and _LLAMA3_BANDS.items() <= rope.items():
            return ours | {"rope_stretch": stretch, "rope_context": context}
    raise _refusal(field, rope, f"plain rotary positions, or llama3's with {_LLAMA3_BANDS}")


def _write_rope(ours: Mapping[str, Any]) -> dict[str, Any]:
    """The older form, which every version reads."""
    scaling = _LLAMA3_BANDS | {
        "rope_type": "llama3",
        "factor": float(ours["rope_stretch"]),
        "original_max_position_embeddings": ours["rope_context"],
    }
    stretched = ours["rope_stretch"] != 1
    return {"rope_theta": ours["rope_base"], "rope_scaling": scaling if stretched else None}


def _expect(theirs: Mapping[str, Any], field: str, default: Any, *supported: Any) -> None:
    if (value := theirs.get(field, default)) not in supported:
        raise _refusal(field, value, " or ".join(map(repr, supported)))


def _refusal(field: str, value: Any, supported: str) -> UserError:
    return UserError(f"config.json has {field}={value!r}, but nnx-fp8 loads only {supported}.")
