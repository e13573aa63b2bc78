"""Reads the size of the images that a Hugging Face model's processor makes.

Loading sizes a DINOv2 by it, and export checks that the source's processor still fits the model.
"""

from collections.abc import Mapping
from typing import Any

from nnx_fp8.errors import UserError

_LARGEST = 4096


def processed_size(processor: Mapping[str, Any]) -> int | None:
    """Returns the side, in pixels, of the images that a preprocessor_config.json asks for.

    Returns None if the processor does not make squares of one size.
    """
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
