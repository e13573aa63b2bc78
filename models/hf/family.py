"""`Family`, the tables that map one Hugging Face architecture to the zoo, and helpers for them.

Each file in `families/` fills in one `Family`. `configs.py` reads its tables of config fields, and
`tensors.py` its table of tensors.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nnx_fp8.errors import UserError
from nnx_fp8.models.config import GPTConfig, TransformerConfig

Fields = dict[str, Any]
# A layout is a function that cuts one of our arrays into Hugging Face's tensors. It gives each as a
# `Part`: a view of our array, and the tensor's stored shape. Export reads the very views that
# loading writes. A tensor that is no single view is a list of views, joined along its first axis.
Part = tuple[Any, tuple[int, ...]]
Layout = Callable[[np.ndarray, Any], list[Part]]

BLOCK = "transformer.blocks.{block}."
"""The prefix of a block's layers, in the keys of `Family.tensors`."""
OF_AN_EXPERT = "[expert]"
"""The suffix, in the keys of `Family.tensors`, of a layer that has a kernel for each expert."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """How one Hugging Face architecture, such as Llama, maps to our config fields and weights."""

    model_type: str
    """The `model_type` of its config.json."""
    model_class: str
    """Its class in transformers, which an export lists under `architectures`."""
    fields: Mapping[str, tuple[str, Any]]
    """Maps a config.json field to our field, and to transformers' default for it."""
    implied: Mapping[str, Any]
    """Our fields that the architecture fixes. Here and in `fields`, a `Variant`'s count too."""
    unsupported: Mapping[str, Any]
    """The config.json options that we lack, each with the one value that we can load."""
    dropouts: Mapping[str, str]
    """Maps a config.json dropout rate to ours. These are written but never read, since dropout is a
    choice of the next training run."""
    tensors: Mapping[str, tuple]
    """Maps our layer to its layout, followed by the names of the Hugging Face layers that hold it.
    Names may hold `{block}` and `{expert}`."""
    other_tensors: Callable[[Any], Mapping[str, tuple]] = lambda config: {}
    """Given our config, returns entries that replace or add to those of `tensors`."""
    read: Callable[[Mapping[str, Any]], Fields] = lambda theirs: {}
    """Given a config.json, returns our fields that are no plain copy of one of its own. The
    defaults of `fields` have been filled in by then."""
    write: Callable[[Any], Fields] = lambda config: {}
    """Given our config, returns the config.json fields that `read` would read it from."""
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Maps another name of a config.json field to its usual one. Where a file has both, the alias
    wins, as in transformers."""
    respell: Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]] = dict
    """Brings a file's tensors to the names and shapes that `tensors` expects."""
    adopted_code: str | None = None
    """The one custom class that a config's `auto_map` may name, because transformers has adopted
    that code. A model with any other custom code is refused."""
    config_class: type[TransformerConfig] = GPTConfig
    takes_any_size: bool = False
    """Whether transformers resamples the family's positions to any image's size by default."""
    linear_class: str = "Linear"
    """The PyTorch class of the blocks' layers. `Linear` stores a weight as `(outputs, inputs)`."""


def same(w: np.ndarray, config: Any) -> list[Part]:
    """The layout of a weight that Hugging Face stores just as we do, in one tensor."""
    return [(w, w.shape)]


def transposed(w: np.ndarray, config: Any) -> list[Part]:
    """The layout of a kernel that Hugging Face stores transposed, as `(outputs, inputs)`."""
    return [(w.T, w.T.shape)]


def gate_and_up(w: np.ndarray, config: Any) -> list[Part]:
    """The layout of a fused kernel whose two halves Hugging Face stores apart, each transposed."""
    return [(half, half.shape) for half in np.split(w.T, 2)]


def separate_qkv(w: np.ndarray, config: Any) -> list[Part]:
    """The layout of our fused `qkv` kernel or bias, which Hugging Face stores as three tensors.

    Ours has its columns grouped by key head. The result is the queries, the keys and the values,
    each transposed to `(outputs, inputs)`.
    """
    inputs = w.shape[:-1]  # Empty for a bias.
    heads = w.T.reshape(config.num_kv_heads, -1, config.head_size, *inputs)
    parts = np.split(heads, [-2, -1], axis=1)
    return [(part, (math.prod(part.shape[:3]), *inputs)) for part in parts]


def unstack_experts(
    tensors: dict[str, np.ndarray],
    gate: str = "gate_proj",
    up: str = "up_proj",
    down: str = "down_proj",
) -> dict[str, np.ndarray]:
    """Splits tensors that stack all experts into three for each expert: `gate`, `up` and `down`.

    transformers 5 can save experts stacked, and the families' tables expect them apart. All other
    tensors are returned unchanged.
    """
    names = {"gate_up_proj": (gate, up), "down_proj": (down,)}
    result = dict(tensors)
    for name in tensors:
        experts, _, kind = name.rpartition(".")
        if experts.endswith(".experts") and kind in names:
            for number, weight in enumerate(result.pop(name)):
                parts = zip(names[kind], np.array_split(weight, len(names[kind])), strict=True)
                result |= {f"{experts}.{number}.{layer}.weight": part for layer, part in parts}
    return result


def expect(theirs: Mapping[str, Any], field: str, default: Any, *supported: Any) -> None:
    """Raises unless a config.json's `field`, or `default` if it has none, is among `supported`."""
    if (value := theirs.get(field, default)) not in supported:
        raise refusal(field, value, " or ".join(map(repr, supported)))


def refusal(field: str, value: Any, supported: str) -> UserError:
    """Returns, for the caller to raise, the error for a config.json value that we cannot load."""
    return UserError(f"config.json has {field}={value!r}, but nnx-fp8 loads only {supported}.")


def read_layer_types(theirs: Mapping[str, Any], default: list[bool]) -> tuple[int, ...]:
    """Returns the numbers of the blocks with full attention, from a config.json's `layer_types`.

    For a file without that field, `default` says of each block whether it has the sliding window.
    """
    types = theirs.get("layer_types")
    if types is None:
        return tuple(i for i, windowed in enumerate(default) if not windowed)
    if len(types) != len(default) or not set(types) <= {"full_attention", "sliding_attention"}:
        raise refusal("layer_types", types, "full_attention or sliding_attention for each layer")
    return tuple(i for i, kind in enumerate(types) if kind == "full_attention")


def layer_types(config: GPTConfig) -> list[str]:
    """Returns the `layer_types` for a config.json: each block's sliding or full attention."""
    return ["sliding_attention" if windowed else "full_attention" for windowed in config.windowed]
