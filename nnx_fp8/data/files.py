"""Finding and opening the user's files, and telling when they have changed."""

import contextlib
import glob
import hashlib
import io
import os
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from nnx_fp8.data.messages import DataError

PathLike = str | os.PathLike[str]

_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "icon\r"}
_HEAD = 8192
_MOST_GROWTH = 200  # Text packs to a fifth or so, and logs to a fiftieth.
_SMALL = 32 << 20  # Bytes that are read too quickly to be worth a shortcut.
_PACKINGS = {"gz": "gzip", "xz": "xz", "bz2": "bzip2", "zst": "zstd"}  # By their suffixes.


class _Bounded(io.RawIOBase):
    """What unpacks from `packed`, until it is out of all proportion to what was read."""

    def __init__(self, path: Path, packed: BinaryIO, unpacked: Any):
        self._path, self._packed, self._unpacked, self._count = path, packed, unpacked, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            self._count += (count := self._unpacked.readinto(buffer))
        except Exception as error:  # Each kind of compression has errors of its own.
            raise OSError(*error.args) from error
        check_growth(self._path, self._packed.tell(), self._count)
        return count


def check_growth(path: Path, packed: int, unpacked: int) -> None:
    """Refuses a file whose few bytes would fill the memory or the disk."""
    if unpacked > max(_SMALL, _MOST_GROWTH * packed):
        raise DataError(
            f"{path} unpacks to over {_MOST_GROWTH} times its size, which is the limit. If it is "
            "real data, save it without compression."
        )


def existing(path: PathLike, keyword: str) -> Path:
    found = Path(path).expanduser()
    if not os.fspath(path) or not os.path.exists(found):  # noqa: PTH110 (never raises)
        raise DataError(f"{keyword}: there is no file or folder '{path}'.")
    if not (found.is_file() or found.is_dir()):
        raise DataError(f"{keyword}: {path} is a pipe or a device. Save its content to a file.")
    return found


def is_file(path: Path) -> bool:
    """Whether a file is there. A pipe or a device is refused, since reading it may never end."""
    if path.is_file():
        return True
    if path.exists() and not path.is_dir():
        raise DataError(
            f"{path} is a pipe or a device. Save its content to a file, or move it away."
        )
    return False


def is_pattern(path: PathLike) -> bool:
    """Whether this is a glob. A file that exists under such a name is none."""
    return glob.escape(os.fspath(path)) != os.fspath(path) and not os.path.exists(path)  # noqa: PTH110


def top_of(path: Path) -> Path:
    """`path`, or the folder in which a glob starts to look."""
    return top_of(path.parent) if is_pattern(path) else path


def matches(pattern: Path) -> list[Path]:
    top = top_of(pattern)
    found = glob.glob(str(pattern.relative_to(top)), root_dir=top, recursive=True)  # noqa: PTH207
    return sorted((top / name for name in found), key=lambda path: list(map(_composed, path.parts)))


def children(folder: Path, ignore: Sequence[Path] = ()) -> list[Path]:
    """What a folder holds, in the same order on every system.

    Hidden files, clutter, the folders of training runs and the paths in `ignore` are left out.
    """
    with reading(folder):
        paths = [path for path in _visible(folder) if not _is_ignored(path, ignore)]
    return sorted(paths, key=name_of)


def folders(parent: Path, ignore: Sequence[Path]) -> list[Path]:
    return [path for path in children(parent, ignore) if path.is_dir()]


def _visible(folder: Path) -> list[Path]:
    with reading(folder):
        return [p for p in folder.iterdir() if p.name[0] != "." and p.name.lower() not in _CLUTTER]


def _is_ignored(path: Path, ignore: Sequence[Path]) -> bool:
    if not path.is_dir():
        # Resolving is slow, so it is done only for the few files whose name matches.
        return any(path.name == other.name and path.resolve() == other for other in ignore)
    real = path.resolve()
    if real in ignore or _is_run(path):
        return True
    # A folder such as runs/, which is there only to hold runs, must not pass for an empty class.
    if inside := _visible(path):
        return all(not child.is_symlink() and _is_ignored(child, ignore) for child in inside)
    return any(other.is_relative_to(real) for other in ignore)


def _is_run(folder: Path) -> bool:
    """Every run leaves a hidden marker. A copy that lacks it is known by its checkpoints."""
    inside = folder / "checkpoints"
    marks = (".nnx-fp8", "step-*/metadata.json")
    return inside.is_dir() and any(any(inside.glob(mark)) for mark in marks)


def name_of(path: Path) -> str:
    """A file's name, with accents composed: macOS stores them as separate characters."""
    return _composed(path.name)


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def walk(path: Path, ignore: Sequence[Path] = (), _parents: tuple[Path, ...] = ()) -> list[Path]:
    """The files at or under `path`. Links are followed, except those that lead in a circle."""
    if not _parents and is_pattern(path):
        top = top_of(path)

        def is_data(match: Path) -> bool:
            below_top = [match, *match.parents][: len(match.parts) - len(top.parts)]
            return not any(p.name.lower() in _CLUTTER or _is_ignored(p, ignore) for p in below_top)

        found = (file for match in matches(path) if is_data(match) for file in walk(match, ignore))
        return list(dict.fromkeys(found))
    if not path.is_dir():
        is_file(path)  # A broken link stays, for its reader to name.
        return [path]
    if (real := path.resolve()) in _parents:
        return []
    if not _parents:
        check_not_ignored(path, ignore)
    inside = children(path, ignore)
    return [file for child in inside for file in walk(child, ignore, (*_parents, real))]


def check_not_ignored(folder: Path, ignore: Sequence[Path]) -> None:
    if folder.resolve() in ignore:
        raise DataError(
            f"{folder} cannot hold both the data and what the run writes, since that would be "
            "read as data. Give the run a folder of its own, which may lie inside this one."
        )


def resolved(paths: Sequence[PathLike]) -> list[Path]:
    return [Path(path).expanduser().resolve() for path in paths]


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a failure to read `path` into a message that names it."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or f"it is damaged or incomplete ({error})"
        raise DataError(f"Cannot read {path}: {cause}.") from error


@contextlib.contextmanager
def open_binary(path: Path, watch: Callable[[Any], Any] = lambda file: file) -> Iterator[Any]:
    """Opens a file, unpacking it if need be. `watch` wraps the raw file, to count its bytes."""
    from xopen import xopen

    with (
        reading(path),
        path.open("rb", buffering=0) as raw,
        io.BufferedReader(watch(raw), 1 << 18) as file,
    ):
        if packing := _packing(file.peek(_HEAD)):
            with xopen(file, "rb", format=packing, threads=0) as unpacked:
                yield io.BufferedReader(_Bounded(path, file, unpacked), 1 << 18)
        else:
            yield file


def head(path: Path) -> tuple[bytes, str]:
    """Enough of a file's start, unpacked, to tell its format; and its compression's name or ""."""
    with reading(path), path.open("rb") as file:
        start = file.read(_HEAD)
    if (packing := _packing(start)) is None:
        return start, ""
    with open_binary(path) as file:
        return file.read(_HEAD), _PACKINGS[packing]


def _packing(start: bytes) -> str | None:
    """By content. xopen would go by the name, and browsers unpack a download but keep its .gz."""
    import filetype

    if start.startswith(b"BZh") and not start.startswith((b"1AY&SY", b"\x17rE8P"), 4):
        return None  # Text can start with these letters, and filetype looks no further.
    kind = filetype.archive_match(start)
    return kind.extension if kind and kind.extension in _PACKINGS else None


def unpacked_path(path: Path) -> Path:
    """`path` without a suffix such as .gz."""
    packed = path.suffix.lower()[1:] in ("zstd", *_PACKINGS)
    return path.with_suffix("") if packed else path


def total_size(paths: Sequence[Path]) -> int:
    return sum(_stat(path).st_size for path in paths)


def signature(paths: Sequence[Path]) -> str:
    """A digest that changes whenever one of the files does.

    Much data is judged by sizes and times, the change time included, which no tool can set back.
    A little is judged by content, since it can be rewritten within one tick of the clock.
    """
    return running_signatures(paths)[-1]


def running_signatures(paths: Sequence[Path]) -> list[str]:
    """The signature of none of the files, of the first, of the first two, and so on."""
    digest = hashlib.sha256()
    small, found = len(paths) < 100 and total_size(paths) < _SMALL, [digest.hexdigest()]
    for path in paths:
        stat = _stat(path)
        digest.update(os.fsencode(path.name) + b" %d " % stat.st_size)
        with reading(path):
            digest.update(
                path.read_bytes() if small else b"%d %d" % (stat.st_mtime_ns, stat.st_ctime_ns)
            )
        found.append(digest.hexdigest())
    return found


def _stat(path: Path) -> os.stat_result:
    with reading(path):
        return path.stat()
