"""Writes and reads a text's ids on disk, in the form that the cache and prepared folders share.

One file holds the bare ids. Beside it, a .starts file holds the index at which each document
starts, as int64. Both only ever grow at their ends, so writing can go on where it stopped.
`encoding.py` makes the chunks that are written.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nnx_fp8.data import cache, files
from nnx_fp8.data.holding_out import Tokens
from nnx_fp8.data.text.tokenizer import Tokenizer

Place = tuple[int, int]
"""A position in a corpus: the index of a source, and how many of its rows lie before."""


class Encoded(NamedTuple):
    """A corpus as token ids with their tokenizer, whatever form it came in."""

    splits: list[Tokens]
    """The training text, and then the held-out text if any came with it."""
    tokenizer: Tokenizer
    unused: Iterable[Tokens]
    """Held-out splits that are not scored. They are read only when asked for."""


class Chunk(NamedTuple):
    """A run of ids to append to an id file. Its indices count from its own first id."""

    ids: np.ndarray
    starts: Any = ()
    """The indices at which documents start."""
    firsts: Sequence[tuple[int, int]] = ()
    """For each source that begins in this chunk, its index and that of its first id."""
    place: Place = (0, 0)
    """The position in the corpus just after this chunk."""


@dataclasses.dataclass
class Written:
    """The progress of writing an id file and its .starts file.

    `sizes` (in bytes) and `hashes` (running SHA-256s) have an item for each of the two. `firsts`
    and `place` are as in `Chunk`, for all chunks so far.
    """

    sizes: list[int] = dataclasses.field(default_factory=lambda: [0, 0])
    hashes: list[Any] = dataclasses.field(
        default_factory=lambda: [hashlib.sha256(), hashlib.sha256()]
    )
    firsts: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    place: Place = (0, 0)

    @property
    def digests(self) -> list[str]:
        return [running.hexdigest() for running in self.hashes]

    def counts(self, sources: int, dtype: np.dtype) -> list[int]:
        """Returns how many ids each source gave. A separator counts with the document before it."""
        edges = np.full(sources + 1, self.sizes[0] // dtype.itemsize)
        for source, first in self.firsts:
            edges[source] = first
        return np.diff(np.minimum.accumulate(edges[::-1])[::-1]).tolist()


def dtype_for(tokenizer: Tokenizer) -> np.dtype:
    """Returns the smallest little-endian unsigned dtype that holds all of a tokenizer's ids."""
    return np.min_scalar_type(tokenizer.vocab_size - 1).newbyteorder("<")


def both(path: Path) -> list[Path]:
    """Returns the paths of an id file and of its .starts file."""
    return [path, path.with_suffix(".starts")]


def write(
    chunks: Iterable[Chunk],
    dtype: np.dtype,
    path: Path,
    written: Written | None = None,
    note: Callable[[Written], None] | None = None,
) -> Written:
    """Appends chunks to the id file `path` and its .starts file, and returns the progress.

    Both are first truncated to what `written` says that they hold. `note` is called with the
    progress after each chunk.
    """
    written = written or Written()
    with path.open("ab") as id_file, both(path)[1].open("ab") as start_file:
        for file, size in zip((id_file, start_file), written.sizes, strict=True):
            file.truncate(size)
        for chunk in chunks:
            total = written.sizes[0] // dtype.itemsize
            if (total + len(chunk.ids)) >> 24 > total >> 24:
                cache.require_room(path.parent)
            arrays = np.ascontiguousarray(chunk.ids, dtype), np.asarray(chunk.starts, "<i8") + total
            for index, (file, array) in enumerate(zip((id_file, start_file), arrays, strict=True)):
                written.sizes[index] += file.write(array.data)
                written.hashes[index].update(array.data)
                file.flush()
            written.firsts += [(source, total + first) for source, first in chunk.firsts]
            written.place = chunk.place
            if note:
                note(written)
    return written


def read(
    path: Path,
    dtype: str,
    digest: str,
    names: Sequence[str],
    counts: Sequence[int],
    tokenizer: Tokenizer | None,
) -> Tokens:
    """Memory-maps an id file and its .starts file as `Tokens`.

    `names` and `counts` give each source's name and number of ids. `tokenizer` tells how many ids
    separate two documents, and None means that none do.
    """
    with files.reading(path):
        ids, starts = np.memmap(path, dtype, mode="r"), np.memmap(both(path)[1], "<i8", mode="r")
    gap = tokenizer.gap if tokenizer and len(starts) > 1 else 0
    return Tokens(ids, starts, gap, digest, names, np.cumsum([0, *counts]))
