"""The errors, notes and progress bars with which the readers of data address the user.

Messages quote the user's files, so their control characters are escaped before they are printed.
"""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from nnx_fp8.errors import UserError, one_line

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

_QUICK = 32 << 20  # Bytes that are read too quickly to be worth a message.


class DataError(UserError):
    """A `UserError` about the data. Its message is one line, with control characters escaped."""

    def __init__(self, message: str) -> None:
        super().__init__(one_line(message))


@contextlib.contextmanager
def about(name: object) -> Iterator[None]:
    """A context that puts "name: " before the message of a `DataError`, unless `name` is None."""
    try:
        yield
    except DataError as error:
        raise (error if name is None else type(error)(f"{name}: {error}")) from None


def notify(message: str) -> None:
    """Prints one line to standard error, with control characters escaped."""
    print(one_line(message), file=sys.stderr, flush=True)


class LeftOut(NamedTuple):
    """A file or folder that lies in the data but is neither trained on nor held out."""

    path: Path
    reason: str


def left_out_lines(left_out: Sequence[LeftOut]) -> list[str]:
    """Returns the summary's lines on the files that were left out, one line for each reason."""
    by_reason: dict[str, list[str]] = {}
    for path, reason in left_out:
        by_reason.setdefault(reason, []).append(str(path))
    return [
        f"Left out of the data: {some(paths, 3)} ({reason})." for reason, paths in by_reason.items()
    ]


def some(names: Sequence[str], limit: int) -> str:
    """Joins the first `limit` names with commas, and adds "and N more" for the rest."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


@contextlib.contextmanager
def progress(description: str, size: int) -> Iterator[tuple["Progress", "TaskID"]]:
    """Shows a progress bar over `size` bytes, and yields Rich's `Progress` and the bar's task.

    Without a terminal it prints one line instead, or for under 32 MiB nothing.
    """
    from rich.console import Console
    from rich.filesize import decimal
    from rich.progress import Progress

    console = Console(stderr=True)
    description = f"{description} ({decimal(size)})"
    if size >= _QUICK and not console.is_terminal:
        notify(description)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        console.show_cursor()  # Rich hides it, and Ctrl-C ends a script before it is restored.
        yield bar, bar.add_task(description, total=size)
