"""Work that is done once: prepared data and downloads.

An entry is a folder of files and a manifest. It is built aside and renamed into place under a
lock, so a process that is killed leaves no half entry, and two that start together build it once.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock

from nnx_fp8.data import files
from nnx_fp8.errors import UserError

# Part of every entry's path, so that no release reads an entry in another's format.
VERSION = 1

Info = dict[str, Any]


def cache_dir() -> Path:
    """$NNX_FP8_CACHE, else `nnx-fp8` in the user's cache folder."""
    if chosen := os.environ.get("NNX_FP8_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nnx-fp8"


def digest(*parts: Any) -> str:
    """A SHA-256 of values that JSON can hold, and of paths."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=os.fspath).encode()).hexdigest()


def cached(kind: str, key: Any, state: str, build: Callable[[Path], Info]) -> tuple[Path, Info]:
    """Returns the folder that `build` filled and what it returned, building only if need be.

    `key` says which entry is meant and `state` what it is made from. A new state replaces the
    entry, so editing a corpus does not pile up copies of it.
    """
    folder = cache_dir() / f"data-v{VERSION}" / f"{kind}-{digest(key)[:24]}"
    try:
        if (info := _read(folder, state)) is None:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(folder.with_suffix(".lock")):
                if (info := _read(folder, state)) is None:
                    info = _write(folder, state, build)
    except OSError as error:
        raise UserError(
            f"Cannot write to the cache in {cache_dir()}: {error.strerror or error}. "
            "Set NNX_FP8_CACHE to a writable folder with enough room."
        ) from error
    return folder, info


def _read(folder: Path, state: str) -> Info | None:
    """The entry's information, or None if it is missing, stale or damaged."""
    try:
        manifest = json.loads((folder / "manifest.json").read_bytes())
        whole = all((folder / name).stat().st_size == n for name, n in manifest["sizes"].items())
        return manifest["info"] if whole and manifest["state"] == state else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _write(folder: Path, state: str, build: Callable[[Path], Info]) -> Info:
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)  # What a killed process left.
    partial.mkdir()
    try:
        info = build(partial)
        sizes = {path.name: path.stat().st_size for path in partial.iterdir()}
        manifest = {"state": state, "sizes": sizes, "info": info}
        (partial / "manifest.json").write_text(json.dumps(manifest))
        for path in partial.iterdir():  # After a power cut, a rename can outlive unsynced data.
            with path.open("r+b") as file:
                os.fsync(file)
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return info


def download(url: str, sha256: str) -> Path:
    """Fetches a file once. The checksum is that of its content: unpacked, if it is gzip."""
    name = url.rpartition("/")[2]
    advice = "Try again, or fetch the data yourself and pass its path as --data."

    def fetch(folder: Path) -> Info:
        import http.client
        import urllib.request

        files.notify(f"Downloading {url}")
        with (folder / name).open("wb") as file:
            try:
                with urllib.request.urlopen(url, timeout=30) as response:
                    shutil.copyfileobj(response, file)
            except (OSError, http.client.HTTPException) as error:
                if isinstance(error, urllib.request.HTTPError):
                    error.close()
                raise UserError(f"Cannot download {url}: {error}. {advice}") from error
        with files.open_binary(folder / name) as file:
            found = hashlib.file_digest(file, "sha256").hexdigest()
        if found != sha256:
            raise UserError(f"{url} has the checksum {found}, not the expected {sha256}. {advice}")
        return {}

    folder, _ = cached("download", [name, sha256], sha256, fetch)
    return folder / name
