"""`load_images`, and batches of its result: labelled images of one size.

`labelled.py` finds the splits. This module numbers the classes, holds out a part and wraps each
split in an `ImageSource`, which decodes on demand. `ImageTask` calls it for the scripts.
"""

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
    """Labelled images of one size that are read by index, as `image_batches` takes them.

    `load_images` makes one for each split. Build your own to batch images that you read yourself.

    Examples:
        >>> from nnx_fp8 import data
        >>> pixels = np.zeros((4, 8, 8, 3), np.uint8)
        >>> source = data.ImageSource(np.array([0, 1, 0, 1], np.int32), pixels.__getitem__)
        >>> len(source), source.read(np.array([0, 3])).shape
        (4, (2, 8, 8, 3))
        >>> source.subset(np.array([1, 3])).labels.tolist()
        [1, 1]
    """

    labels: np.ndarray
    """The class number of each image, as int32 `(images,)`."""
    read: Callable[[np.ndarray], np.ndarray]
    """A function from an array of indices to those images: uint8 `(count, size, size, channels)`.

    It must return a new array, since flipping overwrites it.
    """
    views: Callable[[np.ndarray, Sequence[Callable]], np.ndarray] | None = None
    """A function like `read` that crops from whole pictures. Only `augment="imagenet"` needs it.

    It takes indices and one function for each. It calls each with the uncropped Pillow image and
    `size`, and stacks the results.
    """

    def __len__(self) -> int:
        return len(self.labels)

    def subset(self, indices: np.ndarray) -> "ImageSource":
        """Selects some of the images, without reading any.

        Args:
            indices: The images to keep, as integers `(count,)`.

        Returns:
            A source whose image `i` is image `indices[i]` of this one.
        """
        read, views = self.read, self.views
        return ImageSource(
            self.labels[indices],
            lambda chosen: read(indices[chosen]),
            views and (lambda chosen, functions: views(indices[chosen], functions)),
        )


@dataclasses.dataclass(frozen=True, eq=False)
class ImageData:
    """Labelled images, split into a training and a held-out part. `load_images` returns it.

    Examples:
        >>> from nnx_fp8 import data
        >>> pixels = np.arange(20 * 4 * 4 * 3).reshape(20, 4, 4, 3) % 251
        >>> np.savez("pets.npz", images=pixels, labels=["cat", "dog"] * 10)
        >>> images = data.load_images("pets.npz")
        >>> images.class_names, images.image_size, images.channels
        (('cat', 'dog'), 4, 3)
        >>> images.val.labels.tolist()
        [0, 1]
    """

    train: ImageSource
    """The images to train on. Pass them to `image_batches`."""
    val: ImageSource
    """The held-out images. Pass them to `image_eval_batches`."""
    class_names: tuple[str, ...]
    """The name of each class, in the order of the labels."""
    image_size: int
    """The height and the width of every image, in pixels."""
    channels: int
    """1 for grey, or 3 for RGB."""
    mean: tuple[float, ...]
    """The mean of each channel, where white is 1, over up to 512 training images."""
    std: tuple[float, ...]
    """The standard deviation of each channel, over the same images as `mean`."""
    fingerprint: str
    """A digest of the images, labels, split and size. Moving the files does not change it."""
    _details: tuple[str, ...] = ()
    framing: Framing = MIDDLE
    """How each picture is cropped and resized into a square."""

    def summary(self) -> list[str]:
        """Describes how many images are trained on, held out and left out, and lists the classes.

        Returns:
            Lines to print. The first has the totals, and the last up to 40 classes.
        """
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
    """Opens labelled images, and splits them into a training part and a held-out part.

    The first call decodes every file once, so that a broken one is named before training. After
    that, files are decoded when a batch needs them. IDX and `.npz` arrays are held in memory. Image
    files, resizing and the default set need the `vision` extra, and Parquet the `data` extra.

    The held-out part is `val_data`, or else the validation or test split that comes with `data`, or
    else `val_fraction` of each class. No image with the same pixels as a held-out one is trained
    on. The split involves no random seed.

    Args:
        data: A folder with a folder of images for each class, which may lie under `train/` and
            `val/`; Hugging Face's Parquet files or WebDataset's tar shards, as a file, a folder or
            a glob; an IDX file or a folder of them; an `.npz` file with `images` and `labels`, or
            `x_train` and `y_train`; or `"fashion-mnist"`. Files may lie in a bucket. None is
            scikit-learn's 1,797 handwritten digits, which need no network.
        val_data: Held-out images, of the same kinds as `data`. Classes are matched by name.
        image_size: The height and the width to resize to, in pixels. None is the median shorter
            side of the training images, up to 224.
        channels: 1 for grey, or 3 for RGB. None is 1 if every training image is grey.
        val_fraction: The share of each class to hold out, from 0 to 1, where there is no other
            held-out data.
        class_names: The classes in the order of their labels, such as those of a trained model.
            None takes them from the data.
        ignore: Paths inside the data to pass over, such as the run's own folder.
        version: The version of the rules that choose and split the data. Leave it, unless you are
            rebuilding the data of a run that stored an earlier one.
        framing: How a picture becomes a square. By default it is scaled by its shorter side and
            cropped to the middle. A stored model's is `open_source(name).images.framing`.
        label_field: The column of Parquet, or the field of a tar shard's `.json` files, that holds
            the label. None looks for `label`, the only column of classes, or `.cls` files.

    Returns:
        Both parts, with the class names and the training images' mean and standard deviation.

    Raises:
        UserError: If a picture is broken or has over 80 million pixels, if a folder could be either
            a class or a split, or if the held-out data has a class that training lacks.

    Examples:
        >>> from nnx_fp8 import data
        >>> pixels = np.random.default_rng(0).integers(256, size=(20, 8, 8), dtype=np.uint8)
        >>> np.savez("noise.npz", images=pixels, labels=np.arange(20) % 2)
        >>> images = data.load_images("noise.npz")
        >>> images.summary()[0]
        '18 images to train on and 2 held out, in 2 classes.'
        >>> images.train.read(np.arange(4)).shape
        (4, 8, 8, 1)
    """
    if not 0 <= val_fraction <= 1:
        raise DataError(f"`val_fraction` must be between 0 and 1, not {val_fraction}.")
    if image_size is not None and image_size < 1:
        raise DataError(f"`image_size` must be at least 1, not {image_size}.")
    if channels not in (None, 1, 3):
        raise DataError(f"`channels` must be 1 (grey) or 3 (colour), not {channels}.")
    to_train = val_data is not None or val_fraction < 1  # Otherwise the data is only evaluated.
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
    """Reads the splits of `data`. If `val_data` is given, it replaces the held-out one."""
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
    """Returns the indices in the first split to train on and to hold out, with no copy in both.

    None are held out if `found` has a held-out split of its own.
    """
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
    """Returns the summary's lines on how many images each source gives to each part."""
    if len(sets) == 1:
        share = f"{train:,} to train on, and {held_out:,} held out evenly from the classes"
        return [f"{sets[0].source}: {share}"]
    return [f"{sets[0].source}: {train:,} to train on", f"{sets[1].source}: {held_out:,} held out"]


def _class_names(sets: list[Labelled]) -> Sequence[str]:
    """Returns the training split's class names: those it lists, its labels, or else numbers."""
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
    """Replaces a shard's label numbers by its own class names, unless `names` has all of those.

    That stops `_numbered` from matching different classes by number. The exception is where `names`
    are a model's, and only spell the same list in another way, such as LABEL_0 and LABEL_1.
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
    """Returns each image's index in `names`, matched by name if possible and else by number."""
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
    """Wraps a split in an `ImageSource` that gives its images at this size.

    Files are decoded on threads at each read. Arrays are resized once, if the result is small.
    """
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
    """Returns a mask of the images to hold out: an evenly spaced `fraction` of each class.

    No seed is involved, so that runs with different seeds are scored on the same images.
    """
    held = np.zeros(len(labels), bool)
    quota = np.floor(np.arange(len(labels) + 1) * fraction + 0.5)
    held[np.argsort(labels, kind="stable")] = np.diff(quota) > 0
    return held


def _statistics(source: ImageSource) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Returns each channel's mean and standard deviation, with white as 1, from a sample."""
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
    """Makes an endless, shuffled dataset of training batches of normalized images.

    An epoch takes every image once. Batch `k`, with its augmentation, is computed from the seed and
    `k` alone: a run can resume at any step, and the global batch is the same for any number of
    processes.

    Args:
        source: The images, such as `load_images(...).train`.
        batch_size: The number of images in the global batch, over all processes.
        seed: Decides the order and the augmentation.
        mean: What to subtract from each channel, where white is 1, such as `ImageData.mean`.
        std: What to divide each channel by after that, such as `ImageData.std`.
        augment: `"shift"` moves an image by up to an eighth of its size each way, repeating its
            edge. `"flip"` mirrors half of the images, and `"shift-flip"` does both. `"imagenet"` is
            DeiT's random resized crop, flip, RandAugment and random erasing.
        shard: This process's index and the number of processes, which must divide `batch_size`.
            Each process gets its own consecutive rows of every global batch.

    Returns:
        A dataset whose element `k` is a dict of NumPy arrays: float32 `"images"`,
        `(rows, size, size, channels)`, and int32 `"labels"`, `(rows,)`. `rows` is this process's
        share of `batch_size`.

    Raises:
        UserError: If the source is empty, or has no `views` and `augment` is `"imagenet"`.

    Examples:
        >>> from nnx_fp8 import data
        >>> white = np.full((4, 8, 8, 1), 255, np.uint8)
        >>> source = data.ImageSource(np.arange(4, dtype=np.int32), white.__getitem__)
        >>> batch = data.image_batches(source, batch_size=4, seed=0, mean=[0.5], std=[0.25])[0]
        >>> batch["images"].shape, float(batch["images"].max())
        ((4, 8, 8, 1), 2.0)
        >>> sorted(batch["labels"].tolist())
        [0, 1, 2, 3]
    """
    rows_at = pixel_rows(source, seed, augment, mean, std)
    rows = order.shard_rows(batch_size, shard)
    return order.dataset(lambda k: augmentation.on_host(rows_at(k * batch_size + rows), mean, std))


def pixel_rows(
    source: ImageSource, seed: int, augment: Augment, mean: Sequence[float], std: Sequence[float]
) -> Callable[[np.ndarray], order.Batch]:
    """Returns a function from positions in the shuffled order to a batch of uint8 images.

    The batch has "images", "labels" and the shifts and flips of `augmentation.draw`, which are not
    yet applied. The crops and distortions of "imagenet" are applied, with `mean` and `std` for the
    colours that they fill in.
    """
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
    """Makes a finite dataset of evaluation batches, which takes every image once and in order.

    Nothing is augmented. The last batch is padded with repeated images, so weight the loss and the
    accuracy by `"mask"`.

    Args:
        source: The images, such as `load_images(...).val`.
        batch_size: The number of images in the global batch, over all processes.
        mean: What to subtract from each channel, where white is 1. Use the same as in training.
        std: What to divide each channel by after that.
        shard: This process's index and the number of processes, which must divide `batch_size`.

    Returns:
        A dataset of dicts of NumPy arrays: float32 `"images"`, `(rows, size, size, channels)`,
        int32 `"labels"`, `(rows,)`, and a float32 `"mask"`, `(rows,)`, that is 0 on padding.

    Raises:
        UserError: If the source is empty.

    Examples:
        >>> from nnx_fp8 import data
        >>> black = np.zeros((3, 8, 8, 1), np.uint8)
        >>> source = data.ImageSource(np.arange(3, dtype=np.int32), black.__getitem__)
        >>> batches = data.image_eval_batches(source, batch_size=2, mean=[0.5], std=[0.25])
        >>> [batches[k]["mask"].tolist() for k in range(len(batches))]
        [[1.0, 1.0], [1.0, 0.0]]
    """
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
