"""A text's ids on disk, as the cache and a prepared folder keep them.

One file holds the bare ids. Beside it, a .starts file holds the index at which each document
starts, as int64. Both only ever grow at their ends, so writing can go on where it stopped.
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
"""A place in a corpus: the number of a source, and how many of its rows lie before."""


class Encoded(NamedTuple):
    """A data set as ids, whatever form it came in."""

    splits: list[Tokens]
    """The training text, and then the held-out text if any came with it."""
    tokenizer: Tokenizer
    unused: Iterable[Tokens]
    """Held-out splits that are not scored. They are read only when asked for."""


class Block(NamedTuple):
    """The next ids of a text. Indices count from the first of them."""

    ids: np.ndarray
    starts: Any = ()
    """Where documents start."""
    firsts: Sequence[tuple[int, int]] = ()
    """The sources that begin here, each with its first index."""
    place: Place = (0, 0)
    """Where the next block takes up the corpus."""


@dataclasses.dataclass
class Written:
    """What the two files hold so far."""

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
        """The ids of each source. A separator counts as part of the document that it ends."""
        edges = np.full(sources + 1, self.sizes[0] // dtype.itemsize)
        for source, first in self.firsts:
            edges[source] = first
        return np.diff(np.minimum.accumulate(edges[::-1])[::-1]).tolist()


def dtype_for(tokenizer: Tokenizer) -> np.dtype:
    return np.min_scalar_type(tokenizer.vocab_size - 1).newbyteorder("<")


def both(path: Path) -> list[Path]:
    return [path, path.with_suffix(".starts")]


def write(
    blocks: Iterable[Block],
    dtype: np.dtype,
    path: Path,
    written: Written | None = None,
    note: Callable[[Written], None] | None = None,
) -> Written:
    """Writes the blocks after what is already `written`, and calls `note` after each."""
    written = written or Written()
    with path.open("ab") as id_file, both(path)[1].open("ab") as start_file:
        for file, size in zip((id_file, start_file), written.sizes, strict=True):
            file.truncate(size)
        for block in blocks:
            total = written.sizes[0] // dtype.itemsize
            if (total + len(block.ids)) >> 24 > total >> 24:
                cache.require_room(path.parent)
            arrays = np.ascontiguousarray(block.ids, dtype), np.asarray(block.starts, "<i8") + total
            for index, (file, array) in enumerate(zip((id_file, start_file), arrays, strict=True)):
                written.sizes[index] += file.write(array.data)
                written.hashes[index].update(array.data)
                file.flush()
            written.firsts += [(source, total + first) for source, first in block.firsts]
            written.place = block.place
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
    """The ids and their starts, memory-mapped. The `tokenizer`, if any, has separated documents."""
    with files.reading(path):
        ids, starts = np.memmap(path, dtype, mode="r"), np.memmap(both(path)[1], "<i8", mode="r")
    gap = tokenizer.gap if tokenizer and len(starts) > 1 else 0
    return Tokens(ids, starts, gap, digest, names, np.cumsum([0, *counts]))
