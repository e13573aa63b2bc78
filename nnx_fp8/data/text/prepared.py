"""The format of the folder that `nnx-fp8 prepare` writes, and how to open and check one.

    nnx-fp8.json                  the format's version, and each file's size and SHA-256
    nnx-fp8-tokenizer.json        what `Tokenizer.to_dict` gave
    train.ids, train.starts       as id_files.py writes them
    val.ids, val.starts           the held-out split, if the data has one
    unused-0.ids, ...             held-out splits that are not scored

It needs no hidden file, no file's times and no other path, so any copy of it opens. The manifest
gets its "info" last, and a folder without that is unfinished. `preparing.py` fills the folder, and
`load_text` reads it. Users keep such folders, so later releases must go on reading this format.
"""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from nnx_fp8.data import cache, files, messages
from nnx_fp8.data.holding_out import Tokens
from nnx_fp8.data.messages import DataError, LeftOut
from nnx_fp8.data.text import id_files, shares
from nnx_fp8.data.text.tokenizer import CharTokenizer, Tokenizer
from nnx_fp8.data.text.tokenizer_specs import load_tokenizer

FORMAT = 1
MANIFEST = "nnx-fp8.json"
TOKENIZER = "nnx-fp8-tokenizer.json"

_PART = re.compile(r"(train|val|unused-\d+)\.(ids|starts|journal)")
_REMEDY = "Copy the folder again, or remove it and prepare it again."


class Prepared(NamedTuple):
    """A prepared folder, opened. `splits` is the training ids, and then any held-out ones."""

    splits: list[Tokens]
    tokenizer: Tokenizer
    unused: list[tuple[Tokens, Tokenizer]]
    """The splits that are not scored, each with its tokenizer, since its alphabet may differ."""
    left_out: list[LeftOut]

    def summary(self) -> list[str]:
        """Returns lines for the user that say what the folder holds."""
        lines = [f"Prepared, with a vocabulary of {self.tokenizer.vocab_size:,}:"]
        for split, use in zip(self.splits, ("to train on", "held out"), strict=False):
            size = f"{len(split):,} tokens {use}, in {len(split.starts):,} document"
            lines.append(f"  {shares.span(split.names)}: {size}{'s' * (len(split.starts) > 1)}")
        if not self.splits[1:]:
            lines.append("  It has no held-out split, so a run holds out its --val-fraction.")
        return lines + [f"  {line}" for line in messages.left_out_lines(self.left_out)]


def is_prepared(folder: Path) -> bool:
    """Whether `prepare` wrote this folder, even if it is unfinished or damaged.

    A copy that lost its manifest still counts, so that its ids are never read as text.
    """
    return folder.is_dir() and any((folder / name).exists() for name in (MANIFEST, TOKENIZER))


def owns(path: Path) -> bool:
    """Whether a file has one of the names that `prepare` writes."""
    return path.name in (MANIFEST, TOKENIZER) or bool(_PART.fullmatch(path.name))


def manifest_of(folder: Path) -> dict[str, Any]:
    """Reads a folder's manifest, and raises if it is missing, damaged or from a newer release."""
    path = folder / MANIFEST
    if not files.is_file(path):
        raise DataError(f"{path} is missing. {_REMEDY}")
    try:
        with files.reading(path):
            manifest = json.loads(path.read_bytes())
        is_newer = manifest["format"] > FORMAT
        is_whole = manifest.pop("digest", None) == cache.digest(manifest)
    except DataError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError):
        is_newer = is_whole = False
    if is_newer:
        raise DataError(f"A newer nnx-fp8 prepared {folder}. Upgrade to open it.")
    if not is_whole:
        raise DataError(f"{path} is damaged. {_REMEDY}")
    return manifest


def write_manifest(folder: Path, **fields: Any) -> None:
    """Flushes the folder's files to the disk, and then replaces its manifest atomically."""
    manifest, partial = {"format": FORMAT, **fields}, folder / f".{MANIFEST}.partial"
    cache.sync(folder)
    with partial.open("w") as file:
        json.dump(manifest | {"digest": cache.digest(manifest)}, file, indent=1)
        file.flush()
        os.fsync(file)
    partial.replace(folder / MANIFEST)


def read(folder: Path, loaded: Tokenizer | None = None) -> Prepared:
    """Checks a finished folder's files against its manifest, and memory-maps their ids.

    `loaded` is the folder's tokenizer, if the caller has it already.
    """
    info = _finished(folder)
    _check(folder, info["files"])
    tokenizer = loaded or tokenizer_of(folder)

    def tokens(part: cache.Info) -> tuple[Tokens, Tokenizer]:
        own = CharTokenizer(part["alphabet"]) if "alphabet" in part else tokenizer
        name, dtype = part["file"], id_files.dtype_for(own).str
        digest = info["files"][name]["sha256"]
        return id_files.read(folder / name, dtype, digest, part["names"], part["counts"], own), own

    splits, unused = (list(map(tokens, info[kind])) for kind in ("splits", "unused"))
    left_out = [LeftOut(Path(path), reason) for path, reason in info["left_out"]]
    return Prepared([split for split, _ in splits], tokenizer, unused, left_out)


def tokenizer_of(folder: Path) -> Tokenizer:
    """Loads a prepared folder's tokenizer, without reading or checking its ids."""
    path = folder / TOKENIZER
    try:
        stored = dict(json.loads(path.read_bytes() if files.is_file(path) else ""))
    except (OSError, ValueError, TypeError):
        raise DataError(f"{path} is missing or damaged. {_REMEDY}") from None
    return load_tokenizer(stored)


def _finished(folder: Path) -> cache.Info:
    """Returns the manifest's "info", and raises if `prepare` has not finished the folder."""
    if "info" not in (manifest := manifest_of(folder)):
        raise DataError(
            f"{folder} is not fully prepared. If `nnx-fp8 prepare` has stopped, give the same "
            "command again, and it goes on from there."
        )
    return manifest["info"]


def _check(folder: Path, expected: dict[str, cache.Info]) -> None:
    """Raises unless each file has its `expected` size and checksum.

    The cache remembers a success, so the files are read again only once one has been touched.
    """
    paths = [folder / name for name in expected]
    for path in paths:
        if not owns(path) or path.parent != folder or not files.is_file(path):
            raise DataError(f"{path} is missing. {_REMEDY}")
        if (size := files.total_size([path])) != (wanted := expected[path.name]["bytes"]):
            raise DataError(f"{path} is damaged: it has {size:,} of {wanted:,} bytes. {_REMEDY}")

    def compare(_: Path) -> cache.Info:
        with messages.progress("Checking token ids", files.total_size(paths)) as (bar, task):
            for path in paths:
                with files.reading(path), path.open("rb") as file:
                    watched: Any = bar.wrap_file(file, task_id=task)
                    found = hashlib.file_digest(watched, "sha256").hexdigest()
                if found != expected[path.name]["sha256"]:
                    raise DataError(f"{path} is damaged: its checksum differs. {_REMEDY}")
        return {}

    state = cache.digest(files.signature(paths), expected)
    cache.cached("prepared", folder.resolve(), state, compare)
