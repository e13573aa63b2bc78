"""The versions of the rules that choose and split data, so that old runs can still resume.

A run stores its version and resumes under it. Other rules would give it other batches, and could
score it on data that it has learned. A new run takes `CURRENT`, also with `--init-from`. Readers
compare their `version` with the constants here. This file also has the way that versions 1 and 2
read the names of splits, and `chat/earlier.py` has how versions 1 to 3 read chat rows.

- Version 1 knew no splits in a folder of text, and read no Parquet or CSV.
- Versions 1 and 2 did not look for copies, so they could train on held-out data.
- Versions 1 to 3 could pass over parts of a chat row, such as its reasoning or its weights.
- Versions 1 to 4 took one token file for each split, in nanoGPT's or llm.c's format.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from nnx_fp8.data import files
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.splits import Role

T = TypeVar("T")

CURRENT = 5

# The version that brought each rule. A reader tests for one with `version >= KEEPS_APART`.
KNOWS_FORMATS = 2
"""Tables and more kinds of compression are read, and a text gets its opening tokens only once."""
SKIPS_VAL_DATA = 2
"""Pictures that `val_data` names inside `data` are no class, and no part of one."""
READS_SPLIT_WORDS = 3
"""Names mean what splits.py says, and unclear ones are refused."""
KEEPS_APART = 3
"""No copy of held-out data is trained on, and each file gives a share of what is held out."""
MISSES_NOTHING = 3
"""Rows, pictures and chats are recognized whole, or else refused. None is passed over or cut."""
HEEDS_ROWS = 4
"""Every part of a chat row has its effect, or is refused. Before, chat/earlier.py read the rows."""
KNOWS_SHARDS = 5
"""Token ids may come in many files, with Megatron's index, or as Parquet. A start-of-text token
among them opens a document."""

# The split words and the suffixes of versions 1 and 2. Stored runs rely on them as they are.
TRAIN = ("train", "training")
VALIDATION = ("val", "valid", "validation")
HELD_OUT = (*VALIDATION, "test", "testing", "t10k")
PICTURE_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
}
_SPLIT_WORDS = {*TRAIN, *HELD_OUT, "dev", "eval", "holdout", "heldout"}
_DATA_SUFFIXES = {".txt", ".text", ".raw", ".tokens", ".csv", ".tsv", ".parquet"}
_DATA_SUFFIXES |= {".jsonl", ".ndjson", ".json"}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+")


def reopen(open: Callable[..., T], origin: Mapping[str, Any], fingerprint: str | None) -> T:
    """Opens a stored run's `Task` by calling `open(version=...)` with the run's data version.

    `origin` is what the checkpoint says of its data. Versions 1 and 2 were not stored there, so
    both are tried, and the one that gives the run's `fingerprint` is taken. If neither does, the
    data has changed: the first that opened is returned, for the caller to report the mismatch.
    """
    if "version" in origin:
        if origin["version"] > CURRENT:
            raise DataError("A newer nnx-fp8 chose this run's data. Upgrade to open it.")
        return open(version=origin["version"])
    tasks: list[Any] = []
    errors = []
    for version in (2, 1):
        try:
            tasks.append(open(version=version))
        except DataError as error:
            errors.append(error)
        if tasks and fingerprint in (None, tasks[-1].fingerprint):
            return tasks[-1]
    if tasks:
        return tasks[0]
    raise errors[0]


def notes(version: int) -> list[str]:
    """Returns a warning for the summary if this version may train on held-out data, or else []."""
    note = (
        f"  The run keeps the split that it began with (version {version}), which may train on "
        "held-out data. A new run would not."
    )
    return [note] if version < KEEPS_APART else []


def chat_notes(version: int) -> list[str]:
    """Returns a warning for the summary if this version may misread chat rows, or else []."""
    note = (
        f"The run reads its rows as it began to (version {version}), which may pass over "
        "reasoning, weights and labels, and garble tools. A new run would not."
    )
    return [note] if version < HEEDS_ROWS else []


def text_roles(version: int, routes: list[tuple[str, ...]]) -> Iterator[Role]:
    """Yields each text file's split by the rules of version 1 or 2.

    A route is the parts of a file's path below the data's folder. Version 1 trains on everything.
    In version 2, most held-out names count only beside a matching training name.
    """
    folders = {route[:depth] for route in routes for depth in range(1, len(route))}
    names = {place: _parse(place[-1]) for place in folders}
    names |= {route: _parse_file(route[-1]) for route in routes if route}
    trained = {(place[:-1], rest) for place, (word, rest) in names.items() if word in TRAIN}

    def role_of(place: tuple[str, ...]) -> Role | None:
        word, rest = names[place]
        if version == 1 or word is None or word in TRAIN:
            return None
        if (place[:-1], rest) in trained:
            return "test" if word.startswith("test") else "validation"
        stands_alone = not rest or word in place[-1].lower().split(".")
        return "validation" if len(place) == 1 and word in VALIDATION and stands_alone else None

    for route in routes:
        roles = (role_of(route[: depth + 1]) for depth in range(len(route)))
        yield next(filter(None, roles), "train")


def picture_folders(version: int, root: Path, ignore: Sequence[Path]) -> tuple[Path, Path | None]:
    """Returns the folders of the training and the held-out classes, as versions 1 and 2 chose.

    The second is None if there is no held-out split.
    """

    def inside(folder: Path) -> dict[str, Path]:
        return {path.name.lower(): path for path in files.folders(folder, ignore)}

    folders = inside(root)
    nested = {name: path for name, path in folders.items() if inside(path)}
    for name in sorted(nested, key=lambda name: name not in TRAIN):
        if name in TRAIN or (version > 1 and _parse(nested[name].name)[0] in TRAIN):
            twins = [t for word in HELD_OUT for t in (re.sub("training|train", word, name), word)]
            if name in TRAIN or len(folders) == 1 or folders.keys() & twins:
                return nested[name], next((nested[t] for t in twins if t in nested), None)
    for word in HELD_OUT if version > 1 else ():
        if word in nested and inside(nested[word]).keys() <= folders.keys():
            return root, nested[word]
    return root, None


def _parse(name: str) -> tuple[str | None, tuple[str, ...]]:
    """Returns a name's last split word and its other words, as version 2 read them."""
    words = [word.lower().removesuffix("set") for word in _WORD.findall(name)]
    words = [word for word in words if word not in ("", "data", "split", "of")]
    for index in reversed(range(len(words))):
        if words[index] in _SPLIT_WORDS:
            return words[index], (*words[:index], *words[index + 1 :])
    return None, ()


def _parse_file(name: str) -> tuple[str | None, tuple[str, ...]]:
    """Applies `_parse` to a file's name. Source code and the like have no split word."""
    path = files.unpacked_path(Path(name))
    if _parse(path.suffix)[0]:
        return _parse(path.name)
    is_data = not path.suffix or _DATA_SUFFIXES & {suffix.lower() for suffix in path.suffixes}
    return _parse(path.stem) if is_data else (None, ())
