"""Reads images that lie in a folder for each class, and tells class folders from split folders.

`labelled.py` calls `read`. A folder named `train` or `test` may be either, so its content and its
neighbours decide, and a layout that could mean two things is refused. Every file is decoded once to
check it, and the cache keeps the findings.
"""

import contextlib
import functools
import hashlib
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import cast

import numpy as np

from nnx_fp8.data import cache, files, messages, splits, versions
from nnx_fp8.data.images import pixels
from nnx_fp8.data.images.split import Found, Labelled
from nnx_fp8.data.messages import DataError, LeftOut


def read(
    root: Path, ignore: Sequence[Path], given: Path | None, version: int, to_train: bool
) -> Found:
    """Finds the training and held-out images under `root`, and checks every file.

    `given` is held-out data that is read elsewhere, so it is no class and no part of one.
    `to_train` is False if the images are only evaluated, which skips the guards against leaks.
    """
    files.check_not_ignored(root, ignore)
    if version >= versions.READS_SPLIT_WORDS:
        train, scored, unlabelled = _split_folders(root, ignore, given)
        val = min(scored, key=lambda path: splits.parse(path.name).role == "test", default=None)
        unused = [path for path in scored + unlabelled if path != val]
    else:
        (train, val), unused = versions.picture_folders(version, root, ignore), []
    left_out = [LeftOut(path, "a held-out split") for path in unused]
    if train != root:
        others = [p for p in files.folders(root, ignore) if p not in (train, val, *unused)]
        left_out += [LeftOut(path, f"outside {train.name}") for path in others]
    apart = [path.resolve() for path in (val, given, *unused) if path]
    training = _labelled(train, [*ignore, *apart], left_out, version)
    if to_train and version >= versions.READS_SPLIT_WORDS:
        _refuse_held_out_names(training)
    held_out = _labelled(val, ignore, left_out, version) if val else None
    keys = [_keys_in(path, ignore) for path in unused if to_train]
    return Found(training, held_out, keys, left_out)


def _split_folders(
    root: Path, ignore: Sequence[Path], given: Path | None
) -> tuple[Path, list[Path], list[Path]]:
    """Sorts the folders in `root` into splits, and raises if one may be a split or a class.

    Returns the folder that holds the training classes, the held-out splits that have labels, and
    those that have none.
    """
    names = {path: splits.parse(path.name) for path in files.folders(root, ignore)}
    inside = {path: _names_in(_unwrapped(path, ignore), ignore) for path in names}
    named = [path for path in names if names[path].sounds_held_out]

    def has_twin(path: Path) -> bool:
        return any(_is_twin(names[other], names[path]) for other in named)

    # A split holds folders. "train" is also a class of vehicle, whose folder holds only images.
    trains = [p for p in names if names[p].role == "train" and inside[p]]
    trains = [p for p in trains if names[p].plain or len(names) == 1 or has_twin(p)]
    train = min(trains, key=lambda path: len(path.name), default=root)
    classes = inside[train] if trains else {path.name.lower() for path in names}
    scored = [p for p in named if inside[p] & classes or (trains and inside[p] and names[p].plain)]
    # Competitions ship a test folder of unlabelled images.
    unlabelled = [p for p in named if p not in scored and (trains or (scored and names[p].plain))]
    rest = [p for p in names if p not in (train, *scored, *unlabelled) and p.resolve() != given]

    def may_be_split(path: Path) -> bool:
        if trains:  # It has labelled images, which would go unused.
            return bool({path.name.lower(), *inside[path]} & classes)
        if not names[path].role or _is_vouched(root):
            return False
        # Of just two folders, such as valid/ and invalid/, each has to be a class.
        is_plain = path in named and names[path].plain and len(rest) > 2
        return (
            is_plain or has_twin(path) or any(inside[path] & inside[p] for p in named if p != path)
        )

    if unclear := next(filter(may_be_split, rest), None):
        raise DataError(f"{unclear} may be one of the splits, or a class. {_advice(root)}")
    if trains:
        train, inner, more = _split_folders(train, ignore, given)
        return train, scored + inner, unlabelled + more
    return root, scored, unlabelled


def _is_vouched(folder: Path) -> bool:
    """Whether a folder's own name says which split it is, so names inside it may be classes."""
    name = splits.parse(folder.absolute().name)
    return name.plain or name.role == "train"


def _is_twin(name: splits.Name, train: splits.Name) -> bool:
    """Whether `name` is the held-out counterpart of `train`, as seg_test is of seg_train."""
    return name.sounds_held_out and train.role == "train" and name.rest == train.rest


def _names_in(folder: Path, ignore: Sequence[Path]) -> set[str]:
    """Returns the names of a folder's sub-folders, in lower case."""
    return {path.name.lower() for path in files.folders(folder, ignore)}


def _advice(root: Path) -> str:
    """Returns the end of an error message, which shows an unambiguous layout."""
    return (
        f"Lay images out like {root}/train/cat/1.jpg and {root}/val/cat/2.jpg, "
        "or name the two folders with `data` and `val_data`."
    )


def _refuse_held_out_names(split: Labelled) -> None:
    """Raises if a training image is named like held-out data: cat/test/1.jpg or cat/val_1.jpg."""
    root, parse = Path(split.source), functools.cache(splits.parse)
    is_vouched = _is_vouched(root)
    for path in cast(list[Path], split.images):
        label, *inner, _ = path.parts[len(root.parts) :]
        # The class valid/ may well hold valid_1.jpg.
        if not (is_vouched or parse(label).sounds_held_out):
            inner.append(path.stem)
        if any(name.sounds_held_out and name.plain for name in map(parse, inner)):
            raise DataError(f"{path} is named like held-out data, inside a class. {_advice(root)}")


def _labelled(
    root: Path, ignore: Sequence[Path], left_out: list[LeftOut], version: int
) -> Labelled:
    """Reads one split, in which each folder of `root` is a class. Other files go to `left_out`."""
    root, is_thorough = _unwrapped(root, ignore), version >= versions.MISSES_NOTHING
    paths, labels, loose = [], [], []
    for entry in files.children(root, ignore):
        found = files.walk(entry, ignore)
        if not entry.is_dir():
            images = []
            loose += found if is_thorough and entry.suffix.lower() in pixels.SUFFIXES else []
        elif is_thorough:
            images = pixels.pictures_among(found)
        else:
            images = [path for path in found if path.suffix.lower() in versions.PICTURE_SUFFIXES]
        if entry.is_dir() and not images:
            raise DataError(f"The class folder {entry} holds no images. Fill it or remove it.")
        paths += images
        labels += [files.name_of(entry)] * len(images)
        left_out += [LeftOut(path, "no image of a class") for path in sorted({*found} - {*images})]
    if not paths:
        raise DataError(f"{root} has no class folders. Lay images out like {root}/cat/1.jpg.")
    if loose:
        raise DataError(
            f"{messages.some(list(map(str, loose)), 3)}: an image beside the class folders has no "
            "label. Move it into its class, or out of the data."
        )
    return Labelled(str(root), paths, np.array(labels), **_facts(root, paths))


def _unwrapped(root: Path, ignore: Sequence[Path]) -> Path:
    """Returns the inner folder of a doubled one, such as test_set/test_set, and else `root`.

    Unpacking an archive into a folder of its own name gives such a layout.
    """
    inner = root / root.name
    is_doubled = inner.is_dir() and files.folders(root, ignore) == [inner]
    return inner if is_doubled and files.folders(inner, ignore) else root


def _keys_in(folder: Path, ignore: Sequence[Path]) -> np.ndarray:
    """Returns the pixel hashes of a split that is not scored, so that its copies can be left out.

    A broken image there is no reason to stop, and gets the key 0.
    """
    paths = [path for path in files.walk(folder, ignore) if path.suffix.lower() in pixels.SUFFIXES]

    def key(path: Path) -> int:
        with contextlib.suppress(DataError):
            return pixels.inspect(path).key
        return 0

    def build(_: Path) -> cache.Info:
        with ThreadPoolExecutor() as pool:
            return {"keys": list(pool.map(key, paths))}

    _, info = cache.cached("unscored", folder.resolve(), files.signature(paths), build)
    return np.array(info["keys"], np.uint64)


def _facts(root: Path, paths: list[Path]) -> cache.Info:
    """Returns what `_inspect` finds about these files, from the cache if they are unchanged."""
    state = cache.digest(files.signature(paths), "keys")
    _, facts = cache.cached("images", root.resolve(), state, lambda _: _inspect(root, paths))
    return facts | {"keys": np.array(facts["keys"], np.uint64)}


def _inspect(root: Path, paths: list[Path]) -> cache.Info:
    """Decodes every file, to find broken ones before training does.

    Returns the fields of `Labelled` that describe the set: its size, greyness, digest and keys.
    """
    facts: list[pixels.Facts] = []
    with (
        messages.progress("Checking images", files.total_size(paths)) as (bar, task),
        ThreadPoolExecutor() as pool,
    ):
        for start in range(0, len(paths), 256):
            facts += pool.map(pixels.inspect, block := paths[start : start + 256])
            bar.advance(task, files.total_size(block))
    pixels.refuse_faint((fact.faint for fact in facts), root)
    return {
        "short_side": statistics.median_low(fact.short_side for fact in facts),
        "grey": all(fact.grey for fact in facts),
        "digest": hashlib.sha256(b"".join(fact.digest for fact in facts)).hexdigest(),
        "keys": [fact.key for fact in facts],
    }
