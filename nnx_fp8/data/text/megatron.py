"""Reads Megatron's token files: a .bin of bare ids, and an .idx of its sequences and documents.

After its header, the index has each sequence's length (int32), each sequence's byte offset (int64),
and the number of each document's first sequence (int64), closed by the count of sequences.
`shards.py` maps the ids, and asks here for their dtype and for where documents start.
"""

import itertools
import os
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from nnx_fp8.data import files
from nnx_fp8.data.messages import DataError

_MAGIC = b"MMIDIDX\0\0"
# The magic, a version, the dtype's code, and the counts of sequences and of document numbers.
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # 6 and 7 are floats.
_CHUNK = 1 << 20
_REMEDY = "Copy both files again, or prepare them again."


def with_prefix(prefix: Path) -> Path | None:
    """Returns PREFIX.bin if `prefix` names a .bin and .idx pair as Megatron does, or else None."""
    pair = [Path(f"{prefix}{suffix}") for suffix in (".bin", ".idx")]
    if not any(map(os.path.exists, pair)):
        return None
    # Megatron keeps its shuffles in PREFIX/cache, so a folder with nothing else is no other data.
    is_cache = prefix.is_dir() and [path.name for path in files.children(prefix)] == ["cache"]
    return pair[0] if is_cache or not prefix.exists() else None


def is_index(path: Path) -> bool:
    """Whether a file starts as Megatron's .idx does."""
    with files.reading(path), path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def storage(path: Path) -> tuple[str, int]:
    """Returns the dtype of the ids in the .bin `path`, and the byte at which they start: 0.

    It raises if the file's size is not what its index says.
    """
    dtype, lengths, offsets, _ = _index(path)
    end = int(offsets[-1]) + int(lengths[-1]) * np.dtype(dtype).itemsize
    if (size := files.total_size([path])) != end:
        raise DataError(
            f"{path} is damaged: its .idx promises {end:,} bytes, but it has {size:,}. {_REMEDY}"
        )
    if not size:
        raise DataError(f"{path} is empty: it holds no tokens.")
    return dtype, 0


def starts(path: Path) -> Iterator[np.ndarray]:
    """Yields, in arrays, the token index at which each document of the .bin `path` starts."""
    dtype, lengths, offsets, documents = _index(path)
    width, end = np.dtype(dtype).itemsize, 0
    damaged = DataError(f"{path.with_suffix('.idx')} is damaged: it contradicts itself. {_REMEDY}")
    for at in range(0, len(lengths), _CHUNK):
        sizes = lengths[at : at + _CHUNK].astype(np.int64) * width
        ends = end + np.cumsum(sizes)
        if sizes.min() < 0 or (offsets[at : at + _CHUNK] != ends - sizes).any():
            raise damaged
        end = int(ends[-1])
    if not len(documents) or documents[0]:
        raise damaged
    # A writer may leave its last document open, so the closing count is not relied on.
    for at in range(0, len(documents), _CHUNK):
        numbers = np.append(documents[at : at + _CHUNK + 1], len(lengths))
        if (np.diff(numbers) < 0).any():
            raise damaged
        places = np.where(numbers < len(lengths), offsets[numbers.clip(max=len(lengths) - 1)], end)
        has_tokens = (np.diff(places) > 0)[:_CHUNK]
        yield places[: len(has_tokens)][has_tokens] // width


def _index(path: Path) -> tuple[str, np.ndarray, np.ndarray, np.ndarray]:
    """Checks and memory-maps the .idx beside `path`.

    Returns the ids' dtype, the sequences' lengths and offsets, and each document's first sequence.
    """
    index = path.with_suffix(".idx")
    size = files.total_size([index])
    with files.reading(index), index.open("rb") as file:
        head = file.read(_HEADER.size)
    if not _MAGIC.startswith(head[: len(_MAGIC)]):
        raise DataError(
            f"{index} is not Megatron's index. If {path.name} holds bare uint16 ids, move it away."
        )
    if len(head) < _HEADER.size:
        raise DataError(f"{index} is damaged: it ends inside its header. {_REMEDY}")
    _, version, code, sequences, documents = _HEADER.unpack(head)
    if version != 1:
        raise DataError(f"{index} has version {version} of Megatron's index. Only 1 is known.")
    if code not in _DTYPES:
        raise DataError(f"{index} says that {path.name} holds no whole numbers (type {code}).")
    if not sequences:
        raise DataError(f"{path} is empty: it holds no tokens.")
    edges = [0, 4 * sequences, 12 * sequences, 12 * sequences + 8 * documents]
    if size == _HEADER.size + edges[-1] + sequences:  # A byte for each sequence gives its kind.
        raise DataError(f"{index} is a multimodal index. Prepare the text alone.")
    if size != _HEADER.size + edges[-1]:
        raise DataError(
            f"{index} is damaged: its header promises {_HEADER.size + edges[-1]:,} bytes, but it "
            f"has {size:,}. {_REMEDY}"
        )
    with files.reading(index):
        body = np.memmap(index, np.uint8, mode="r", offset=_HEADER.size)
    lengths, offsets, numbers = (body[begin:end] for begin, end in itertools.pairwise(edges))
    return _DTYPES[code], lengths.view("<i4"), offsets.view("<i8"), numbers.view("<i8")
