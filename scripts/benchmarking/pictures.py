"""Times the reading of training images, from each kind of storage.

This is the benchmark's `pictures` suite. It runs `ImageTask` on made-up JPEGs.
"""

import contextlib
import io
import os
import tarfile
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

import numpy as np

from nnx_fp8.data.images.task import ImageTask
from nnx_fp8.data.options import ImageOptions
from nnx_fp8.errors import require
from nnx_fp8.scripts.benchmarking.measuring import Row
from nnx_fp8.scripts.common.presets import DEIT_RECIPE

_SHAPE = 375, 500  # ImageNet's most common height and width.
_GROUP = 100  # Rows in a Parquet row group, as `datasets` writes images.


def reading(count: int = 400, size: int = 224, batch_size: int = 128) -> Iterator[Row]:
    """Yields rows of pictures read per CPU second, as `train-vit` reads them, for each storage.

    All use DeiT's augmentation, but for a last row without any. The flip, the normalization and the
    blending are left to the device, as in training.
    """
    recipe = {name: x for name, x in DEIT_RECIPE.items() if hasattr(ImageOptions, name)}
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, NNX_FP8_CACHE=str(Path(folder, "cache"))),
    ):
        photos = list(_photos(count))
        stored = _store(Path(folder), photos)
        cases = [(name, path, recipe) for name, path in stored.items()]
        for name, path, own in [*cases, ("folders", stored["folders"], {})]:
            task = ImageTask(ImageOptions(str(path), val_fraction=0, **own), image_size=size)
            # Compressed Parquet is read one picture to a batch, since in a data set of real size no
            # two pictures of a batch share a row group.
            rows = 1 if "Snappy" in name else batch_size
            batches, steps = task.pixel_batches(rows, seed=0), -(-count // rows)
            start = time.process_time()  # It counts all threads.
            for step in range(steps):
                batches[step]
            seconds = time.process_time() - start
            yield {
                "workload": f"JPEGs of {np.mean([*map(len, photos)]) / 1e3:.0f} kB, in {name}",
                "contender": "the whole recipe" if own else "no augmentation",
                "pictures_per_core_second": steps * rows / seconds,
            }


def _photos(count: int) -> Iterator[bytes]:
    """Yields JPEG files of smooth colours under noise, each about as large as one of ImageNet's."""
    pillow, random = require("PIL.Image", "vision"), np.random.default_rng(0)
    noise = random.normal(0, 16, (*_SHAPE, 1)).astype(np.int16)
    for _ in range(count):
        colours = pillow.fromarray(random.integers(256, size=(12, 16, 3), dtype=np.uint8))
        pixels = np.asarray(colours.resize(_SHAPE[::-1])) + noise
        file = io.BytesIO()
        pillow.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=92)
        yield file.getvalue()


def _store(root: Path, photos: Sequence[bytes]) -> dict[str, Path]:
    """Writes the photos under `root` as folders, a tar shard and Parquet. Returns paths by name."""
    labels = [number % 2 for number in range(len(photos))]
    stored = {"folders": root / "folders", "a tar shard": root / "shard.tar"}
    with tarfile.open(stored["a tar shard"], "w") as archive:
        for number, (photo, label) in enumerate(zip(photos, labels, strict=True)):
            (folder := stored["folders"] / str(label)).mkdir(parents=True, exist_ok=True)
            (folder / f"{number}.jpg").write_bytes(photo)
            for suffix, content in (("jpg", photo), ("cls", b"%d" % label)):
                member = tarfile.TarInfo(f"{number}.{suffix}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    with contextlib.suppress(ImportError):  # Those rows need the `data` extra.
        import pyarrow.parquet

        table = pyarrow.table({"image": [{"bytes": photo} for photo in photos], "label": labels})
        for name, compression in (("Parquet", "none"), ("Parquet with Snappy", "snappy")):
            stored[name] = root / f"{compression}.parquet"
            pyarrow.parquet.write_table(table, stored[name], _GROUP, compression=compression)
    return stored
