"""Objects under an `s3://` or `gs://` prefix, reached through fsspec. Needs the `buckets` extra.

Data loading and checkpoints use this module to copy whole files to and from the local disk, and the
usual code opens the copy. Nothing is read from a bucket piece by piece.
"""

import concurrent.futures
import contextlib
import datetime
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from nnx_fp8.errors import UserError, require, show

# One slash after the scheme is enough, since `pathlib` turns "s3://a" into "s3:/a".
_URL = re.compile(r"(s3|gs):/+(.*)", re.DOTALL)
_CLIENTS = {"s3": ("s3fs", "S3FileSystem"), "gs": ("gcsfs", "GCSFileSystem")}
_TRANSFERS = 8  # requests in flight at a time
RETRY_SECONDS = 300


class BucketError(UserError):
    """Raised when a request to a bucket fails. The same request may succeed later."""


class Object(NamedTuple):
    """The size of an object in bytes, and when it was modified, in seconds since the epoch."""

    size: int
    modified: float


def is_url(path: object) -> bool:
    """Whether `path` is an `s3://` or `gs://` address."""
    return isinstance(path, str | os.PathLike) and bool(_URL.fullmatch(str(path)))


def refuse_url(path: object, what: str) -> None:
    """Raises `UserError` if `path` is in a bucket, for an output (`what`) that must be local.

    Without this check, the caller would make a local folder named "s3:".
    """
    if is_url(path):
        raise UserError(f"{what} cannot be in a bucket. Write it to a folder, and copy it there.")


def _file_system(scheme: str, shared: bool) -> Any:
    """Returns the fsspec client for a scheme: the process's `shared` one, or a new one."""
    module, name = _CLIENTS[scheme]
    client = getattr(require(module, "buckets"), name)
    return client(use_listings_cache=False, skip_instance_cache=not shared)


class Bucket:
    """Lists, reads and writes the objects under one `s3://` or `gs://` prefix.

    Their names are relative to the prefix, and "" is the prefix itself. With `shared=False` it has
    connections of its own, so that its requests do not queue behind another's transfers.
    """

    def __init__(self, url: str | os.PathLike[str], *, shared: bool = True) -> None:
        match = _URL.fullmatch(str(url))
        assert match is not None
        self.scheme, self.root = match[1], match[2].rstrip("/")
        self.url = f"{self.scheme}://{self.root}"
        if not _is_a_path(self.root):
            raise UserError(f"Cannot read {url}. Write it as in {self.scheme}://bucket/folder.")
        with self._asking("reach"):
            self._files = _file_system(self.scheme, shared)

    def _key(self, name: str) -> str:
        """Returns an object's full path, with the bucket's name but without the scheme."""
        return f"{self.root}/{name}" if name else self.root

    @contextlib.contextmanager
    def _asking(self, verb: str, name: str = "") -> Iterator[None]:
        """Turns any error of the client into a `BucketError` that says which request failed."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # Each client has many errors of its own.
            raise BucketError(
                f"Cannot {verb} {self.scheme}://{self._key(name)}: {str(error).rstrip('.')} "
                f"({type(error).__name__}). Check the name, the credentials and the network."
            ) from error

    def list(self, under: str = "") -> dict[str, Object]:
        """Returns, by name, the object named `under`, or all objects in the folder of that name."""
        with self._asking("list", under):
            found = self._files.find(self._key(under), detail=True)
        objects = {}
        for key, info in found.items():
            if info["type"] != "file" or key.endswith("/"):  # Some tools store folders.
                continue
            if not _is_a_path(key):
                raise UserError(f"{self.scheme}://{key} cannot be a file's name. Rename it.")
            when = info.get("LastModified") or info["mtime"]
            seconds = when.timestamp() if isinstance(when, datetime.datetime) else when
            objects[key.removeprefix(self.root).lstrip("/")] = Object(info["size"], seconds)
        return objects

    def read(self, name: str) -> bytes:
        with self._asking("read", name):
            return self._files.cat_file(self._key(name))

    def write(self, name: str, content: bytes, *, only_new: bool = False) -> None:
        """Writes an object. With `only_new`, one that exists is kept, and the request fails."""
        with self._asking("write", name):
            self._files.pipe_file(
                self._key(name), content, mode="create" if only_new else "overwrite"
            )

    def delete(self, names: Iterable[str]) -> None:
        """Deletes these objects. One that is already gone is no error."""

        def delete(name: str) -> None:
            with self._asking("delete", name), contextlib.suppress(FileNotFoundError):
                self._files.rm_file(self._key(name))

        _for_each(delete, names)

    def upload(self, folder: Path, names: Iterable[str]) -> None:
        """Copies these files of `folder` to the same names under the prefix."""

        def upload(name: str) -> None:
            with self._asking("write", name):
                self._files.put_file(str(folder / name), self._key(name))

        _for_each(upload, names)

    def download(self, objects: Mapping[str, Object], folder: Path) -> None:
        """Copies objects to the same names in `folder`. A file appears only once it is whole."""

        def download(name: str) -> None:
            path, modified = folder / name, objects[name].modified
            with self._asking("copy", name):
                path.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as aside:
                    partial = Path(aside, "partial")
                    self._files.get_file(self._key(name), str(partial))
                    os.utime(partial, (modified, modified))
                    partial.replace(path)

        _for_each(download, objects)


def outdated(objects: Mapping[str, Object], folder: Path) -> dict[str, Object]:
    """Returns the objects of which `folder` has no current copy, going by sizes and times."""

    def is_copied(path: Path, wanted: Object) -> bool:
        stat = path.stat() if path.is_file() else None
        return bool(stat and stat.st_size == wanted.size and abs(stat.st_mtime - wanted[1]) < 1e-3)

    return {name: x for name, x in objects.items() if not is_copied(folder / name, x)}


def files_in(folder: Path, under: str = "") -> list[str]:
    """Returns the names, relative to `folder`, of the local files at or below `under`. No links."""
    paths = sorted([folder / under, *(folder / under).rglob("*")])
    files = (path for path in paths if path.is_file() and not path.is_symlink())
    return [path.relative_to(folder).as_posix() if path != folder else "" for path in files]


def remove_others(folder: Path, under: str, kept: Collection[str]) -> None:
    """Deletes the files below `folder / under` that are not `kept`, and then empty folders."""
    for name in files_in(folder, under):
        if name not in kept:
            (folder / name).unlink()
    for path in sorted((folder / under).rglob("*"), reverse=True):
        if path.is_dir() and not path.is_symlink() and not any(path.iterdir()):
            path.rmdir()


def retried(upload: Callable[[], None]) -> None:
    """Calls `upload`, and again after each `BucketError`, for up to `RETRY_SECONDS` in all."""
    deadline, pause = time.monotonic() + RETRY_SECONDS, 1
    while True:
        try:
            return upload()
        except BucketError as error:
            if time.monotonic() + pause > deadline:
                raise
            show(f"{error} Trying again in {pause} s.", sys.stderr)
        time.sleep(pause)
        pause = min(2 * pause, 30)


def _is_a_path(key: str) -> bool:
    """Whether `key` is safe as a relative path, so that a local copy stays inside its folder."""
    return not {"", ".", ".."} & set(key.split("/")) and "\0" not in key


def _for_each(function: Callable[[str], None], names: Iterable[str]) -> None:
    """Calls `function` on each name in a pool of threads, and raises the first failure."""
    with concurrent.futures.ThreadPoolExecutor(_TRANSFERS) as pool:
        list(pool.map(function, names))  # The first failure cancels those that have not begun.
