"""`nnx-fp8 train-vit`: trains a vision transformer in FP8 on labelled images, or resumes that run.

`make_job` builds the data, the model, the optimizer and the loss from the flags, and is the place
to change any of them. `common/command_line.py` reads the flags, and `common/job.py` trains.
"""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nnx_fp8.data.options import ImageOptions
from nnx_fp8.errors import UserError
from nnx_fp8.models.config import VIT_PRESETS, ViTConfig
from nnx_fp8.scripts.common.command_line import run_training
from nnx_fp8.scripts.common.flags import Flags, RunOptions
from nnx_fp8.scripts.common.help_pages import Help
from nnx_fp8.scripts.common.presets import VIT_FINE_TUNING, VIT_SCHEDULES
from nnx_fp8.training.config import OptimizerConfig, TrainConfig

if TYPE_CHECKING:
    from nnx_fp8.data.task import Task
    from nnx_fp8.models.io.sources import Source
    from nnx_fp8.scripts.common.job import Job


def make_job(flags: Flags) -> "Job":
    """Opens the images, and builds the ViT, its optimizer and its loss as the flags describe."""
    # Imported here so that --help does not wait for JAX.
    from flax import nnx

    from nnx_fp8.models import ViT
    from nnx_fp8.scripts.common import launch, steering
    from nnx_fp8.scripts.common.job import Job, create
    from nnx_fp8.scripts.common.synthetic import SyntheticImages
    from nnx_fp8.training.optimizer import make_chain

    flags = steering.keep_recipe(launch.fit_warmup(flags))
    options, mesh = flags.build(RunOptions), launch.find_mesh(flags)
    source = launch.open_init_from(flags, ViTConfig)
    architecture = launch.architecture(flags, ViTConfig, source)
    images = flags.build(ImageOptions)
    if options.dry_run:
        task: Task = SyntheticImages(images, architecture)
    else:
        task, architecture = open_images(flags, architecture, source)
    flags = steering.fit_average(launch.fit_epochs(flags, task))
    if (images.mixup or images.cutmix) and flags.microbatch_size < 2:
        raise UserError("--mixup and --cutmix need at least two images in each microbatch.")
    launch.check(flags, task, architecture, mesh, source)

    def build() -> Any:
        model = ViT(architecture, flags.recipe(), rngs=nnx.Rngs(options.seed))
        return launch.adapt(model, flags, source, task.class_names)  # --exclude and LoRA

    model = create(flags, build, mesh=mesh)
    steps = flags.build(TrainConfig).steps
    chain = make_chain(flags.build(OptimizerConfig), steps, architecture.layers)
    optimizer = create(flags, lambda m: nnx.Optimizer(m, chain, wrt=nnx.Param), model, mesh=mesh)

    def loss(model: ViT, batch: Any) -> Any:
        """Returns the cross-entropy to the labels, perhaps blended or smoothed, and metrics."""
        return model.loss_and_metrics(batch)

    return Job(flags, task, model, optimizer, loss, mesh, source, ["classes", "channels"])


def open_images(
    flags: Flags, architecture: ViTConfig, source: "Source | None"
) -> tuple["Task", ViTConfig]:
    """Returns the images' Task, and the architecture with their classes and channels."""
    from nnx_fp8.data.images.task import ImageTask
    from nnx_fp8.scripts.common import places

    learned = source.images if source else None
    task = places.open_data(
        flags,
        ImageTask,
        flags.build(ImageOptions),
        source,
        image_size=architecture.image_size,
        channels=architecture.channels if source or "channels" in flags.given else None,
        normalization=(learned.mean, learned.std) if learned else None,
        framing=learned.framing if learned else None,
    )
    classes = len(task.class_names)
    if flags.given.get("classes", classes) != classes:
        raise UserError(
            f"The data has {classes} classes, not {architecture.classes}. Drop --classes."
        )
    return task, dataclasses.replace(architecture, classes=classes, channels=task.channels)


HELP = Help(
    examples="""
    # Train a tiny model on the built-in digits, into runs/vit
    nnx-fp8 train-vit --steps 200
    # Start from that model, and train only its head
    nnx-fp8 train-vit --init-from runs/vit --trainable head --out runs/probe
    """,
    common=(
        *("data", "out", "preset", "init_from", "recipe", "steps", "epochs", "batch_size"),
        *("learning_rate", "image_size", "augment", "trainable", "dry_run"),
    ),
)


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command with the flags in `argv`, by default those of `sys.argv`."""
    run_training(
        make_job,
        argv,
        "Trains a ViT in FP8 on labelled images. The same command again resumes the run.",
        HELP,
        data=ImageOptions,
        models=VIT_PRESETS,
        schedules=VIT_SCHEDULES,
        fine_tuning=VIT_FINE_TUNING,
        out="runs/vit",
    )


if __name__ == "__main__":
    main()
