"""The files that tell transformers how to prepare an exported model's input."""

import json
from typing import TYPE_CHECKING, Any

from nnx_fp8.errors import UserError

if TYPE_CHECKING:
    from nnx_fp8.data import Tokenizer

# The field of config.json that keeps a tokenizer of ours, so that it loads back as it was.
OWN_TOKENIZER = "nnx_fp8_tokenizer"

# Fields to add to config.json, and the content of other JSON files by name.
Files = tuple[dict[str, Any], dict[str, Any]]


def tokenizer_files(tokenizer: "Tokenizer | None") -> Files:
    # Left out, these would take the architecture's defaults, which are ids of another vocabulary.
    settings: dict[str, Any] = {
        "bos_token_id": None,
        "eos_token_id": tokenizer and tokenizer.eos_id,
    }
    stored = tokenizer.to_dict() if tokenizer else {}
    if stored and stored["kind"] != "huggingface":
        settings[OWN_TOKENIZER] = stored
    if tokenizer is None or stored["kind"] == "ids":
        return settings, {}
    # Without a class, transformers would pick the architecture's own, whatever the file says.
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    if tokenizer.eos_id is not None:
        config["eos_token"] = tokenizer.decode([tokenizer.eos_id])
    if stored["kind"] == "huggingface":
        content, config = json.loads(stored["tokenizer_json"]), config | stored["tokenizer_config"]
    elif stored["kind"] == "char":
        # The model has no row for this last id, so an unknown character is an error. Without it,
        # the character would be skipped.
        content = _alphabet_tokenizer([*stored["alphabet"], "<unk>"], "Fuse", unk_token="<unk>")
    else:
        tokens = [f"<0x{byte:02X}>" for byte in range(256)]
        content = _alphabet_tokenizer(tokens, "ByteFallback", byte_fallback=True)
    return settings, {"tokenizer.json": content, "tokenizer_config.json": config}


def _alphabet_tokenizer(tokens: list[str], decoder: str, **options: Any) -> dict[str, Any]:
    """Byte-pair encoding with no merges gives one token for each character or byte."""
    vocab = {token: i for i, token in enumerate(tokens)}
    model = {"type": "BPE", "vocab": vocab, "merges": [], **options}
    return {"version": "1.0", "added_tokens": [], "decoder": {"type": decoder}, "model": model}


def image_files(images: Any, config: Any) -> Files:
    names = list(images.class_names) if images else [f"LABEL_{i}" for i in range(config.classes)]
    if len(names) != config.classes:
        raise UserError(f"The model has {config.classes} classes, but {len(names)} are named.")
    settings = {"id2label": dict(enumerate(names)), "label2id": {n: i for i, n in enumerate(names)}}
    if not images:
        return settings, {}
    processor = {
        "image_processor_type": "ViTImageProcessor",
        "size": {"height": config.image_size, "width": config.image_size},
        "image_mean": [float(value) for value in images.mean],
        "image_std": [float(value) for value in images.std],
        "do_convert_rgb": config.channels == 3,
    }
    return settings, {"preprocessor_config.json": processor}
