"""Takes the text model out of a multimodal checkpoint to load it, and puts it back to export it.

A wrapper is such a model, like Gemma 3. A `Family` sees only a plain text model's config and names.
The rest, called the tower here, is the vision encoder, its projector, and layers that only a
server's speculative decoding runs. The sources and the export in `models/io/` call this module.
"""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from nnx_fp8.errors import UserError
from nnx_fp8.models.hf.family import Fields


class Wrapper(NamedTuple):
    """A multimodal architecture around a text model: its class, other parts and defaults."""

    model_class: str
    """The whole model's class in transformers."""
    text_type: str
    """The text model's `model_type`, where `text_config` names none."""
    tower: tuple[str, ...]
    """The modules that the text model does not use."""
    ties: bool
    """What the outer config assumes for `tie_word_embeddings`."""
    text_ties: bool
    """What `text_config` assumes for `tie_word_embeddings`."""

    def in_tower(self, name: str) -> bool:
        """Whether the tensor or layer called `name` lies outside the text model, in the tower."""
        return name.removeprefix("model.").partition(".")[0] in self.tower


_LLAVA, _QWEN = ("vision_tower", "multi_modal_projector"), ("visual", "mtp")
WRAPPERS = {
    "gemma3": Wrapper("Gemma3ForConditionalGeneration", "gemma3_text", _LLAVA, True, True),
    "mistral3": Wrapper("Mistral3ForConditionalGeneration", "mistral", _LLAVA, True, False),
    "qwen3_5": Wrapper("Qwen3_5ForConditionalGeneration", "qwen3_5_text", _QWEN, False, False),
    "qwen3_5_moe": Wrapper(
        "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text", _QWEN, False, False
    ),
}
"""The multimodal architectures whose text model loads, by the outer `model_type`."""

TEMPLATE = "chat_template.json"
PROCESSOR_FILES = (
    *("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"),
    TEMPLATE,
)
MODULES = "model.language_model."
"""Where transformers' classes hold the text model, and so where PEFT looks for it."""

_TIE, _HEAD = "tie_word_embeddings", "lm_head."
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_OF_THE_FILES = ("quantization_config", "torch_dtype")
# Gemma's and Mistral's files say `language_model.model.`, and Qwen's `model.language_model.`.
_PREFIX = re.compile(r"(model\.)?(language_model\.)+(model\.)?")


def wrapper_of(theirs: Mapping[str, Any]) -> Wrapper | None:
    """Returns the multimodal architecture that a config.json describes, or None for any other."""
    return WRAPPERS.get(str(theirs.get("model_type")))


def text_config(theirs: Mapping[str, Any], names: Callable[[], Collection[str] | None]) -> Fields:
    """Extracts from a multimodal config.json the config that its text model would have alone.

    Missing fields are left to the family's defaults. The outer and inner configs often disagree on
    tying the head, as in Mistral Small 3. Then it is tied only if the files hold no head. `names()`
    lists their tensors, or gives None if there are no weights.
    """
    wrapper, text = WRAPPERS[theirs["model_type"]], theirs.get("text_config")
    if not isinstance(text, Mapping):
        raise UserError("config.json has no text_config. Copy or download it again.")
    outer = (*_TOKEN_IDS, *_OF_THE_FILES, "auto_map")
    text = {**text, **{field: theirs[field] for field in outer if theirs.get(field) is not None}}
    is_tied = bool(text.get(_TIE, wrapper.text_ties))
    if is_tied != bool(theirs.get(_TIE, wrapper.ties)) and (stored := names()) is not None:
        is_tied = f"{_HEAD}weight" not in map(text_name, stored)
    return text | {"model_type": text.get("model_type") or wrapper.text_type, _TIE: is_tied}


def text_name(name: str) -> str:
    """Renames a tensor or layer of a multimodal model to what a plain text model calls it.

    `model.language_model.norm` becomes `model.norm`. A name without such a prefix stays as it is.
    """
    if not (prefix := _PREFIX.match(name)):
        return name
    rest = name[prefix.end() :]
    return rest if f"{rest}.".startswith(_HEAD) else f"model.{rest}"


def wrapped_name(name: str, prefix: str = MODULES) -> str:
    """Renames a plain text model's tensor or layer to its name inside a multimodal model.

    This is the reverse of `text_name`: `prefix` replaces `model.`. Other names but the head's stay.
    """
    if f"{name}.".startswith(_HEAD):
        return "language_model." * prefix.startswith("language_model.") + name
    return prefix + name.removeprefix("model.") if name.startswith("model.") else name


def tower_name(name: str) -> str:
    """Renames a vision tower's tensor or layer to what transformers' classes call it.

    Files spell these names in several ways, and this spelling is the one that PEFT uses.
    """
    return "model." + name.removeprefix("model.").replace(".vision_model.", ".")


def text_part(named: Mapping[str, Any], wrapper: Wrapper | None) -> dict[str, Any]:
    """Drops the vision tower's entries from `named`, and gives the rest a plain text model's names.

    It renames them without a `wrapper` too, since a text model saved alone may keep such a prefix.
    """
    return {
        name if text_name(name) in named else text_name(name): value
        for name, value in named.items()
        if not (wrapper and wrapper.in_tower(name))
    }


@dataclasses.dataclass(frozen=True)
class Surroundings:
    """All of a multimodal checkpoint but its text model, which an export puts back around that.

    It has the outer config.json, the vision tower's tensors and the processor's files.
    """

    config: Mapping[str, Any]
    tower: Mapping[str, np.ndarray]
    files: Mapping[str, bytes]
    prefix: str
    """What stands in place of `model.` in the names of its text model's tensors."""

    @staticmethod
    def prefix_in(names: Collection[str]) -> str:
        """Finds the prefix of the text model's tensors among a multimodal checkpoint's `names`."""
        found = (_PREFIX.match(name) for name in names if text_name(name).startswith("model."))
        return next((prefix[0] for prefix in found if prefix), MODULES)

    def config_around(self, text: Mapping[str, Any]) -> Fields:
        """Returns the source's outer config.json, with the exported `text` as its `text_config`.

        Token ids, the dtype, quantization and tying are set at the top level, where readers look.
        """
        stale = (*_OF_THE_FILES, "dtype", "transformers_version", "_name_or_path")
        outer = {field: value for field, value in self.config.items() if field not in stale}
        raised = (*_TOKEN_IDS, *_OF_THE_FILES, _TIE)
        outer |= {field: text[field] for field in raised if text.get(field) is not None}
        inner = {k: v for k, v in text.items() if k not in ("architectures", "quantization_config")}
        return outer | {"text_config": inner}

    def tensors_around(self, text: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns the `text` model's tensors by their multimodal names, and the vision tower's."""
        return {wrapped_name(name, self.prefix): t for name, t in text.items()} | dict(self.tower)

    def plain_layers(self, of_text: Collection[str], as_patterns: bool) -> list[str]:
        """Lists the layers that an FP8 export leaves out of FP8: those `of_text`, and the tower's.

        `as_patterns` gives regular expressions. compressed-tensors needs those, since each reader
        renames the modules.
        """
        if as_patterns:
            tower = [rf"(.*\.)?{part}\..*" for part in WRAPPERS[self.config["model_type"]].tower]
            text = [rf"(.*\.)?{re.escape(name.removeprefix('model.'))}$" for name in of_text]
            return [f"re:{pattern}" for pattern in [*text, *tower]]
        layers = {name.rpartition(".")[0] for name, t in self.tower.items() if t.ndim > 1}
        return [*(wrapped_name(name, self.prefix) for name in of_text), *sorted(layers)]
