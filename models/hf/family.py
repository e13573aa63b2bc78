"""What describes a family of Hugging Face models, and the parts that such descriptions share."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nnx_fp8.errors import UserError
from nnx_fp8.models.config import GPTConfig, TransformerConfig

Fields = dict[str, Any]
# A layout cuts one of our arrays into their tensors. It gives each as a view of our array and
# the shape that they store it in, so export reads the very views that loading writes. A tensor
# that no one view shows is a list of views, which follow each other along its first axis.
Part = tuple[Any, tuple[int, ...]]
Layout = Callable[[np.ndarray, Any], list[Part]]

BLOCK = "transformer.blocks.{block}."
"""The start of the names of a block's layers."""
OF_AN_EXPERT = "[expert]"
"""The end of the name of a layer that has a kernel for each expert."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    model_class: str
    fields: Mapping[str, tuple[str, Any]]
    """Their field: ours, and the value that they assume where a file has none."""
    implied: Mapping[str, Any]
    """Our fields that the architecture fixes. Here and above, those of the `Variant` count too."""
    unsupported: Mapping[str, Any]
    """Their options that we lack, each with the one value that we compute."""
    dropouts: Mapping[str, str]
    """Their field: ours. Only written, since dropout is a choice of the next training run."""
    tensors: Mapping[str, tuple]
    """Our layer: its layout, and their layers. Names may hold `{block}` and `{expert}`."""
    other_tensors: Callable[[Any], Mapping[str, tuple]] = lambda config: {}
    """The entries of `tensors` that differ for one of our configs."""
    read: Callable[[Mapping[str, Any]], Fields] = lambda theirs: {}
    """Our fields that are no plain copy of one of theirs. It finds all of `fields` filled in."""
    write: Callable[[Any], Fields] = lambda config: {}
    """The reverse of `read`."""
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Other names for their fields. Where a file has both, transformers takes this one."""
    respell: Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]] = dict
    """Brings a file's tensors to the names and shapes that `tensors` expects."""
    adopted_code: str | None = None
    """The class in its repositories' own code that transformers has adopted, as `auto_map` names
    it. Any other code of a repository's own is refused."""
    config_class: type[TransformerConfig] = GPTConfig
    takes_any_size: bool = False
    """Whether transformers resamples its positions unasked, to the size of the pictures."""
    linear_class: str = "Linear"
    """Their class for the blocks' layers. A `Linear` stores its weight as `[outputs, inputs]`."""


def same(w: np.ndarray, config: Any) -> list[Part]:
    return [(w, w.shape)]


def transposed(w: np.ndarray, config: Any) -> list[Part]:
    return [(w.T, w.T.shape)]


def gate_and_up(w: np.ndarray, config: Any) -> list[Part]:
    return [(half, half.shape) for half in np.split(w.T, 2)]


def separate_qkv(w: np.ndarray, config: Any) -> list[Part]:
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
    """Gives each expert three tensors with these names. transformers 5 can save them in stacks."""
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
    if (value := theirs.get(field, default)) not in supported:
        raise refusal(field, value, " or ".join(map(repr, supported)))


def refusal(field: str, value: Any, supported: str) -> UserError:
    return UserError(f"config.json has {field}={value!r}, but nnx-fp8 loads only {supported}.")


def read_layer_types(theirs: Mapping[str, Any], default: list[bool]) -> tuple[int, ...]:
    """The blocks that ignore the window. `default` says which are windowed if the file does not."""
    types = theirs.get("layer_types")
    if types is None:
        return tuple(i for i, windowed in enumerate(default) if not windowed)
    if len(types) != len(default) or not set(types) <= {"full_attention", "sliding_attention"}:
        raise refusal("layer_types", types, "full_attention or sliding_attention for each layer")
    return tuple(i for i, kind in enumerate(types) if kind == "full_attention")


def layer_types(config: GPTConfig) -> list[str]:
    return ["sliding_attention" if windowed else "full_attention" for windowed in config.windowed]
