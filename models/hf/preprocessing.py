"""The files that tell transformers how to prepare a model's input: tokenizer and image processor.

Export writes both kinds through this module, and loading reads a processor into an `ImageInfo`.
`tokenizing.py` then adjusts the tokenizer's files, so that they encode as training did.
"""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nnx_fp8.data.images.pixels import BICUBIC, BILINEAR, Framing
from nnx_fp8.errors import UserError

if TYPE_CHECKING:
    from nnx_fp8.data import ImageData, Tokenizer

# The field of config.json that keeps a tokenizer of ours, so that it loads back as it was.
OWN_TOKENIZER = "nnx_fp8_tokenizer"

PROCESSOR = "preprocessor_config.json"

# Fields to add to config.json, and the content of other files by name.
Files = tuple[dict[str, Any], dict[str, Any]]


def tokenizer_files(tokenizer: "Tokenizer | None") -> Files:
    """Converts a tokenizer for an export. Returns fields for config.json, and its files by name.

    Byte and character tokenizers become a tokenizer.json too. Without a tokenizer, or for one of
    bare ids, there are no files.
    """
    # The start and end ids are always written, even as None. Left out, they would take the
    # architecture's defaults, which are ids of another vocabulary.
    stop_ids = list(tokenizer.stop_ids) if tokenizer else []
    settings: dict[str, Any] = {
        "bos_token_id": tokenizer and tokenizer.bos_id,
        "eos_token_id": stop_ids if stop_ids[1:] else tokenizer and tokenizer.eos_id,
    }
    stored = tokenizer.to_dict() if tokenizer else {}
    if stored and stored["kind"] != "huggingface":
        settings[OWN_TOKENIZER] = stored
    if tokenizer is None or stored["kind"] == "ids":
        return settings, {}
    config: dict[str, Any] = {"clean_up_tokenization_spaces": False}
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
    files = {"tokenizer.json": content, "tokenizer_config.json": config}
    if isinstance(config.get("chat_template"), str):  # Older readers look only in the config.
        files["chat_template.jinja"] = config["chat_template"]
    return settings, files


def _alphabet_tokenizer(tokens: list[str], decoder: str, **options: Any) -> dict[str, Any]:
    """Builds the content of a tokenizer.json with one token for each character or byte in `tokens`.

    It is byte-pair encoding with no merges.
    """
    vocab = {token: i for i, token in enumerate(tokens)}
    model = {"type": "BPE", "vocab": vocab, "merges": [], **options}
    return {"version": "1.0", "added_tokens": [], "decoder": {"type": decoder}, "model": model}


class ImageInfo(NamedTuple):
    """A classifier's class names, and how images are cropped, resized and normalized for it."""

    class_names: Sequence[str]
    mean: Sequence[float]
    """Each channel's mean, for pixels from 0 to 1. `std` is on the same scale."""
    std: Sequence[float]
    crop: float | None = 1.0
    """The share of the shorter side that is cut from the middle. None squeezes the whole image."""
    resample: int = BILINEAR
    """Pillow's filter: 2 is bilinear, and 3 bicubic."""
    squeeze: bool = False
    """Whether the image is squeezed into a square before `crop` cuts it."""

    @property
    def framing(self) -> Framing:
        return Framing(self.crop, self.resample, self.squeeze)


# What transformers' processors do where their file does not say. Any other is taken for ViT's.
_CROPPING = {"do_center_crop": True, "crop_size": 224, "resample": BICUBIC}
_PROCESSORS: dict[str, dict[str, Any]] = {
    "DeiT": _CROPPING | {"size": 256},
    "Bit": _CROPPING
    | {
        "size": 224,
        "default_to_square": False,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    },
}


def read_images(settings: Mapping[str, Any], names: Sequence[str], channels: int) -> ImageInfo:
    """Builds an `ImageInfo` from a preprocessor_config.json's content and the class `names`.

    What the file leaves out takes the default of its processor's class in transformers.
    """
    kind = settings.get("image_processor_type") or settings.get("feature_extractor_type")
    defaults = next((x for name, x in _PROCESSORS.items() if str(kind).startswith(name)), {})
    settings = defaults | {name: value for name, value in settings.items() if value is not None}
    mean, std = settings.get("image_mean", 0.5), settings.get("image_std", 0.5)
    if not settings.get("do_normalize", True):
        mean, std = 0.0, 1.0
    # They may bring pixels to another range than 0 to 1 first.
    top = 255 * (settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1)
    mean, std = ((np.resize(values, channels) / top).tolist() for values in (mean, std))
    return ImageInfo(names, mean, std, *_read_framing(settings))


def _read_framing(settings: Mapping[str, Any]) -> Framing:
    """Works out from a processor's settings how it resizes and crops an image."""
    size, resample = settings.get("size", 224), settings.get("resample", BILINEAR)
    if isinstance(size, Mapping):
        keeps_shape = bool(size.get("shortest_edge"))
    else:
        keeps_shape = not settings.get("default_to_square", True)
    is_cut = settings.get("do_center_crop", keeps_shape) and "crop_size" in settings
    crop = _side(settings["crop_size"]) / _side(size) if is_cut else 1.0
    if keeps_shape:
        return Framing(crop, resample)
    return Framing(None, resample) if crop == 1 else Framing(crop, resample, squeeze=True)


def _side(size: Any) -> int:
    """Returns the pixels of a side from a processor's size, which is a number, a pair or a dict."""
    side = size.get("shortest_edge") or size.get("height") if isinstance(size, Mapping) else size
    side = side[0] if isinstance(side, list) and side else side
    if not (isinstance(side, int) and side > 0):
        raise UserError(f"{PROCESSOR} has the size {size!r:.60}, which is no number of pixels.")
    return side


def image_files(images: "ImageInfo | ImageData", config: Any) -> Files:
    """Converts a ViT's class names and image preparation for an export.

    Returns the label fields for config.json, and preprocessor_config.json by its name.
    """
    if not isinstance(images, ImageInfo):
        framing = getattr(images, "framing", ())
        images = ImageInfo(images.class_names, images.mean, images.std, *framing)
    names = list(images.class_names)
    if len(names) != config.classes:
        raise UserError(f"The model has {config.classes} classes, but {len(names)} are named.")
    settings = {"id2label": dict(enumerate(names)), "label2id": {n: i for i, n in enumerate(names)}}
    square = {"height": config.image_size, "width": config.image_size}
    processor = {
        "image_processor_type": "ViTImageProcessor",
        "size": square,
        "resample": images.resample,
        "image_mean": [float(value) for value in images.mean],
        "image_std": [float(value) for value in images.std],
        "do_convert_rgb": config.channels == 3,
    }
    if images.crop is not None:  # Before transformers 5, ViT's own processor could only squeeze.
        side = round(config.image_size / images.crop)
        processor |= {
            "image_processor_type": "DeiTImageProcessor" if images.squeeze else "BitImageProcessor",
            "size": {"height": side, "width": side} if images.squeeze else {"shortest_edge": side},
            "do_center_crop": True,
            "crop_size": square,
        }
    return settings, {PROCESSOR: processor}
