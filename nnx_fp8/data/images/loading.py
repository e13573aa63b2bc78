"""From what `data` names to labelled images of one size, and batches of them."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, get_args

import grain
import numpy as np

from nnx_fp8.data import cache, files, holding_out, messages, order, remote, splits, versions
from nnx_fp8.data.files import PathLike
from nnx_fp8.data.images import augmentation, distortion, labelled, pixels
from nnx_fp8.data.images.pixels import MIDDLE, Framing
from nnx_fp8.data.images.split import Found, Labelled
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.options import Augment
from nnx_fp8.errors import one_line

_LARGEST_DEFAULT_SIZE = 224
_RESIZE_AHEAD = 256 << 20  # Arrays that stay under this many bytes are resized once, not per batch.
_WORTH_A_THREAD = 64  # Smaller arrays take less time to resize than to hand to a thread.
_STATISTICS_SAMPLE = 512
_MOST_CLASSES_NAMED = 40


@dataclasses.dataclass(frozen=True, eq=False)
class ImageSource:
    labels: np.ndarray
    read: Callable[[np.ndarray], np.ndarray]
    """Gives the images at some indices, as uint8 `[count, size, size, channels]`."""
    views: Callable[[np.ndarray, Sequence[Callable]], np.ndarray] | None = None
    """As `read`, but each is what its function makes of the whole Pillow image and of `size`."""

    def __len__(self) -> int:
        return len(self.labels)

    def subset(self, indices: np.ndarray) -> "ImageSource":
        read, views = self.read, self.views
        return ImageSource(
            self.labels[indices],
            lambda chosen: read(indices[chosen]),
            views and (lambda chosen, functions: views(indices[chosen], functions)),
        )


@dataclasses.dataclass(frozen=True, eq=False)
class ImageData:
    train: ImageSource
    val: ImageSource
    class_names: tuple[str, ...]
    image_size: int
    channels: int
    mean: tuple[float, ...]
    """Per channel, where white is 1, from a sample of the training images. `std` likewise."""
    std: tuple[float, ...]
    fingerprint: str
    """A digest of the images, labels, split and size. Where the files lie plays no part."""
    _details: tuple[str, ...] = ()
    framing: Framing = MIDDLE

    def summary(self) -> list[str]:
        """Lines for the user that say what was read, held out and left out, and the classes."""
        counts = np.bincount(self.train.labels, minlength=len(self.class_names))
        classes = [f"{name} ({n:,})" for name, n in zip(self.class_names, counts, strict=True)]
        lines = [
            f"{len(self.train):,} images to train on and {len(self.val):,} held out, "
            f"in {len(classes):,} classes.",
            *(f"  {line}" for line in self._details),
            f"  Classes, with their training images: {messages.some(classes, _MOST_CLASSES_NAMED)}",
        ]
        return [one_line(line) for line in lines]


def load_images(
    data: PathLike | None = None,
    *,
    val_data: PathLike | None = None,
    image_size: int | None = None,
    channels: int | None = None,
    val_fraction: float = 0.1,
    class_names: Sequence[str] | None = None,
    ignore: Sequence[PathLike] = (),
    version: int = versions.CURRENT,
    framing: Framing = MIDDLE,
    label_field: str | None = None,
) -> ImageData:
    """Opens labelled images. Files are checked now, and decoded when a batch needs them.

    Args:
        data: A folder with a folder of images per class, an .npz file, an IDX file or a folder of
            them, or "fashion-mnist". Or Parquet files or tar shards: one, a folder or a glob. None
            is scikit-learn's handwritten digits.
        val_data: Held-out images of the same kinds. By default, the validation or test split
            that comes with `data`, or else `val_fraction` of each class. No copy is trained on.
        image_size: Height and width. By default, the median shorter side, up to 224.
        channels: 1 or 3. By default, 1 if every image is grey.
        val_fraction: How much of `data` to hold out, where there is no other held-out data.
        class_names: The classes in the order of their labels, as for a model already trained.
        ignore: Paths inside the data that are no part of it, such as the run's own folder.
        version: The rules that choose and split the data. A stored run has its own.
        framing: How a picture becomes a square. A model's is `open_source(name).images.framing`.
        label_field: The column of Parquet, or the field of a tar's .json, that holds the label.
    """
    if not 0 <= val_fraction <= 1:
        raise DataError(f"`val_fraction` must be between 0 and 1, not {val_fraction}.")
    if image_size is not None and image_size < 1:
        raise DataError(f"`image_size` must be at least 1, not {image_size}.")
    if channels not in (None, 1, 3):
        raise DataError(f"`channels` must be 1 (grey) or 3 (colour), not {channels}.")
    to_train = val_data is not None or val_fraction < 1  # Otherwise it is only to be scored.
    ignored = files.resolved([*ignore, cache.cache_dir()])
    found = _read(data, val_data, ignored, version, to_train, label_field)
    sets, is_checked = found.splits, to_train and version >= versions.KEEPS_APART
    if is_checked and not found.train and not splits.parse(Path(data or "").name).sounds_held_out:
        raise DataError(f"{sets[0].source} is held-out data, and `data` has no other to train on.")
    size = image_size or min(sets[0].short_side, _LARGEST_DEFAULT_SIZE)
    channels = channels or (1 if sets[0].grey else 3)
    names = tuple(class_names or _class_names(sets))
    sources = [
        _source(s, _numbered(_by_name(s, names, bool(class_names)), names), size, channels, framing)
        for s in sets
    ]

    labels = sources[0].labels
    is_held = _evenly(labels, 0 if sets[1:] else val_fraction)
    kept, held = np.flatnonzero(~is_held), np.flatnonzero(is_held)
    if is_checked:
        kept, held = _without_copies(found, labels, names, val_fraction)
    train, val = sources[0].subset(kept), sources[1] if sets[1:] else sources[0].subset(held)

    mean, std = _statistics(train if len(train) else val)
    split = [source.labels.tolist() for source in (train, val)]
    if not np.array_equal(kept, np.flatnonzero(~is_held)):  # Copies have changed the split.
        split += [kept.tolist(), held.tolist()]
    fingerprint = cache.digest([s.digest for s in sets], split, names, size, channels)
    details = _by_source(sets, len(train), len(val)) + messages.left_out_lines(found.left_out)
    if copies := len(labels) - len(kept) - len(held):
        details.append(f"Left out, as copies of held-out images: {copies:,}.")
    facts = names, size, channels, mean, std, fingerprint, tuple(details)
    return ImageData(train, val, *facts, framing)


def _read(
    data: PathLike | None,
    val_data: PathLike | None,
    ignore: list[Path],
    version: int,
    to_train: bool,
    label_field: str | None,
) -> Found:
    read = functools.partial(labelled.read, label_field=label_field)
    data, val_data = (path and remote.local(path, labelled.labels_of) for path in (data, val_data))
    if val_data is None:
        return read(data, "`data`", ignore, version, to_train)
    val_path = Path(val_data).expanduser().resolve()
    skipped = val_path if version >= versions.SKIPS_VAL_DATA else None
    own = read(data, "`data`", ignore, version, True, skipped)
    given = read(val_data, "`val_data`", ignore, version, False)
    val = given.splits[-1]
    replaced = [split for split in own.splits[1:] if split.digest != val.digest]
    left_out = [item for item in own.left_out if item.path.resolve() != val_path]
    left_out += [
        messages.LeftOut(Path(s.source), "other held-out data was given") for s in replaced
    ]
    unused = [*own.unused, *(split.keys for split in replaced)]
    return Found(own.splits[0], val, unused, list(dict.fromkeys([*left_out, *given.left_out])))


def _without_copies(
    found: Found, labels: np.ndarray, names: Sequence[str], fraction: float
) -> tuple[np.ndarray, np.ndarray]:
    """Which images of the first split to train on, and which to hold out if there is no second."""
    keys, *others = (split.keys for split in found.splits)
    kept, held = holding_out.not_among(keys, [*found.unused, *others]), np.arange(0)
    if not others:
        chosen = holding_out.split_examples(keys[kept], labels[kept], fraction, _evenly)
        kept, held = kept[chosen[0]], kept[chosen[1]]
    if len(lost := np.setdiff1d(labels, labels[kept])):
        raise DataError(
            f"Every training image of the class {names[lost[0]]!r} is also held out. Give it "
            "images of its own."
        )
    return kept, held


def _by_source(sets: list[Labelled], train: int, held_out: int) -> list[str]:
    if len(sets) == 1:
        share = f"{train:,} to train on, and {held_out:,} held out evenly from the classes"
        return [f"{sets[0].source}: {share}"]
    return [f"{sets[0].source}: {train:,} to train on", f"{sets[1].source}: {held_out:,} held out"]


def _class_names(sets: list[Labelled]) -> Sequence[str]:
    train = sets[0]
    if train.class_names:
        return train.class_names
    if len(found := np.unique(train.labels).tolist()) < 2:
        raise DataError(f"`data` has only the class {found[0]!r}. A classifier needs at least two.")
    if train.labels.dtype.kind == "U":
        return found
    largest = max(s.labels.max() for s in sets if s.labels.dtype.kind != "U")
    return [str(number) for number in range(largest + 1)]


def _by_name(split: Labelled, names: tuple[str, ...], of_a_model: bool) -> Labelled:
    """Shards that name their classes are matched by those names, and never by number.

    The exception is a model that spells the same list in another way, such as LABEL_0 and LABEL_1.
    """
    own = split.class_names
    if not (own and callable(split.images)) or set(own) <= set(names):
        return split
    known = set(names)
    pairs = zip(own, names, strict=False)
    if of_a_model and len(own) == len(names) and all(a == b or a not in known for a, b in pairs):
        return split
    return dataclasses.replace(split, labels=np.array(own)[split.labels])


def _numbered(split: Labelled, names: tuple[str, ...]) -> np.ndarray:
    """Each label's place in `names`: by name where names can be matched, or else by number."""
    places = {name: place for place, name in enumerate(names)}
    if split.labels.dtype.kind == "U" and len(places) < len(names):
        for name in set(split.labels.tolist()):
            if names.count(name) > 1:
                raise DataError(
                    f"The model has several classes named {name!r}, so those images have no "
                    "one label. Move them out of the data."
                )
    if split.labels.dtype.kind != "U":
        if split.class_names and set(split.class_names) <= set(names):
            places = {str(label): places[name] for label, name in enumerate(split.class_names)}
        elif not all(map(str.isdecimal, names)):
            places = {str(place): place for place in range(len(names))}
    found, inverse = np.unique(split.labels, return_inverse=True)
    if unknown := [str(label) for label in found if str(label) not in places]:
        raise DataError(
            f"The class {unknown[0]!r} is not among the {len(names)} classes in training "
            f"({', '.join(names[:10])}). `data` and `val_data` must name their classes alike."
        )
    return np.array([places[str(label)] for label in found], np.int32)[inverse]


def _source(
    split: Labelled, labels: np.ndarray, size: int, channels: int, framing: Framing
) -> ImageSource:
    images = split.images

    def each(indices: np.ndarray, functions: Sequence[Callable]) -> np.ndarray:
        stored = images(indices) if callable(images) else [images[i] for i in indices]
        if isinstance(images, np.ndarray) and size < _WORTH_A_THREAD:
            return np.stack(list(map(operator.call, functions, stored)))
        with ThreadPoolExecutor() as pool:  # Pillow releases the GIL.
            return np.stack(list(pool.map(operator.call, functions, stored)))

    def read(indices: np.ndarray) -> np.ndarray:
        return each(indices, [lambda x: pixels.decode(x, size, channels, framing)] * len(indices))

    def view(function: Callable, image: Any) -> np.ndarray:
        return function(pixels.picture(image, channels, distortion.DETAIL * size), size)

    def views(indices: np.ndarray, functions: Sequence[Callable]) -> np.ndarray:
        return each(indices, [functools.partial(view, function) for function in functions])

    if isinstance(images, np.ndarray):
        if images.shape[1:] == (size, size, channels) and framing.crop in (None, 1):
            return ImageSource(labels, images.__getitem__, views)
        if len(images) * size * size * channels <= _RESIZE_AHEAD:
            return ImageSource(labels, read(np.arange(len(images))).__getitem__, views)
    return ImageSource(labels, read, views)


def _evenly(labels: np.ndarray, fraction: float) -> np.ndarray:
    """Marks evenly spaced images of each class. The seed plays no part, so runs compare."""
    held = np.zeros(len(labels), bool)
    quota = np.floor(np.arange(len(labels) + 1) * fraction + 0.5)
    held[np.argsort(labels, kind="stable")] = np.diff(quota) > 0
    return held


def _statistics(source: ImageSource) -> tuple[tuple[float, ...], tuple[float, ...]]:
    _, sample = order.shuffled(np.arange(min(len(source), _STATISTICS_SAMPLE)), len(source), 0)
    planes = np.moveaxis(source.read(sample), -1, 0)
    mean = tuple(round(float(plane.mean()) / 255, 4) for plane in planes)
    return mean, tuple(round(float(plane.std()) / 255, 4) or 1.0 for plane in planes)


def image_batches(
    source: ImageSource,
    *,
    batch_size: int,
    seed: int,
    mean: Sequence[float],
    std: Sequence[float],
    augment: Augment = "none",
    shard: order.Shard = (0, 1),
) -> grain.MapDataset:
    """Endless training batches: `{"images", "labels"}`, normalized float32 NHWC and int32.

    Element k holds this process's rows of global batch k. "shift" moves each image by up to an
    eighth of its size, and "flip" mirrors half of them. "imagenet" crops at random, flips, and
    applies RandAugment and random erasing. Like the order, all depend only on the seed and the
    image's position in the run.
    """
    rows_at = pixel_rows(source, seed, augment, mean, std)
    rows = order.shard_rows(batch_size, shard)
    return order.dataset(lambda k: augmentation.on_host(rows_at(k * batch_size + rows), mean, std))


def pixel_rows(
    source: ImageSource, seed: int, augment: Augment, mean: Sequence[float], std: Sequence[float]
) -> Callable[[np.ndarray], order.Batch]:
    """Gives the images at some positions of a run as uint8, with their moves not yet applied."""
    if augment not in get_args(Augment):
        raise DataError(f"`augment` must be one of {get_args(Augment)}, not {augment!r}.")
    if not len(source):
        raise DataError("No images are left to train on. Lower `val_fraction`.")
    views = source.views if augment == "imagenet" else None
    if augment == "imagenet" and views is None:
        raise DataError("`augment` 'imagenet' needs whole pictures: a source from load_images.")
    distort = functools.partial(distortion.distort, mean=mean, std=std)

    def rows_at(positions: np.ndarray) -> order.Batch:
        _, chosen = order.shuffled(positions, len(source), seed)
        if views:
            draws = order.random_bits(seed, "distort", positions).tolist()
            images = views(chosen, [functools.partial(distort, bits=bits) for bits in draws])
        else:
            images = source.read(chosen)
        moves = augmentation.draw(augment, images.shape[1], seed, positions)
        return {"images": images, "labels": source.labels[chosen], **moves}

    return rows_at


def image_eval_batches(
    source: ImageSource,
    *,
    batch_size: int,
    mean: Sequence[float],
    std: Sequence[float],
    shard: order.Shard = (0, 1),
) -> grain.MapDataset:
    """Every image once, in order. A float32 `"mask"` is 0 on the padding of the last batch."""
    if not len(source):
        raise DataError(
            "Too few images to hold any out, with copies counted once. Raise `val_fraction`, or "
            "give `val_data`."
        )
    rows = order.shard_rows(batch_size, shard)

    def batch(k: int) -> order.Batch:
        positions = k * batch_size + rows
        chosen = positions % len(source)
        mask = (positions < len(source)).astype(np.float32)
        stored = {"images": source.read(chosen), "labels": source.labels[chosen], "mask": mask}
        return augmentation.on_host(stored, mean, std)

    return order.dataset(batch, -(-len(source) // batch_size))
