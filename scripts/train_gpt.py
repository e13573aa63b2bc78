"""Trains a GPT in FP8 on text. The same command again resumes the run."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

from nnx_fp8.errors import UserError
from nnx_fp8.models.config import GPT_PRESETS, GPTConfig
from nnx_fp8.scripts.arguments import short_errors
from nnx_fp8.scripts.flags import Flags, read_flags
from nnx_fp8.scripts.presets import GPT_FINE_TUNING, GPT_SCHEDULES


@dataclasses.dataclass(frozen=True)
class TextOptions:
    """The text, which also decides --vocab-size."""

    data: str | None = None
    """A text or JSON Lines file, gzipped or not, a folder of them, nanoGPT's train.bin, or
    `tinyshakespeare`. None: Python's language reference."""
    val_data: str | None = None
    """Held-out text. None: the end of --data."""
    val_fraction: float = 0.1
    """How much of --data to hold out without --val-data."""
    tokenizer: str = "char"
    """`char`, `byte`, or a Hugging Face name or folder. --init-from brings its own."""
    encoding: str | None = None
    """That of files with no byte order mark. None: UTF-8."""
    text_field: str = "text"
    """The field of JSON Lines that holds the text."""
    eval_batches: int | None = None
    """Evaluate on only the first so many batches. None: on all held-out text."""
    sample_tokens: int = 300
    """Length of the sample that ends the run. 0: none."""


def train_gpt(flags: Flags) -> None:
    # Imported here so that --help does not wait for JAX.
    import jax

    from nnx_fp8 import data, models
    from nnx_fp8.scripts.job import Job, cached_compiles
    from nnx_fp8.training.processes import say

    job = Job(flags)
    options, config = flags.build(TextOptions), job.model_config(GPTConfig)
    if job.source and "context" not in flags.given:  # A pretrained one may be far too long.
        config = dataclasses.replace(config, context=min(config.context, 1024))
    inherited = job.source and job.source.tokenizer
    text = data.load_text(
        options.data,
        val_data=options.val_data,
        val_fraction=options.val_fraction,
        tokenizer=options.tokenizer
        if "tokenizer" in flags.given
        else inherited or options.tokenizer,
        encoding=options.encoding,
        text_field=options.text_field,
    )
    if inherited and text.tokenizer.fingerprint != inherited.fingerprint:
        raise UserError("--tokenizer is not the one that --init-from learned. Drop --tokenizer.")
    config = _fit_vocabulary(
        config, text.tokenizer, fixed=job.source or "vocab_size" in flags.given
    )

    batch_size = job.options.batch_size
    dataset = data.text_batches(
        text.train,
        context=config.context,
        batch_size=batch_size,
        seed=job.options.seed,
        shard=job.shard,
    )
    eval_batches = data.text_eval_batches(
        text.val,
        context=config.context,
        batch_size=job.eval_batch_size,
        max_batches=options.eval_batches,
        shard=job.shard,
    )
    say(
        f"{len(text.train):,} tokens to train on and {len(text.val):,} held out, "
        f"from a vocabulary of {text.tokenizer.vocab_size:,}."
    )

    with cached_compiles():
        model = job.fit(
            models.GPT,
            config,
            dataset,
            eval_batches,
            data_options=options,
            data_settings={
                "data": f"{len(text.train)} + {len(text.val)} tokens, {text.fingerprint[:16]}",
                "tokenizer": f"{text.tokenizer.vocab_size} ids, {text.tokenizer.fingerprint[:16]}",
                "eval_batches": options.eval_batches,
            },
            derived=["vocab_size", "tokenizer"] if inherited else ["vocab_size"],
            throughput=("tokens", batch_size * config.context),
            tokenizer=text.tokenizer,
        )
        if model is not None and options.sample_tokens > 0 and jax.process_count() == 1:
            pieces = models.stream_text(
                model,
                text.tokenizer,
                "",
                options.sample_tokens,
                temperature=0.8,
                seed=job.options.seed,
            )
            _print_sample("".join(pieces))


def _fit_vocabulary(config: GPTConfig, tokenizer: Any, *, fixed: object) -> GPTConfig:
    if not fixed:
        return dataclasses.replace(config, vocab_size=tokenizer.vocab_size)
    if config.vocab_size < tokenizer.vocab_size:
        raise UserError(
            f"The tokenizer has {tokenizer.vocab_size} ids, but the model's vocab_size is "
            f"{config.vocab_size}. Drop --vocab-size, or use the model's own tokenizer."
        )
    return config


def _print_sample(text: str) -> None:
    # An untrained model draws control characters, and not every terminal has every letter.
    shown = "".join(c if c.isprintable() or c in "\n\t" else "?" for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    print("\nA sample:\n" + shown.encode(encoding, "replace").decode(encoding))


def main(argv: Sequence[str] | None = None) -> None:
    with short_errors():
        flags = read_flags(
            sys.argv[1:] if argv is None else argv,
            __doc__,
            data=TextOptions,
            models=GPT_PRESETS,
            schedules=GPT_SCHEDULES,
            fine_tuning=GPT_FINE_TUNING,
            out="runs/gpt",
        )
        train_gpt(flags)


if __name__ == "__main__":
    main()
