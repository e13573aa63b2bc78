"""The Task of labelled images."""

from collections.abc import Mapping, Sequence
from typing import Any

import grain
import numpy as np

from nnx_fp8.data import order, versions
from nnx_fp8.data.images import augmentation
from nnx_fp8.data.images.loading import image_eval_batches, load_images, pixel_batches
from nnx_fp8.data.options import ImageOptions
from nnx_fp8.data.order import Shard
from nnx_fp8.data.reading import Member, Rows
from nnx_fp8.data.task import Task


class ImageTask(Task):
    """Classifying images.

    `normalization` is the mean and the standard deviation that trained weights expect. By default
    they are those of the data. The other keywords are those of `load_images`.
    """

    options: ImageOptions
    class_names: Sequence[str]
    unit = "images"

    def __init__(
        self,
        options: ImageOptions,
        *,
        normalization: tuple[Sequence[float], Sequence[float]] | None = None,
        version: int = versions.CURRENT,
        **more: Any,
    ) -> None:
        more |= {"val_data": options.val_data, "val_fraction": options.val_fraction}
        self._images = images = load_images(options.data, version=version, **more)
        self._mean, self._std = normalization or (images.mean, images.std)
        self.options, self.class_names, self.channels = options, images.class_names, images.channels
        self.summary = [*images.summary(), *versions.notes(version)]
        self.epoch_size = len(images.train)
        counts = f"{len(images.train):,} images to train on and {len(images.val):,} held out"
        self.fingerprint = f"{counts}, {images.fingerprint[:16]}"
        self.members = [Member("images", None, images.fingerprint, images.fingerprint)]
        self.settings = {"augment": options.augment}
        self.metadata = {
            "images": {"class_names": self.class_names, "mean": self._mean, "std": self._std},
            "data": self._origin(version),
        }

    def batches(self, batch_size: int, *, seed: int, shard: Shard = (0, 1)) -> grain.IterDataset:
        source, augment = self._images.train, self.options.augment
        pixel_batches(source, batch_size, seed, augment, shard)  # For its errors.

        def rows_of(_: int, seed: int) -> Rows:
            def rows(numbers: np.ndarray) -> order.Batch:
                _, chosen = order.shuffled(numbers, len(source), seed)
                images = source.read(chosen)
                moves = augmentation.draw(augment, images.shape[1], seed, numbers)
                return {"images": images, "labels": source.labels[chosen], **moves}

            return rows

        batches = self._reading(batch_size, seed).batches(rows_of, batch_size, shard)
        # Files are decoded as they are needed, so a few batches are kept under way.
        return batches.to_iter_dataset(grain.ReadOptions(num_threads=2, prefetch_buffer_size=4))

    def on_device(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        return augmentation.on_device(batch, self._mean, self._std)

    def held_out(self, batch_size: int, *, shard: Shard = (0, 1)) -> grain.MapDataset:
        return image_eval_batches(
            self._images.val, batch_size=batch_size, mean=self._mean, std=self._std, shard=shard
        )
