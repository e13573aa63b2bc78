"""Finding and opening the user's files, and telling when they have changed.

Every reader lists and opens files through this module. So they all skip the same clutter, see files
in the same order, unpack the same compressions and name an unreadable file in the same way.
`signature` is what tells the cache that an entry is stale.
"""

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
_MOST_GROWTH = 200  # The highest compression ratio allowed. Text has about 5, and logs 50.
_SMALL = 32 << 20  # Up to this many bytes are always unpacked, and are compared by content.
_PACKINGS = {"gz": "gzip", "xz": "xz", "bz2": "bzip2", "zst": "zstd"}  # By their suffixes.


class _Bounded(io.RawIOBase):
    """A stream of decompressed bytes that raises once they far outnumber the compressed ones."""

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
    """Refuses a decompression bomb: `packed` bytes that unpack to over 200 times as many.

    Up to 32 MiB always passes.
    """
    if unpacked > max(_SMALL, _MOST_GROWTH * packed):
        raise DataError(
            f"{path} unpacks to over {_MOST_GROWTH} times its size, which is the limit. If it is "
            "real data, save it without compression."
        )


def existing(path: PathLike, keyword: str) -> Path:
    """Returns `path` with `~` expanded, or raises unless it is a regular file or a folder.

    `keyword` names the argument in the error.
    """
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
    """Whether `path` is a glob: it has wildcards, and no file has that very name."""
    return glob.escape(os.fspath(path)) != os.fspath(path) and not os.path.exists(path)  # noqa: PTH110


def top_of(path: Path) -> Path:
    """Returns the folder in which a glob starts to look. Any other path is returned as it is."""
    return top_of(path.parent) if is_pattern(path) else path


def matches(pattern: Path) -> list[Path]:
    """Returns the paths that a glob matches, in the same order on every system."""
    top = top_of(pattern)
    found = glob.glob(str(pattern.relative_to(top)), root_dir=top, recursive=True)  # noqa: PTH207
    return sorted((top / name for name in found), key=lambda path: list(map(_composed, path.parts)))


def children(folder: Path, ignore: Sequence[Path] = ()) -> list[Path]:
    """Lists a folder's files and sub-folders, in the same order on every system.

    Hidden files, clutter, the folders of training runs and the paths in `ignore` are left out.
    """
    with reading(folder):
        paths = [path for path in _visible(folder) if not _is_ignored(path, ignore)]
    return sorted(paths, key=name_of)


def folders(parent: Path, ignore: Sequence[Path]) -> list[Path]:
    """Lists the sub-folders among `children(parent, ignore)`."""
    return [path for path in children(parent, ignore) if path.is_dir()]


def _visible(folder: Path) -> list[Path]:
    """Lists a folder's entries, unsorted, without hidden files and clutter such as Thumbs.db."""
    with reading(folder):
        return [p for p in folder.iterdir() if p.name[0] != "." and p.name.lower() not in _CLUTTER]


def _is_ignored(path: Path, ignore: Sequence[Path]) -> bool:
    """Whether a path is in `ignore`, is a run's folder, or is a folder that holds only those."""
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
    """Whether a folder is a training run's, by its hidden marker or else by its checkpoints."""
    inside = folder / "checkpoints"
    marks = (".nnx-fp8", "step-*/metadata.json")
    return inside.is_dir() and any(any(inside.glob(mark)) for mark in marks)


def name_of(path: Path) -> str:
    """Returns a file's name with its accents composed, since macOS stores them separately."""
    return _composed(path.name)


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def walk(path: Path, ignore: Sequence[Path] = (), _parents: tuple[Path, ...] = ()) -> list[Path]:
    """Lists the files that a file, a folder or a glob stands for, at any depth and in order.

    It skips what `children` skips. Links are followed, except those that lead in a circle.
    """
    if not _parents and is_pattern(path):
        top = top_of(path)

        def is_data(match: Path) -> bool:
            below_top = [match, *match.parents][: len(match.parts) - len(top.parts)]
            return not any(p.name.lower() in _CLUTTER or _is_ignored(p, ignore) for p in below_top)

        found = (file for match in matches(path) if is_data(match) for file in walk(match, ignore))
        return list(dict.fromkeys(found))
    if not path.is_dir():
        is_file(path)  # This refuses a pipe. A broken link is kept, for its reader to report.
        return [path]
    if (real := path.resolve()) in _parents:
        return []
    if not _parents:
        check_not_ignored(path, ignore)
    inside = children(path, ignore)
    return [file for child in inside for file in walk(child, ignore, (*_parents, real))]


def check_not_ignored(folder: Path, ignore: Sequence[Path]) -> None:
    """Raises `DataError` if the data's folder is itself in `ignore`, as when a run writes there."""
    if folder.resolve() in ignore:
        raise DataError(
            f"{folder} cannot hold both the data and what the run writes, since that would be "
            "read as data. Give the run a folder of its own, which may lie inside this one."
        )


def resolved(paths: Sequence[PathLike]) -> list[Path]:
    return [Path(path).expanduser().resolve() for path in paths]


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """A context that turns an `OSError` into a `DataError` that names `path`."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or f"it is damaged or incomplete ({error})"
        raise DataError(f"Cannot read {path}: {cause}.") from error


@contextlib.contextmanager
def open_binary(path: Path, watch: Callable[[Any], Any] = lambda file: file) -> Iterator[Any]:
    """Opens a file to read its bytes, decompressed if need be.

    `watch` wraps the raw file, so that a progress bar can count the bytes on disk.
    """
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
    """Returns a file's first 8 KiB once decompressed, and the name of its compression or ""."""
    with reading(path), path.open("rb") as file:
        start = file.read(_HEAD)
    if (packing := _packing(start)) is None:
        return start, ""
    with open_binary(path) as file:
        return file.read(_HEAD), _PACKINGS[packing]


def _packing(start: bytes) -> str | None:
    """Returns the compression that a file's first bytes show, as a suffix such as "gz", or None.

    xopen would go by the file's name, but browsers unpack a download and keep its .gz.
    """
    import filetype

    if start.startswith(b"BZh") and not start.startswith((b"1AY&SY", b"\x17rE8P"), 4):
        return None  # Text can start with these letters, and filetype looks no further.
    kind = filetype.archive_match(start)
    return kind.extension if kind and kind.extension in _PACKINGS else None


def unpacked_path(path: Path) -> Path:
    """Returns `path` without a compression suffix such as .gz."""
    packed = path.suffix.lower()[1:] in ("zstd", *_PACKINGS)
    return path.with_suffix("") if packed else path


def total_size(paths: Sequence[Path]) -> int:
    return sum(_stat(path).st_size for path in paths)


def signature(paths: Sequence[Path]) -> str:
    """Returns a digest that changes whenever one of the files does.

    It covers names and sizes. For under 100 files of under 32 MiB in all it also covers their
    content, since a small file can be rewritten within one tick of the clock. For more it covers
    the modification time and the change time, which no tool can set back.
    """
    return running_signatures(paths)[-1]


def running_signatures(paths: Sequence[Path]) -> list[str]:
    """Returns a signature for each prefix of `paths`: no file, the first, the first two, etc."""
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
