"""Readers of text, JSON Lines and CSV, and a corpus as the stream of its files' documents."""

import contextlib
import csv
import dataclasses
import io
import itertools
import json
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

from nnx_fp8.data import files, messages
from nnx_fp8.data.messages import DataError

Document = Iterable[str]
"""A text in pieces, none of them empty, to be read before the next document is asked for."""

Reader = Callable[["Source", BinaryIO], Iterator[Document]]
"""Gives the documents of a file, which is already open and unpacked."""

CHUNK = 1 << 15  # Characters. Few enough that their ids stay in the processor's cache.
MAX_LINE = 1 << 26

_CHAT_FIELDS = {"messages", "conversations", "conversation"}
_NAME_THE_ENCODING = "Name its encoding with `encoding`, such as cp1252, latin-1 or utf-16-le."


@dataclasses.dataclass(frozen=True)
class Source:
    """One file, and how to read it."""

    path: Path
    read: Reader
    encoding: str
    text_field: str


@dataclasses.dataclass(frozen=True)
class Corpus:
    """The files at `root` that make up one split."""

    root: Path
    sources: list[Source]
    watched: list[Path]
    """The files whose change makes cached ids stale: the sources, and binary files among them."""
    methods: list[str]
    """The formats and compressions that it needs, beyond text, JSON Lines and gzip."""

    @contextlib.contextmanager
    def open(self, description: str) -> Iterator[Iterator[tuple[int, Document]]]:
        """Streams each document with the index of its source, under a progress bar."""
        size = files.total_size([source.path for source in self.sources])
        with messages.progress(description, size) as (bar, task):
            documents = self._documents(lambda raw: bar.wrap_file(raw, task_id=task))
            with contextlib.closing(documents):
                yield documents

    def _documents(
        self, watch: Callable[[BinaryIO], BinaryIO]
    ) -> Generator[tuple[int, Document], None, None]:
        empty = True
        for index, source in enumerate(self.sources):
            with files.open_binary(source.path, watch) as binary:
                for document in source.read(source, binary):
                    empty = False
                    yield index, document
        if empty:
            raise DataError(f"{self.root} is empty: it holds no text.")


def read_text(source: Source, binary: BinaryIO) -> Iterator[Document]:
    """The whole file is one document."""
    with _as_text(source, binary) as text:
        chunks = _chunks(source.path, text)
        if first := next(chunks, ""):
            yield itertools.chain([first], chunks)


def read_json_lines(source: Source, binary: BinaryIO) -> Iterator[Document]:
    """Each line is an object, with a document in its text field."""
    for number, line in enumerate(_lines(source, binary), 1):
        try:
            record = _record(line, source.text_field)
        except DataError as error:
            raise DataError(f"{source.path}, line {number}: {error}") from None
        if record:
            yield [record]


def read_table(source: Source, binary: BinaryIO) -> Iterator[Document]:
    """The first line names the columns, and each row has a document in the text column."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    lines = _lines(source, binary)
    if not (first := next(lines, "")):
        return
    delimiter, header, column = _header(source, first)
    padded = any(name.startswith(" ") for name in header)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=True)
    try:
        for row in rows:
            if not "".join(row).strip() or row == header:  # Joined files repeat their header.
                continue
            if len(row) != len(header):
                raise csv.Error(f"the row has {len(row)} fields and the header {len(header)}")
            # Many TSV files quote nothing, and there a text that opens with " swallows later rows.
            if delimiter == "\t" and "\n" in row[column] and "\t" in row[column]:
                raise csv.Error("a quoted text seems to run over several rows")
            if row[column]:
                yield [row[column]]
    except csv.Error as error:
        raise DataError(
            f"{source.path}, line {rows.line_num + 1}: {error}. Put a text in double quotes if it "
            f"holds {delimiter!r}, a quote or a line break, and double the quotes inside it. "
            "Or convert the file to JSON Lines."
        ) from None


def _header(source: Source, line: str) -> tuple[str, list[str], int]:
    """The delimiter that makes the text field one of the columns, their names, and its place."""
    is_tsv = files.unpacked_path(source.path).suffix.lower() == ".tsv"
    field = source.text_field.casefold()
    for delimiter in "\t,;" if is_tsv else ",;\t":
        header = next(csv.reader([line], delimiter=delimiter))
        names = [name.strip().casefold() for name in header]
        if names.count(field) == 1:
            return delimiter, header, names.index(field)
    raise DataError(
        f"{source.path} is a table, but its first line does not name one column "
        f"'{source.text_field}': {line.strip()[:200]!r}. Name the column with `text_field`. "
        "To train on the file as it is, rename it to .txt."
    )


def _as_text(source: Source, binary: BinaryIO) -> TextIO:
    # Bad bytes arrive as surrogates, so that the error can name their line.
    return io.TextIOWrapper(binary, source.encoding, errors="surrogateescape")


def _chunks(path: Path, text: TextIO) -> Iterator[str]:
    line = 1
    with _decoding(path, text):
        while chunk := text.read(CHUNK):
            _check_decoded(chunk, path, line, text.encoding)
            line += chunk.count("\n")
            yield chunk


def _lines(source: Source, binary: BinaryIO) -> Iterator[str]:
    with _as_text(source, binary) as text, _decoding(source.path, text):
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
            _check_decoded(line, source.path, number, text.encoding)
            if len(line) > MAX_LINE:
                raise DataError(
                    f"{source.path}, line {number}: longer than the limit of {MAX_LINE:,} "
                    "characters. Split the document."
                )
            yield line


def _record(line: str, field: str) -> str:
    """The text in one line of JSON Lines. A blank line has none."""
    # Files that were joined keep their byte order marks.
    if not (line := line.lstrip("\ufeff").strip()):
        return ""
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise DataError(f"not JSON ({cause}). JSON Lines has one whole object a line.") from None
    if not isinstance(record, dict):
        raise DataError(f'expected one object a line, like {{"{field}": "..."}}: {line[:40]}')
    if not isinstance(record.get(field), str) and _is_chat(record):
        raise DataError(
            "a chat row, which cannot be read yet. Write each conversation out as one string, "
            f"in the field '{field}'."
        )
    if field not in record:
        raise DataError(f"no field '{field}' among {list(record)[:20]}. Name it with `text_field`.")
    if not isinstance(value := record[field], str):
        found = json.dumps(value)[:40]
        raise DataError(f"'{field}' is {found}, not a string. Mend the line, or see `text_field`.")
    if _first_surrogate(value) is not None:
        raise DataError(f"'{field}' holds half of a surrogate pair, which is no character.")
    return value


def _is_chat(record: dict[str, object]) -> bool:
    return any(isinstance(record.get(field), list) for field in _CHAT_FIELDS)


@contextlib.contextmanager
def _decoding(path: Path, text: TextIO) -> Iterator[None]:
    with files.reading(path):
        try:
            yield
        except UnicodeError as error:
            message = f"{path} is not valid {text.encoding} ({error}). {_NAME_THE_ENCODING}"
            raise DataError(message) from None


def _check_decoded(chunk: str, path: Path, line: int, encoding: str) -> None:
    if (at := _first_surrogate(chunk)) is not None:
        line += chunk.count("\n", 0, at)
        raise DataError(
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
