"""The `Tokenizer` interface, and the tokenizers that need no other package.

Those are by character, by byte, and for bare ids. `huggingface.py` has the remaining one,
`load_tokenizer` builds any of them, and `encoding.py` streams a corpus through them.
"""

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
"""The marker that `encode_documents` yields before each document. It is compared by identity."""


class Tokenizer(abc.ABC):
    """The base class of tokenizers, which turn text into ids below `vocab_size`, and back.

    Get one from `load_tokenizer` or `TextData.tokenizer`. For one of your own, set `vocab_size` in
    a subclass and define `encode`, `decode` and `to_dict`. `load_text` takes such a tokenizer, and
    encodes a long document in pieces that may end anywhere. `load_tokenizer` cannot rebuild it.

    Examples:
        >>> from nnx_fp8 import data
        >>> tokenizer = data.load_tokenizer("byte")
        >>> isinstance(tokenizer, data.Tokenizer), tokenizer.vocab_size
        (True, 256)
        >>> tokenizer.decode(tokenizer.encode("Ahoy"))
        'Ahoy'
    """

    vocab_size: int
    """The number of ids. Every id is below it."""
    eos_id: int | None = None
    """The id of the end-of-text token, or None if there is none."""
    bos_id: int | None = None
    """The id that generation starts from when there is no prompt, or None if there is none."""
    opening: Sequence[int] = ()
    """The ids that `encode` puts before every text."""
    always_opens = False
    """Whether `opening` also goes before a text that starts with it, as in data of version 1."""

    @property
    def stop_ids(self) -> Sequence[int]:
        """The ids of all tokens that end a text or a turn, at which generation stops."""
        return () if self.eos_id is None else (self.eos_id,)

    @property
    def gap(self) -> int:
        """The number of ids that `encode_documents` puts between two documents."""
        return len(self.encode(SEPARATOR))

    @abc.abstractmethod
    def encode(self, text: str) -> np.ndarray:
        """Tokenizes a text.

        Args:
            text: The text.

        Returns:
            Its ids, as int32 `(tokens,)`. They start with `opening`, and no end-of-text token is
            added.
        """

    @abc.abstractmethod
    def decode(self, ids: ArrayLike) -> str:
        """Turns ids back into text.

        Args:
            ids: The ids, `(tokens,)`, each below `vocab_size`.

        Returns:
            Their text, with any special tokens spelled out.
        """

    @abc.abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Describes the whole tokenizer, so that a checkpoint can store it.

        Returns:
            A dict that JSON can hold, from which `load_tokenizer` rebuilds the tokenizer offline.
        """

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest that identifies the tokenizer. The cache and resumed runs compare it."""
        return cache.digest(self.to_dict())

    def encode_documents(self, documents: Iterable[Document]) -> Iterator[np.ndarray]:
        """Tokenizes a stream of documents, with a separator between each and the next.

        Args:
            documents: The documents, each as an iterable of pieces of its text.

        Yields:
            Arrays of ids which, end to end, are the whole corpus. An empty array comes before each
            document, so that ids can be traced to their files.
        """
        for text in _joined(documents):
            yield self.encode(text) if text else DOCUMENT_START


def _joined(documents: Iterable[Document]) -> Iterator[str]:
    """Yields the documents' text in pieces, with separators, and "" where a document starts."""
    for index, document in enumerate(documents):
        if index:
            yield SEPARATOR
        yield ""
        yield from [SEPARATOR.join(document)] if isinstance(document, Rows) else document


Skips = Mapping[int, int]
"""Maps each row that continues a document to how many of its first ids repeat the row before."""


class RowTokenizer(Tokenizer):
    """A tokenizer that encodes a corpus in independent batches of rows.

    Here a row is a whole short document, or a piece of a long one. So many short documents take one
    call, and any process can encode any batch.
    """

    batch_size = 1 << 18
    """About how many characters to encode in one call."""

    def pieces(self, document: Document) -> Iterator[tuple[str, int | None]]:
        """Cuts a document of any length into rows, and yields `(text, skip)` for each.

        `skip` is None for the first row. For later ones it is the number of leading ids to drop,
        because they repeat the row before.
        """
        for index, text in enumerate(chunks_of(document)):
            yield text, 0 if index else None

    @abc.abstractmethod
    def encode_rows(
        self, rows: Sequence[str], first: bool, skips: Skips
    ) -> tuple[np.ndarray, np.ndarray]:
        """Encodes a batch of rows. Returns their ids end to end, and the index where each starts.

        The ids are those that `encode_documents` would give. A row in `skips` continues a document.
        Any other gets a separator before it, except row 0 of the `first` batch of a corpus.
        """


def chunks_of(document: Document) -> Iterator[str]:
    """Yields a document's text in pieces of at most `CHUNK` characters."""
    return (text[i : i + CHUNK] for text in document for i in range(0, len(text), CHUNK))


def _encode_joined(
    tokenizer: Tokenizer, rows: Sequence[str], lengths: Iterable[int], first: bool, skips: Skips
) -> tuple[np.ndarray, np.ndarray]:
    """Implements `encode_rows` with one call of `encode`, for tokenizers that merge nothing.

    `lengths` has the number of ids in each row.
    """
    leads = ["" if first else SEPARATOR] + [SEPARATOR] * (len(rows) - 1)
    for row in skips:
        leads[row] = ""
    own, before = (np.fromiter(sizes, np.int64, len(rows)) for sizes in (lengths, map(len, leads)))
    return tokenizer.encode("".join(map(operator.add, leads, rows))), np.cumsum(before + own) - own


class CharTokenizer(RowTokenizer):
    """A tokenizer with one id for each character of `alphabet`. It refuses other characters."""

    def __init__(self, alphabet: str):
        self.alphabet = alphabet
        self.vocab_size = len(alphabet)
        self._ids = np.full(sys.maxunicode + 1, -1, np.int32)
        self._ids[_code_points(alphabet)] = np.arange(len(alphabet))

    @staticmethod
    def alphabet_of(documents: Iterable[Document]) -> set[str]:
        """Returns the characters in the documents, and in the separators between them."""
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
    """A tokenizer whose 256 ids are the bytes of a text in UTF-8."""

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
    """A stand-in for the unknown tokenizer of token files. Its text is the ids, as in "12 7 40"."""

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
    """Returns the ids as a flat list, and raises `DataError` if one is outside the vocabulary."""
    values = np.ravel(ids).tolist()
    if outside := [i for i in values if not 0 <= i < vocab_size]:
        raise DataError(f"The id {outside[0]} is outside the vocabulary of {vocab_size} tokens.")
    return values
