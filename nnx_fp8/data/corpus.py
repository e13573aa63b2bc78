"""Reads text and JSON Lines, however they were saved, as a stream of documents."""

import codecs
import contextlib
import dataclasses
import io
import itertools
import json
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from nnx_fp8.data import files
from nnx_fp8.errors import UserError

Document = Iterable[str]
"""A text in pieces, none of them empty, to be read before the next document is asked for."""

CHUNK = 1 << 15  # Characters. Few enough that their ids stay in the processor's cache.
MAX_LINE = 1 << 26

_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
_TEXT_SUFFIXES = {".txt", ".text", ".md", *_JSON_SUFFIXES}
# UTF-32 comes first, since one of its marks starts with one of UTF-16's.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}
_NAME_THE_ENCODING = "Name its encoding with --encoding, such as cp1252, latin-1 or utf-16-le."


@dataclasses.dataclass(frozen=True)
class Corpus:
    """The files found at `root`. Each text file, and each line of JSON Lines, is a document."""

    root: Path
    paths: list[Path]
    encoding: str | None = None
    text_field: str = "text"
    _said: set[str] = dataclasses.field(default_factory=set)

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise UserError(f"--encoding: there is no text encoding '{self.encoding}'.") from None

    @contextlib.contextmanager
    def open(self, description: str) -> Iterator[Iterator[Document]]:
        """Streams the documents, under a progress bar."""
        with files.progress(description, files.total_size(self.paths)) as (bar, task):
            documents = self._documents(lambda raw: bar.wrap_file(raw, task_id=task))
            with contextlib.closing(documents):
                yield documents

    def _documents(self, watch: Any) -> Generator[Document, None, None]:
        empty = True
        for path in self.paths:
            with files.open_binary(path, watch) as binary:
                if (encoding := self._encoding(path, binary.peek(1)[:8192])) is None:
                    continue
                # Bad bytes arrive as surrogates, so that the error can name their line.
                with io.TextIOWrapper(binary, encoding, errors="surrogateescape") as text:
                    for document in self._parse(path, text):
                        empty = False
                        yield document
        if empty:
            raise UserError(f"{self.root} is empty: it holds no text.")

    def _encoding(self, path: Path, head: bytes) -> str | None:
        """How to decode a file that starts with `head`, or None to pass over it."""
        for encoding, marks in _MARKS.items():
            if head.startswith(marks):
                return encoding
        encoding = self.encoding or "utf-8"
        zeros = head.decode(encoding, errors="ignore").count("\0")
        if zeros and path != self.root and not _suffixes(path) & _TEXT_SUFFIXES:
            self._say_once(f"Skipping {path}, which is not text.")
            return None
        if zeros <= 1 + len(head) // 100:  # Real corpora have strays. UTF-16 has one in each space.
            return encoding
        raise UserError(
            f"{path} is not {encoding} text: it holds zero bytes. If it is an archive or a table, "
            f"convert it to text or JSON Lines. If it is text: {_NAME_THE_ENCODING}"
        )

    def _parse(self, path: Path, text: TextIO) -> Iterator[Document]:
        if _suffixes(path) & _JSON_SUFFIXES:
            yield from ([record] for record in _records(path, text, self.text_field) if record)
        elif first := next(chunks := _chunks(path, text), ""):
            if first.startswith('{"'):
                self._say_once(
                    f"Reading {path} as plain text. If it is JSON Lines, name it .jsonl."
                )
            yield itertools.chain([first], chunks)

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            files.notify(message)


def _suffixes(path: Path) -> set[str]:
    return {suffix.lower() for suffix in path.suffixes}


def _chunks(path: Path, text: TextIO) -> Iterator[str]:
    line = 1
    with _decoding(path, text):
        while chunk := text.read(CHUNK):
            _check_decoded(chunk, path, line, text.encoding)
            line += chunk.count("\n")
            yield chunk


def _records(path: Path, text: TextIO, field: str) -> Iterator[str]:
    with _decoding(path, text):
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
            _check_decoded(line, path, number, text.encoding)
            try:
                record = _record(line, field)
            except UserError as error:
                raise UserError(f"{path}, line {number}: {error}") from None
            yield record


def _record(line: str, field: str) -> str:
    """The text in one line of JSON Lines. A blank line has none."""
    if len(line) > MAX_LINE:
        raise UserError(f"longer than the limit of {MAX_LINE:,} characters. Split the document.")
    # Files that were joined keep their byte order marks.
    if not (line := line.lstrip("\ufeff").strip()):
        return ""
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise UserError(f"not JSON ({cause}). JSON Lines has one whole object a line.") from None
    if not isinstance(record, dict):
        raise UserError(f'expected one object a line, like {{"{field}": "..."}}: {line[:40]}')
    if field not in record:
        raise UserError(f"no field '{field}' among {list(record)[:20]}. Name it with --text-field.")
    if not isinstance(value := record[field], str):
        found = json.dumps(value)[:40]
        raise UserError(f"'{field}' is {found}, not a string. Mend the line, or see --text-field.")
    if _first_surrogate(value) is not None:
        raise UserError(f"'{field}' holds half of a surrogate pair, which is no character.")
    return value


@contextlib.contextmanager
def _decoding(path: Path, text: TextIO) -> Iterator[None]:
    with files.reading(path):
        try:
            yield
        except UnicodeError as error:
            message = f"{path} is not valid {text.encoding} ({error}). {_NAME_THE_ENCODING}"
            raise UserError(message) from None


def _check_decoded(chunk: str, path: Path, line: int, encoding: str) -> None:
    if (at := _first_surrogate(chunk)) is not None:
        line += chunk.count("\n", 0, at)
        raise UserError(
            f"{path}, line {line}: the byte {ord(chunk[at]) & 0xFF:#x} is not valid {encoding}. "
            f"{_NAME_THE_ENCODING}"
        )


def _first_surrogate(text: str) -> int | None:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None
