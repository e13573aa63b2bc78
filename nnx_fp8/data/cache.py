"""Work that is done once: prepared data and downloads.

An entry of prepared data is a folder of files and a manifest. It is built aside and renamed under a
lock, so a process that is killed leaves no half entry, and two that start together build it once.
A shared disk's locks may not reach other hosts. Then each builds aside, and the first to end wins.
Its files are compared with their checksums whenever they have been touched since the last check.
Only its owner can open it, since it holds the user's data in another form.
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
Checksums = Callable[[Info], dict[str, str]]
"""Gives the SHA-256 that each file of an entry should have, by name."""


def cache_dir() -> Path:
    """$NNX_FP8_CACHE, else `nnx-fp8` in the user's cache folder."""
    from platformdirs.unix import Unix  # ~/.cache on every system, as for Hugging Face's files.

    chosen = os.environ.get("NNX_FP8_CACHE") or Unix("nnx-fp8").user_cache_dir
    return Path(chosen).expanduser().absolute()


def digest(*parts: Any) -> str:
    """A SHA-256 of values that JSON can hold, and of paths."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=os.fspath).encode()).hexdigest()


def cached(
    kind: str,
    key: Any,
    state: str,
    build: Callable[[Path], Info],
    checksums: Checksums = lambda _: {},
) -> tuple[Path, Info]:
    """Returns the folder that `build` filled and what it returned, building only if need be.

    `key` says which entry is meant and `state` what it is made from. A new state replaces the
    entry, so editing a corpus does not pile up copies of it. So does damage to the entry.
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
    with contextlib.suppress(OSError):  # Older entries were open to all. One may not be ours.
        if folder.stat().st_mode & 0o077:
            _make_private(folder)
    return folder, info


def require_room(folder: Path) -> None:
    """Stops a `build` before it fills the disk."""
    if shutil.disk_usage(folder).free < _RESERVE:
        raise OSError(errno.ENOSPC, f"under {_RESERVE >> 20} MiB would be left on its disk")


def _make_private(folder: Path) -> None:
    folder.chmod(0o700)
    for path in folder.iterdir():
        path.chmod(0o600)


def _manifest(folder: Path) -> Info:
    try:
        return dict(json.loads((folder / "manifest.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _read(folder: Path, state: str, checksums: Checksums) -> Info | None:
    """The entry's information, or None if it is missing, stale or damaged."""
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
    """Whether the files have their checksums. A note of the last check spares reading much data."""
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
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync(folder: Path) -> None:
    """Call it before a rename marks the files as whole, which could outlive them in a power cut."""
    for path in files.children(folder):
        with path.open("r+b") as file:
            os.fsync(file)


def _write(folder: Path, state: str, build: Callable[[Path], Info], checksums: Checksums) -> Info:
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
        # Another host may be reading that entry, so its files stay if they will do.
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
    return digest(socket.gethostname())[:8]


def _is_abandoned(partial: Path) -> bool:
    """Whether its process has ended. One on another host has, if it wrote nothing for a day."""
    _, *owner = partial.name.split(".")
    if owner[0] == _host() and os.name == "posix":
        try:
            os.kill(int(owner[1]), 0)  # Signal 0 only asks whether the process exists.
        except ProcessLookupError:
            return True
    return all(path.stat().st_mtime < time.time() - _DAY for path in (partial, *partial.iterdir()))


def download(url: str, sha256: str) -> Path:
    """Fetches a file, unless the cache has it under that name and with that checksum."""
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
