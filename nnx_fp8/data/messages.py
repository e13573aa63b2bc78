"""What the readers tell the user. It quotes their files, so control characters are spelled out."""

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
    """A `UserError` that is safe to print, whatever the names and values in it."""

    def __init__(self, message: str) -> None:
        super().__init__(one_line(message))


@contextlib.contextmanager
def about(name: object) -> Iterator[None]:
    """Puts `name`, unless it is None, before the message of a mistake."""
    try:
        yield
    except DataError as error:
        raise (error if name is None else type(error)(f"{name}: {error}")) from None


def notify(message: str) -> None:
    print(one_line(message), file=sys.stderr, flush=True)


class LeftOut(NamedTuple):
    """A file or folder that lies in the data but is neither trained on nor held out."""

    path: Path
    reason: str


def left_out_lines(left_out: Sequence[LeftOut]) -> list[str]:
    """One line for each reason, however many files it applies to."""
    by_reason: dict[str, list[str]] = {}
    for path, reason in left_out:
        by_reason.setdefault(reason, []).append(str(path))
    return [
        f"Left out of the data: {some(paths, 3)} ({reason})." for reason, paths in by_reason.items()
    ]


def some(names: Sequence[str], limit: int) -> str:
    """The first few of `names`, and how many more there are."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


@contextlib.contextmanager
def progress(description: str, size: int) -> Iterator[tuple["Progress", "TaskID"]]:
    """A bar over `size` bytes and its task. Where there is no terminal, one line instead."""
    from rich.console import Console
    from rich.filesize import decimal
    from rich.progress import Progress

    console = Console(stderr=True)
    description = f"{description} ({decimal(size)})"
    if size >= _QUICK and not console.is_terminal:
        notify(description)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        console.show_cursor()  # Ctrl-C ends a script at once, which would leave it hidden.
        yield bar, bar.add_task(description, total=size)
