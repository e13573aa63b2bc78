"""Reads Parquet files whose rows are lists of token ids, in the column `input_ids`.

`token_files.py` calls it. Parquet's pages are encoded and cannot be memory-mapped, so the ids are
copied into the cache, at 4 bytes each.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from nnx_fp8.data import cache, files, messages
from nnx_fp8.data.holding_out import Tokens
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.text import corpus, id_files
from nnx_fp8.data.text.corpus import Corpus, Source
from nnx_fp8.data.text.id_files import Chunk
from nnx_fp8.errors import require

COLUMN = "input_ids"
_DTYPE = np.dtype("<u4")
_IGNORED_LABEL = -100


def holds_ids(path: Path, text_field: str | None) -> bool:
    """Whether to read a Parquet file's `input_ids`.

    If it also has text or chats, those are read instead, unless `text_field` names the ids.
    """
    if text_field not in (None, COLUMN):
        return False
    fields = corpus.first_fields(_source(path))
    if COLUMN not in fields or text_field:
        return COLUMN in fields
    if "text" in fields:
        messages.notify(f"Reading the text of {path}. For its ids, give --text-field {COLUMN}.")
    return not ("text" in fields or corpus.is_chat(fields))


def read(paths: Sequence[Path], heed_labels: bool) -> tuple[Tokens, dict[Path, int]]:
    """Returns the ids of all rows end to end, and the largest id of each file.

    Each row is a document, without the ids that its `attention_mask` marks as padding. With
    `heed_labels`, a row is refused if its `labels` leave tokens out of the loss.
    """
    columns = [COLUMN, "attention_mask", *["labels"] * heed_labels]
    tables = Corpus(paths[0], list(map(_source, paths)), list(paths), [])

    def rows_of(source: Source, binary: BinaryIO) -> Iterator[Chunk]:
        for first, batch in corpus.parquet_batches(source, binary, columns):
            if len((chunk := _chunk(batch, source.path, first)).ids):
                yield chunk

    def build(folder: Path) -> cache.Info:
        counts, largest = [0] * len(paths), [0] * len(paths)

        def counted(chunks: Iterator[tuple[int, Chunk]]) -> Iterator[Chunk]:
            for index, chunk in chunks:
                counts[index] += len(chunk.ids)
                largest[index] = max(largest[index], int(chunk.ids.max()))
                yield chunk

        with tables.open("Reading token ids", rows_of) as chunks:
            written = id_files.write(counted(chunks), _DTYPE, folder / "0.bin")
        return {"digests": written.digests, "counts": counts, "largest": largest}

    def checksums(info: cache.Info) -> dict[str, str]:
        return dict(zip(("0.bin", "0.starts"), info["digests"], strict=True))

    key = [[path.resolve() for path in paths], columns]
    folder, info = cache.cached("table", key, files.signature(paths), build, checksums)
    names, digest = list(map(str, paths)), cache.digest(info["digests"])
    tokens = id_files.read(folder / "0.bin", _DTYPE.str, digest, names, info["counts"], None)
    return tokens, dict(zip(paths, info["largest"], strict=True))


def _source(path: Path) -> Source:
    return Source(path, corpus.read_parquet, "utf-8", COLUMN, corpus.parquet_rows)


def _chunk(batch: Any, path: Path, first: int) -> Chunk:
    """Checks an Arrow batch, and returns its unpadded ids. Errors count rows from `first`."""
    types = require("pyarrow", "data").types

    def refuse(rows: np.ndarray, cause: str) -> None:
        if len(rows):
            raise DataError(f"{path}, row {first + rows[0]}: {cause}")

    def flat(name: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the numbers of a column of lists end to end, and the row of each."""
        column = batch.column(name)
        is_list = hasattr(column, "value_lengths") or types.is_fixed_size_list(column.type)
        item = getattr(column.type, "value_type", None) if is_list else None
        if item is None or not (
            types.is_integer(item) or (name != COLUMN and types.is_boolean(item))
        ):
            raise DataError(
                f"{path}: '{name}' holds {column.type}. It needs a list of whole numbers a row."
            )
        refuse(np.flatnonzero(column.is_null()), f"'{name}' is null. Mend or drop the row.")
        lengths = require("pyarrow.compute", "data").list_value_length(column)
        values, rows = column.flatten(), np.repeat(np.arange(len(column)), lengths)
        if values.null_count:
            refuse(rows[np.asarray(values.is_null())], f"'{name}' holds a null. Mend the row.")
        return values.to_numpy(zero_copy_only=False), rows

    ids, rows = flat(COLUMN)

    def beside_ids(name: str) -> np.ndarray | None:
        """Returns a column that has a value for each id, end to end, or None if it is absent."""
        if name not in batch.schema.names:
            return None
        values, its_rows = flat(name)
        own, theirs = (np.bincount(r, minlength=len(batch)) for r in (rows, its_rows))
        refuse(np.flatnonzero(own != theirs), f"'{name}' and '{COLUMN}' differ in length.")
        return values

    mask = beside_ids("attention_mask")
    kept = np.ones(len(ids), bool) if mask is None else mask != 0
    # If `labels` is one number for each row, it is a class, and says nothing about the tokens.
    has_labels = "labels" in batch.schema.names and types.is_nested(batch.column("labels").type)
    if has_labels and (labels := beside_ids("labels")) is not None:
        refuse(
            rows[kept & (labels == _IGNORED_LABEL)],
            "its 'labels' leave tokens out of the loss, but ids are trained on whole. Give such "
            f"data as chats, or set `text_field` to {COLUMN} to train on every token.",
        )
    ids, rows = ids[kept], rows[kept]
    if (wrong := (ids < 0) | (ids > np.iinfo(np.int32).max)).any():
        refuse(rows[wrong], f"the id {ids[wrong][0]} is in no vocabulary. Mend the row.")
    return Chunk(ids, np.flatnonzero(np.diff(rows, prepend=-1)))
