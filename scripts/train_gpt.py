"""Trains a GPT in FP8 on text. The same command again resumes the run."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nnx_fp8.data.tasks import LanguageTask, TextOptions, open_language_task
from nnx_fp8.errors import UserError
from nnx_fp8.models.config import GPT_PRESETS, GPTConfig
from nnx_fp8.scripts.command_line import run_training
from nnx_fp8.scripts.flags import Flags, RunOptions
from nnx_fp8.scripts.presets import GPT_FINE_TUNING, GPT_SCHEDULES
from nnx_fp8.training.config import OptimizerConfig, TrainConfig

if TYPE_CHECKING:
    from nnx_fp8.models.loading import Source


def train_gpt(flags: Flags) -> None:
    # Imported here so that --help does not wait for JAX.
    import jax
    from flax import nnx

    from nnx_fp8.models import GPT
    from nnx_fp8.models.generation import stream_from_ids
    from nnx_fp8.scaling.records import allow_one_pass
    from nnx_fp8.scripts import devices, launch
    from nnx_fp8.sharding import create
    from nnx_fp8.training import evaluation, processes, train
    from nnx_fp8.training.optimizer import make_chain

    options, config, recipe = flags.build(RunOptions), flags.build(TrainConfig), flags.recipe()
    mesh = devices.find_mesh(flags)
    source = launch.open_init_from(flags, GPTConfig)
    task, architecture = open_text(flags, source)
    batches, held_out = launch.batches(flags, task, mesh)
    settings = launch.fixed_settings(flags, task, architecture)

    def build() -> Any:
        model = GPT(architecture, recipe, rngs=nnx.Rngs(options.seed))
        return launch.adapt(model, flags, source, task.class_names)  # --exclude and LoRA

    model = create(build, mesh=mesh)
    chain = make_chain(flags.build(OptimizerConfig), config.steps)
    optimizer = create(lambda model: nnx.Optimizer(model, chain, wrt=nnx.Param), model, mesh=mesh)
    launch.prepare(flags, model, optimizer, source, task)

    derived = ["vocab_size", "tokenizer", "max_context"] if source else ["vocab_size"]
    result = train(
        model,
        optimizer,
        # The next token's cross-entropy.
        allow_one_pass(lambda model, batch: model.loss(task.on_device(batch))),
        batches,
        config,
        evaluate=lambda model: evaluation.means(evaluation.total_scores(model, held_out)),
        microbatch_weight=task.microbatch_weight,
        throughput=(task.unit, options.batch_size * task.units_per_example),
        step_flops=launch.step_flops(flags, architecture),
        settings=settings,
        metadata=task.metadata,
        files={"config.yaml": flags.to_yaml(task.options, architecture, derived)},
    )

    finished_now = result.history and result.step == config.steps
    length = task.options.sample_tokens
    if finished_now and length > 0 and jax.process_count() == 1:
        prompt, tokenizer = task.sample_prompt(), task.tokenizer
        text = stream_from_ids(model, tokenizer, prompt, length, temperature=0.8, seed=options.seed)
        processes.say("\nA sample:\n" + tokenizer.decode(prompt) + "".join(text))


def open_text(flags: Flags, source: "Source | None") -> tuple[LanguageTask, GPTConfig]:
    """The text, and the model of --preset or --init-from with a vocabulary that fits it."""
    architecture = flags.architecture(GPTConfig, source.config if source else None)
    task = open_language_task(
        flags.build(TextOptions),
        context=architecture.context,
        tokenizer=source.tokenizer if source and "tokenizer" not in flags.given else None,
        ignore=flags.outputs,
    )
    if source and task.tokenizer.fingerprint != source.tokenizer.fingerprint:
        raise UserError("--tokenizer is not the one that --init-from learned. Drop --tokenizer.")
    ids = task.tokenizer.vocab_size
    if not source and "vocab_size" not in flags.given:
        architecture = dataclasses.replace(architecture, vocab_size=ids)
    # Some tokenizers have an id or two that their own model has no row for.
    if architecture.vocab_size < ids and (
        not source or task.largest_id() >= architecture.vocab_size
    ):
        remedy = "The data uses one beyond that: remove it." if source else "Drop --vocab-size."
        raise UserError(
            f"The tokenizer has {ids} ids, but the model's vocab_size is "
            f"{architecture.vocab_size}. {remedy}"
        )
    return task, architecture


def main(argv: Sequence[str] | None = None) -> None:
    run_training(
        train_gpt,
        argv,
        __doc__,
        data=TextOptions,
        models=GPT_PRESETS,
        schedules=GPT_SCHEDULES,
        fine_tuning=GPT_FINE_TUNING,
        out="runs/gpt",
    )


if __name__ == "__main__":
    main()
