"""The table of file formats: how each is recognized, and its reader or else advice for the user.

`layout.py` calls `identify` on each file of a corpus. The readers are in `corpus.py`. Formats
without one are listed so that such a file is refused by name, and not trained on as garbage.
"""

import dataclasses
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, Literal

from nnx_fp8.data import files, versions
from nnx_fp8.data.text import corpus


@dataclasses.dataclass(frozen=True)
class Format:
    """A file format: how to recognize it, and either its reader or the `remedy` for having none."""

    name: str
    """Its name in an error, worded to follow "the file is"."""
    suffixes: tuple[str, ...] = ()
    magic: bytes | None = None
    """A regular expression for the start of the file, once that is unpacked."""
    read: corpus.Reader | None = None
    remedy: str = "Convert it to text or JSON Lines."
    holds: Literal["rows", "prose", "no text"] = "prose"
    """What such a file may contain. Without a reader, only "no text" is safe to pass over."""
    rows: Callable[[corpus.Source, BinaryIO], corpus.ParsedRows] | None = None
    """Reads whole rows, as chat data needs."""


_UNPACK = "Unpack it first."

TEXT = Format("text", (".txt", ".text", ".md"), read=corpus.read_text)
JSON_LINES = Format(
    "JSON Lines",
    (".jsonl", ".ndjson", ".json"),
    read=corpus.read_json_lines,
    holds="rows",
    rows=corpus.json_rows,
)
_UNNAMED_JSON_LINES = dataclasses.replace(JSON_LINES, name="JSON Lines, by its content")
PARQUET = Format(
    "Parquet",
    (".parquet",),
    rb"PAR1[\x00-\x1f]",
    corpus.read_parquet,
    holds="rows",
    rows=corpus.parquet_rows,
)
BINARY = Format("binary data, not text", holds="no text")
TOKENS = Format(
    "binary data, perhaps token ids",
    remedy="If it holds token ids, name it or a glob of such files with `data`.",
    holds="no text",
)
ZERO_BYTES = Format(
    "full of zero bytes",
    remedy="If it is UTF-16 text, set `encoding` to utf-16-le or utf-16-be. If it is not text, "
    "convert it to text or JSON Lines.",
    holds="rows",
)

# To support a format, give its row a reader. The first row that matches counts.
FORMATS = (
    JSON_LINES,
    Format("CSV", (".csv", ".tsv"), read=corpus.read_table, holds="rows"),
    PARQUET,
    Format("an Arrow table", (".arrow", ".feather"), rb"ARROW1\0", holds="rows"),
    Format(
        "a Git LFS pointer, not the data",
        magic=rb"version https://git-lfs\S+\r?\noid ",
        remedy="Fetch the data with git lfs pull.",
        holds="rows",
    ),
    Format("a PDF", (".pdf",), rb"%PDF-\d", remedy="Extract its text, as with pdftotext."),
    Format(
        "a word processor's document or an e-book",
        (".docx", ".odt", ".rtf", ".epub", ".mobi"),
        rb"\{\\rtf\d",
        remedy="Save it as plain text.",
    ),
    Format("a spreadsheet", (".xlsx", ".xls", ".ods"), remedy="Save it as CSV, in UTF-8."),
    Format("an Office document", (".pptx",), rb"\xd0\xcf\x11\xe0\xa1\xb1"),
    Format("a NumPy array", (".npy", ".npz"), rb"\x93NUMPY", holds="no text"),
    Format("an SQLite database", magic=rb"SQLite format 3\0"),
    Format("a zip archive", magic=rb"PK\x03\x04", remedy=_UNPACK),
    Format("a tar archive", magic=rb".{257}ustar[\0 ][0 ]", remedy=_UNPACK),
    Format("an archive", magic=rb"7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18", remedy=_UNPACK),
    Format("an image", magic=rb"\x89PNG|\xff\xd8\xff|GIF8[79]a.{,8}\0", holds="no text"),
)

_CONTROL = re.compile(r"[\x01-\x07\x0e-\x1a\x1c-\x1f]")


def identify(path: Path, head: bytes, encoding: str, *, in_folder: bool) -> Format:
    """Returns a file's format, from its name and its first bytes, `head`.

    With `in_folder`, a file of no known suffix counts as binary if it has any zero byte.
    """
    named = _by_name(path)
    if named and named.read is None:  # The suffix .docx says more than the zip signature does.
        return named
    if found := by_content(head):
        return found
    if named is PARQUET:  # It is damaged, and its reader says so.
        return named
    binary = TOKENS if path.suffix.lower() == ".bin" else BINARY
    if in_folder and not named and is_plainly_binary(path, head, encoding):
        return binary
    # These tests for binary data are our own, since binaryornot and charset-normalizer would take
    # Chinese for binary, and it would go untrained.
    if not marked_encoding(head):
        text = head.decode(encoding, errors="ignore")
        # Real corpora have stray zeros. UTF-16 has one in each space.
        if text.count("\0") > 1 + len(head) // 100:
            return ZERO_BYTES
        # A tenth of compressed bytes are control characters, and latin-1 would accept them all.
        is_utf8 = "\ufffd" not in head.decode(errors="replace")[:-1]
        if not is_utf8 and len(_CONTROL.findall(text)) > len(head) // 20:
            return binary
    return named or TEXT


def of_text(start: str, text_field: str, version: int) -> Format:
    """Returns JSON Lines if a text's `start` looks like a row of data, and else plain text."""
    field = f"{re.escape(text_field)}|messages|prompt"
    row = rf'\{{(".*)?"({field})" ?:'
    if version >= versions.HEEDS_ROWS:
        row = rf'(\[\s*\{{\s*|\{{)(".*)?"({field}|conversations|instruction)" ?:'
    return _UNNAMED_JSON_LINES if re.match(row, start) else TEXT


def is_plainly_binary(path: Path, head: bytes, encoding: str) -> bool:
    """Whether a file holds zeros, and its name does not say that it is text."""
    has_zeros = "\0" in head.decode(encoding, errors="ignore")
    return has_zeros and not {*_suffixes(path)} & {*TEXT.suffixes, *JSON_LINES.suffixes}


def by_content(head: bytes) -> Format | None:
    """Returns the format whose signature matches a file's first bytes, or None."""
    return next((f for f in FORMATS if f.magic and re.match(f.magic, head, re.DOTALL)), None)


def marked_encoding(head: bytes) -> str | None:
    """Returns the encoding that a file's byte order mark names, or None if it has no such mark."""
    found = json.detect_encoding(head)
    return found if found in ("utf-8-sig", "utf-16", "utf-32") else None


def _by_name(path: Path) -> Format | None:
    """Returns the format that a file's suffix names, or None."""
    suffixes = _suffixes(path)
    for format in FORMATS:
        if suffixes and suffixes[-1] in format.suffixes:
            return format
    # Shards of JSON Lines are often numbered after the suffix, as in data.jsonl.003.
    return JSON_LINES if set(suffixes) & set(JSON_LINES.suffixes) else None


def _suffixes(path: Path) -> list[str]:
    return [suffix.lower() for suffix in files.unpacked_path(path).suffixes]
