"""`Sample`: one picture of a shard, with its label and where it lies in the file.

`parquet.py` and `tars.py` yield these, and `shards.py` builds its index from them.
"""

import math
import re
import unicodedata
from typing import Any, NamedTuple

from nnx_fp8.data.images.pixels import Packed
from nnx_fp8.data.messages import DataError

MAX_BYTES = 256 << 20
_LARGEST_LABEL = 999_999


class Sample(NamedTuple):
    """One picture of a shard, with its label and the position from which to read it again."""

    picture: Packed
    label: int | str | None
    group: int
    """The row group of a Parquet file that has to be unpacked to get it, or else -1."""
    start: int
    """Its row in that group, or else its first byte in the shard."""


def label_of(value: Any, place: str) -> int | str | None:
    """Checks a stored label, and returns it as a class's number or name.

    None, -1, NaN and an empty text all mean no label, and give None. `place` is for the error.
    """
    if isinstance(value, str):
        name = unicodedata.normalize("NFC", value.strip())
        if "\n" not in name and not re.fullmatch(r"\d+([,; \t]+\d+)+", name):
            return name or None
    elif value is None or value == -1 or (isinstance(value, float) and math.isnan(value)):
        return None
    elif isinstance(value, int | float) and 0 <= value <= _LARGEST_LABEL and value == int(value):
        return int(value)
    raise DataError(
        f"{place} has the label {value!r:.60}. Each image needs one: a name, or a whole number "
        f"from 0 to {_LARGEST_LABEL:,}."
    )
