"""Streams a corpus through a tokenizer and into files of ids, starting anywhere in the corpus.

It groups the documents of `corpus.py` into batches that any process can encode, and hands the ids
to `id_files.py`. `tokenizing.py` calls it to fill the cache, and `preparing.py` to fill a folder.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from nnx_fp8.data.messages import DataError
from nnx_fp8.data.text import id_files
from nnx_fp8.data.text.corpus import Corpus, Document, Rows
from nnx_fp8.data.text.id_files import Chunk, Place, Written
from nnx_fp8.data.text.tokenizer import DOCUMENT_START, CharTokenizer, RowTokenizer, Tokenizer

# Rows with more characters than this are cut into pieces. Encoded whole, they would take 70 bytes
# of memory for each character.
_MOST_UNCUT = 1 << 22

_Documents = Iterator[tuple[int, Document]]


@dataclasses.dataclass
class Batch:
    """Texts that are encoded together. `first`, `rows` and `skips` are as for `encode_rows`."""

    first: bool
    rows: list[str] = dataclasses.field(default_factory=list)
    skips: dict[int, int] = dataclasses.field(default_factory=dict)
    firsts: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    """For each source that begins in this batch, its index and that of its first row."""
    place: Place = (0, 0)
    """The position in the corpus just after this batch."""

    def encode(self, tokenizer: RowTokenizer) -> Chunk:
        """Tokenizes the rows into a `Chunk`, ready to be written."""
        ids, starts = tokenizer.encode_rows(self.rows, self.first, self.skips)
        firsts = [(source, int(starts[row])) for source, row in self.firsts]
        ids, starts = ids.astype(id_files.dtype_for(tokenizer)), np.delete(starts, list(self.skips))
        return Chunk(ids, starts, firsts, self.place)


def write(
    corpus: Corpus,
    tokenizer: Tokenizer,
    path: Path,
    *,
    encode: Callable[[Iterator[Batch]], Iterator[Chunk]] | None = None,
    written: Written | None = None,
    note: Callable[[Written], None] | None = None,
) -> Written:
    """Tokenizes a corpus into the id file `path`, and returns the sizes and hashes of the result.

    `encode` may tokenize the batches elsewhere, as in other processes, but must keep their order.
    `written` is the progress to resume from, and `note` is called with the progress after a chunk.
    """
    since = written.place if written else (0, 0)
    with corpus.open("Tokenizing", first=since[0]) as documents:
        if isinstance(tokenizer, RowTokenizer):
            batches = _batches(_rows(corpus, documents, tokenizer), tokenizer.batch_size, since)
            chunks = encode(batches) if encode else (batch.encode(tokenizer) for batch in batches)
        else:
            chunks = _one_stream(documents, tokenizer)
        written = id_files.write(chunks, id_files.dtype_for(tokenizer), path, written, note)
    if not written.sizes[0]:
        raise DataError(f"{corpus.root} is empty: its text gives no tokens.")
    return written


def fit_characters(corpora: list[Corpus]) -> CharTokenizer:
    """Reads the corpora, and returns a tokenizer whose alphabet is their characters, sorted."""
    alphabet: set[str] = set()
    for corpus in corpora:
        with corpus.open("Listing characters") as documents:
            alphabet |= CharTokenizer.alphabet_of(document for _, document in documents)
    return CharTokenizer("".join(sorted(alphabet)))


# Each item is a source's index, a list of texts, and a skip. The texts are whole documents, or one
# piece of a document. The skip is as in `RowTokenizer.pieces`, and None where a document starts.
_Rows = Iterator[tuple[int, list[str], int | None]]


def _rows(corpus: Corpus, documents: _Documents, tokenizer: RowTokenizer) -> _Rows:
    """Turns documents into rows: short ones of JSON or Parquet whole, and all others in pieces."""
    by_rows = corpus.has_only_rows
    for source, document in documents:
        if by_rows and isinstance(document, Rows) and sum(map(len, document)) <= _MOST_UNCUT:
            yield source, document, None
            continue
        for single in _singles(document):
            yield from ((source, [text], skip) for text, skip in tokenizer.pieces(single))


def _singles(document: Document) -> list[Document]:
    """Returns what a reader yielded as a list of single documents."""
    return [[row] for row in document] if isinstance(document, Rows) else [document]


def _batches(all_rows: _Rows, size: int, since: Place) -> Iterator[Batch]:
    """Groups the rows from position `since` on into batches of about `size` characters."""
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


def _one_stream(documents: _Documents, tokenizer: Tokenizer) -> Iterator[Chunk]:
    """Encodes a corpus with a user's own tokenizer, in one call of its `encode_documents`."""
    # The source of each document that the tokenizer has taken but not begun, as it may read ahead.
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
            yield Chunk(ids, [0], [] if current == previous else [(current, 0)])
        else:
            yield Chunk(ids)
