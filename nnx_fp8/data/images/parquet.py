"""Reads Hugging Face's Parquet image sets: a column of image files, and one of labels.

It is one of the two readers of `shards.py`. In an uncompressed file it finds each picture's byte
offset, so that a batch reads it directly. In a compressed one, `rows` unpacks the picture's whole
row group.
"""

import contextlib
import json
import mmap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from nnx_fp8.data import files
from nnx_fp8.data.images.pixels import Packed
from nnx_fp8.data.images.samples import Sample, label_of
from nnx_fp8.data.messages import DataError, some
from nnx_fp8.errors import require

MAX_GROUP_BYTES = 128 << 20
"""The largest row group that may be unpacked to get one picture."""
_ROWS = 64
_IMAGE_COLUMNS = ("image", "img")
_LABEL_COLUMNS = ("label", "labels", "class", "cls", "target", "category")


def class_names(path: Path, field: str | None) -> list[str]:
    """Returns the class names of the label column's `ClassLabel`, or [] if it has none."""
    with _opened(path) as file:
        column = _label_column(path, file, field)
        return _names_by_column(path, file).get(column or "", [])


def samples(path: Path, field: str | None) -> Iterator[Sample]:
    """Yields each row's picture, its label, and where in the file to read it again.

    `field` names the label column. None looks for one.
    """
    with _opened(path) as file:
        image, label = _image_column(path, file), _label_column(path, file, field)
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        unpacked = sum(group.total_byte_size for group in groups)
        files.check_growth(path, files.total_size([path]), unpacked)
        number = 0
        for index, group in enumerate(groups):
            places, first = _Places(path, group, image), number
            columns = [image, *filter(None, [label])]
            for batch in file.iter_batches(_ROWS, [index], columns, use_threads=False):
                values = batch[label].to_pylist() if label else [None] * len(batch)
                stored = batch[image].to_pylist()
                contents = [_content(x) for x in stored]
                for own, content, value, start in zip(
                    stored, contents, values, places.of(contents), strict=True
                ):
                    number += 1
                    name = own.get("path") if isinstance(own, dict) else None
                    place = f"Row {number:,}{f' ({name})' if name else ''} of {path}"
                    if not content:
                        raise DataError(
                            f"{place} holds no picture. Embed the files, as `datasets` does in "
                            "push_to_hub, or name their folder with `data`."
                        )
                    if start is None and group.total_byte_size > MAX_GROUP_BYTES:
                        raise DataError(
                            f"{path} has a compressed row group of over {MAX_GROUP_BYTES >> 20} "
                            "MiB, which would be unpacked for every picture. Write it again with "
                            'compression="none", or with row_group_size=100.'
                        )
                    where = (index, number - 1 - first) if start is None else (-1, start)
                    yield Sample(Packed(place, content), label_of(value, place), *where)


def rows(path: Path, wanted: Sequence[tuple[int, int]]) -> list[bytes]:
    """Returns the image files at these `(row group, row)` pairs. Each group is unpacked once."""
    found: dict[tuple[int, int], bytes] = {}
    with _opened(path) as file:
        image = _image_column(path, file)
        for group in {group for group, _ in wanted}:
            column = file.read_row_group(group, [image], use_threads=False)[image]
            found |= {(g, row): _content(column[row].as_py()) for g, row in wanted if g == group}
    return [found[place] for place in wanted]


class _Places:
    """Finds the byte offsets of a row group's pictures, by searching the file for their content."""

    def __init__(self, path: Path, group: Any, image: str) -> None:
        chunks = (group.column(index) for index in range(group.num_columns))
        chunk = next(x for x in chunks if x.path_in_schema in (image, f"{image}.bytes"))
        self._path, self._is_plain = path, chunk.compression == "UNCOMPRESSED"
        self._first = self._next = chunk.dictionary_page_offset or chunk.data_page_offset
        self._end = self._first + chunk.total_compressed_size

    def of(self, contents: Sequence[bytes]) -> list[int | None]:
        """Returns the offset of each of the next pictures, or None if it is not stored raw."""
        # The file is mapped anew for each call, so that searched pages do not pile up in memory.
        with self._path.open("rb") as f, mmap.mmap(f.fileno(), 0, access=mmap.ACCESS_READ) as view:
            return [self._find(view, content) if self._is_plain else None for content in contents]

    def _find(self, view: mmap.mmap, content: bytes) -> int | None:
        """Searches for a picture just after the previous one, and then in the whole column."""
        start = view.find(
            content, self._next, min(self._next + len(content) + (1 << 16), self._end)
        )
        if start < 0:  # A picture that occurs twice may be stored once.
            start = view.find(content, self._first, self._end)
        self._is_plain = start >= 0
        self._next = max(self._next, start + len(content))
        return start if self._is_plain else None


def _content(value: Any) -> bytes:
    """Returns the bytes in a cell of the image column, which may be a struct, or b"" for none."""
    return (value["bytes"] if isinstance(value, dict) else value) or b""


def _image_column(path: Path, file: Any) -> str:
    """Returns the name of the column of image files: `image` or `img`, or else the only one."""
    types = require("pyarrow", "data").types

    def holds_files(kind: Any) -> bool:
        if types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
            kind = kind.field("bytes").type
        return "binary" in str(kind) and not types.is_nested(kind)

    found = [field.name for field in file.schema_arrow if holds_files(field.type)]
    found = [name for name in found if name.lower() in _IMAGE_COLUMNS] or found
    if len(found) != 1:
        raise DataError(
            f"{path} needs one column of image files, or one named 'image'. Its columns are "
            f"{some(file.schema_arrow.names, 20)}."
        )
    return found[0]


def _label_column(path: Path, file: Any, field: str | None) -> str | None:
    """Returns the name of the label column, or None if there is none, as in many a test split."""
    columns = file.schema_arrow.names
    if field:
        return field if field in columns else None
    found = [name for name in columns if name.lower() == "label"]
    found = found or [name for name in _names_by_column(path, file) if name in columns]
    found = found or [name for name in columns if name.lower() in _LABEL_COLUMNS]
    if found[1:]:
        raise DataError(
            f"{path} has several columns of classes: {some(found, 20)}. Choose one with "
            "`label_field`."
        )
    return found[0] if found else None


def _names_by_column(path: Path, file: Any) -> dict[str, list[str]]:
    """Returns the class names of each `ClassLabel` column, from Hugging Face's metadata."""
    said = (file.schema_arrow.metadata or {}).get(b"huggingface", b"{}")
    try:
        features = json.loads(said).get("info", {}).get("features") or {}
        return {
            column: [str(name) for name in feature["names"]]
            for column, feature in features.items()
            if isinstance(feature, dict) and feature.get("names")
        }
    except (ValueError, AttributeError, TypeError, RecursionError) as error:
        raise DataError(f"{path} has a damaged description of its columns ({error}).") from None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Opens a Parquet file, and turns Arrow's errors in the block into a `DataError`."""
    arrow, parquet = (require(name, "data") for name in ("pyarrow", "pyarrow.parquet"))
    options = {"buffer_size": 1 << 20, "pre_buffer": False, "page_checksum_verification": True}
    with files.reading(path):
        try:
            with parquet.ParquetFile(path, **options) as file:
                yield file
        except (arrow.ArrowException, UnicodeError) as error:
            raise OSError(str(error).strip()) from error
