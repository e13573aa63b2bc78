"""Readers of labelled images: IDX files, .npz, the sets known by name, and the choice of one."""

import hashlib
import math
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nnx_fp8.data import cache, class_folders, files, pixels, splits
from nnx_fp8.data.image_split import Labelled
from nnx_fp8.data.messages import DataError, LeftOut
from nnx_fp8.errors import require

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
FASHION_MNIST_URL = (
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
)
FASHION_MNIST_FILES = {
    "train-images-idx3": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
_FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)

_NPZ_KEYS = (("images", "labels"), ("x", "y"), ("data", "labels"), ("arr_0", "arr_1"))
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_IDX_IMAGES = re.compile(r"images([-._])idx\d-ubyte(\.gz)?$")


def read(
    data: files.PathLike | None, keyword: str, ignore: Sequence[Path], held_out: Path | None = None
) -> tuple[list[Labelled], list[LeftOut]]:
    """The training split, then the held-out one if the data comes with one, and what is left."""
    if data is None:
        digits = require("sklearn.datasets", "vision").load_digits()
        return [_from_arrays(digits.images / 16, digits.target, "scikit-learn's digits")], []
    if data == "fashion-mnist" and not Path(data).exists():
        return _fashion_mnist(), []
    path = files.existing(data, keyword)
    if path.is_dir():
        found = _idx_folder(path)
        return (found, []) if found else class_folders.read(path, ignore, held_out)
    if path.suffix.lower() == ".npz":
        return _npz(path)
    if _IDX_IMAGES.search(path.name):
        return [_idx_pair(path)], []
    raise DataError(
        f"{keyword}: {path} is not a folder of class folders, an .npz file, "
        "or an IDX file named like train-images-idx3-ubyte."
    )


def _fashion_mnist() -> list[Labelled]:
    paths = [DEBIAN_FASHION_MNIST / f"{name}-ubyte.gz" for name in FASHION_MNIST_FILES]
    if not all(path.is_file() for path in paths):
        paths = [
            cache.download(f"{FASHION_MNIST_URL}/{name}-ubyte.gz", checksum)
            for name, checksum in FASHION_MNIST_FILES.items()
        ]
    return [
        _from_arrays(_idx(images), _idx(labels), images, _FASHION_CLASSES)
        for images, labels in (paths[:2], paths[2:])
    ]


def _idx_folder(folder: Path) -> list[Labelled]:
    found = {  # A file may lie there both packed and unpacked.
        path.name.removesuffix(".gz"): path
        for path in files.children(folder)
        if path.is_file() and _IDX_IMAGES.search(path.name)
    }
    held_out = [p for name, p in found.items() if {*re.split("[-._]", name)} & {*splits.HELD_OUT}]
    train = [path for path in found.values() if path not in held_out]
    if len(train) > 1 or len(held_out) > 1:
        raise DataError(
            f"{folder} holds several sets: {', '.join(found)}. "
            "Name one file with `data`, and one with `val_data`."
        )
    return [_idx_pair(path) for path in train + held_out]


def _idx_pair(images: Path) -> Labelled:
    name = _IDX_IMAGES.sub(r"labels\1idx1-ubyte", images.name)
    for labels in (images.with_name(name), images.with_name(f"{name}.gz")):
        if labels.is_file():
            return _from_arrays(_idx(images), _idx(labels), images)
    raise DataError(f"{images} has no labels: {name} should lie beside it.")


def _idx(path: Path) -> np.ndarray:
    with files.open_binary(path) as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES:
            raise DataError(f"{path} is not an IDX file.")
        shape = [int.from_bytes(file.read(4), "big") for _ in range(magic[3])]
        body, dtype = file.read(), np.dtype(_IDX_TYPES[magic[2]])
    if len(body) != math.prod(shape) * dtype.itemsize:
        raise DataError(f"{path} is damaged: it promises {shape} values in {len(body):,} bytes.")
    return np.frombuffer(body, dtype).reshape(shape)


def _npz(path: Path) -> tuple[list[Labelled], list[LeftOut]]:
    with files.reading(path), path.open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                arrays = {key.lower(): np.asarray(archive[key]) for key in archive}
        except (ValueError, zipfile.BadZipFile) as error:
            raise DataError(
                f"{path} is not an .npz of plain arrays ({error}). Objects are never unpickled: "
                "save arrays of numbers or strings with numpy.savez."
            ) from None
    names = tuple(map(str, _decoded(arrays.pop("class_names", np.array([]))).flat)) or None

    def split(*words: str) -> Labelled | None:
        """Takes the first pair of arrays that is named after one of `words` out of `arrays`."""
        for word in words:
            for form in (f"{word}_{{}}", f"{{}}_{word}") if word else ("{}",):
                for keys in _NPZ_KEYS:
                    images, labels = (form.format(key) for key in keys)
                    if images in arrays and labels in arrays:
                        source = f"{path} ({images})"
                        return _from_arrays(arrays.pop(images), arrays.pop(labels), source, names)
        return None

    if not (found := [s for s in (split("train", ""), split(*splits.HELD_OUT)) if s]):
        raise DataError(
            f"{path} holds {list(arrays)}. It needs 'images' and 'labels', or x_train and y_train."
        )
    return found, [LeftOut(path, f"only its arrays {', '.join(arrays)}")] if arrays else []


def _decoded(names: np.ndarray) -> np.ndarray:
    return np.char.decode(names, errors="replace") if names.dtype.kind == "S" else names


def _from_arrays(
    images: np.ndarray, labels: np.ndarray, name: object, class_names: tuple[str, ...] | None = None
) -> Labelled:
    images = np.ascontiguousarray(pixels.to_uint8(_channels_last(images, name), name))
    if labels.shape[:1] != images.shape[:1]:
        raise DataError(f"{name} has {len(images):,} images, but labels of shape {labels.shape}.")
    digest = cache.digest(images.shape, hashlib.sha256(images.data).hexdigest())
    side, grey = min(images.shape[1:3]), images.shape[3] == 1
    labels = _one_label_each(labels, name)
    return Labelled(str(name), images, labels, side, grey, digest, class_names)


def _channels_last(images: np.ndarray, name: object) -> np.ndarray:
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
    labels, kind = labels.reshape(len(labels), -1), labels.dtype.kind
    if labels.shape[1] == 1:
        if kind in "SU":
            return _decoded(labels[:, 0])
        if kind in "biuf" and (labels == labels.astype(float).clip(0, 999_999).round()).all():
            return labels[:, 0].astype(np.int32)
    elif kind in "biuf" and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        return labels.argmax(1).astype(np.int32)
    raise DataError(
        f"{name}: each image needs one label: a name, a one-hot row, or a whole number from 0 to "
        f"999,999. Found {labels.dtype} values such as {np.unique(labels)[:5].tolist()}."
    )
