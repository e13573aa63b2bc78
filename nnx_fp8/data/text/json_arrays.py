"""Streams the objects of a JSON array, which may be far larger than memory.

`corpus.py` calls it for a JSON file that starts with "[". Python's `json` parses each object, and
this module only steps over the brackets and commas between them.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from nnx_fp8.data.messages import DataError

_DECODER = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"[\s\ufeff]*")
_FORM = "A JSON array is one [...] of objects with commas between them."


def objects(chunks: Iterator[str], name: object, longest: int) -> Iterator[tuple[str, Any]]:
    """Yields `(place, object)` for each item of a JSON array whose text arrives in `chunks`.

    `name` is the file's, for errors. `longest` limits the characters read ahead for one object.
    """
    text, at, line = "", 0, 1

    def read_on() -> bool:
        """Reads more chunks into the buffer, and returns whether there were any.

        It at least doubles what is unread, so that a long object is parsed only a few times.
        """
        nonlocal text, at
        pieces, size = [text[at:]], 0
        while size <= len(pieces[0]) and (chunk := next(chunks, "")):
            pieces.append(chunk)
            size += len(chunk)
        text, at = "".join(pieces), 0
        return size > 0

    def move(to: int) -> None:
        nonlocal at, line
        at, line = to, line + text.count("\n", at, to)

    def next_character() -> str:
        """Skips white space, and peeks at the next character. At the end it returns ""."""
        while True:
            move(_SPACE.match(text, at).end())  # type: ignore[union-attr]
            if at < len(text) or not read_on():
                return text[at : at + 1]

    def take(expected: str) -> str:
        """Peeks at the next character, and raises unless it is in `expected`."""
        if not (found := next_character()) or found not in expected:
            found = repr(text[at : at + 40]) if found else "the end of the file"
            raise DataError(f"{name}, line {line}: found {found}. {_FORM}")
        return found

    number, separator = 0, take("[")
    while separator != "]":
        move(at + 1)
        if take("{]") == "]":
            break
        while True:
            try:
                row, end = _DECODER.raw_decode(text, at)
                break
            except (ValueError, RecursionError) as error:
                where = line + text.count("\n", at, getattr(error, "pos", at))
                is_long = len(text) - at > longest
                if is_long or not read_on():
                    limit = f", or a row is over the limit of {longest:,} characters" * is_long
                    cause = getattr(error, "msg", error)
                    raise DataError(f"{name}, line {where}: not JSON ({cause}){limit}.") from None
        number += 1
        yield f"row {number} (line {line})", row
        move(end)
        separator = take(",]")
    move(at + 1)
    if next_character():
        raise DataError(f"{name}, line {line}: more follows the array. {_FORM}")
