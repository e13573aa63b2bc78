"""Reads labelled images from Parquet files or tar shards, through an index in the cache.

`labelled.py` calls `read`, which sorts the shards into splits by their names. The first run decodes
every picture, with `parquet.py` or `tars.py`, and keeps 70 bytes for each: its position, label and
hashes. A batch then fetches its pictures from the shards at random, so the shuffle covers the whole
set. Pictures are ordered as class folders would be, so the same files give the same batches and
fingerprint in all three forms.
"""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from nnx_fp8.data import cache, files, messages, splits
from nnx_fp8.data.images import parquet, pixels, tars
from nnx_fp8.data.images.samples import Sample
from nnx_fp8.data.images.split import Found, Labelled
from nnx_fp8.data.messages import DataError, LeftOut, some

_READERS: dict[str, Any] = {".parquet": parquet, ".tar": tars, ".tgz": tars}
# The columns of an index. "label" is a position in `_Index.labels`, or -1 for none.
_PLACE = [("shard", "<i4"), ("group", "<i4"), ("start", "<i8"), ("size", "<i4")]
_FACTS = [("label", "<i4"), ("key", "<u8"), ("short_side", "<i4"), ("grey", "?"), ("faint", "?")]
_ROW = np.dtype([*_PLACE, *_FACTS, ("digest", "V32")])
_INDEX = "index.bin"
_BLOCK = 64
_GROUPS_AT_A_TIME = 4
_UNREADABLE = pixels.Facts(0, False, bytes(32), 0, False)


def _reader(path: Path) -> Any:
    """Returns the module that reads this kind of shard, or None if the file is no shard."""
    return _READERS.get(files.unpacked_path(path).suffix.lower())


def are_at(root: Path, ignore: Sequence[Path]) -> bool:
    """Whether a file, a folder or a glob is a set of shards.

    A folder that also has two or more folders of pictures is not, since those are its classes.
    """
    if files.is_pattern(root):
        return any(map(_reader, files.walk(root, ignore)))
    if not root.is_dir():
        return bool(_reader(root))
    # Links are followed only one level down here, since they may lead in a circle.
    tops = [root, *(path for path in files.folders(root, ignore) if path.is_symlink())]
    names = (name for top in tops for *_, found in os.walk(top) for name in found)
    if not any(suffix in name.lower() for name in names for suffix in _READERS):
        return False  # A quick look, since a folder of classes may hold millions of files.
    paths = files.walk(root, ignore)
    classes = {path.parent for path in paths if path.suffix.lower() in pixels.SUFFIXES} - {root}
    return any(map(_reader, paths)) and len(classes) < 2


def read(
    root: Path, ignore: Sequence[Path], given: Path | None, to_train: bool, field: str | None
) -> Found:
    """Sorts the shards at `root` into splits, and indexes their pictures.

    `given` is held-out data that is read elsewhere, and `field` names the labels' column or field.
    `to_train` is False if the images are only evaluated, which skips the guards against leaks.
    """
    everything = files.walk(root, ignore)
    paths = [path for path in everything if _reader(path)]
    if given and not root.resolve().is_relative_to(given):
        apart = set(files.resolved(files.walk(given)))
        paths = [path for path in paths if path.resolve() not in apart] or paths
    if len({_reader(path) for path in paths}) > 1:
        raise DataError(f"{root} holds both Parquet and tar files. Choose one kind with a glob.")
    roles = _by_role(files.top_of(root), paths, to_train)
    loose = (path for path in everything if path.suffix.lower() in pixels.SUFFIXES)
    left_out = [LeftOut(path, "in no shard") for path in loose]

    train = _Index.of(roles["train"], field).labelled() if roles["train"] else None
    held_out, unused = None, []
    for own in filter(None, (roles["validation"], roles["test"])):
        if held_out is None:
            index = _Index.of(own, field)
            if index.labels or not train:
                held_out = index.labelled()
                continue
        elif to_train:  # A broken image in a split that is not scored is no reason to stop.
            index = _Index.of(own, field, strict=False)
        unused += [index.rows["key"].copy()] if to_train else []
        reason = "a held-out split" if held_out else "a held-out split without labels"
        left_out += [LeftOut(path, reason) for path in own]
    return Found(train, held_out, unused, left_out)


def _by_role(top: Path, paths: list[Path], to_train: bool) -> dict[str, list[Path]]:
    """Groups shards under "train", "validation" and "test", by their paths below `top`.

    It refuses several training sets, and with `to_train` any shard whose split is unclear.
    """
    routes = {path: path.with_suffix("").parts[len(top.parts) :] for path in paths}
    names = {path: [splits.parse(part) for part in route] for path, route in routes.items()}
    everywhere = {name for own in names.values() for name in own}
    outermost = splits.parse(top.absolute().name)
    is_vouched = outermost.plain or outermost.role == "train"
    roles: dict[str, list[Path]] = collections.defaultdict(list)
    sets, unnamed = set(), []
    for path, own in names.items():
        held = [name for name in own if name.sounds_held_out]
        trained = [depth for depth, name in enumerate(own) if name.role == "train"]
        clear = [name for name in held if name.plain or name.has_twin(everywhere)]
        is_inside = is_vouched or any(own[depth].plain for depth in trained)
        if held and not (clear or is_inside) and to_train:
            raise DataError(f"The name of {path} may mean held-out data. {_advice(top)}")
        role = (clear or held)[0].role if clear or (held and not is_inside) else "train"
        roles[role or "train"].append(path)
        if role == "train" and trained:
            sets.add((routes[path][: trained[0]], own[trained[0]].rest))
        elif role == "train":
            unnamed.append(str(path))
    if sets and unnamed and to_train:
        raise DataError(f"{some(unnamed, 3)} belongs to no split that is known. {_advice(top)}")
    if len(sets) > 1:
        raise DataError(f"{top} holds several training sets. {_advice(top)}")
    return roles


def _advice(top: Path) -> str:
    """Returns the end of an error message, which says how to name the splits."""
    return (
        f"Name the shards with `data` and `val_data`, as in '{top}/train-*', or move them to "
        f"{top / 'train'} and {top / 'val'}."
    )


@dataclasses.dataclass(frozen=True)
class _Index:
    """The index of one split's shards: in `rows`, a `_ROW` for each picture, in stored order."""

    paths: list[Path]
    field: str | None
    rows: np.ndarray
    labels: list[int | str]
    """The distinct labels, in the order of their first use."""
    unlabelled: str | None
    """Names the first picture without a label, for an error. None if all have one."""

    @classmethod
    def of(cls, paths: list[Path], field: str | None, strict: bool = True) -> "_Index":
        """Loads the shards' index from the cache, or builds it. `strict` refuses bad pictures."""
        key = files.resolved(paths), field, strict
        build = functools.partial(_write_index, paths, field, strict)
        folder, info = cache.cached(
            "shards", key, files.signature(paths), build, lambda info: {_INDEX: info["checksum"]}
        )
        rows = np.fromfile(folder / _INDEX, _ROW)
        return cls(paths, field, rows, info["labels"], info["unlabelled"])

    def labelled(self) -> Labelled:
        """Checks the labels, and returns the split, sorted by class as class folders would be."""
        source = some(list(map(str, self.paths)), 1)
        if not len(self.rows):
            raise DataError(f"{source} holds no images.")
        if self.unlabelled:
            named = f" named {self.field!r}" if self.field else ""
            raise DataError(
                f"{self.unlabelled} has no label{named}. Parquet needs a column 'label', and a "
                "tar a .cls file beside each picture. `label_field` names another column, or a "
                "field of a .json."
            )
        pixels.refuse_faint(self.rows["faint"], source)
        if len(kinds := {type(label): label for label in self.labels}) > 1:
            raise DataError(
                f"{source} has numbers for labels, such as {kinds[int]}, but also {kinds[str]!r}. "
                "Give every image a number, or every image a name."
            )
        labels = np.array(self.labels)[self.rows["label"]]
        names = self._class_names() if labels.dtype.kind != "U" else None
        if names and labels.max() >= len(names):
            raise DataError(
                f"{source} has the label {labels.max()}, but only {len(names)} classes are named. "
                "Labels count from 0."
            )
        rows = self.rows[by_class := np.argsort(labels, kind="stable")]
        places = rows[[name for name, _ in _PLACE]].astype(_PLACE)
        return Labelled(
            source,
            functools.partial(_fetch, [path.absolute() for path in self.paths], places),
            labels[by_class],
            short_side=int(np.sort(rows["short_side"])[(len(rows) - 1) // 2]),
            grey=bool(rows["grey"].all()),
            digest=hashlib.sha256(rows["digest"].tobytes()).hexdigest(),
            keys=rows["key"].copy(),
            class_names=names,
        )

    def _class_names(self) -> tuple[str, ...] | None:
        """Returns the class names that the shards list, or None. All must list the same ones."""
        first, *others = self.paths
        names = _reader(first).class_names(first, self.field)
        for path in others:
            if _reader(path).class_names(path, self.field) != names:
                raise DataError(f"{first} and {path} name other classes, so their labels differ.")
        if repeated := [
            name for name, n in collections.Counter(names).items() if n > 1 or not name
        ]:
            raise DataError(
                f"The classes of {first} have the name {repeated[0]!r} twice, or an empty one. "
                "Give each class a name of its own."
            )
        return tuple(names) or None


def _write_index(paths: list[Path], field: str | None, strict: bool, folder: Path) -> cache.Info:
    """Writes the shards' index into `folder`. It decodes every picture, to find broken ones."""

    def inspect(sample: Sample) -> pixels.Facts:
        with contextlib.suppress(*([] if strict else [DataError])):
            return pixels.inspect(sample.picture)
        return _UNREADABLE

    labels: dict[int | str, int] = {}
    unlabelled = None
    with (
        messages.progress("Checking images", files.total_size(paths)) as (bar, task),
        ThreadPoolExecutor() as pool,
        (folder / _INDEX).open("wb") as index,
    ):
        for shard, path in enumerate(paths):
            samples = _reader(path).samples(path, field)
            while block := list(itertools.islice(samples, _BLOCK)):
                rows = []
                for x, facts in zip(block, pool.map(inspect, block), strict=True):
                    label = -1 if x.label is None else labels.setdefault(x.label, len(labels))
                    unlabelled = unlabelled or (x.picture.place if x.label is None else None)
                    place = shard, x.group, x.start, len(x.picture.content)
                    seen = facts.key, facts.short_side, facts.grey, facts.faint, facts.digest
                    rows.append((*place, label, *seen))
                index.write(np.array(rows, _ROW).tobytes())
            bar.advance(task, files.total_size([path]))
    checksum = cache.checksum(folder / _INDEX)
    return {"labels": list(labels), "unlabelled": unlabelled, "checksum": checksum}


def _fetch(paths: list[Path], places: np.ndarray, indices: np.ndarray) -> list[pixels.Packed]:
    """Reads the image files at `indices` from their shards, where `places` says that they lie.

    No shard stays open, so there may be any number of them.
    """
    wanted, found = places[indices].tolist(), {}
    in_groups = collections.defaultdict(list)
    for shard, group, start, size in wanted:
        if group >= 0:
            in_groups[shard].append((group, start))
            continue
        with files.reading(paths[shard]), paths[shard].open("rb") as file:
            file.seek(start)
            place = f"The picture at byte {start:,} of {paths[shard]}"
            found[shard, group, start] = pixels.Packed(place, file.read(size))
    with ThreadPoolExecutor(_GROUPS_AT_A_TIME) as pool:
        unpacked = pool.map(parquet.rows, [paths[shard] for shard in in_groups], in_groups.values())
    for (shard, rows), contents in zip(in_groups.items(), unpacked, strict=True):
        for (group, row), content in zip(rows, contents, strict=True):
            place = f"Row {row + 1:,} of group {group + 1:,} of {paths[shard]}"
            found[shard, group, row] = pixels.Packed(place, content)
    return [found[place[:3]] for place in wanted]
