"""The size of the pictures that a Hugging Face model's processor makes."""

from collections.abc import Mapping
from typing import Any

from nnx_fp8.errors import UserError

_LARGEST = 4096


def processed_size(processor: Mapping[str, Any]) -> int | None:
    """From the content of a preprocessor_config.json. None if it makes no square of one size."""
    crops = processor.get("do_center_crop", True) and processor.get("crop_size")
    size = crops or (processor.get("do_resize", True) and processor.get("size"))
    if isinstance(size, Mapping):
        size = size.get("height") == size.get("width") and size.get("height")
    if not size:
        return None
    if not (isinstance(size, int | float) and 1 <= size <= _LARGEST):
        raise UserError(
            f"preprocessor_config.json asks for pictures of {size!r} pixels a side, but nnx-fp8 "
            f"loads only a number up to the limit of {_LARGEST:,}."
        )
    return int(size)
