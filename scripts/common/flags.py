"""The settings of the two training commands, and `Flags`, which holds them for one launch.

The settings come in groups, each a dataclass: the two here, and those of the data, the model, the
recipe, the loop and the optimizer. Every field is a flag, and a key of the config file.
`command_line.py` parses them into a `Flags`, from which other code builds the group that it needs.
"""

import dataclasses
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from nnx_fp8.data.options import DataOptions
from nnx_fp8.errors import UserError
from nnx_fp8.models.config import GPTConfig
from nnx_fp8.recipes import RECIPES, Recipe
from nnx_fp8.scripts.common import config_file
from nnx_fp8.scripts.common.arguments import check_numbers
from nnx_fp8.scripts.common.help_pages import flag
from nnx_fp8.training.config import OptimizerConfig, TrainConfig

T = TypeVar("T")

DEFAULT_PRESET = "tiny"

if TYPE_CHECKING:
    RecipeName = str
else:
    RecipeName = Literal[(*RECIPES, "none")]


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """The preset, the recipe, the batch size, fine-tuning and dry runs."""

    preset: str = DEFAULT_PRESET
    """A model's architecture and its training schedule, which other flags can change. The tiny ones
    are for a CPU."""
    config: str | None = None
    """A YAML or JSON file of flags, with lines such as `learning_rate: 3e-4`. Every run writes one
    as config.yaml. The file overrides the preset, and the command line overrides the file."""
    recipe: RecipeName = "delayed"
    """How matmul operands are scaled into FP8, or none for no FP8. delayed has one scale per tensor
    from recent steps, and current from the tensor itself. rowwise has one per row, block one per
    128 values or 128x128 weights, and mxfp8 one per 32 values. nvfp4 has 4-bit values, with a scale
    per 16."""
    exclude: tuple[str, ...] = ()
    """Leave these layers out of FP8: paths or globs, such as transformer.blocks.0 or '*.mlp.down'.
    A path takes in everything under it. `nnx-fp8 diagnose` says which layers need it."""
    batch_size: int = 12
    """Sequences or images in one step, over all devices. For chats it counts packed rows. It must
    be a multiple of --microbatches times the devices that split the batch."""
    epochs: float | None = None
    """Passes over the training data, such as 3 or 0.5, in place of --steps. The steps are rounded
    up. None: --steps decides."""
    ema_decay: float = 0.0
    """Keep a moving average of the weights, which retains this share of itself at each step, such
    as 0.999. The average is then what is evaluated, loaded and exported. A preset's value is
    lowered to suit a short run. 0: no average."""
    seed: int = 0
    """The random seed of the initial weights, the order of the data, augmentation and dropout. The
    held-out split does not depend on it."""
    init_from: str | None = None
    """Fine-tune this model: a Hugging Face name or folder, or a run (RUN, RUN@best or RUN@STEP). It
    brings its architecture, its weights, and its tokenizer or image preparation. A PEFT adapter
    will do too, and NAME@REVISION pins the hub's revision. Without --preset, the default schedule
    is a short one at a low learning rate. None: random weights."""
    init_optimizer: bool = False
    """Take the optimizer's moments from the --init-from run too. The step count and the schedule
    start anew."""
    kernels: bool = False
    """Use nnx-fp8's own GPU kernels on an H100 or H200, for block scaling, casts and experts. They
    need jax 0.11.2 or later, and have never run on a GPU."""
    lora_rank: int = 0
    """Freeze the weights, and train LoRA adapters of this rank, such as 16. They go on the blocks'
    kernels, or on --lora-targets. 0: no LoRA."""
    lora_alpha: float | None = None
    """The adapters' output is multiplied by this over --lora-rank. None: the rank, or the alpha of
    the adapters that --init-from has."""
    lora_targets: tuple[str, ...] = ()
    """The layers that take adapters: PEFT's names for a Llama's, such as q_proj v_proj, or parts of
    our paths, such as attention, mlp.down or blocks.0. By default all the blocks' kernels, or those
    that --init-from adapts."""
    trainable: tuple[str, ...] = ()
    """Train only these parts, and freeze the rest: head, tokens, norm, or other parts of paths.
    With --lora-rank, they train whole beside the adapters. Without it, head alone is a linear
    probe. A ViT's new head always trains."""
    compress_base: bool = False
    """With --lora-rank, store the frozen kernels in FP8, scaled for --recipe, to save memory. An
    FP8 checkpoint keeps its own values and scales."""
    dry_run: bool = False
    """Only compile a step, and report its memory and, for a GPU, its modelled speed. It also says
    whether the job fits, and which flags would help. It needs no data, and writes no run."""
    target: str | None = None
    """The GPU that --dry-run compiles for, which need not be here: h100, h200, b200, a100,
    a100-40gb, l40s, l4, rtx4090 or rtx5090. A --mesh size of -1 then fills machines of 8 GPUs.
    Needs the `compile` extra. None: this machine's device."""
    json: bool = False
    """Print --dry-run's figures as one JSON object, for one device and one step. The usual report
    goes to standard error."""

    def __post_init__(self) -> None:
        if self.batch_size < 1:
            raise UserError(f"--batch-size must be at least 1, not {self.batch_size}.")
        if self.epochs is not None and not 0 < self.epochs < 1e9:
            raise UserError(f"--epochs must be a positive number, not {self.epochs}.")
        if not 0 <= self.ema_decay < 1:
            raise UserError(f"--ema-decay must be at least 0 and below 1, not {self.ema_decay}.")
        if self.init_optimizer and self.init_from is None:
            raise UserError("--init-optimizer needs a run to take it from: add --init-from.")
        if self.lora_rank < 0 or (self.lora_alpha is not None and not self.lora_alpha > 0):
            raise UserError("--lora-rank must be 0 or more, and --lora-alpha positive.")
        for name in ("compress_base", "lora_alpha", "lora_targets"):
            if getattr(self, name) and not self.lora_rank:
                raise UserError(
                    f"{flag(name)} is for training adapters: add --lora-rank, such as 16."
                )
        if self.target and not self.dry_run:
            raise UserError("--target names a GPU to compile for, not to train on: add --dry-run.")
        if self.json and not self.dry_run:
            raise UserError("--json prints the figures of a dry run: add --dry-run.")


@dataclasses.dataclass(frozen=True)
class Cluster:
    """For several processes. Start each with the same flags but for its own --process-id."""

    coordinator: str | None = None
    """The HOST:PORT at which process 0 listens for the others. A single process needs none."""
    processes: int = 1
    """How many processes share the run, over all machines."""
    process_id: int = 0
    """This process's number, from 0."""

    def __post_init__(self) -> None:
        if not 0 <= self.process_id < self.processes:
            raise UserError(
                f"--process-id ({self.process_id}) must be from 0 to one less than --processes "
                f"({self.processes})."
            )
        if self.processes > 1 and self.coordinator is None:
            raise UserError("Several --processes need a --coordinator HOST:PORT to meet at.")


def _names(*classes: Any) -> list[str]:
    """Returns the names of these dataclasses' fields."""
    return [field.name for cls in classes for field in dataclasses.fields(cls)]


# These flags are left out of config.yaml, since they apply to one launch only. Read back, they
# would pause or amend the next launch, or give it another process's place in the cluster.
_NOT_WRITTEN = {"config", "stop_at", "amend", "dry_run", "target", "json", "profile"}
_NOT_WRITTEN.update(_names(Cluster))
RECIPE_FIELDS = frozenset(_names(*RECIPES.values()))


@dataclasses.dataclass(frozen=True)
class Flags:
    """The settings of one launch, by field name: those that the user gave, over the defaults.

    The two are kept apart because some defaults give way to the data or to a stored run, while a
    given value never does.
    """

    given: dict[str, Any]
    """The values from the command line and the config file."""
    defaults: dict[str, Any]
    """The values from the preset, or from the fine-tuning schedule."""

    def build(self, cls: type[T], base: T | None = None) -> T:
        """Returns the dataclass `cls`, with each field as given, or else as the defaults have it.

        If there is a `base`, its fields take priority over the defaults.
        """
        values = self.defaults | (vars(base) if base else {}) | self.given
        return cls(**{name: values[name] for name in _names(cls) if name in values})

    @property
    def microbatch_size(self) -> int:
        """The examples in one microbatch, over all devices.

        Held-out batches have this size too, so that they fit in the same memory.
        """
        return self.build(RunOptions).batch_size // self.build(TrainConfig).microbatches

    def architecture(self, cls: type[T], stored: T | None) -> T:
        """Returns the model's config: the given flags, over `stored` or else over the preset.

        `stored` is the config of the --init-from model, if there is one. Unless flags say
        otherwise, plain AdamW gets float32 parameters, and a stored GPT a context of at most 1,024.
        """
        config: Any = self.build(cls, stored)
        run, optimizer = self.build(RunOptions), self.build(OptimizerConfig).optimizer
        # A stored model may be bfloat16, which would save little beside AdamW's float32 moments.
        trains_in_float32 = optimizer == "adamw" and not run.lora_rank
        if trains_in_float32 and not run.init_optimizer and "param_dtype" not in self.given:
            config = dataclasses.replace(config, param_dtype="float32")
        if not isinstance(stored, GPTConfig):
            return config
        # A pretrained context may be far too long to train on, but the model is to keep it.
        context = config.context if "context" in self.given else min(config.context, 1024)
        longest = stored.longest if stored.longest > context else None
        max_context = self.given.get("max_context") or longest
        return dataclasses.replace(config, context=context, max_context=max_context)

    def recipe(self) -> Recipe | None:
        """Returns the recipe that the flags describe, or None for --recipe none.

        A flag that only other recipes have is refused.
        """
        name = self.given.get("recipe", RunOptions.recipe)
        if foreign := self.given.keys() & RECIPE_FIELDS - recipe_defaults(name).keys():
            field = min(foreign)
            owners = [other for other in RECIPES if field in recipe_defaults(other)]
            raise UserError(
                f"{flag(field)} does not apply to --recipe {name}, only to {', '.join(owners)}. "
                "Drop it, or change the recipe."
            )
        return self.build(RECIPES[name]) if name in RECIPES else None

    def in_bf16(self) -> "Flags":
        """Returns the flags of the same job in bfloat16 without FP8: a dry run's baseline."""
        given = {name: value for name, value in self.given.items() if name not in RECIPE_FIELDS}
        return Flags(given | {"recipe": "none", "dtype": "bfloat16"}, self.defaults)

    def check(self) -> None:
        """Raises `UserError` for the mistakes that can be seen without the data or a device."""
        check_numbers(self.given)
        for group in (RunOptions, OptimizerConfig, Cluster):
            self.build(group)
        self.recipe()
        if self.given.get("epochs") and "steps" in self.given:
            raise UserError("--epochs sets the number of steps. Give it or --steps, not both.")
        optimizer = self.build(OptimizerConfig)
        if optimizer.optimizer == "muon" and self.build(RunOptions).lora_rank:
            raise UserError("Muon acts on the kernels, which LoRA freezes. Use --optimizer adamw.")
        if optimizer.decay != "wsd" and optimizer.decay_fraction != OptimizerConfig.decay_fraction:
            raise UserError("--decay-fraction applies only to --decay wsd. Add that, or drop it.")
        self.build(TrainConfig).require_packages()

    def to_yaml(self, data: DataOptions, architecture: Any, derived: Collection[str]) -> str:
        """Returns the resolved settings as a run's config.yaml, which --config reads back.

        `derived` names the flags that the data or the --init-from model decided. They are left out
        unless they were given, and so are the flags that apply to one launch only.
        """
        left_out = {*_NOT_WRITTEN, "variant", *(name for name in derived if name not in self.given)}
        left_out.add("steps" if self.given.get("epochs") else "epochs")
        groups: list[Any] = [self.build(RunOptions), data.with_absolute_paths()]
        groups += [
            self.build(TrainConfig),
            self.build(OptimizerConfig),
            architecture,
            self.recipe(),
        ]
        return config_file.to_text(
            {k: v for k, v in dataclasses.asdict(group).items() if k not in left_out}
            for group in groups
            if group is not None
        )


def recipe_defaults(name: str) -> dict[str, Any]:
    """Returns the fields of the recipe called `name`, with their defaults. "none" has no fields."""
    return dataclasses.asdict(RECIPES[name]()) if name in RECIPES else {}
