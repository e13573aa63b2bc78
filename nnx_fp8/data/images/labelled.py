"""Chooses the reader for a set of labelled images, and reads those that come as arrays.

`load_images` calls `read`. Class folders go to `class_folders.py`, and Parquet and tar files to
`shards.py`. IDX files, .npz files, Fashion-MNIST and scikit-learn's digits are read here.
"""

import collections
import hashlib
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from nnx_fp8.data import cache, files, splits, versions
from nnx_fp8.data.images import arrays, class_folders, pixels, shards
from nnx_fp8.data.images.split import Found, Labelled
from nnx_fp8.data.messages import DataError, LeftOut
from nnx_fp8.errors import require

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
FASHION_MNIST_URL = (
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
)
# The SHA-256 of each .gz there. Debian packs the same content anew, so its files have others.
FASHION_MNIST_FILES = {
    "train-images-idx3": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
    "train-labels-idx1": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
    "t10k-images-idx3": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
    "t10k-labels-idx1": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
}
_FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)

_NPZ_KEYS = (("images", "labels"), ("x", "y"), ("data", "labels"), ("arr_0", "arr_1"))
_IDX_IMAGES = re.compile(r"images([-._])idx\d-ubyte(\.gz)?$")


def read(
    data: files.PathLike | None,
    keyword: str,
    ignore: Sequence[Path],
    version: int,
    to_train: bool,
    held_out: Path | None = None,
    label_field: str | None = None,
) -> Found:
    """Reads the splits of the images at `data`, whichever form they have.

    `keyword` names the argument in errors. `held_out` is separate held-out data, which is skipped
    if it lies inside `data`. `to_train` is False if the images are only evaluated.
    """
    if data and shards.are_at(path := Path(data).expanduser(), ignore):
        path = path if files.is_pattern(path) else files.existing(data, keyword)
        if not (path.is_dir() and any(_IDX_IMAGES.search(x.name) for x in files.children(path))):
            return shards.read(path, ignore, held_out, to_train, label_field)
    if data is None:
        digits = require("sklearn.datasets", "vision").load_digits()
        return Found(_from_arrays(digits.images / 16, digits.target, "scikit-learn's digits"))
    if data == "fashion-mnist" and not Path(data).exists():
        return Found(*_fashion_mnist())
    path = files.existing(data, keyword)
    if path.is_dir():
        return _idx_folder(path) or class_folders.read(path, ignore, held_out, version, to_train)
    if path.suffix.lower() == ".npz":
        return _npz(path, version)
    if _IDX_IMAGES.search(path.name):
        return Found(_idx_pair(path))
    raise DataError(
        f"{keyword}: {path} is not a folder of class folders, a .parquet, .tar or .npz file, "
        "or an IDX file named like train-images-idx3-ubyte."
    )


def _fashion_mnist() -> tuple[Labelled, Labelled]:
    """Returns Fashion-MNIST's training and test sets, from Debian's package or else a download."""
    paths = [DEBIAN_FASHION_MNIST / f"{name}-ubyte.gz" for name in FASHION_MNIST_FILES]
    if not all(path.is_file() for path in paths):
        paths = [
            cache.download(f"{FASHION_MNIST_URL}/{name}-ubyte.gz", checksum)
            for name, checksum in FASHION_MNIST_FILES.items()
        ]
    train, test = (
        _from_arrays(arrays.read_idx(images), arrays.read_idx(labels), images, _FASHION_CLASSES)
        for images, labels in (paths[:2], paths[2:])
    )
    return train, test


def _idx_folder(folder: Path) -> Found | None:
    """Reads a folder's training and held-out IDX files, or returns None if it has no such files."""
    found = {  # A file may lie there both packed and unpacked.
        path.name.removesuffix(".gz"): path
        for path in files.children(folder)
        if _IDX_IMAGES.search(path.name) and files.is_file(path)
    }
    held_out = [p for name, p in found.items() if splits.parse(name).sounds_held_out]
    train = [path for path in found.values() if path not in held_out]
    if len(train) > 1 or len(held_out) > 1:
        raise DataError(
            f"{folder} holds several sets: {', '.join(found)}. "
            "Name one file with `data`, and one with `val_data`."
        )
    own, other = (_idx_pair(paths[0]) if paths else None for paths in (train, held_out))
    return Found(own, other) if found else None


def labels_of(images: str) -> list[str]:
    """Returns the names that the label file of an IDX image file may have. For other names, []."""
    name = _IDX_IMAGES.sub(r"labels\1idx1-ubyte", images)
    return [] if name == images else [name, f"{name}.gz"]


def _idx_pair(images: Path) -> Labelled:
    """Reads an IDX file of images, with the file of labels beside it."""
    names = labels_of(images.name)
    for labels in map(images.with_name, names):
        if files.is_file(labels):
            return _from_arrays(arrays.read_idx(images), arrays.read_idx(labels), images)
    raise DataError(f"{images} has no labels: {names[0]} should lie beside it.")


def _npz(path: Path, version: int) -> Found:
    """Reads the splits of an .npz, by the names of its arrays, such as x_train and y_train."""
    named, by_words = arrays.read_npz(path), version >= versions.READS_SPLIT_WORDS
    stored = named.pop("class_names", np.array([]))
    stored = _decoded(stored, path) if version >= versions.KNOWS_FORMATS else stored
    names = tuple(map(str, stored.flat)) or None
    repeated = [name for name, count in collections.Counter(names or ()).items() if count > 1]
    if repeated and version >= versions.MISSES_NOTHING:
        raise DataError(
            f"{path}: class_names has {repeated[0]!r} more than once. Give each class a name of "
            "its own, or give both one label if they are one class."
        )

    def taken(words: Sequence[str]) -> Iterator[Labelled]:
        """Takes each pair of arrays that is named after one of `words` out of `named`."""
        for word in words:
            for form in (f"{word}_{{}}", f"{{}}_{word}") if word else ("{}",):
                for keys in _NPZ_KEYS:
                    images, labels = (form.format(key) for key in keys)
                    if images in named and labels in named:
                        source = f"{path} ({images})"
                        yield _from_arrays(named.pop(images), named.pop(labels), source, names)

    words = {r: [w for w in splits.WORDS if splits.WORDS[w] == r] for r in splits.WORDS.values()}
    train = next(taken([*words["train"], ""]), None)
    others = taken(words["validation"] + words["test"] if by_words else versions.HELD_OUT)
    held_out = next(others, None)
    if not (train or held_out):
        raise DataError(
            f"{path} holds {list(named)}. It needs 'images' and 'labels', or x_train and y_train."
        )
    left_out = [LeftOut(path, f"only its arrays {', '.join(named)}")] if named else []
    return Found(train, held_out, [split.keys for split in others] if by_words else [], left_out)


def _decoded(names: np.ndarray, source: object) -> np.ndarray:
    """Decodes an array of byte strings as UTF-8. Other arrays are returned as they are."""
    try:
        return np.char.decode(names, "utf-8") if names.dtype.kind == "S" else names
    except UnicodeError:
        message = f"{source}: the names of its classes are not UTF-8. Save them as strings."
        raise DataError(message) from None


def _from_arrays(
    images: np.ndarray, labels: np.ndarray, name: object, class_names: tuple[str, ...] | None = None
) -> Labelled:
    """Builds a split from arrays, with uint8 channels-last images and one label for each."""
    with arrays.in_memory(name):
        images = np.ascontiguousarray(pixels.to_uint8(_channels_last(images, name), name))
    if labels.shape[:1] != images.shape[:1]:
        raise DataError(f"{name} has {len(images):,} images, but labels of shape {labels.shape}.")
    digest = cache.digest(images.shape, hashlib.sha256(images.data).hexdigest())
    side, grey = min(images.shape[1:3]), images.shape[3] == 1
    labels = _one_label_each(labels, name)
    keys = np.array([pixels.key_of([image]) for image in images], np.uint64)
    return Labelled(str(name), images, labels, side, grey, digest, keys, class_names)


def _channels_last(images: np.ndarray, name: object) -> np.ndarray:
    """Returns images as `(count, height, width, channels)`.

    They may come as flattened squares, without a channel axis, or with their channels first.
    """
    shape = images.shape
    if images.size:
        if len(shape) == 2 and (side := math.isqrt(shape[1])) ** 2 == shape[1]:
            return images.reshape(-1, side, side, 1)
        if len(shape) == 3:
            return images[..., None]
        if len(shape) == 4 and shape[3] in (1, 3, 4):
            return images
        if len(shape) == 4 and shape[1] in (1, 3, 4):
            return images.transpose(0, 2, 3, 1)
    raise DataError(
        f"{name} has images of shape {shape}, not [count, height, width] with 1, 3 or 4 channels."
    )


def _one_label_each(labels: np.ndarray, name: object) -> np.ndarray:
    """Returns labels as `(count,)` names or int32 numbers. One-hot rows become numbers."""
    labels, kind = labels.reshape(len(labels), -1), labels.dtype.kind
    if labels.shape[1] == 1:
        if kind in "SU":
            return _decoded(labels[:, 0], name)
        if kind in "biuf" and (labels == labels.astype(float).clip(0, 999_999).round()).all():
            return labels[:, 0].astype(np.int32)
    elif kind in "biuf" and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        return labels.argmax(1).astype(np.int32)
    raise DataError(
        f"{name}: each image needs one label: a name, a one-hot row, or a whole number from 0 to "
        f"999,999. Found {labels.dtype} values such as {np.unique(labels)[:5].tolist()}."
    )
