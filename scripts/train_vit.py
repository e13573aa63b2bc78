"""Trains a vision transformer in FP8 on labelled images. The same command again resumes the run."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Literal

from nnx_fp8.errors import UserError
from nnx_fp8.models.config import VIT_PRESETS, ViTConfig
from nnx_fp8.scripts.arguments import short_errors
from nnx_fp8.scripts.flags import Flags, read_flags
from nnx_fp8.scripts.presets import VIT_FINE_TUNING, VIT_SCHEDULES


@dataclasses.dataclass(frozen=True)
class ImageOptions:
    """The images, which also decide --classes and --channels. They are resized to --image-size."""

    data: str | None = None
    """A folder with a folder of images per class, IDX files, an .npz file, or `fashion-mnist`.
    None: scikit-learn's handwritten digits."""
    val_data: str | None = None
    """Held-out images. None: the test split of --data, or else a part of each class."""
    val_fraction: float = 0.1
    """How much of each class to hold out where there is no other held-out data."""
    augment: Literal["none", "shift", "flip", "shift-flip"] = "none"
    """Move each training image by up to an eighth of its size, mirror half of them, or both."""


def train_vit(flags: Flags) -> None:
    # Imported here so that --help does not wait for JAX.
    import grain

    from nnx_fp8 import data, models
    from nnx_fp8.scripts.job import Job, cached_compiles
    from nnx_fp8.training.processes import say

    job = Job(flags)
    options, config = flags.build(ImageOptions), job.model_config(ViTConfig)
    images = data.load_images(
        options.data,
        val_data=options.val_data,
        val_fraction=options.val_fraction,
        image_size=config.image_size,
        channels=config.channels if job.source or "channels" in flags.given else None,
    )
    classes = len(images.class_names)
    if flags.given.get("classes", classes) != classes:
        raise UserError(f"The data has {classes} classes, not {config.classes}. Drop --classes.")
    config = dataclasses.replace(config, classes=classes, channels=images.channels)
    if job.source and (learned := job.source.images):  # Trained weights expect their own scaling.
        images = dataclasses.replace(images, mean=tuple(learned.mean), std=tuple(learned.std))

    dataset = data.image_batches(
        images.train,
        batch_size=job.options.batch_size,
        seed=job.options.seed,
        mean=images.mean,
        std=images.std,
        augment=options.augment,
        shard=job.shard,
    )
    eval_batches = data.image_eval_batches(
        images.val,
        batch_size=job.eval_batch_size,
        mean=images.mean,
        std=images.std,
        shard=job.shard,
    )
    counts = f"{len(images.train):,} images to train on and {len(images.val):,} held out"
    say(f"{counts}, in {classes} classes.")

    with cached_compiles():
        job.fit(
            models.ViT,
            config,
            # Files are decoded as they are needed, so a few batches are kept under way.
            dataset.to_iter_dataset(grain.ReadOptions(num_threads=2, prefetch_buffer_size=4)),
            eval_batches,
            data_options=options,
            data_settings={
                "data": f"{counts}, {images.fingerprint[:16]}",
                "augment": options.augment,
            },
            derived=["classes", "channels"],
            throughput=("images", job.options.batch_size),
            images=images,
        )


def main(argv: Sequence[str] | None = None) -> None:
    with short_errors():
        flags = read_flags(
            sys.argv[1:] if argv is None else argv,
            __doc__,
            data=ImageOptions,
            models=VIT_PRESETS,
            schedules=VIT_SCHEDULES,
            fine_tuning=VIT_FINE_TUNING,
            out="runs/vit",
        )
        train_vit(flags)


if __name__ == "__main__":
    main()
