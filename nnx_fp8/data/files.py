"""Finding and opening the user's files, and saying how far reading them has come."""

import contextlib
import gzip
import hashlib
import io
import os
import sys
import unicodedata
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnx_fp8.errors import UserError

if TYPE_CHECKING:
    from rich.progress import Progress

PathLike = str | os.PathLike[str]

_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "icon\r"}
_SMALL = 32 << 20  # Bytes that are read too quickly to be worth a shortcut or a message.


def existing(path: PathLike, flag: str) -> Path:
    found = Path(path).expanduser()
    if not os.fspath(path) or not os.path.exists(found):  # noqa: PTH110 (never raises)
        raise UserError(f"{flag}: there is no file or folder '{path}'.")
    if not (found.is_file() or found.is_dir()):
        raise UserError(f"{flag}: {path} is a pipe or a device. Save its content to a file.")
    return found


def children(folder: Path) -> list[Path]:
    """What a folder holds, less hidden files and clutter, in the same order on every system."""
    with reading(folder):
        paths = [p for p in folder.iterdir() if p.name[0] != "." and p.name.lower() not in _CLUTTER]
    return sorted(paths, key=name_of)


def name_of(path: Path) -> str:
    """A file's name, with accents composed: macOS stores them as separate characters."""
    return unicodedata.normalize("NFC", path.name)


def walk(path: Path, ignore: Sequence[Path] = (), _parents: tuple[Path, ...] = ()) -> list[Path]:
    """The files at or under `path`. Links are followed, except those that lead in a circle."""
    if not path.is_dir():
        return [path]
    if (real := path.resolve()) in _parents:
        return []
    inside = [child for child in children(path) if child.resolve() not in ignore]
    return [file for child in inside for file in walk(child, ignore, (*_parents, real))]


def resolved(paths: Sequence[PathLike]) -> list[Path]:
    return [Path(path).expanduser().resolve() for path in paths]


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a failure to read `path` into a message that names it."""
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or incomplete ({error})"
        raise UserError(f"Cannot read {path}: {cause}.") from error


@contextlib.contextmanager
def open_binary(path: Path, watch: Callable[[Any], Any] = lambda file: file) -> Iterator[Any]:
    """Opens a file, unpacking it if it is gzip. `watch` wraps the raw file, to count its bytes."""
    with (
        reading(path),
        path.open("rb", buffering=0) as raw,
        io.BufferedReader(watch(raw), 1 << 18) as file,
    ):
        if file.peek(2)[:2] == b"\x1f\x8b":
            with io.BufferedReader(gzip.GzipFile(fileobj=file), 1 << 18) as unpacked:
                yield unpacked
        else:
            yield file


def total_size(paths: Sequence[Path]) -> int:
    return sum(_stat(path).st_size for path in paths)


def signature(paths: Sequence[Path]) -> str:
    """A digest that changes whenever one of the files does.

    Much data is judged by sizes and times, the change time included, which no tool can set back.
    A little is judged by content, since it can be rewritten within one tick of the clock.
    """
    digest = hashlib.sha256()
    small = len(paths) < 100 and total_size(paths) < _SMALL
    for path in paths:
        stat = _stat(path)
        digest.update(os.fsencode(path.name) + b" %d " % stat.st_size)
        with reading(path):
            digest.update(
                path.read_bytes() if small else b"%d %d" % (stat.st_mtime_ns, stat.st_ctime_ns)
            )
    return digest.hexdigest()


def _stat(path: Path) -> os.stat_result:
    with reading(path):
        return path.stat()


def notify(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress(description: str, size: int) -> Iterator[tuple["Progress", Any]]:
    """A bar over `size` bytes and its task. Where there is no terminal, one line instead."""
    from rich.console import Console
    from rich.filesize import decimal
    from rich.progress import Progress

    console = Console(stderr=True)
    description = f"{description} ({decimal(size)})"
    if size >= _SMALL and not console.is_terminal:
        notify(description)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        yield bar, bar.add_task(description, total=size)
