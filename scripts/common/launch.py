"""The steps that both training scripts take between their flags and the first training step.

A script's `make_job` calls these in turn to find the mesh, fit the schedule, open --init-from, and
apply --exclude and LoRA. `Job.train` then calls `prepare`, which loads the first weights.
"""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import jax
from flax import nnx
from jax.sharding import Mesh

from nnx_fp8.conversion import convert
from nnx_fp8.data.task import Task
from nnx_fp8.diagnostics.compiled import offline
from nnx_fp8.diagnostics.compiled.gpus import GPUS_IN_A_MACHINE
from nnx_fp8.errors import UserError
from nnx_fp8.layers.weights import Compressed, Frozen
from nnx_fp8.models import targets
from nnx_fp8.models.card import Card
from nnx_fp8.models.config import TransformerConfig, ViTConfig
from nnx_fp8.models.io.loading import RunSource, open_source
from nnx_fp8.models.io.sources import Source, storage_casts
from nnx_fp8.models.transformer import plain_blocks
from nnx_fp8.models.weights import BLOCKS, Model, clear_weights
from nnx_fp8.numerics import hardware
from nnx_fp8.processes import say
from nnx_fp8.scripts.common import devices, places, steering
from nnx_fp8.scripts.common.arguments import LARGEST_INTEGER
from nnx_fp8.scripts.common.flags import Flags, RunOptions
from nnx_fp8.sharding import make_mesh, mesh_of, parse_mesh, using
from nnx_fp8.training import restore
from nnx_fp8.training.batches import Dataset, data_shard
from nnx_fp8.training.config import OptimizerConfig, TrainConfig
from nnx_fp8.training.optimizer import restart_schedule
from nnx_fp8.training.settings import Settings

Config = TypeVar("Config", bound=TransformerConfig)

# A dry run reads no data, so it gives a bare backbone a head for ImageNet.
_DRY_RUN_CLASSES = 1000


def find_mesh(flags: Flags) -> Mesh | None:
    """Returns the mesh of --mesh, or None for a single device that is here.

    With --target, the mesh is of stand-ins for absent GPUs, and a size of -1 fills whole machines.
    """
    options, spec = flags.build(RunOptions), flags.build(TrainConfig).mesh
    if not options.dry_run:
        return devices.find_mesh(flags)
    absent = None
    if options.target:
        spec = spec or "data=1"
        named = math.prod(map(int, re.findall(r"=\s*(\d+)", spec)))
        count = math.lcm(named, GPUS_IN_A_MACHINE) if "-1" in spec else named
        parse_mesh(spec, count)  # Refuses a bad --mesh before any device is made.
        absent = offline.gpu_devices(options.target, count)
    mesh = make_mesh(spec, absent)
    devices.check_batch_size(flags, mesh)
    return mesh


def fit_epochs(flags: Flags, task: Task) -> Flags:
    """Returns the flags with the --steps that --epochs asks for, and a warm-up that fits them."""
    options, steps = flags.build(RunOptions), flags.build(TrainConfig).steps
    if not options.epochs:
        return flags
    if task.epoch_size is not None:
        # The steps so far may have had another batch size.
        step, rows = (task.reading.step, task.reading.rows) if task.reading else (0, 0)
        left = options.epochs * task.epoch_size - rows
        steps = max(step + math.ceil(round(left / options.batch_size, 9)), 1)
        if steps > LARGEST_INTEGER:
            raise UserError(f"--epochs gives {steps:,} steps, and the most is {LARGEST_INTEGER:,}.")
        say(f"An epoch has {task.epoch_size:,} rows, so --epochs gives {steps:,} steps.")
    return fit_warmup(Flags(flags.given | {"steps": steps}, flags.defaults))


def fit_warmup(flags: Flags) -> Flags:
    """Returns the flags with a warm-up that ends before the run does.

    A run under way keeps its own warm-up. A preset's that is too long becomes a tenth of the steps,
    and one that the user gave is refused.
    """
    if flags.given.get("epochs") and "steps" not in flags.given:
        return flags  # `fit_epochs` comes back here once the data has given the steps.
    steps, stored = flags.build(TrainConfig).steps, steering.stored_run(flags)
    own = stored.latest_settings().get("warmup_steps") if stored else None
    if own is not None:
        flags = Flags(flags.given, flags.defaults | {"warmup_steps": own})
    warmup = flags.build(OptimizerConfig).warmup_steps
    is_kept = stored and own in (None, warmup) and not stored.step < steps < stored.state["steps"]
    if warmup < max(steps, 2) or is_kept:
        return flags
    if stored or "warmup_steps" in flags.given:
        raise UserError(
            f"A warm-up of {warmup} steps would not end before the run does, at step {steps}. "
            "Lower --warmup-steps, or raise --steps. To run only the start of a longer schedule, "
            "use --stop-at."
        )
    return Flags(flags.given, flags.defaults | {"warmup_steps": max(steps // 10, 1)})


def architecture(flags: Flags, kind: type[Config], source: Source | None) -> Config:
    """Returns the model's config: the flags, over the `source` of --init-from or the preset.

    Without --dtype, a run that is resumed or started from keeps its own dtype, and on an
    accelerator any other model gets bfloat16.
    """
    config = flags.architecture(kind, source.config if source else None)
    if isinstance(config, ViTConfig) and not config.classes and flags.build(RunOptions).dry_run:
        config = dataclasses.replace(config, classes=_DRY_RUN_CLASSES)
    if "dtype" in flags.given or isinstance(source, RunSource):
        return config
    if stored := steering.stored_run(flags):
        own = stored.state["settings"].get("dtype", config.dtype)
        return dataclasses.replace(config, dtype=own)
    accelerated = flags.build(RunOptions).target or jax.default_backend() != "cpu"
    return dataclasses.replace(config, dtype="bfloat16") if accelerated else config


def open_init_from(flags: Flags, kind: type[TransformerConfig]) -> Source | None:
    """Opens the model that --init-from names, if any. Its config must be of this `kind`.

    A run under way is opened in its place, since the original may be gone.
    """
    name = flags.build(RunOptions).init_from
    steering.refuse_changes(flags, Settings({"init_from": name}, fixed=["init_from"]))
    if name is None:
        return None
    stored = steering.stored_run(flags)
    source = RunSource(stored.name) if stored else open_source(name)
    if not isinstance(source.config, kind):
        found = type(source.config).__name__.removesuffix("Config")
        raise UserError(f"--init-from {name} is a {found}. Use nnx-fp8 train-{found.lower()}.")
    return source


def batches(flags: Flags, task: Task, mesh: Mesh | None) -> tuple[Dataset, Mapping[str, Dataset]]:
    """Returns the training batches, and the held-out batches of each data set by its name.

    Both hold only this process's rows.
    """
    options, shard = flags.build(RunOptions), data_shard(mesh)
    training = task.batches(options.batch_size, seed=options.seed, shard=shard)
    return training, task.held_out_parts(flags.microbatch_size, shard=shard)


def check(
    flags: Flags,
    task: Task,
    architecture: TransformerConfig,
    mesh: Mesh | None,
    source: Source | None,
) -> None:
    """Prints the data's summary, and refuses a launch that could not train.

    The causes are too little data, a resume with changed settings, and --init-from weights that do
    not fit the architecture. Call it before the model is built, which is slow.
    """
    batches(flags, task, mesh)
    for line in task.summary:
        say(line)
    steering.refuse_changes(flags, steering.settings(flags, task, architecture))
    if source and not flags.build(RunOptions).dry_run:
        source.check_weights(source.new_weights(architecture, task.class_names))


def adapt(
    model: Model,
    flags: Flags,
    source: Source | None,
    class_names: Sequence[str] | None = None,
    whole: Sequence[str] = (),
) -> Model:
    """Applies --exclude, --compress-base, --lora-rank and --trainable to a new model, in place.

    It runs under jit, as part of building the model, and returns the model. The weights that
    `source` will replace are cleared. `class_names` are the data's, which decide whether a ViT's
    head is new. `whole` names further parts that must train even where the rest is frozen.
    """
    options, stored = flags.build(RunOptions), steering.stored_run(flags)
    if options.exclude:
        try:
            convert(model, None, include=options.exclude)
        except UserError as error:
            raise UserError(str(error).replace("include=", "--exclude ", 1)) from error
    card = Card.of(model)
    if stored and isinstance(source, RunSource):
        # The run's adapters stay, and its recipes are the flags', which may have been amended.
        card = dataclasses.replace(
            source.card, recipe=card.recipe, other_recipes=card.other_recipes
        )
    elif options.lora_rank or options.trainable:
        new = source.new_weights(model.config, class_names) if source else ()
        trainable = targets.whole_params(model, [*options.trainable, *new, *whole])
        card = dataclasses.replace(card, trainable=trainable)
        card = _with_adapters(card, model, options, source) if options.lora_rank else card
    card.apply(model, nnx.Rngs(jax.random.fold_in(jax.random.key(options.seed), 1)))
    if source:
        # Random values for the weights that the source replaces would take float32's memory.
        clear_weights(model, lambda name: name not in source.new_weights(model.config, class_names))
    return model


def _with_adapters(card: Card, model: Model, options: RunOptions, source: Source | None) -> Card:
    """Returns `card` with the LoRA adapters and the compressed kernels that the flags ask for."""
    rank, trainable = options.lora_rank, card.trainable
    parts, alpha = targets.adapted_parts(model, options.lora_targets), options.lora_alpha
    # A source with adapters of this rank gives its alpha and targets, so that they train further.
    if isinstance(source, RunSource) and rank in (alphas := dict(source.card.adapters.values())):
        alpha, earlier = alpha or alphas[rank], source.card
        if not options.lora_targets and earlier.adapters.keys() <= parts.keys():
            parts = {path: earlier.adapted_parts.get(path, ()) for path in earlier.adapters}
    parts = {path: own for path, own in parts.items() if f"{path}.kernel" not in trainable}
    if not parts:
        raise UserError("--trainable leaves no layer to adapt. Name less, or drop --lora-rank.")
    casts = storage_casts(card, source) if options.compress_base else {}
    return dataclasses.replace(
        card,
        compressed={
            path: cast for path, cast in casts.items() if f"{path}.kernel" not in trainable
        },
        adapters=dict.fromkeys(parts, (rank, alpha or rank)),
        adapted_parts={path: own for path, own in parts.items() if own},
    )


def is_resumed(flags: Flags) -> bool:
    """Returns whether --out holds a run that this launch continues."""
    return steering.stored_run(flags) is not None


def describe(model: Model) -> str:
    """Describes a model for the user: its kind, its counts of parameters, and its dtypes."""

    def count(kinds: Any) -> int:
        return sum(variable.size for _, variable in nnx.to_flat_state(nnx.state(model, kinds)))

    config, frozen = model.config, count(Frozen)
    stored = "" if config.param_dtype == "float32" else f" {config.param_dtype}"
    text = f"{type(model).__name__} of {count(nnx.Param) + frozen:,}{stored} parameters"
    if frozen:
        in_fp8 = f", with {count(Compressed):,} stored in FP8" if count(Compressed) else ""
        text += f" ({count(nnx.Param):,} train and the rest are frozen{in_fp8})"
    return f"{text}, in {config.dtype}"


def describe_precision(flags: Flags, model: Model, mesh: Mesh | None) -> list[str]:
    """Returns lines that say how the recipe runs on the device, and which layers it leaves out."""
    recipe = flags.recipe()
    with using(mesh):
        lines = [hardware.describe(recipe)]
    plain = plain_blocks(model.config, recipe) if recipe else 0
    if plain:
        lines.append(
            f"The last {plain} of {model.config.layers} blocks are not quantized. "
            "--plain-blocks changes that."
        )
    early = [f"{BLOCKS}{i}." for i in range(model.config.layers - plain)]
    left_out = Card.of(model).other_recipes
    if named := [p for p in left_out if model.config.scan_layers or p.startswith(tuple(early))]:
        lines.append(f"Not in FP8: {', '.join(named)}.")
    return lines


def prepare(
    flags: Flags, model: Model, optimizer: nnx.Optimizer, source: Source | None, task: Task
) -> None:
    """Prints what is about to be trained, and gives a new run the weights of --init-from."""
    mesh = mesh_of(model)
    used = 1 if mesh is None else mesh.size
    where = f"{used} of {jax.device_count()} devices (see --mesh)"
    if used == jax.device_count():
        where = "1 device" if used == 1 else f"{used} devices"
    say(f"{describe(model)}, on {where}.")
    say("\n".join(describe_precision(flags, model, mesh)))
    if nnx.state(model, Frozen) and not source:
        say("Without --init-from, the frozen weights are random.")

    stored = steering.stored_run(flags)
    if stored:
        steering.explain_schedule(flags, stored)
    elif source:
        _take_weights(flags, model, optimizer, source, task)


def _take_weights(
    flags: Flags, model: Model, optimizer: nnx.Optimizer, source: Source, task: Task
) -> None:
    """Loads the source's weights into `model`, and with --init-optimizer its moments too."""
    options = flags.build(RunOptions)
    if options.init_optimizer:
        if source.optimizer not in (None, flags.build(OptimizerConfig).optimizer):
            raise UserError(
                f"--init-optimizer needs the same kind of optimizer as {source.name} had. "
                f"Give --optimizer {source.optimizer}, or drop --init-optimizer."
            )
        try:
            restore(source.name, model, optimizer)
        except UserError as error:
            raise UserError(
                f"--init-optimizer needs one of our runs, with the same parameters. {error}"
            ) from error
        restart_schedule(optimizer)
    for note in source.load_into(model, task.class_names, optimizer):
        say(note)
    for note in places.describe_start(task, source, options.seed):
        say(note)
    steps, rate = flags.build(TrainConfig).steps, flags.build(OptimizerConfig).learning_rate
    say(
        f"Starting from {source.name}, for {steps} steps of {options.batch_size} at a peak rate "
        f"of {rate:g}."
    )
