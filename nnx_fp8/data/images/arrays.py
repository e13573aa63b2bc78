"""Reads the arrays of IDX (MNIST's format) and .npz files into memory, for `labelled.py`.

A header's shape is checked against the bytes that the file really holds, so that a damaged file
cannot make us allocate a huge array. Nothing is ever unpickled.
"""

import contextlib
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from nnx_fp8.data import files
from nnx_fp8.data.messages import DataError

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


def read_idx(path: Path) -> np.ndarray:
    """Returns the array in an IDX file, which may be compressed."""
    with files.open_binary(path) as file, in_memory(path):
        magic = file.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES or magic[3] > 4:
            raise DataError(f"{path} is not an IDX file.")
        shape = [int.from_bytes(file.read(4), "big") for _ in range(magic[3])]
        body, dtype = bytearray(), np.dtype(_IDX_TYPES[magic[2]])
        size = math.prod(shape) * dtype.itemsize
        while len(body) <= size and (part := file.read(1 << 20)):
            body += part
    if len(body) != size or not size:
        raise DataError(f"{path} is damaged: it promises {shape} values, and holds another number.")
    return np.frombuffer(body, dtype).reshape(shape)


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """Returns the arrays of an .npz file, by their names in lower case."""
    with files.reading(path), path.open("rb") as file, in_memory(path):
        try:
            with zipfile.ZipFile(file) as archive:
                members = archive.infolist()
                unpacked = sum(member.file_size for member in members)
                files.check_growth(path, files.total_size([path]), unpacked)
                arrays = {
                    member.filename.lower().removesuffix(".npy"): _read_npy(path, archive, member)
                    for member in members
                    if member.filename.endswith(".npy")
                }
        except (DataError, MemoryError):
            raise
        except Exception as error:  # zipfile and NumPy's parser raise errors of many types.
            raise DataError(
                f"{path} is not an .npz of plain arrays ({error}). Objects are never unpickled: "
                "save arrays of numbers or strings with numpy.savez."
            ) from None
    return arrays


def _read_npy(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    """Reads one array of an .npz, after checking that its header promises no more than it holds."""
    npy = np.lib.format
    with archive.open(member) as file:
        is_first = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(
            file
        )
        size = math.prod(filter(None, shape)) * max(dtype.itemsize, 1)
        if not dtype.hasobject and size > member.file_size:
            raise DataError(
                f"{path} is damaged: {member.filename} promises {list(shape)} values in "
                f"{member.file_size:,} bytes. Save it again."
            )
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


@contextlib.contextmanager
def in_memory(name: object) -> Iterator[None]:
    """A context that turns a `MemoryError` into a `DataError` that says `name` is too large."""
    try:
        yield
    except MemoryError:
        raise DataError(
            f"{name} does not fit in memory. Save its images as files, in a folder for each class."
        ) from None
