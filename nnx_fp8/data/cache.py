"""The disk cache for work that is done once: token ids, checks of images, and downloads.

Every reader goes through `cached`. An entry is a folder of files with a manifest, under `data-v1/`
in `cache_dir()`. It has a key and a state. The key, such as a corpus's path and tokenizer, names
the folder. The state, usually the `files.signature` of the sources, is kept in the manifest, so an
edited source replaces its entry and does not add one.

An entry is built in a temporary folder and renamed, under a file lock. So a killed process leaves
no half entry, and processes that start together build it once. Where a shared disk's locks do not
reach other hosts, each builds its own, and all use the first that is finished.

An entry's files are compared with their SHA-256 whenever their signature has changed since the last
check, and a damaged entry is built again. Only its owner can open an entry, since it holds the
user's data in another form.
"""

import contextlib
import errno
import hashlib
import json
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock

from nnx_fp8.data import files, messages
from nnx_fp8.data.messages import DataError

# Part of every entry's path, so that no release reads an entry in another's format.
VERSION = 1
_RESERVE = 256 << 20  # Bytes that a growing entry leaves free on its disk.
_DAY = 24 * 60 * 60

Info = dict[str, Any]
"""What a `build` function returns, and the manifest stores. JSON must be able to hold it."""
Checksums = Callable[[Info], dict[str, str]]
"""A function from an entry's `Info` to the SHA-256 that each of its files should have, by name."""


def cache_dir() -> Path:
    """Returns the cache's folder: $NNX_FP8_CACHE, or else `nnx-fp8` in the user's cache folder."""
    from platformdirs.unix import Unix  # ~/.cache on every system, as for Hugging Face's files.

    chosen = os.environ.get("NNX_FP8_CACHE") or Unix("nnx-fp8").user_cache_dir
    return Path(chosen).expanduser().absolute()


def digest(*parts: Any) -> str:
    """Returns the hex SHA-256 of the arguments, which are paths or values that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=os.fspath).encode()).hexdigest()


def cached(
    kind: str,
    key: Any,
    state: str,
    build: Callable[[Path], Info],
    checksums: Checksums = lambda _: {},
) -> tuple[Path, Info]:
    """Returns a cache entry's folder and `Info`, and builds it if it is missing, stale or damaged.

    Args:
        kind: The start of the folder's name, such as "text".
        key: Says which entry is meant.
        state: A digest of what the entry is made from. A new state replaces the entry, so editing a
            corpus does not pile up copies of it.
        build: Fills the empty folder that it is given, and returns the entry's `Info`.
        checksums: Names the files to check for damage, with their SHA-256.
    """
    folder = cache_dir() / f"data-v{VERSION}" / f"{kind}-{digest(key)[:24]}"
    try:
        if (info := _read(folder, state, checksums)) is None:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(folder.with_suffix(".lock")):
                if (info := _read(folder, state, checksums)) is None:
                    if _manifest(folder).get("state") == state:
                        messages.notify(f"The cache in {folder} is damaged. Preparing it again.")
                    info = _write(folder, state, build, checksums)
    except OSError as error:
        raise DataError(
            f"Cannot write to the cache in {cache_dir()}: {error.strerror or error}. "
            "Set NNX_FP8_CACHE to a writable folder with enough room."
        ) from error
    with contextlib.suppress(OSError):  # The entry may belong to another user.
        # Earlier releases left their entries readable by all.
        if folder.stat().st_mode & 0o077:
            _make_private(folder)
    return folder, info


def require_room(folder: Path) -> None:
    """Raises `OSError` if the disk has under 256 MiB free, to stop a `build` before it is full."""
    if shutil.disk_usage(folder).free < _RESERVE:
        raise OSError(errno.ENOSPC, f"under {_RESERVE >> 20} MiB would be left on its disk")


def _make_private(folder: Path) -> None:
    """Lets only the owner open an entry's folder and files."""
    folder.chmod(0o700)
    for path in folder.iterdir():
        path.chmod(0o600)


def _manifest(folder: Path) -> Info:
    """Returns an entry's manifest, or an empty dict if it cannot be read."""
    try:
        return dict(json.loads((folder / "manifest.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _read(folder: Path, state: str, checksums: Checksums) -> Info | None:
    """Returns an entry's `Info`, or None if the entry is missing, stale or damaged."""
    manifest = _manifest(folder)
    try:
        info = manifest["info"]
        usable = (
            manifest["state"] == state
            and manifest.get("info_digest", digest(info)) == digest(info)  # It is optional.
            and all((folder / name).stat().st_size == n for name, n in manifest["sizes"].items())
            and _is_intact(folder, checksums(info))
        )
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return info if usable else None


def _is_intact(folder: Path, checksums: dict[str, str]) -> bool:
    """Whether an entry's files match their checksums.

    A file named `checked` keeps their signature as of the last match, so that large files are read
    again only once they have been touched.
    """
    if not checksums:
        return True
    note = folder / "checked"
    seen = digest(files.signature([folder / name for name in checksums]), checksums).encode()
    if note.is_file() and note.read_bytes() == seen:
        return True
    if any(checksum(folder / name) != expected for name, expected in checksums.items()):
        return False
    with contextlib.suppress(OSError):  # A cache that cannot be written to is checked each time.
        note.touch(0o600)
        note.write_bytes(seen)
    return True


def checksum(path: Path) -> str:
    """Returns the hex SHA-256 of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync(folder: Path) -> None:
    """Flushes a folder's files to the disk.

    Call it before the rename that marks them as whole, or a power cut could keep the rename and
    lose the files.
    """
    for path in files.children(folder):
        with path.open("r+b") as file:
            os.fsync(file)


def _write(folder: Path, state: str, build: Callable[[Path], Info], checksums: Checksums) -> Info:
    """Builds an entry in a temporary folder, renames it into place, and returns its `Info`.

    It first removes the temporary folders that dead processes left for this entry.
    """
    for other in folder.parent.glob(f"{folder.name}*.partial"):
        with contextlib.suppress(OSError):  # Its owner may be removing it too.
            if _is_abandoned(other):
                shutil.rmtree(other)
    prefix = f"{folder.name}.{_host()}.{os.getpid()}."
    partial = Path(tempfile.mkdtemp(".partial", prefix, folder.parent))
    try:
        info = build(partial)
        sizes = {path.name: path.stat().st_size for path in partial.iterdir()}
        manifest = {"state": state, "sizes": sizes, "info": info, "info_digest": digest(info)}
        (partial / "manifest.json").write_text(json.dumps(manifest))
        sync(partial)
        with contextlib.suppress(PermissionError):  # Some file systems have no modes.
            _make_private(partial)
        with contextlib.suppress(OSError):  # This fails if an entry is there.
            partial.rename(folder)
            return info
        # Another host may be reading the existing entry. So that is kept if it is valid, and only
        # its manifest is replaced if its files are the same as ours.
        if (theirs := _read(folder, state, checksums)) is not None:
            return theirs
        if checksums(info) and _read(folder, _manifest(folder).get("state", ""), checksums) == info:
            (partial / "manifest.json").replace(folder / "manifest.json")
        else:
            shutil.rmtree(folder, ignore_errors=True)
            partial.rename(folder)
        return info
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _host() -> str:
    """Returns a short hash of this host's name, for the names of temporary folders."""
    return digest(socket.gethostname())[:8]


def _is_abandoned(partial: Path) -> bool:
    """Whether a temporary folder's builder has ended, or has written nothing for a day."""
    _, *owner = partial.name.split(".")
    if owner[0] == _host() and os.name == "posix":
        try:
            os.kill(int(owner[1]), 0)  # Signal 0 only asks whether the process exists.
        except ProcessLookupError:
            return True
    return all(path.stat().st_mtime < time.time() - _DAY for path in (partial, *partial.iterdir()))


def download(url: str, sha256: str) -> Path:
    """Returns the cached copy of a URL, and fetches it if that is missing or fails `sha256`."""
    import pooch

    name, entries = url.rpartition("/")[2], cache_dir() / f"data-v{VERSION}"
    path = next(entries.glob(f"download-*/{name}"), entries / f"download-{sha256[:24]}" / name)
    try:
        return Path(pooch.retrieve(url, sha256, name, path.parent))
    except (OSError, ValueError) as error:
        raise DataError(
            f"Cannot download {url}: {error}. Try again, or fetch the data yourself and pass its "
            "path as `data`."
        ) from error
