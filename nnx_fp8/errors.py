"""What we tell the user: errors that they can mend, our warning, and their own text as text."""

import functools
import importlib
import inspect
import os
import re
import sys
import traceback
import warnings
from types import ModuleType
from typing import TextIO

_LIBRARIES = ("nnx_fp8", "jax", "flax", "contextlib")
# Control characters, except tabs and line ends. A terminal would act on them.
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


class UserError(ValueError):
    """Bad input. The message names the cause and the remedy. Scripts print no traceback."""


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(module, extra) from error


def missing_extra(what: str, extra: str) -> UserError:
    return UserError(
        f'This needs {what}. In the nnx-fp8 checkout, run: pip install ".[{extra}]"',
    )


def hub_failure(error: Exception) -> str:
    """All that Hugging Face's client said. Only its later lines say that a model is gated."""
    lines = (line.strip() for line in str(error).splitlines())
    return " ".join(line for line in lines if line and not line.startswith("Request ID"))


class Fp8Warning(UserWarning):
    """The results are right, but FP8 is not doing what was probably expected of it."""


@functools.cache
def warn_once(message: str) -> None:
    """Once, since every layer would repeat it, and at the user's line, far above JAX's frames."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames)
    level = next((i for i, package in enumerate(packages, 1) if package not in _LIBRARIES), 1)
    warnings.warn(message, Fp8Warning, stacklevel=level)


def printable(text: str, stream: TextIO | None = None) -> str:
    r"""Spells out control characters, and letters that the stream's encoding lacks.

    >>> print(printable("red: \x1b[31m"))
    red: \x1b[31m
    """
    text = _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
    encoding = getattr(stream or sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def one_line(text: str) -> str:
    r"""Spells out all that would break a table's row or a plot's label, line ends too.

    >>> print(one_line("two\nlines"))
    two\nlines
    """
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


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
