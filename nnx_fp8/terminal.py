"""Printing text that comes from users' files, to an output that may be limited or gone."""

import os
import re
import sys
from typing import TextIO

# Control characters, except tabs and line ends. A terminal would act on them.
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


def printable(text: str, stream: TextIO | None = None) -> str:
    r"""Spells out control characters, and letters that the stream's encoding lacks.

    >>> print(printable("red: \x1b[31m"))
    red: \x1b[31m
    """
    text = _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
    encoding = getattr(stream or sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def show(message: str, stream: TextIO | None = None) -> None:
    """Prints a line. If nobody is there to read it, the program goes on without this stream."""
    stream = stream or sys.stdout
    try:
        print(printable(message, stream), file=stream, flush=True)
    except OSError:  # The pipe was closed, or the terminal has hung up.
        discard(stream)


def discard(stream: TextIO) -> None:
    """Sends a stream's output nowhere, so that Python's flush at exit does not fail either."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, stream.fileno())
    os.close(nowhere)
