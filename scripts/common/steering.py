"""Decides which flags a resume may change: freely, only with --amend, or never.

`launch.py` and `job.py` call it, and `nnx_fp8.training.settings` does the comparing. It also fits a
preset's regularization and moving average to the run at hand.
"""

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
# A resume may change these without --amend.
_FREE = {"attention", "remat", "eval_batches"}
_OPTIMIZER = {field.name for field in dataclasses.fields(OptimizerConfig)}
# --amend may always change these. `settings` adds the next two sets where the run allows it.
_AMENDABLE = {"microbatches", "balance_weight", *_OPTIMIZER} - {"optimizer"}
_OF_THE_RECIPE = {"recipe", "exclude", "plain_blocks", *RECIPE_FIELDS}
_OF_THE_DATA = {"batch_size", "data", "mix"}


def stored_run(flags: Flags) -> StoredRun | None:
    """Returns the run in --out that these flags resume, or None for a new run or a dry run."""
    return None if flags.build(RunOptions).dry_run else StoredRun.find(flags.build(TrainConfig).out)


def keep_recipe(flags: Flags) -> Flags:
    """Returns the flags with a resumed ViT run's own regularization as their defaults.

    This is DeiT's training recipe, not an FP8 one. The preset's values may be newer than the run,
    which would then be refused as changed.
    """
    stored = stored_run(flags)
    if stored is None or "ema_decay" not in flags.defaults:
        return flags
    had = stored.latest_settings()
    return Flags(flags.given, flags.defaults | {name: had.get(name, 0.0) for name in DEIT_RECIPE})


def fit_average(flags: Flags) -> Flags:
    """Returns the flags with a preset's --ema-decay lowered to suit a short new run.

    The average then spans at most a tenth of the steps.
    """
    if stored_run(flags) or not flags.defaults.get("ema_decay"):
        return flags
    decay = min(flags.defaults["ema_decay"], _fitted(flags.build(TrainConfig).steps))
    return Flags(flags.given, flags.defaults | {"ema_decay": decay})


def warn_of_a_slow_average(flags: Flags) -> None:
    """Warns if --ema-decay leaves over 5% of the first step's weights in the last average."""
    decay, steps = flags.build(RunOptions).ema_decay, flags.build(TrainConfig).steps
    if decay > _fitted(steps) and (share := decay ** (steps - 1)) > 0.05:
        warn(
            f"With --ema-decay {decay:g}, the first step's weights will still be {share:.0%} of "
            f"the average that is scored. For {steps:,} steps, try {_fitted(steps):g}."
        )


def _fitted(steps: int) -> float:
    """Returns the decay of a moving average that spans a tenth of `steps`, and at least 0.5."""
    return round(max(1 - 10 / steps, 0.5), 6)


def settings(flags: Flags, task: Task, architecture: TransformerConfig) -> Settings:
    """Returns the settings that a run stores and a resume compares, with which may change."""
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

    # Compressed kernels are stored in the format of their recipe, which therefore cannot change.
    amendable = _AMENDABLE | (set() if options.compress_base else _OF_THE_RECIPE)
    now, earlier, scores_differ = task.reading, task.earlier, False
    if now and earlier:
        if now.members[1:]:
            defaults["mix"] = earlier.shares
        # The data can be amended only if the run keeps its position in every set that it had.
        if len(now.continued(earlier)) == len(earlier.members):
            amendable |= _OF_THE_DATA
        scores_differ = [x.scored for x in now.members] != [x.scored for x in earlier.members]
    if now and now.members[1:]:
        values["mix"] = now.shares

    # --microbatches is free to change unless the result depends on it. It does with dropout, which
    # is drawn for each microbatch, and with the balancing loss, which is taken over each.
    balanced = architecture.experts and architecture.balance_weight
    # It does with mixup and CutMix too, which blend images within a microbatch.
    blended = values.get("mixup") or values.get("cutmix")
    by_part = architecture.drops or balanced or blended
    free = _FREE | (set() if by_part else {"microbatches"})
    return Settings(values, defaults, values.keys() - amendable, free, scores_differ)


def refuse_changes(flags: Flags, settings: Settings) -> None:
    """Raises `UserError` if `settings` differ from the stored run's in a forbidden way."""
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
    """Prints how a resume with other --steps, or another schedule, changes the learning rate."""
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
