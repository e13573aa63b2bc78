"""`nnx-fp8 train-gpt`: trains a GPT in FP8 on text or chats, or resumes that run.

`make_job` builds the data, the model, the optimizer and the loss from the flags, and is the place
to change any of them. `common/command_line.py` reads the flags, and `common/job.py` trains.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnx_fp8.data.options import TextOptions
from nnx_fp8.errors import UserError
from nnx_fp8.models.config import GPT_PRESETS, GPTConfig
from nnx_fp8.scripts.common.command_line import run_training
from nnx_fp8.scripts.common.flags import Flags, RunOptions
from nnx_fp8.scripts.common.help_pages import Help
from nnx_fp8.scripts.common.presets import GPT_FINE_TUNING, GPT_SCHEDULES
from nnx_fp8.training.config import OptimizerConfig, TrainConfig

if TYPE_CHECKING:
    from nnx_fp8.data.task import Task
    from nnx_fp8.models.io.sources import Source
    from nnx_fp8.scripts.common.job import Job


def make_job(flags: Flags) -> "Job":
    """Opens the text, and builds the GPT, its optimizer and its loss as the flags describe them."""
    # Imported here so that --help does not wait for JAX.
    from flax import nnx

    from nnx_fp8.data.chat.task import ChatTask
    from nnx_fp8.models import GPT
    from nnx_fp8.scripts.common import launch
    from nnx_fp8.scripts.common.job import Job, create
    from nnx_fp8.training.optimizer import make_chain

    flags = launch.fit_warmup(flags)
    options, mesh = flags.build(RunOptions), launch.find_mesh(flags)
    source = launch.open_init_from(flags, GPTConfig)
    architecture = launch.architecture(flags, GPTConfig, source)
    architecture = with_added_tokens(flags, architecture, source)
    find_text = imagine_text if options.dry_run else open_text
    task, architecture = find_text(flags, architecture, source)
    flags = launch.fit_epochs(flags, task)
    launch.check(flags, task, architecture, mesh, source)
    whole = tables_to_train(flags, task, source)

    def build() -> Any:
        model = GPT(architecture, flags.recipe(), rngs=nnx.Rngs(options.seed))
        return launch.adapt(model, flags, source, whole=whole)  # --exclude and LoRA

    model = create(flags, build, mesh=mesh)
    steps = flags.build(TrainConfig).steps
    chain = make_chain(flags.build(OptimizerConfig), steps, architecture.layers)
    optimizer = create(flags, lambda m: nnx.Optimizer(m, chain, wrt=nnx.Param), model, mesh=mesh)

    def loss(model: GPT, batch: Any) -> Any:
        """Returns the training loss, the next token's cross-entropy, and metrics to log."""
        return model.loss_and_metrics(batch)

    derived = ["vocab_size", "tokenizer", "max_context"] if source else ["vocab_size"]
    # A fitted context stays out of config.yaml: read back as a flag, it would cut longer chats.
    derived += ["context"] * isinstance(task, ChatTask)
    return Job(flags, task, model, optimizer, loss, mesh, source, derived)


def with_added_tokens(flags: Flags, architecture: GPTConfig, source: "Source | None") -> GPTConfig:
    """Returns the --init-from architecture with its vocabulary grown to hold --add-tokens.

    It also allows `source` to load into the larger tables. Without both flags, nothing changes.
    """
    from nnx_fp8.scripts.common import tuning

    options = flags.build(TextOptions)
    if not (source and options.add_tokens):
        return architecture
    ids = tuning.extended(source.tokenizer, options).vocab_size
    source.may_grow = True
    return dataclasses.replace(architecture, vocab_size=max(ids, architecture.vocab_size))


def tables_to_train(flags: Flags, task: "Task", source: "Source | None") -> list[str]:
    """Returns which of "tokens" and "head" must train in a new run that freezes other weights.

    A table must train if the source never learned a token that the run needs.
    """
    from nnx_fp8.data.chat.task import ChatTask
    from nnx_fp8.scripts.common import launch, tuning
    from nnx_fp8.scripts.common.synthetic import holds_chats

    run, options = flags.build(RunOptions), flags.build(TextOptions)
    is_chat = holds_chats(options) if run.dry_run else isinstance(task, ChatTask)
    freezes = run.lora_rank or run.trainable
    if not (source and freezes and (is_chat or options.add_tokens)) or launch.is_resumed(flags):
        return []
    try:
        tokenizer = source.tokenizer
    except UserError:  # A dry run needs only the model's config.json.
        return []
    tokenizer = tuning.extended(tokenizer, options)
    return tuning.tables_to_train(source, tokenizer, task if is_chat else None)


def train_and_sample(job: "Job") -> None:
    """Trains the job, and prints a sample of generated text if this launch finished the run."""
    import jax

    from nnx_fp8.data.text.task import LanguageTask
    from nnx_fp8.models import GPT
    from nnx_fp8.models.generation import stream_from_ids
    from nnx_fp8.processes import say

    result, task, model = job.train(), job.task, job.model
    assert isinstance(task, LanguageTask) and isinstance(model, GPT)
    finished_now = result.history and result.step == job.config.steps
    length, seed = task.options.sample_tokens, job.flags.build(RunOptions).seed
    if finished_now and length > 0 and jax.process_count() == 1:
        prompt, tokenizer = task.sample_prompt(), task.tokenizer
        text = stream_from_ids(model, tokenizer, prompt, length, temperature=0.8, seed=seed)
        say("\nA sample:\n" + tokenizer.decode(prompt) + "".join(text))


def open_text(
    flags: Flags, architecture: GPTConfig, source: "Source | None"
) -> tuple["Task", GPTConfig]:
    """Opens the text or chats. Returns their Task, and the architecture fitted to them.

    The vocabulary comes from the tokenizer, and the context may grow to hold the longest chat.
    """
    from nnx_fp8.data.chat.task import LONGEST_FITTED, open_language_task
    from nnx_fp8.scripts.common import places, tuning

    options = flags.build(TextOptions)
    learned = tuning.extended(source.tokenizer, options) if source else None
    is_named = not source or "tokenizer" in flags.given
    # A trained model has its longest context. A new one can be built with any.
    longest = architecture.longest if source or architecture.max_context else LONGEST_FITTED
    task = places.open_data(
        flags,
        open_language_task,
        options,
        source,
        context=architecture.context,
        longest=None if "context" in flags.given else min(longest, LONGEST_FITTED),
        tokenizer=tuning.extended(options.tokenizer, options) if is_named else learned,
    )
    if task.context != architecture.context:
        max_context = longest if source and longest > task.context else None
        max_context = flags.given.get("max_context") or max_context
        architecture = dataclasses.replace(
            architecture, context=task.context, max_context=max_context
        )
    if learned and task.tokenizer.fingerprint != learned.fingerprint:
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


def imagine_text(
    flags: Flags, architecture: GPTConfig, source: "Source | None"
) -> tuple["Task", GPTConfig]:
    """Returns a Task of random tokens and the fitted architecture: `open_text` for a dry run.

    Of the data, it reads only a prepared folder's tokenizer, and whether the first row is a chat.
    """
    from nnx_fp8.data import load_tokenizer
    from nnx_fp8.data.text import prepared
    from nnx_fp8.scripts.common import tuning
    from nnx_fp8.scripts.common.synthetic import SyntheticText, holds_chats

    options, summary = flags.build(TextOptions), []
    if not source and "vocab_size" not in flags.given:
        if prepared.is_prepared(folder := Path(options.corpora()[0][0] or "").expanduser()):
            ids = prepared.tokenizer_of(folder).vocab_size
        elif flags.given.get("tokenizer", "char") == "char":
            ids = architecture.vocab_size
            summary = [f"The vocabulary of {ids:,} is the preset's. A run takes --tokenizer's."]
        else:
            ids = load_tokenizer(tuning.extended(options.tokenizer, options)).vocab_size
        architecture = dataclasses.replace(architecture, vocab_size=ids)
    is_chat = holds_chats(options)
    if is_chat and "context" not in flags.given:
        summary.append(
            f"This is for a context of {architecture.context:,}. A run takes what its longest chat "
            "needs, if that is more: give that as --context."
        )
    task = SyntheticText(options, architecture, packed=options.mask_documents or is_chat)
    task.summary = summary
    return task, architecture


HELP = Help(
    examples=r"""
    # Train a tiny model on the built-in text, into runs/gpt
    nnx-fp8 train-gpt --steps 200
    # Download a chat model, and fine-tune it with LoRA
    nnx-fp8 train-gpt --init-from HuggingFaceTB/SmolLM2-135M-Instruct \
        --data examples/pirate.jsonl --lora-rank 8 --context 128 --batch-size 2 \
        --steps 40 --out runs/pirate
    """,
    common=(
        *("data", "tokenizer", "out", "preset", "init_from", "recipe", "steps", "epochs"),
        *("batch_size", "learning_rate", "context", "lora_rank", "mesh", "dry_run"),
    ),
)


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command with the flags in `argv`, by default those of `sys.argv`."""
    run_training(
        make_job,
        argv,
        "Trains a GPT in FP8 on text or chats. The same command again resumes the run.",
        HELP,
        data=TextOptions,
        models=GPT_PRESETS,
        schedules=GPT_SCHEDULES,
        fine_tuning=GPT_FINE_TUNING,
        out="runs/gpt",
        run=train_and_sample,
    )


if __name__ == "__main__":
    main()
