"""Reads and writes PEFT's LoRA folder: `adapter_config.json` and `adapter_model.safetensors`.

Everything here goes by the names of transformers' layers. `io/adapters.py` maps those to and from
the zoo's weights.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nnx_fp8.data.messages import some
from nnx_fp8.errors import UserError
from nnx_fp8.models.hf import io

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
# The settings that are read, that the tensors themselves show, or that only steer training.
# Any other that is switched on is refused, so a later PEFT's new method cannot pass unseen.
_UNDERSTOOD = {
    *("base_model_name_or_path", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "modules_to_save", "bias", "ensure_weight_tying"),
    *("layers_to_transform", "layers_pattern", "fan_in_fan_out", "lora_dropout", "inference_mode"),
    *("task_type", "auto_mapping", "peft_version", "megatron_core", "qalora_group_size"),
    *("eva_config", "revision"),
}
# The tensors that cannot be saved whole, since PEFT would silently ignore them: one that is no
# layer's weight or bias, and Mixtral's router and experts, which transformers 5 renames on loading.
_NOT_SAVED = re.compile(r"(?<!\.weight)(?<!\.bias)$|\.block_sparse_moe\.")
# The values that are accepted for these settings. Other initializations change the base's weights.
_CHOICES = {
    "peft_type": ("LORA",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


class Factors(NamedTuple):
    """A layer's adapter, which adds `scale * b @ a` to its `(outputs, inputs)` weight."""

    a: np.ndarray
    b: np.ndarray
    scale: float

    def change(self) -> np.ndarray:
        """Returns `scale * b @ a` in float32, which is what merging adds to the weight."""
        return self.b.astype(np.float32) @ self.a.astype(np.float32) * np.float32(self.scale)

    def plus(self, other: "Factors") -> "Factors":
        """Joins two adapters of a layer into one that adds as both do, at the sum of the ranks."""
        b = other.b.astype(np.float32) * np.float32(other.scale / self.scale)
        a = np.vstack([self.a, other.a.astype(np.float32)])
        return Factors(a, np.hstack([self.b, b]), self.scale)


@dataclasses.dataclass(frozen=True)
class Adapters:
    """The content of a PEFT folder: its base's name, its LoRA factors and its whole tensors."""

    base: str
    """The name or folder of the model that the adapters apply to."""
    factors: Mapping[str, Factors]
    """The adapters, by the names of their layers in transformers."""
    whole: Mapping[str, np.ndarray]
    """The tensors that take the place of the base's, by name."""
    keeps_ties: bool = False
    """Whether a head that is tied to the embedding follows a new embedding."""


def read(folder: Path) -> Adapters:
    """Reads a PEFT folder. A setting that plain LoRA does not have is an error that names it."""
    settings = io.read_json(folder / CONFIG)
    for name, value in settings.items():
        if value and name not in _UNDERSTOOD and value not in _CHOICES.get(name, ()):
            raise UserError(
                f"{folder / CONFIG} has {name}={value!r}, but nnx-fp8 loads only plain LoRA. Merge "
                "it in PEFT with merge_and_unload(), save that model, and load its folder."
            )
    if not (base := settings.get("base_model_name_or_path")) or not isinstance(base, str):
        raise UserError(f"{folder / CONFIG} names no model. Set its base_model_name_or_path.")
    if not (folder / WEIGHTS).is_file():
        raise UserError(
            f"{folder} has no {WEIGHTS}. PyTorch's .bin files are pickles, and are never read: "
            "load the adapter in PEFT, and write it again with save_pretrained."
        )
    tensors = {
        name.removeprefix(_PREFIX).replace(".base_layer.", "."): tensor
        for name, tensor in io.open_file(folder / WEIGHTS).items()
    }
    factors = {}
    for layer in [n.removesuffix(".lora_A.weight") for n in tensors if ".lora_A.weight" in n]:
        if f"{layer}.lora_B.weight" in tensors:
            a, b = (tensors.pop(f"{layer}.lora_{factor}.weight") for factor in "AB")
            rank, alpha = (_setting(folder, settings, layer, kind) for kind in ("rank", "alpha"))
            if (a.ndim, b.ndim) != (2, 2) or not len(a) == b.shape[1] == rank:
                raise UserError(
                    f"{folder / CONFIG} gives {layer} the rank {rank}, but its factors are "
                    f"{list(a.shape)} and {list(b.shape)}. Copy or download the folder again."
                )
            divisor = math.sqrt(rank) if settings.get("use_rslora") else rank
            factors[layer] = Factors(a, b, alpha / divisor)
    if not factors:
        raise UserError(f"{folder / WEIGHTS} has no linear layer's adapter: {some([*tensors], 3)}.")
    return Adapters(base, factors, tensors, bool(settings.get("ensure_weight_tying")))


def _setting(folder: Path, settings: Mapping[str, Any], layer: str, kind: str) -> float:
    """Returns a layer's LoRA rank or alpha, as `kind` says, from PEFT's `settings`.

    The first entry of `rank_pattern` or `alpha_pattern` that matches the end of the layer's name
    wins. Without one, it is the folder's `r` or `lora_alpha`.
    """
    field, patterns = "r" if kind == "rank" else "lora_alpha", f"{kind}_pattern"
    try:
        own = (settings.get(patterns) or {}).items()
        found = (value for key, value in own if re.fullmatch(rf"(.*\.)?({key})", layer))
        value = next(found, settings.get(field, 8))
    except (AttributeError, re.error) as error:
        raise UserError(f"The {patterns} of {folder / CONFIG} is not valid: {error}.") from None
    if not (isinstance(value, int | float) and 0 < value < math.inf):
        raise UserError(f"{folder / CONFIG} gives {layer} the {kind} {value!r}, not a number.")
    return value


def write(folder: Path, adapters: Adapters, files: Mapping[str, Any], **more: Any) -> int:
    """Writes `adapters` as a PEFT folder, and returns the size of its tensors in bytes.

    `files` are written beside them, and `more` are further fields of adapter_config.json.
    """
    if lost := list(filter(_NOT_SAVED.search, adapters.whole)):
        raise UserError(
            f"PEFT has no place for a trained {some(lost, 2)}. Export in float32, which merges "
            "the adapters."
        )
    sizes = {name: (len(f.a), round(f.scale * len(f.a), 9)) for name, f in adapters.factors.items()}
    (rank, alpha), _ = collections.Counter(sizes.values()).most_common(1)[0]
    settings = {
        "peft_type": "LORA",
        "base_model_name_or_path": adapters.base,
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "rank_pattern": {name: own for name, (own, _) in sizes.items() if own != rank},
        "alpha_pattern": {name: own for name, (_, own) in sizes.items() if own != alpha},
        "target_modules": sorted(sizes),
        "modules_to_save": sorted({name.rpartition(".")[0] for name in adapters.whole}) or None,
        "inference_mode": True,
    }
    tensors = dict(adapters.whole)
    for layer, (a, b, _) in adapters.factors.items():
        tensors |= {f"{layer}.lora_A.weight": a, f"{layer}.lora_B.weight": b}
    tensors = {_PREFIX + name: np.ascontiguousarray(t, np.float32) for name, t in tensors.items()}
    io.write_folder(folder, tensors, {**files, CONFIG: settings | more}, WEIGHTS, CONFIG)
    return sum(tensor.nbytes for tensor in tensors.values())
