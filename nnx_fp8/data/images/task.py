"""The `Task` of labelled images, which `train-vit` and `eval-model` open.

It splits the work of a batch in two. The host decodes and crops, and sends uint8 pixels with the
random draws. The compiled step then shifts, flips, normalizes and blends them, in `on_device`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import grain

from nnx_fp8.data import order, versions
from nnx_fp8.data.images import augmentation, blending, workers
from nnx_fp8.data.images.loading import image_eval_batches, load_images, pixel_rows
from nnx_fp8.data.images.pixels import BICUBIC, MIDDLE, Framing
from nnx_fp8.data.options import ImageOptions
from nnx_fp8.data.order import Shard
from nnx_fp8.data.reading import Member
from nnx_fp8.data.task import Task

# Random crops enlarge what they show, so DeiT and timm also enlarge the pictures that they score.
_AFTER_RANDOM_CROPS = Framing(0.875, BICUBIC)


class ImageTask(Task):
    """The task of classifying images, with the augmentation that `options` ask for.

    `normalization` is the mean and the standard deviation that trained weights expect, and by
    default those of the data. `framing` is how trained weights expect a picture to be cropped.
    Further keywords go to `load_images`.
    """

    options: ImageOptions
    class_names: Sequence[str]
    unit = "images"

    def __init__(
        self,
        options: ImageOptions,
        *,
        normalization: tuple[Sequence[float], Sequence[float]] | None = None,
        framing: Framing | None = None,
        version: int = versions.CURRENT,
        **more: Any,
    ) -> None:
        more |= {"val_data": options.val_data, "val_fraction": options.val_fraction}
        framing = framing or (_AFTER_RANDOM_CROPS if options.augment == "imagenet" else MIDDLE)
        more |= {"framing": framing, "label_field": options.label_field}
        self._images = images = load_images(options.data, version=version, **more)
        self._mean, self._std = normalization or (images.mean, images.std)
        self.options, self.class_names, self.channels = options, images.class_names, images.channels
        self.summary = [*images.summary(), *versions.notes(version)]
        self.epoch_size = len(images.train)
        counts = f"{len(images.train):,} images to train on and {len(images.val):,} held out"
        self.fingerprint = f"{counts}, {images.fingerprint[:16]}"
        self.members = [Member("images", None, images.fingerprint, images.fingerprint)]
        recipe = "augment", "mixup", "cutmix", "label_smoothing"
        self.settings = {name: getattr(options, name) for name in recipe}
        described = {"class_names": self.class_names, "mean": self._mean, "std": self._std}
        self.metadata = {
            "images": described | ({} if framing == MIDDLE else framing._asdict()),
            "data": self._origin(version, *["label_field"] * bool(options.label_field)),
        }

    def batches(self, batch_size: int, *, seed: int, shard: Shard = (0, 1)) -> grain.IterDataset:
        """Returns `pixel_batches`, prefetched on threads or in worker processes."""
        # Files are decoded as they are needed, so a few batches are kept under way.
        batches = self.pixel_batches(batch_size, seed=seed, shard=shard)
        return workers.ahead(batches, self.options.workers)

    def pixel_batches(
        self, batch_size: int, *, seed: int, shard: Shard = (0, 1)
    ) -> grain.MapDataset:
        """Returns endless training batches of uint8 images, with the draws `on_device` applies."""
        options, size = self.options, self._images.image_size
        reading, rows = self._reading(batch_size, seed), len(order.shard_rows(batch_size, shard))
        (member,) = reading.members
        rows_at = pixel_rows(
            self._images.train, member.seed, options.augment, self._mean, self._std
        )
        batches = reading.batches(lambda *_: rows_at, batch_size, shard)

        def blended(k: int) -> order.Batch:
            # The draw is keyed by the batch's first row and not by its step, so that a run which
            # starts from another does not repeat that run's draws.
            first = member.read + (k - reading.step) * batch_size
            batch: Any = batches[k]
            return batch | blending.draw(options, size, member.seed, first, rows)

        return order.dataset(blended)

    def on_device(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        """Shifts, flips, normalizes and blends a uint8 training batch, inside the step."""
        batch = augmentation.on_device(batch, self._mean, self._std)
        return blending.on_device(batch, len(self.class_names), self.options.label_smoothing)

    def held_out(self, batch_size: int, *, shard: Shard = (0, 1)) -> grain.MapDataset:
        return image_eval_batches(
            self._images.val, batch_size=batch_size, mean=self._mean, std=self._std, shard=shard
        )
