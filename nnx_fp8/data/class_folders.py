"""Reads a folder of class folders, after telling its classes from its splits."""

import hashlib
import re
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from nnx_fp8.data import cache, files, messages, pixels, splits
from nnx_fp8.data.image_split import Labelled
from nnx_fp8.data.messages import DataError, LeftOut

_TRAIN_WORD = re.compile("training|train")


def read(
    root: Path, ignore: Sequence[Path], held_out: Path | None
) -> tuple[list[Labelled], list[LeftOut]]:
    """The training split, then the held-out one if `root` has one, and what belongs to neither.

    `held_out` is read elsewhere, so it is no class and no part of one.
    """
    files.check_not_ignored(root, ignore)
    train, val = _split_folders(root, ignore)
    left_out = []
    if train != root:
        others = [path for path in _folders(root, ignore) if path not in (train, val)]
        left_out = [LeftOut(path, f"outside {train.name}") for path in others]
    apart = [path.resolve() for path in (val, held_out) if path]
    found = [_labelled(train, [*ignore, *apart], left_out)]
    if val:
        found.append(_labelled(val, ignore, left_out))
    return found, left_out


def _folders(parent: Path, ignore: Sequence[Path]) -> list[Path]:
    return [path for path in files.children(parent, ignore) if path.is_dir()]


def _split_folders(root: Path, ignore: Sequence[Path]) -> tuple[Path, Path | None]:
    """The folder of the training classes, and that of the held-out ones if there is one."""
    folders = {path.name.lower(): path for path in _folders(root, ignore)}
    # A split holds folders. "train" is also a class of vehicle, whose folder holds only images.
    nested = {name: path for name, path in folders.items() if _folders(path, ignore)}
    for name in sorted(nested, key=lambda name: name not in splits.TRAIN):
        if splits.word_of(nested[name]) not in splits.TRAIN and name not in splits.TRAIN:
            continue
        # The twin of training_set is val_set or test_set, or else a plain val or test.
        twins = [twin for word in splits.HELD_OUT for twin in (_TRAIN_WORD.sub(word, name), word)]
        # Competitions ship a test folder of unlabelled images, which cannot be scored.
        val = next((nested[twin] for twin in twins if twin in nested), None)
        if name in splits.TRAIN or len(folders) == 1 or folders.keys() & twins:
            return nested[name], val
    for word in splits.HELD_OUT:  # The classes may also lie beside a split that repeats them.
        if word in nested and _names_in(nested[word], ignore) <= folders.keys():
            return root, nested[word]
    return root, None


def _names_in(folder: Path, ignore: Sequence[Path]) -> set[str]:
    return {path.name.lower() for path in _folders(folder, ignore)}


def _labelled(root: Path, ignore: Sequence[Path], left_out: list[LeftOut]) -> Labelled:
    root = _unwrapped(root, ignore)
    _refuse_splits_as_classes(root, ignore)
    paths, labels, skipped = [], [], []
    for entry in files.children(root, ignore):
        found = files.walk(entry, ignore)
        images = [p for p in found if entry.is_dir() and p.suffix.lower() in pixels.SUFFIXES]
        if entry.is_dir() and not images:
            raise DataError(f"The class folder {entry} holds no images. Fill it or remove it.")
        paths += images
        labels += [files.name_of(entry)] * len(images)
        skipped += sorted(set(found) - set(images))
    if not paths:
        raise DataError(f"{root} has no class folders. Lay images out like {root}/cat/1.jpg.")
    if skipped:
        messages.notify(
            f"Skipping {len(skipped):,} file(s) of other types or in no class, such as {skipped[0]}"
        )
        left_out += [LeftOut(path, "of another type, or in no class") for path in skipped]
    state = files.signature(paths)
    _, facts = cache.cached("images", root.resolve(), state, lambda _: _inspect(root, paths))
    return Labelled(str(root), paths, np.array(labels), **facts)


def _unwrapped(root: Path, ignore: Sequence[Path]) -> Path:
    """Unpacking an archive into a folder of its name gives test_set/test_set/cats."""
    inner = root / root.name
    is_doubled = _folders(root, ignore) == [inner] and _folders(inner, ignore)
    return inner if is_doubled else root


def _refuse_splits_as_classes(root: Path, ignore: Sequence[Path]) -> None:
    classes = _folders(root, ignore)
    layout = (
        f"Lay images out like {root}/train/cat/1.jpg and {root}/val/cat/2.jpg, "
        "or name the two folders with `data` and `val_data`."
    )
    if named := _splits_among(classes, ignore):
        raise DataError(f"In {root}, {named} look like splits, not classes. {layout}")
    for folder in classes:
        if named := _splits_among(_folders(folder, ignore), ignore):
            raise DataError(f"The class folder {folder} holds the splits {named}. {layout}")


def _splits_among(folders: list[Path], ignore: Sequence[Path]) -> str | None:
    """Names two of `folders` that are splits of one data set, if there are such."""
    parsed = {path: splits.parse(path.name) for path in folders if splits.word_of(path)}
    for first, (first_word, first_rest) in parsed.items():
        for second, (second_word, second_rest) in parsed.items():
            if first == second or second_word in splits.TRAIN:
                continue
            are_twins = first_word in splits.TRAIN and first_rest == second_rest
            if are_twins or _names_in(first, ignore) & _names_in(second, ignore):
                return f"{first.name} and {second.name}"
    return None


def _inspect(root: Path, paths: list[Path]) -> cache.Info:
    """Finds broken files before training does."""
    facts: list[pixels.Facts] = []
    with (
        messages.progress("Checking images", files.total_size(paths)) as (bar, task),
        ThreadPoolExecutor() as pool,
    ):
        for start in range(0, len(paths), 256):
            facts += pool.map(pixels.inspect, block := paths[start : start + 256])
            bar.advance(task, files.total_size(block))
    if all(fact.faint for fact in facts):
        raise DataError(
            f"The images in {root} are 16-bit or float, and use so little of their range that they "
            "would be almost black. Scale them so that white is 65535, or 1 for floats."
        )
    return {
        "short_side": statistics.median_low(fact.short_side for fact in facts),
        "grey": all(fact.grey for fact in facts),
        "digest": hashlib.sha256(b"".join(fact.digest for fact in facts)).hexdigest(),
    }
