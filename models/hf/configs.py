"""Translates a Hugging Face config.json to a `GPTConfig` or `ViTConfig`, and back.

It applies the tables of the families in `families/`. Loading calls `from_hf`, and export `to_hf`.
"""

import difflib
import functools
import importlib
import pkgutil
import typing
from collections.abc import Mapping
from typing import Any

from nnx_fp8.errors import UserError
from nnx_fp8.models.config import TransformerConfig
from nnx_fp8.models.hf import families
from nnx_fp8.models.hf.family import Family, Fields, expect, refusal
from nnx_fp8.models.hf.rope import SHARE, rope_field
from nnx_fp8.models.variant import Variant

_NEVER_SUPPORTED = ("pruned_heads", "use_bidirectional_attention")
# Maps Hugging Face's name of an activation to ours. An export takes its source's name, or else the
# first that fits.
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
}
# A source's fields that describe its files, or that an export spells in another way.
_NOT_REPEATED = {
    *("dtype", "torch_dtype", "quantization_config", "transformers_version", "_name_or_path"),
    *("rope_parameters", "rope_scaling", "rope_theta", SHARE, "num_labels", "auto_map"),
}
# The most that a config.json may ask for, by our field. Work that grows with these sizes starts
# before any tensor is there to contradict them.
_LIMITS = {"layers": 1000, "channels": 1000, "experts": 100_000, "classes": 1_000_000}
_LARGEST_SIZE = 1_000_000_000


@functools.cache
def all_families() -> dict[str, Family]:
    """Imports every file in `families/`, and returns their `Family`s by `model_type`."""
    names = sorted(module.name for module in pkgutil.iter_modules(families.__path__))
    found = (importlib.import_module(f"{families.__name__}.{name}").FAMILY for name in names)
    return {family.model_type: family for family in found}


def from_hf(theirs: Mapping[str, Any]) -> TransformerConfig:
    """Translates the content of a Hugging Face config.json to our config.

    Raises `UserError` for a field that would change the model's result, and that the zoo lacks.
    """
    try:
        return _from_hf(theirs)
    except UserError as error:
        raise UserError(
            f"{error} The nearest family that loads is {nearest_family(theirs).model_type}. To "
            "train another architecture in FP8, give any NNX model of it to fp8.convert."
        ) from None
    except (TypeError, ValueError, AttributeError, LookupError, ArithmeticError) as error:
        raise UserError(
            f"config.json has a field of the wrong kind ({error}). Copy or download it again."
        ) from error


def nearest_family(theirs: Mapping[str, Any]) -> Family:
    """Returns a config.json's own family, or else the one whose name and fields are most like it.

    The error for a model that does not load names this family.
    """
    text = theirs.get("text_config")
    theirs = {**theirs, **text} if isinstance(text, Mapping) else theirs
    name = str(theirs.get("model_type"))[:100].removesuffix("_text")

    def likeness(family: Family) -> tuple[bool, float]:
        own = family.model_type.removesuffix("_text")
        present = {family.aliases.get(field, field) for field in theirs} & family.fields.keys()
        fields = len(present) - len(family.fields.keys() - present - {"head_dim"})
        return own == name, fields + 6 * difflib.SequenceMatcher(None, name, own).ratio() ** 2

    return max(all_families().values(), key=likeness)


def _from_hf(theirs: Mapping[str, Any]) -> TransformerConfig:
    """Does the translation for `from_hf`, which turns any error here into a fuller message."""
    expect(theirs, "model_type", None, *all_families())
    family = all_families()[theirs["model_type"]]
    theirs = {**theirs, **{to: theirs[a] for a, to in family.aliases.items() if a in theirs}}
    for field in _NEVER_SUPPORTED:
        if theirs.get(field):
            raise refusal(field, theirs[field], "a model without it")
    if code := theirs.get("auto_map"):
        named = code.get("AutoModelForCausalLM", "").rpartition("--")[2]  # After any repository.
        if named != family.adopted_code:
            raise refusal("auto_map", code, "a model without it")
    for field, value in family.unsupported.items():
        expect(theirs, field, value, value)

    ours = dict(family.implied)
    kinds = typing.get_type_hints(family.config_class) | typing.get_type_hints(Variant)
    for field, (our, default) in family.fields.items():
        ours[our] = _read_field(theirs, field, our, default)
        theirs.setdefault(field, default)
        if kinds[our] in (int, int | None) and ours[our] is not None:
            ours[our] = theirs[field] = _size(field, ours[our], _LIMITS.get(our, _LARGEST_SIZE))
    _size("num_labels", theirs.get("num_labels") or 0, _LIMITS["classes"])
    if ours.get("head_dim") and ours["head_dim"] * ours["heads"] == ours["width"]:
        ours["head_dim"] = None
    for our, value in family.read(theirs).items():
        is_size = kinds[our] in (int, int | None) and value is not None
        ours[our] = _size(our, value, _LIMITS.get(our, _LARGEST_SIZE)) if is_size else value
    config = family.config_class.from_fields(ours)
    expect(theirs, "head_dim", None, config.head_size, None)
    return config


def to_hf(config: TransformerConfig, source: Mapping[str, Any] | None = None) -> Fields:
    """Translates our config to a Hugging Face config.json, with the other fields of `source` kept.

    `source` is the config.json that the model was loaded from. The family is the source's if that
    still fits, or else the first whose config reads back as ours. Raises if no family computes the
    model.
    """
    source, wanted = source or {}, config.computation()
    for field in _LIMITS.keys() & wanted.keys():  # Such a folder would not load again.
        _size(field, wanted[field], _LIMITS[field])
    candidates = [f for f in all_families().values() if isinstance(config, f.config_class)]
    candidates.sort(key=lambda family: family.model_type != source.get("model_type"))
    misfits = {}
    for family in candidates:
        theirs = _written(family, config, source)
        try:
            found = from_hf(theirs).computation()
        except UserError:
            continue
        wrong = [
            f"{k}={value} (not {found[k]})" for k, value in wanted.items() if found[k] != value
        ]
        if not wrong:
            return theirs
        misfits[family.model_type] = wrong
    nearest = min(misfits, key=lambda name: len(misfits[name]))
    raise UserError(
        "This model has no equivalent among Hugging Face's families: unlike the nearest, "
        f"{nearest}, it has {', '.join(misfits[nearest])}. Load it with load_run instead."
    )


def _written(family: Family, config: TransformerConfig, source: Mapping[str, Any]) -> Fields:
    """Writes our config as a config.json of `family`, without checking that the family fits it."""
    if source.get("model_type") != family.model_type:  # Its other fields would mean other things.
        source = {name: value for name, value in source.items() if name.endswith("_token_id")}
    dropped = _NOT_REPEATED | family.aliases.keys()
    theirs = {name: value for name, value in source.items() if name not in dropped}
    # Write this model's dropout rate if it has one, and else keep the source's.
    for field, our in family.dropouts.items():
        theirs[field] = getattr(config, our) or source.get(field, 0.0)
    ours = config.fields() | {k: v for k, v in config.computation().items() if v is not None}
    for field, (our, default) in family.fields.items():
        theirs[field] = ours[our]
        if our == "activation":
            spellings = (source.get(field, default), *_ACTIVATIONS)
            theirs[field] = next(name for name in spellings if _ACTIVATIONS.get(name) == ours[our])
    names = {"model_type": family.model_type, "architectures": [family.model_class]}
    theirs |= names | family.write(config)
    # Keep the source's `mrope_*` settings. No text needs them, but a multimodal model's images do.
    sections = {k: v for k, v in (source.get(rope_field(source)) or {}).items() if "mrope_" in k}
    if sections and "rope_parameters" in theirs:
        theirs["rope_parameters"] |= sections
    # Without a `pad_token_id`, the family's default would apply, and may lie beyond the vocabulary.
    return {"pad_token_id": None} | theirs if "vocab_size" in theirs else theirs


def _size(field: str, value: float, limit: int) -> int:
    """Returns `value` as an int, or raises unless it is a whole number from 0 to `limit`."""
    if not (0 <= value <= limit and value == int(value)):
        raise refusal(field, value, f"a whole number up to the limit of {limit:,}")
    return int(value)  # Some programs write every number as a float.


def _read_field(theirs: Mapping[str, Any], field: str, our: str, default: Any) -> Any:
    """Reads and checks the config.json's `field`, as the value of our field called `our`."""
    if our == "activation":
        expect(theirs, field, default, *_ACTIVATIONS)
        return _ACTIVATIONS[theirs.get(field, default)]
    value = theirs.get(field, default)
    may_be_null = our in ("hidden", "kv_heads", "head_dim", "window")
    if not (isinstance(value, int | float) or (value is None and may_be_null)):
        raise refusal(field, value, "a single number")
    return value
