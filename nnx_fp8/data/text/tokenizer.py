"""Tokenizers: the interface, and those that need no other package."""

import abc
import functools
import operator
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nnx_fp8.data import cache
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.text.corpus import CHUNK, Document, Rows

SEPARATOR = "\n\n"
"""What stands between documents, for a tokenizer that has no end-of-text token."""

DOCUMENT_START = np.zeros(0, np.int32)


class Tokenizer(abc.ABC):
    """Turns text into ids below `vocab_size`, and back."""

    vocab_size: int
    eos_id: int | None = None
    bos_id: int | None = None
    """The token that a text with no prompt starts from."""
    opening: Sequence[int] = ()
    """The ids that `encode` puts before every text."""
    always_opens = False
    """Whether they also go before a text that has them already, as in data of version 1."""

    @property
    def stop_ids(self) -> Sequence[int]:
        """Every token that ends a text or a turn."""
        return () if self.eos_id is None else (self.eos_id,)

    @property
    def gap(self) -> int:
        """The number of ids that `encode_documents` puts between two documents."""
        return len(self.encode(SEPARATOR))

    @abc.abstractmethod
    def encode(self, text: str) -> np.ndarray:
        """The ids of `text`, as int32."""

    @abc.abstractmethod
    def decode(self, ids: ArrayLike) -> str: ...

    @abc.abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """All that `load_tokenizer` needs to rebuild this tokenizer, as JSON can hold it."""

    @functools.cached_property
    def fingerprint(self) -> str:
        return cache.digest(self.to_dict())

    def encode_documents(self, documents: Iterable[Document]) -> Iterator[np.ndarray]:
        """Streams the ids of the documents, with a separator between each and the next.

        The empty array `DOCUMENT_START` comes before each, so that ids can be traced to files.
        """
        for text in _joined(documents):
            yield self.encode(text) if text else DOCUMENT_START


def _joined(documents: Iterable[Document]) -> Iterator[str]:
    for index, document in enumerate(documents):
        if index:
            yield SEPARATOR
        yield ""
        yield from [SEPARATOR.join(document)] if isinstance(document, Rows) else document


Skips = Mapping[int, int]
"""For each row that continues a document: how many of its ids repeat the row before."""


class RowTokenizer(Tokenizer):
    """A tokenizer of ours. It takes a corpus in batches of rows, which need not know each other.

    So many short documents take one call, and any process can encode any batch.
    """

    batch_size = 1 << 18
    """The characters that are best encoded together."""

    def pieces(self, document: Document) -> Iterator[tuple[str, int | None]]:
        """Cuts a document of any length into rows, each with its skip. The first has none."""
        for index, text in enumerate(chunks_of(document)):
            yield text, 0 if index else None

    @abc.abstractmethod
    def encode_rows(
        self, rows: Sequence[str], first: bool, skips: Skips
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ids that `encode_documents` would give, and the index at which each row starts.

        A separator comes before each document, except before the `first` of a corpus.
        """


def chunks_of(document: Document) -> Iterator[str]:
    return (text[i : i + CHUNK] for text in document for i in range(0, len(text), CHUNK))


def _encode_joined(
    tokenizer: Tokenizer, rows: Sequence[str], lengths: Iterable[int], first: bool, skips: Skips
) -> tuple[np.ndarray, np.ndarray]:
    """`encode_rows` where the ids of a text are those of its parts, one after another."""
    leads = ["" if first else SEPARATOR] + [SEPARATOR] * (len(rows) - 1)
    for row in skips:
        leads[row] = ""
    own, before = (np.fromiter(sizes, np.int64, len(rows)) for sizes in (lengths, map(len, leads)))
    return tokenizer.encode("".join(map(operator.add, leads, rows))), np.cumsum(before + own) - own


class CharTokenizer(RowTokenizer):
    """One id for each character of an alphabet."""

    def __init__(self, alphabet: str):
        self.alphabet = alphabet
        self.vocab_size = len(alphabet)
        self._ids = np.full(sys.maxunicode + 1, -1, np.int32)
        self._ids[_code_points(alphabet)] = np.arange(len(alphabet))

    @staticmethod
    def alphabet_of(documents: Iterable[Document]) -> set[str]:
        seen = np.zeros(sys.maxunicode + 1, bool)
        for chunk in _joined(documents):
            seen[_code_points(chunk)] = True
        return set(map(chr, np.flatnonzero(seen)))

    def encode(self, text: str) -> np.ndarray:
        ids = self._ids.take(_code_points(text))
        if ids.min(initial=0) < 0:
            unknown = sorted(set(text) - set(self.alphabet))
            named = ", ".join(map(repr, unknown[:20])) + (", ..." if len(unknown) > 20 else "")
            raise DataError(
                f"The model's character tokenizer does not know {named}: it has only those of the "
                f"text it was trained on, {self.alphabet[:200]!r}. Keep to these, or train a new "
                "model with `tokenizer` set to byte, which takes any character."
            )
        return ids

    def encode_rows(
        self, rows: Sequence[str], first: bool, skips: Skips
    ) -> tuple[np.ndarray, np.ndarray]:
        return _encode_joined(self, rows, map(len, rows), first, skips)

    def decode(self, ids: ArrayLike) -> str:
        return "".join(self.alphabet[i] for i in checked_ids(ids, self.vocab_size))

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "char", "alphabet": self.alphabet}


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


class ByteTokenizer(RowTokenizer):
    """The bytes of UTF-8."""

    vocab_size = 256

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(errors="surrogateescape"), np.uint8).astype(np.int32)

    def encode_rows(
        self, rows: Sequence[str], first: bool, skips: Skips
    ) -> tuple[np.ndarray, np.ndarray]:
        return _encode_joined(self, rows, map(len, map(str.encode, rows)), first, skips)

    def decode(self, ids: ArrayLike) -> str:
        return bytes(checked_ids(ids, self.vocab_size)).decode(errors="replace")

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "byte"}


class IdTokenizer(Tokenizer):
    """Stands in where data came tokenized by something unknown: its text is the ids as numbers."""

    def __init__(self, vocab_size: int):
        self.vocab_size = vocab_size

    def encode(self, text: str) -> np.ndarray:
        if not all(word.isdecimal() for word in text.split()):
            raise DataError(
                "This model was trained on token ids with no tokenizer, so it reads only ids, "
                "such as '12 7 40'."
            )
        return np.array(checked_ids([int(word) for word in text.split()], self.vocab_size), "i4")

    def decode(self, ids: ArrayLike) -> str:
        return "".join(f" {i}" for i in checked_ids(ids, self.vocab_size))

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "ids", "vocab_size": self.vocab_size}


def checked_ids(ids: ArrayLike, vocab_size: int) -> list[int]:
    values = np.ravel(ids).tolist()
    if outside := [i for i in values if not 0 <= i < vocab_size]:
        raise DataError(f"The id {outside[0]} is outside the vocabulary of {vocab_size} tokens.")
    return values
