"""What the flags that both training scripts share do: --init-from, --exclude and their kin."""

import dataclasses
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh

from nnx_fp8 import hardware
from nnx_fp8.conversion import convert
from nnx_fp8.data.tasks import Task
from nnx_fp8.errors import UserError
from nnx_fp8.models.card import Card
from nnx_fp8.models.config import TransformerConfig
from nnx_fp8.models.loading import RunSource, Source, open_source
from nnx_fp8.models.weights import Model
from nnx_fp8.scripts.flags import Flags, RunOptions
from nnx_fp8.sharding import mesh_of
from nnx_fp8.training import restore
from nnx_fp8.training.batches import Dataset, data_shard
from nnx_fp8.training.config import OptimizerConfig, TrainConfig
from nnx_fp8.training.optimizer import restart_schedule, schedule
from nnx_fp8.training.processes import say
from nnx_fp8.training.run import Settings, StoredRun

# These decide the result, so a resumed run must have them as they were.
_FIXED = ("seed", "batch_size", "recipe", "exclude", "init_from", "init_optimizer", "microbatches")
_READ_OTHERWISE = (
    "If the data has not changed, the cause is that version 0.1.0 read it otherwise: it trained on "
    "held-out splits inside --data, for example, and on a table's header. The lines above say what "
    "is read now. Only that version can continue on the data as it read it."
)


def open_init_from(flags: Flags, kind: type[TransformerConfig]) -> Source | None:
    """The model that --init-from names. A run under way stands in for it, which may be gone."""
    name = flags.build(RunOptions).init_from
    _refuse_changes(flags, Settings({"init_from": name}))
    if name is None:
        return None
    stored = _stored_run(flags)
    source = RunSource(str(stored.path)) if stored else open_source(name)
    if not isinstance(source.config, kind):
        found = type(source.config).__name__.removesuffix("Config")
        raise UserError(f"--init-from {name} is a {found}. Use train_{found.lower()}.py.")
    return source


def batches(flags: Flags, task: Task, mesh: Mesh | None) -> tuple[Dataset, Dataset]:
    """This process's rows of the training batches, and of the held-out ones."""
    options, shard = flags.build(RunOptions), data_shard(mesh)
    training = task.batches(options.batch_size, seed=options.seed, shard=shard)
    # Evaluation must fit in the memory that one microbatch needs.
    microbatch_size = options.batch_size // flags.build(TrainConfig).microbatches
    held_out = task.held_out(microbatch_size, shard=shard)
    say("\n".join(task.summary))
    return training, held_out


def fixed_settings(flags: Flags, task: Task, architecture: TransformerConfig) -> Mapping[str, Any]:
    """What may not change on a resume. A change is refused here, before a model is built."""
    values, defaults = {"data": task.fingerprint, **task.settings}, {}
    partly_fixed = [flags.build(RunOptions), flags.build(TrainConfig)]
    wholly_fixed = [architecture, flags.recipe(), flags.build(OptimizerConfig)]
    groups: list[Any] = [*partly_fixed, *filter(None, wholly_fixed)]
    for group in groups:
        for field in dataclasses.fields(group):
            if group in wholly_fixed or field.name in _FIXED:
                values[field.name] = getattr(group, field.name)
                defaults[field.name] = field.default
    defaults |= {field.name: field.default for field in dataclasses.fields(task.options)}
    _refuse_changes(flags, Settings(values, defaults))
    return values


def exclude_layers(model: Model, globs: Sequence[str]) -> None:
    """Takes the layers that --exclude names out of FP8."""
    if globs:
        try:
            convert(model, None, include=globs)
        except UserError as error:
            raise UserError(str(error).replace("include=", "--exclude ", 1)) from error


def prepare(
    flags: Flags, model: Model, optimizer: nnx.Optimizer, source: Source | None, task: Task
) -> None:
    """Says what is about to be trained, and gives a new run the weights of --init-from."""
    size = sum(array.size for array in jax.tree.leaves(nnx.state(model, nnx.Param)))
    mesh = mesh_of(model)
    used = 1 if mesh is None else mesh.size
    where = f"{used} of {jax.device_count()} devices (see --mesh)"
    if used == jax.device_count():
        where = "1 device" if used == 1 else f"{used} devices"
    say(f"{type(model).__name__} of {size:,} parameters, in {model.config.dtype}, on {where}.")
    say(hardware.describe(flags.recipe()))
    if left_out := Card.of(model).other_recipes:
        say(f"Not in FP8: {', '.join(left_out)}.")

    stored = _stored_run(flags)
    if stored:
        _explain_new_schedule(flags, stored)
    elif source:
        _take_weights(flags, model, optimizer, source, task)


def _take_weights(
    flags: Flags, model: Model, optimizer: nnx.Optimizer, source: Source, task: Task
) -> None:
    options = flags.build(RunOptions)
    if options.init_optimizer:
        try:
            restore(source.name, model, optimizer)
        except UserError as error:
            raise UserError(
                f"--init-optimizer needs one of our runs, with the same parameters. {error}"
            ) from error
        restart_schedule(optimizer)
    for note in source.load_into(model, class_names=task.class_names):
        say(note)
    steps, rate = flags.build(TrainConfig).steps, flags.build(OptimizerConfig).learning_rate
    say(
        f"Starting from {source.name}, for {steps} steps of {options.batch_size} at a peak rate "
        f"of {rate:g}."
    )


def _explain_new_schedule(flags: Flags, stored: StoredRun) -> None:
    step, old, new = stored.step, stored.state["steps"], flags.build(TrainConfig).steps
    if old != new and step < new:
        before, after = (schedule(flags.build(OptimizerConfig), n) for n in (old, new))
        rate, was = f"{after(step):.3g}", f"{before(step):.3g}"
        change = f"stays {rate}" if rate == was else f"is {rate} in place of {was}"
        say(
            f"--steps was {old} and is now {new}, so the schedule ends there. The learning "
            f"rate of step {step + 1} {change}, and the last will be {after(new - 1):.3g}."
        )


def _refuse_changes(flags: Flags, settings: Settings) -> None:
    stored = _stored_run(flags)
    if stored:
        config = stored.path / "config.yaml"
        hint = (
            f" (--config {shlex.quote(str(config))} has the run's own)" if config.exists() else ""
        )
        advice = (
            f"Change them back{hint}, or choose a new --out. To carry the weights over to a model "
            f"of the same shape, add --init-from {shlex.quote(str(stored.path))}, and "
            "--init-optimizer for the optimizer's state."
        )
        data = stored.state["settings"].get("data")
        if stored.is_from_first_release and settings.values.get("data", data) != data:
            advice += f"\n{_READ_OTHERWISE}"
        stored.refuse_changes(settings, advice)


def _stored_run(flags: Flags) -> StoredRun | None:
    return StoredRun.find(flags.build(TrainConfig).out)
