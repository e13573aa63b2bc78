"""Adjusts an export so that transformers encodes text as training did, and stops where it taught.

`io/exporting.py` applies these functions to the tokenizer's files that `preprocessing.py` makes,
and to the token ids in config.json and generation_config.json.
"""

from collections.abc import Mapping
from typing import Any

from nnx_fp8.data.chat.template import ChatTemplate
from nnx_fp8.errors import UserError

GENERATION = "generation_config.json"

# This class reads tokenizer.json as it stands. Any other builds parts of its own.
_PLAIN_CLASS = "PreTrainedTokenizerFast"
# Settings by which transformers would depart from tokenizer.json.
_OVERRIDING = ("auto_map", "split_special_tokens", "fix_mistral_regex", "fast_tokenizer_files")
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def closing_id(tokenizer: Any) -> int | None:
    """Returns the id of the token with which the chat template ends an answer, or None."""
    try:
        closing = ChatTemplate(tokenizer).end_of_turn()
    except UserError:  # No template, or one that cannot write a plain conversation.
        return None
    ids = tokenizer.bare_ids(closing)
    special = {*tokenizer.added_tokens.values(), *tokenizer.stop_ids}
    return next((i for i in ids if i in special or len(ids) == 1), None)


def with_token_ids(said: Mapping[str, Any], tokenizer: Any) -> dict[str, Any]:
    """Returns a copy of a config.json or generation_config.json with the tokenizer's special ids.

    `eos_token_id` gains the tokenizer's stop ids, and the token that closes an answer in its chat
    template. `bos_token_id` is set if the tokenizer puts anything before a text.
    """
    listed = said.get("eos_token_id")
    listed = listed if isinstance(listed, list) else [listed]
    ends = dict.fromkeys([*tokenizer.stop_ids, closing_id(tokenizer), *listed])
    ids = [i for i in ends if isinstance(i, int) and 0 <= i < tokenizer.vocab_size]
    result = dict(said)
    if set(ids) != set(listed):
        result["eos_token_id"] = ids if ids[1:] else next(iter(ids), None)
    if tokenizer.opening:
        result["bos_token_id"] = tokenizer.bos_id
    return result


def as_trained(files: Mapping[str, Any], tokenizer: Any, model_type: str) -> dict[str, Any]:
    """Rewrites a tokenizer's `files` so that `AutoTokenizer` gives the same ids as training did.

    It turns off truncation, padding and tokens that would close a text, and names the plain class
    that reads tokenizer.json as it stands.
    """
    content = files["tokenizer.json"] | {"truncation": None, "padding": None}
    config = {k: v for k, v in files["tokenizer_config.json"].items() if k not in _OVERRIDING}
    config["tokenizer_class"] = _PLAIN_CLASS
    # Where this list exists, transformers may read it in place of tokenizer.json's.
    if added := [dict(token) for token in content.get("added_tokens") or ()]:
        config["added_tokens_decoder"] = {str(token.pop("id")): token for token in added}
    done = {"add_bos_token": bool(tokenizer.opening), "add_eos_token": False}
    config |= {name: value for name, value in done.items() if name in config}
    if getattr(tokenizer, "closes_texts", False):
        content["post_processor"] = _opening_only(tokenizer)
    more = dict(getattr(tokenizer, "other_files", {}))
    if model_type == "qwen2" and not _is_qwens(content):
        # For this family, transformers 5 takes Qwen's class unless the folder names code of its
        # own. It runs that code only under trust_remote_code, and gets the same class either way.
        config["auto_map"] = {"AutoTokenizer": [None, f"plain_tokenizer.{_PLAIN_CLASS}"]}
        more["plain_tokenizer.py"] = f"from transformers import {_PLAIN_CLASS}\n"
    return {**files, **more, "tokenizer.json": content, "tokenizer_config.json": config}


def _is_qwens(content: Mapping[str, Any]) -> bool:
    """Whether a tokenizer.json normalizes and splits text just as Qwen's tokenizer class does."""
    steps = (content.get("pre_tokenizer") or {}).get("pretokenizers") or [{}]
    splits_alike = steps[0].get("pattern") == {"Regex": _QWEN_WORDS} and len(steps) == 2
    return splits_alike and content.get("normalizer") == {"type": "NFC"}


def _opening_only(tokenizer: Any) -> dict[str, Any]:
    """Builds a tokenizer.json post-processor that adds training's start tokens and nothing else."""
    ids = list(tokenizer.opening)
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    single = [*[{"SpecialToken": {"id": "opening", "type_id": 0}}] * bool(ids), first]
    opening = {"id": "opening", "ids": ids, "tokens": [tokenizer.decode([i]) for i in ids]}
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, second],
        "special_tokens": {"opening": opening} if ids else {},
    }
