"""Reads text, JSON Lines, Parquet and CSV files as a stream of documents.

`layout.py` builds a `Corpus` of the files of one split, giving each the reader that `formats.py`
names for it. `encoding.py` tokenizes the stream. Chats and Parquet ids take whole rows from the
same readers. Nothing here holds a whole file in memory.
"""

import contextlib
import csv
import dataclasses
import functools
import io
import itertools
import json
import re
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from nnx_fp8.data import files, messages
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.text import json_arrays
from nnx_fp8.data.text.tables import TableRow
from nnx_fp8.errors import require

Document = Iterable[str]
"""One text, as non-empty pieces. Read it to its end before asking for the next document."""


class Rows(list[str]):
    """A list of whole, non-empty documents. A reader may yield it in place of one `Document`."""


class ChatRowError(DataError):
    """Raised when data that was opened as plain text turns out to hold conversations."""


ParsedRows = Iterator[tuple[str, Any]]
"""A file's rows as `(place, dict of fields)`. The place is for errors, such as "line 3"."""

Reader = Callable[["Source", BinaryIO], Iterator[Document]]
"""A function that yields the documents of a file, which is already open and decompressed."""

CHUNK = 1 << 15  # Characters. Few enough that their ids stay in the processor's cache.
MAX_LINE = 1 << 26
_ROWS_CHUNK = 1 << 18  # Characters of JSON Lines or a table that are parsed together.
_PARQUET_ROWS, _PARQUET_BYTES = 512, 1 << 24  # The most that is read together.
_TITLE_LINES = 20  # How far down a table's header may stand.
_DECODER = json.JSONDecoder(strict=False)

CHAT_FORMS = (
    'A chat row is {"messages": [{"role": "user", "content": "..."}, ...]}, or has a "prompt" and '
    'a "completion" that are both strings or both such lists. ShareGPT and Alpaca rows are '
    "read too."
)
_CHAT = (
    "holds conversations. train-gpt reads those from `data`, with a model's own chat template. "
    "In Python, use `load_chats`."
)
_TOO_LONG = "longer than the limit of {:,} characters. Split the document."
_NAME_THE_ENCODING = "Name its encoding with `encoding`, such as cp1252, latin-1 or utf-16-le."


@dataclasses.dataclass(frozen=True)
class Source:
    """One file, and how to read it."""

    path: Path
    read: Reader
    encoding: str
    text_field: str
    rows: Callable[["Source", BinaryIO], ParsedRows] | None = None
    """Yields the file's whole rows, as chats need. Only JSON and Parquet have this."""


@dataclasses.dataclass(frozen=True)
class Corpus:
    """The files that make up one split of the data at `root`, as a stream of documents."""

    root: Path
    sources: list[Source]
    watched: list[Path]
    """The files whose change makes cached ids stale: the sources, and binary files among them."""
    methods: list[str]
    """Its formats and compressions beyond text, JSON Lines and gzip, for the cache's state."""

    @property
    def has_only_rows(self) -> bool:
        """Whether every file is JSON or Parquet."""
        return all(source.rows for source in self.sources)

    def open(
        self,
        description: str,
        read: Callable[[Source, BinaryIO], Iterator[Any]] | None = None,
        first: int = 0,
    ) -> contextlib.closing[Generator[tuple[int, Any], None, None]]:
        """Returns a context that streams `(index of the source, document)`, with a progress bar.

        `description` labels the bar. `read` replaces the sources' own readers, and the sources
        before index `first` are skipped.
        """

        def stream() -> Generator[tuple[int, Any], None, None]:
            paths, empty = [source.path for source in self.sources], not first
            with messages.progress(description, files.total_size(paths)) as (bar, task):
                bar.advance(task, files.total_size(paths[:first]))
                watch = functools.partial(bar.wrap_file, task_id=task)
                for index, source in enumerate(self.sources[first:], first):
                    with files.open_binary(source.path, watch) as binary:
                        for document in (read or source.read)(source, binary):
                            empty = False
                            yield index, document
            if empty:
                raise DataError(f"{self.root} is empty: it holds no text.")

        return contextlib.closing(stream())


def read_text(source: Source, binary: BinaryIO) -> Iterator[Document]:
    """Yields a plain text file as one document, or nothing if it is empty."""
    chunks = (chunk for _, chunk in _decoded(source, binary, lambda text: text.read(CHUNK)))
    if first := next(chunks, ""):
        yield itertools.chain([first], chunks)


def read_json_lines(source: Source, binary: BinaryIO) -> Iterator[Document]:
    """Yields the text field of each object in JSON Lines or a JSON array, skipping empty texts."""
    if _is_array(source, binary):
        for place, row in json_rows(source, binary):
            with messages.about(f"{source.path}, {place}"):
                text = text_of(row, source.text_field)
            if text:
                yield Rows([text])
        return
    for first, lines in _line_runs(source, binary):
        texts = _usual_texts(lines, source.text_field)
        if texts is None:
            texts = []
            for place, row in _parsed(source, first, lines):
                with messages.about(f"{source.path}, {place}"):
                    texts.append(text_of(row, source.text_field))
        if rows := Rows(filter(None, texts)):
            yield rows


def json_rows(source: Source, binary: BinaryIO) -> ParsedRows:
    """Yields `(place, object)` for each row of JSON Lines or a JSON array."""
    if _is_array(source, binary):
        chunks = (chunk for _, chunk in _decoded(source, binary, lambda f: f.read(_ROWS_CHUNK)))
        yield from json_arrays.objects(chunks, source.path, MAX_LINE)
        return
    for first, lines in _line_runs(source, binary):
        yield from _parsed(source, first, lines)


def _is_array(source: Source, binary: Any) -> bool:
    """Whether a JSON file is one array and not JSON Lines. It only peeks at the file."""
    start = binary.peek(1024)[:1024].decode(source.encoding, errors="ignore")
    return start.lstrip("\ufeff \t\r\n").startswith("[")


def read_parquet(source: Source, binary: BinaryIO) -> Iterator[Document]:
    """Yields the text column of a Parquet file, as `Rows` of documents, skipping empty texts."""
    field = source.text_field
    for first, batch in parquet_batches(source, binary, [field]):
        texts = batch.column(0).to_pylist()
        if set(map(type, texts)) != {str}:
            for number, text in enumerate(texts, first):
                with messages.about(f"{source.path}, row {number}"):
                    text_of({field: text}, field)
        if rows := Rows(filter(None, texts)):
            yield rows


def parquet_rows(source: Source, binary: BinaryIO) -> ParsedRows:
    """Yields `(place, row)` for each row of a Parquet file, with all of its columns."""
    for first, batch in parquet_batches(source, binary, None):
        fields = list(batch.schema)
        for number, row in enumerate(batch.to_pylist(), first):
            yield f"row {number}", TableRow(row, fields)


def parquet_batches(
    source: Source, binary: BinaryIO, columns: list[str] | None
) -> Iterator[tuple[int, Any]]:
    """Streams a Parquet file as `(number of the first row, Arrow batch)`. Rows count from 1.

    A batch has those of `columns` that exist, and the first of them must. None takes all columns.
    """
    arrow, parquet = (require(name, "data") for name in ("pyarrow", "pyarrow.parquet"))
    try:
        # With a buffer, a large row group is read in parts and not whole.
        file = parquet.ParquetFile(
            binary, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        names = file.schema_arrow.names
        if columns and (column := columns[0]) not in names:
            if is_chat(names):
                raise ChatRowError(f"{source.path} {_CHAT}")
            raise DataError(
                f"{source.path} has no column '{column}' among {names[:20]}. {_name_it(names)}"
            )
        first, most = 1, _rows_at_a_time(source, file.metadata)
        columns = columns and [name for name in columns if name in names]
        for batch in file.iter_batches(most, columns=columns):
            batch.validate(full=True)
            yield first, batch
            first += len(batch)
    except (arrow.ArrowException, OSError) as error:
        raise DataError(
            f"Cannot read {source.path}: it is damaged or incomplete ({str(error).strip()})."
        ) from error


def _rows_at_a_time(source: Source, metadata: Any) -> int:
    """Returns how many rows of a Parquet file to read together: 512, or fewer if they are long.

    It refuses a file whose rows, or whose compression ratio, are over the limit.
    """
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    unpacked = sum(group.total_byte_size for group in groups)
    files.check_growth(source.path, files.total_size([source.path]), unpacked)
    row = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
    if row > 4 * MAX_LINE:
        raise DataError(f"{source.path} has a row that is {_TOO_LONG.format(MAX_LINE)}")
    return min(_PARQUET_ROWS, _PARQUET_BYTES // (row + 1) + 1)


def read_table(source: Source, binary: BinaryIO) -> Iterator[Document]:
    """Yields the text column of each row of a CSV or TSV file, as one document a row."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    lines = (f"{line}\n" for _, run in _line_runs(source, binary) for line in run)
    if not (found := _header(source, lines)):
        return
    delimiter, header, column, above = found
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
            f"{source.path}, line {rows.line_num + above + 1}: {error}. Put a text in double "
            f"quotes if it holds {delimiter!r}, a quote or a line break, and double the quotes "
            "inside it. Or convert the file to JSON Lines."
        ) from None


def _header(source: Source, lines: Iterator[str]) -> tuple[str, list[str], int, int] | None:
    """Consumes `lines` through a table's header: the first line with the text field as a column.

    Title lines may stand above it. Returns the delimiter, the column names, the index of the text
    column and the number of lines above the header, or None if the file is blank.
    """
    is_tsv = files.unpacked_path(source.path).suffix.lower() == ".tsv"
    delimiters, field = "\t,;" if is_tsv else ",;\t", source.text_field.casefold()
    above: list[str] = []
    for number, line in enumerate(itertools.islice(lines, _TITLE_LINES + 1)):
        if not number and (excel := re.fullmatch(r'"?sep=(.)"?[\s,;]*', line, re.IGNORECASE)):
            delimiters = excel[1]
            continue
        for delimiter in delimiters:
            header = next(csv.reader([line], delimiter=delimiter))
            names = [name.strip().casefold() for name in header]
            if names.count(field) == 1 and _are_titles(above, header, delimiter):
                return delimiter, header, names.index(field), number
            if is_chat(names):
                raise DataError(f"{source.path} holds chats. Convert it to JSON Lines or Parquet.")
        if line.strip():
            above.append(line)
    if not above:
        return None
    raise DataError(
        f"{source.path} is a table, but no header at its top names one column "
        f"'{source.text_field}': {above[0].strip()[:200]!r}. Name the column with `text_field`. "
        "To train on the file as it is, rename it to .txt."
    )


def _are_titles(lines: list[str], header: list[str], delimiter: str) -> bool:
    """Whether the `lines` above a candidate `header` are only titles.

    If one of them fills every column, that is the real header, and the candidate is a row of data.
    """
    # A header may leave the first column unnamed, as pandas does.
    named = [index for index, name in enumerate(header) if index and name.strip()]
    return not named or not any(
        len(row) == len(header) and all(row[index].strip() for index in named)
        for row in csv.reader(lines, delimiter=delimiter)
    )


def _decoded(
    source: Source, binary: BinaryIO, read: Callable[[TextIO], str]
) -> Iterator[tuple[int, str]]:
    """Decodes a file, and yields `(number of the first line, text)` for each piece `read` takes."""
    path, encoding, line = source.path, source.encoding, 1
    # Bad bytes arrive as surrogates, so that the error can name their line.
    with files.reading(path), io.TextIOWrapper(binary, encoding, "surrogateescape") as text:
        try:
            while chunk := read(text):
                if (at := _first_surrogate(chunk)) is not None:
                    line += chunk.count("\n", 0, at)
                    raise DataError(
                        f"{path}, line {line}: the byte {ord(chunk[at]) & 0xFF:#x} is not valid "
                        f"{encoding}. {_NAME_THE_ENCODING}"
                    )
                yield line, chunk
                line += chunk.count("\n")
        except UnicodeError as error:
            message = f"{path} is not valid {encoding} ({error}). {_NAME_THE_ENCODING}"
            raise DataError(message) from None


def _line_runs(source: Source, binary: BinaryIO) -> Iterator[tuple[int, list[str]]]:
    """Yields a file's lines in lists, as `(number of the first line, lines)`."""
    pieces = _decoded(source, binary, lambda f: f.read(_ROWS_CHUNK) + f.readline(MAX_LINE + 1))
    for first, chunk in pieces:
        lines = chunk.removesuffix("\n").split("\n")
        for number, line in enumerate(lines, first) if len(chunk) > MAX_LINE else ():
            if len(line) > MAX_LINE:
                raise DataError(f"{source.path}, line {number}: {_TOO_LONG.format(MAX_LINE)}")
        yield first, lines


def _usual_texts(lines: list[str], field: str) -> list[str] | None:
    """The fast path for JSON Lines: returns each line's `field`, or None if any line is unusual.

    The caller then parses the lines one by one, to accept the odd line or to name it in an error.
    """
    lines = list(filter(None, lines))
    try:
        rows, ends = zip(*map(_DECODER.raw_decode, lines), strict=True)
        texts = [row[field] for row in rows]
        "".join(texts).encode()  # This fails on all but strings of whole characters.
    except (ValueError, RecursionError, LookupError, TypeError):
        return None
    return texts if sum(ends) == sum(map(len, lines)) else None


def _parsed(source: Source, first: int, lines: list[str]) -> ParsedRows:
    """Yields `(place, object)` for each line of JSON that is not blank, numbered from `first`."""
    for number, line in enumerate(lines, first):
        # Files that were joined keep their byte order marks.
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        with messages.about(f"{source.path}, line {number}"):
            try:
                row = _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                message = f"not JSON ({cause}). JSON Lines has one whole object a line."
                raise DataError(message) from None
            if not isinstance(row, dict):
                example = f'{{"{source.text_field}": "..."}}'
                raise DataError(f"expected one object a line, like {example}: {line[:40]}")
        yield f"line {number}", row


def text_of(row: dict[str, Any], field: str) -> str:
    """Returns the string in a row's `field`, or raises: `ChatRowError` if the row is a chat."""
    if not isinstance(row.get(field), str) and is_chat(row):
        raise ChatRowError(f"a chat row. The file {_CHAT}")
    if field not in row:
        raise DataError(f"no field '{field}' among {list(row)[:20]}. {_name_it(row)}")
    if not isinstance(value := row[field], str):
        found = json.dumps(value, default=repr)[:40]
        raise DataError(f"'{field}' is {found}, not a string. Mend the row, or see `text_field`.")
    check_characters(value, f"'{field}'")
    return value


def _name_it(fields: Collection[str]) -> str:
    """Returns the advice for a missing text field, with the chat forms if rows look like Q&A."""
    if {"instruction", "question", "prompt", "input"}.isdisjoint(fields):
        return "Name it with `text_field`."
    return f"Name it with `text_field`, or to train on answers, rewrite the rows. {CHAT_FORMS}"


def check_characters(text: str, name: str) -> None:
    """Raises `DataError` if `text` has a lone surrogate, which UTF-8 cannot encode."""
    if _first_surrogate(text) is not None:
        raise DataError(f"{name} holds half of a surrogate pair, which is no character.")


def is_chat(fields: Collection[str], alpaca: bool = True) -> bool:
    """Whether a row with these fields is a chat: messages, prompt and completion, or Alpaca."""
    named = {"messages", "conversations", "conversation"} & set(fields)
    is_alpaca = alpaca and {"instruction", "output"} <= set(fields)
    return bool(named) or is_alpaca or {"prompt", "completion"} <= set(fields)


def first_fields(source: Source) -> list[str]:
    """Returns the field names of the first row of JSON or Parquet, and [] for other formats."""
    if source.rows is None:
        return []
    with files.open_binary(source.path) as binary:
        if source.read is read_parquet:
            return next((b.schema.names for _, b in parquet_batches(source, binary, None)), [])
        return next((list(row) for _, row in source.rows(source, binary)), [])


def _first_surrogate(text: str) -> int | None:
    """Returns the index of the first lone surrogate in `text`, or None."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None
