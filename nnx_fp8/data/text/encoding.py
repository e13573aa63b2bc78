"""Streams a corpus through a tokenizer and into files of ids, from any place in the corpus."""

import collections
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from nnx_fp8.data.messages import DataError
from nnx_fp8.data.text import id_files
from nnx_fp8.data.text.corpus import Corpus, Document, Rows
from nnx_fp8.data.text.id_files import Block, Place, Written
from nnx_fp8.data.text.tokenizer import DOCUMENT_START, CharTokenizer, RowTokenizer, Tokenizer

# Rows with more characters than this are cut into pieces. Whole, each would take 70 bytes.
_MOST_UNCUT = 1 << 22

_Documents = Iterator[tuple[int, Document]]


@dataclasses.dataclass
class Batch:
    """Rows of a corpus that are encoded together, with the arguments of `encode_rows`."""

    first: bool
    rows: list[str] = dataclasses.field(default_factory=list)
    skips: dict[int, int] = dataclasses.field(default_factory=dict)
    firsts: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    """The sources that begin here, each with its first row."""
    place: Place = (0, 0)

    def encode(self, tokenizer: RowTokenizer) -> Block:
        ids, starts = tokenizer.encode_rows(self.rows, self.first, self.skips)
        firsts = [(source, int(starts[row])) for source, row in self.firsts]
        ids, starts = ids.astype(id_files.dtype_for(tokenizer)), np.delete(starts, list(self.skips))
        return Block(ids, starts, firsts, self.place)


def write(
    corpus: Corpus,
    tokenizer: Tokenizer,
    path: Path,
    *,
    encode: Callable[[Iterator[Batch]], Iterator[Block]] | None = None,
    written: Written | None = None,
    note: Callable[[Written], None] | None = None,
) -> Written:
    """Tokenizes a corpus into `path`. `encode` may do the batches elsewhere, and keeps their order.

    `written` and `note` are those of `id_files.write`.
    """
    since = written.place if written else (0, 0)
    with corpus.open("Tokenizing", first=since[0]) as documents:
        if isinstance(tokenizer, RowTokenizer):
            batches = _batches(_rows(corpus, documents, tokenizer), tokenizer.batch_size, since)
            blocks = encode(batches) if encode else (batch.encode(tokenizer) for batch in batches)
        else:
            blocks = _one_stream(documents, tokenizer)
        written = id_files.write(blocks, id_files.dtype_for(tokenizer), path, written, note)
    if not written.sizes[0]:
        raise DataError(f"{corpus.root} is empty: its text gives no tokens.")
    return written


def fit_characters(corpora: list[Corpus]) -> CharTokenizer:
    alphabet: set[str] = set()
    for corpus in corpora:
        with corpus.open("Listing characters") as documents:
            alphabet |= CharTokenizer.alphabet_of(document for _, document in documents)
    return CharTokenizer("".join(sorted(alphabet)))


# The number of a source, and either whole documents or one piece with its skip.
_Rows = Iterator[tuple[int, list[str], int | None]]


def _rows(corpus: Corpus, documents: _Documents, tokenizer: RowTokenizer) -> _Rows:
    by_rows = corpus.has_only_rows
    for source, document in documents:
        if by_rows and isinstance(document, Rows) and sum(map(len, document)) <= _MOST_UNCUT:
            yield source, document, None
            continue
        for single in _singles(document):
            yield from ((source, [text], skip) for text, skip in tokenizer.pieces(single))


def _singles(document: Document) -> list[Document]:
    return [[row] for row in document] if isinstance(document, Rows) else [document]


def _batches(all_rows: _Rows, size: int, since: Place) -> Iterator[Batch]:
    """The rows from `since` on, in batches of about `size` characters."""
    batch, characters = Batch(first=since == (0, 0)), 0
    current, count = -1, 0
    for source, rows, skip in all_rows:
        current, before = source, count if source == current else 0
        count = before + len(rows)
        if (source, count) <= since:
            continue
        if (source, before) < since:
            rows = rows[since[1] - before :]
        elif not before:
            batch.firsts.append((source, len(batch.rows)))
        if skip is not None:
            batch.skips[len(batch.rows)] = skip
        batch.rows += rows
        batch.place = source, count
        if (characters := characters + sum(map(len, rows))) >= size:
            yield batch
            batch, characters = Batch(first=False), 0
    if batch.rows:
        yield batch


def _one_stream(documents: _Documents, tokenizer: Tokenizer) -> Iterator[Block]:
    """A tokenizer of the user's own takes the whole corpus in one call."""
    # It may read ahead, so these are the sources of the documents that it still holds.
    waiting: collections.deque[int] = collections.deque()

    def one_by_one() -> Iterator[Document]:
        for index, document in documents:
            for single in _singles(document):
                waiting.append(index)
                yield single

    current = None
    for ids in tokenizer.encode_documents(one_by_one()):
        if ids is DOCUMENT_START:
            previous, current = current, waiting.popleft()
            yield Block(ids, [0], [] if current == previous else [(current, 0)])
        else:
            yield Block(ids)
