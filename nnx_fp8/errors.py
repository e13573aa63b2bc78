"""The library's error and warning types, and printing that is safe for any text or stream.

Every other module may import this one, which imports neither JAX nor any of them.
"""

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
    """The `ValueError` that nnx-fp8 raises for bad input, with the cause and the remedy.

    The commands print only its message, without a traceback.

    Examples:
        >>> try:
        ...     fp8.DelayedScaling(history_len=0)
        ... except fp8.UserError as error:
        ...     print(error)
        history_len must be an integer from 1 up, not 0.
    """


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or raises a `UserError` that names the extra to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(module, extra) from error


def missing_extra(what: str, extra: str) -> UserError:
    """Returns the error that says `what` is missing, and that this `extra` installs it."""
    return UserError(
        f'This needs {what}. In the nnx-fp8 checkout, run: pip install ".[{extra}]"',
    )


def hub_failure(error: Exception) -> str:
    """Returns the message of an error from Hugging Face's client as one line, less its request ID.

    All lines are kept, since only the later ones say that a model is gated.
    """
    lines = (line.strip() for line in str(error).splitlines())
    return " ".join(line for line in lines if line and not line.startswith("Request ID"))


class Fp8Warning(UserWarning):
    """The category of nnx-fp8's warnings: FP8 is not doing what you probably expect of it.

    For example, a recipe is only emulated on this GPU, or a gradient recorded no amaxes. Each
    message is given once in a process. Use the category to silence them, or to make them errors.

    Examples:
        >>> import warnings
        >>> layer = fp8.Fp8Linear(8, 8, recipe="block", rngs=nnx.Rngs(0))
        >>> with warnings.catch_warnings(), fp8.hardware.target("mi250"):
        ...     warnings.simplefilter("ignore", fp8.Fp8Warning)  # This GPU only emulates FP8.
        ...     jax.eval_shape(layer, jnp.ones((2, 8))).shape
        (2, 8)
    """


@functools.cache
def warn_once(message: str) -> None:
    """Gives an `Fp8Warning` the first time that it sees a message, which every layer would repeat.

    The warning points at the user's line, above the frames of JAX, Flax and this library.
    """
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames)
    level = next((i for i, package in enumerate(packages, 1) if package not in _LIBRARIES), 1)
    warnings.warn(message, Fp8Warning, stacklevel=level)


def printable(text: str, stream: TextIO | None = None) -> str:
    r"""Returns `text` with escapes for control characters, and for any that `stream` cannot encode.

    >>> from nnx_fp8.errors import printable
    >>> print(printable("red: \x1b[31m"))
    red: \x1b[31m
    """
    text = _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
    encoding = getattr(stream or sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def one_line(text: str) -> str:
    r"""Returns `text` with escapes for line ends and unprintable characters, for a table or label.

    >>> from nnx_fp8.errors import one_line
    >>> print(one_line("two\nlines"))
    two\nlines
    """
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def show(message: str, stream: TextIO | None = None) -> None:
    """Prints and flushes a line, by default to stdout, with control characters escaped.

    If the reader has gone, as after a closed pipe, the stream is discarded and the program goes on.
    """
    stream = stream or sys.stdout
    try:
        print(printable(message, stream), file=stream, flush=True)
    except OSError:  # The pipe was closed, or the terminal has hung up.
        discard(stream)


def discard(stream: TextIO) -> None:
    """Redirects a stream to the null device, so that no later write or flush at exit fails."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, stream.fileno())
    os.close(nowhere)
