"""Trains a vision transformer in FP8 on labelled images. The same command again resumes the run."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nnx_fp8.data.tasks import ImageOptions, ImageTask
from nnx_fp8.errors import UserError
from nnx_fp8.models.config import VIT_PRESETS, ViTConfig
from nnx_fp8.scripts.command_line import run_training
from nnx_fp8.scripts.flags import Flags, RunOptions
from nnx_fp8.scripts.presets import VIT_FINE_TUNING, VIT_SCHEDULES
from nnx_fp8.training.config import OptimizerConfig, TrainConfig

if TYPE_CHECKING:
    from nnx_fp8.models.loading import Source


def train_vit(flags: Flags) -> None:
    # Imported here so that --help does not wait for JAX.
    from flax import nnx

    from nnx_fp8.models import ViT
    from nnx_fp8.scaling.records import allow_one_pass
    from nnx_fp8.scripts import devices, launch
    from nnx_fp8.sharding import create
    from nnx_fp8.training import evaluation, train
    from nnx_fp8.training.optimizer import make_chain

    options, config, recipe = flags.build(RunOptions), flags.build(TrainConfig), flags.recipe()
    mesh = devices.find_mesh(flags)
    source = launch.open_init_from(flags, ViTConfig)
    task, architecture = open_images(flags, source)
    batches, held_out = launch.batches(flags, task, mesh)
    settings = launch.fixed_settings(flags, task, architecture)

    def build() -> Any:
        model = ViT(architecture, recipe, rngs=nnx.Rngs(options.seed))
        return launch.adapt(model, flags, source, task.class_names)  # --exclude and LoRA

    model = create(build, mesh=mesh)
    chain = make_chain(flags.build(OptimizerConfig), config.steps)
    optimizer = create(lambda model: nnx.Optimizer(model, chain, wrt=nnx.Param), model, mesh=mesh)
    launch.prepare(flags, model, optimizer, source, task)

    train(
        model,
        optimizer,
        # The label's cross-entropy.
        allow_one_pass(lambda model, batch: model.loss(task.on_device(batch))),
        batches,
        config,
        evaluate=lambda model: evaluation.means(evaluation.total_scores(model, held_out)),
        microbatch_weight=task.microbatch_weight,
        throughput=(task.unit, options.batch_size * task.units_per_example),
        step_flops=launch.step_flops(flags, architecture),
        settings=settings,
        metadata=task.metadata,
        files={"config.yaml": flags.to_yaml(task.options, architecture, ["classes", "channels"])},
    )


def open_images(flags: Flags, source: "Source | None") -> tuple[ImageTask, ViTConfig]:
    """The images, and the model of --preset or --init-from with their classes and channels."""
    architecture = flags.architecture(ViTConfig, source.config if source else None)
    learned = source.images if source else None
    task = ImageTask(
        flags.build(ImageOptions),
        image_size=architecture.image_size,
        channels=architecture.channels if source or "channels" in flags.given else None,
        normalization=(learned.mean, learned.std) if learned else None,
        ignore=flags.outputs,
    )
    classes = len(task.class_names)
    if flags.given.get("classes", classes) != classes:
        raise UserError(
            f"The data has {classes} classes, not {architecture.classes}. Drop --classes."
        )
    return task, dataclasses.replace(architecture, classes=classes, channels=task.channels)


def main(argv: Sequence[str] | None = None) -> None:
    run_training(
        train_vit,
        argv,
        __doc__,
        data=ImageOptions,
        models=VIT_PRESETS,
        schedules=VIT_SCHEDULES,
        fine_tuning=VIT_FINE_TUNING,
        out="runs/vit",
    )


if __name__ == "__main__":
    main()
