"""Which flags a resume may change: freely, with --amend, or never."""

import dataclasses
import shlex
from pathlib import Path
from typing import Any

from nnx_fp8.data.task import Task
from nnx_fp8.models.config import TransformerConfig
from nnx_fp8.processes import say, warn
from nnx_fp8.scripts.common.flags import RECIPE_FIELDS, Flags, RunOptions
from nnx_fp8.scripts.common.presets import DEIT_RECIPE
from nnx_fp8.training.config import OptimizerConfig, TrainConfig
from nnx_fp8.training.optimizer import schedule
from nnx_fp8.training.settings import Settings, StoredRun

# Of RunOptions and TrainConfig, a resume compares only these. Of the other groups, every flag.
_COMPARED = {
    *("seed", "batch_size", "recipe", "exclude", "init_from", "init_optimizer", "microbatches"),
    *("lora_rank", "lora_alpha", "compress_base", "lora_targets", "trainable"),
    "ema_decay",
}
_FREE = {"attention", "remat", "eval_batches"}
_OPTIMIZER = {field.name for field in dataclasses.fields(OptimizerConfig)}
_AMENDABLE = {"microbatches", "balance_weight", *_OPTIMIZER} - {"optimizer"}
_OF_THE_RECIPE = {"recipe", "exclude", "plain_blocks", *RECIPE_FIELDS}
_OF_THE_DATA = {"batch_size", "data", "mix"}


def stored_run(flags: Flags) -> StoredRun | None:
    """The run that these flags resume, if any."""
    return None if flags.build(RunOptions).dry_run else StoredRun.find(flags.build(TrainConfig).out)


def keep_recipe(flags: Flags) -> Flags:
    """Gives a run under way its own regularization in place of its preset's, which may be newer."""
    stored = stored_run(flags)
    if stored is None or "ema_decay" not in flags.defaults:
        return flags
    had = stored.latest_settings()
    return Flags(flags.given, flags.defaults | {name: had.get(name, 0.0) for name in DEIT_RECIPE})


def fit_average(flags: Flags) -> Flags:
    """Lowers a preset's --ema-decay, so that the average spans at most a tenth of a new run."""
    if stored_run(flags) or not flags.defaults.get("ema_decay"):
        return flags
    decay = min(flags.defaults["ema_decay"], _fitted(flags.build(TrainConfig).steps))
    return Flags(flags.given, flags.defaults | {"ema_decay": decay})


def warn_of_a_slow_average(flags: Flags) -> None:
    decay, steps = flags.build(RunOptions).ema_decay, flags.build(TrainConfig).steps
    if decay > _fitted(steps) and (share := decay ** (steps - 1)) > 0.05:
        warn(
            f"With --ema-decay {decay:g}, the first step's weights will still be {share:.0%} of "
            f"the average that is scored. For {steps:,} steps, try {_fitted(steps):g}."
        )


def _fitted(steps: int) -> float:
    return round(max(1 - 10 / steps, 0.5), 6)


def settings(flags: Flags, task: Task, architecture: TransformerConfig) -> Settings:
    """What a resume compares."""
    values, defaults = {"data": task.fingerprint, **task.settings}, {}
    options = flags.build(RunOptions)
    wholly = [architecture, architecture.variant, flags.recipe(), flags.build(OptimizerConfig)]
    groups: list[Any] = [options, flags.build(TrainConfig), *filter(None, wholly)]
    for group in groups:
        for field in dataclasses.fields(group):
            if group in wholly or field.name in _COMPARED:
                values[field.name] = getattr(group, field.name)
                defaults[field.name] = field.default
    del values["variant"], defaults["variant"]  # Its fields are there one by one.
    defaults |= {field.name: field.default for field in dataclasses.fields(task.options)}

    # Compressed kernels are stored in the format of their recipe.
    amendable = _AMENDABLE | (set() if options.compress_base else _OF_THE_RECIPE)
    now, earlier, scores_differ = task.reading, task.earlier, False
    if now and earlier:
        if now.members[1:]:
            defaults["mix"] = earlier.shares
        # Unless the run still has all its sets as they were, it has no place in them to keep.
        if len(now.continued(earlier)) == len(earlier.members):
            amendable |= _OF_THE_DATA
        scores_differ = [x.scored for x in now.members] != [x.scored for x in earlier.members]
    if now and now.members[1:]:
        values["mix"] = now.shares

    # Dropout is drawn for each microbatch, and the balancing loss is taken over each.
    balanced = architecture.experts and architecture.balance_weight
    # Images are blended with others of their microbatch.
    blended = values.get("mixup") or values.get("cutmix")
    by_part = architecture.drops or balanced or blended
    free = _FREE | (set() if by_part else {"microbatches"})
    return Settings(values, defaults, values.keys() - amendable, free, scores_differ)


def refuse_changes(flags: Flags, settings: Settings) -> None:
    stored = stored_run(flags)
    if stored is None:
        return
    config = stored.path / "config.yaml"
    hint = f" (--config {shlex.quote(str(config))} has the run's own)" if config.exists() else ""
    advice = (
        f"Change them back{hint}, or choose a new --out. To carry the weights over to a model "
        f"of the same shape, add --init-from {shlex.quote(stored.name)}, and "
        "--init-optimizer for the optimizer's state."
    )
    source = flags.build(RunOptions).init_from
    if source and Path(source).expanduser().resolve() == Path(stored.name).expanduser().resolve():
        advice = "--init-from names this run itself. To resume, drop it, or choose a new --out."
    stored.refuse_changes(settings, flags.build(TrainConfig).amend, advice)


def explain_schedule(flags: Flags, stored: StoredRun) -> None:
    """Says what other --steps, or an amended schedule, do to the learning rate."""
    step, old, new = stored.step, stored.state["steps"], flags.build(TrainConfig).steps
    had = {name: value for name, value in stored.state["settings"].items() if name in _OPTIMIZER}
    earlier, optimizer = OptimizerConfig(**had), flags.build(OptimizerConfig)
    if step >= new or (old, earlier) == (new, optimizer):
        return
    before, after = schedule(earlier, old), schedule(optimizer, new)
    rate, was = f"{after(step):.3g}", f"{before(step):.3g}"
    change = f"stays {rate}" if rate == was else f"is {rate} in place of {was}"
    length = f"--steps was {old} and is now {new}, so the schedule ends there. " * (old != new)
    say(
        f"{length}The learning rate of step {step + 1} {change}, and the last will be "
        f"{after(new - 1):.3g}."
    )
