"""The training scripts' settings.

Every field of a group's dataclass is a flag, and a key of the config file.
"""

import dataclasses
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from nnx_fp8.data.options import DataOptions
from nnx_fp8.errors import UserError
from nnx_fp8.models.config import GPTConfig
from nnx_fp8.recipes import RECIPES, Recipe
from nnx_fp8.scripts.common import config_file
from nnx_fp8.scripts.common.arguments import check_numbers, flag
from nnx_fp8.training.config import OptimizerConfig, TrainConfig

T = TypeVar("T")

DEFAULT_PRESET = "tiny"

if TYPE_CHECKING:
    RecipeName = str
else:
    RecipeName = Literal[(*RECIPES, "none")]


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """Where the settings and the first weights come from."""

    preset: str = DEFAULT_PRESET
    """A model and its schedule. Other flags change parts of it."""
    config: str | None = None
    """A YAML or JSON file of flags, such as a run's config.yaml. The command line overrides it."""
    recipe: RecipeName = "delayed"
    """How FP8 operands are scaled. `none` is the baseline without FP8."""
    exclude: tuple[str, ...] = ()
    """Leave these layers out of FP8: paths or globs, such as '*.mlp.down' or
    transformer.blocks.0. `nnx-fp8 diagnose` says which."""
    batch_size: int = 12
    """Examples in one step, over all devices and microbatches."""
    epochs: float | None = None
    """In place of --steps, how many passes to make over the training data, such as 3 or 0.5."""
    ema_decay: float = 0.0
    """Keep a moving average of the weights, which holds on to this share at each step, such as
    0.999. It is what is evaluated, loaded and exported. 0: none."""
    seed: int = 0
    """Decides the initial weights, the order of the data and dropout."""
    init_from: str | None = None
    """Start from this model: a Hugging Face name or folder, or RUN, RUN@best or RUN@STEP.
    Without --preset, the schedule is a short one for fine-tuning."""
    init_optimizer: bool = False
    """Take Adam's moments from the --init-from run too. The schedule starts anew."""
    kernels: bool = False
    """Use nnx-fp8's own kernels on an H100 or H200. They have never been timed: see
    docs/kernels.md."""
    lora_rank: int = 0
    """Freeze the weights, and train adapters of this rank on the blocks' kernels. 0: no LoRA."""
    lora_alpha: float | None = None
    """The adapters' output is multiplied by alpha / rank. None: the rank, or the alpha of the
    adapters that --init-from has."""
    lora_targets: tuple[str, ...] = ()
    """Only these take adapters: PEFT's names, such as q_proj v_proj, or parts of our paths, such as
    attention or mlp.down. By default all the blocks' kernels, or those that --init-from adapts."""
    trainable: tuple[str, ...] = ()
    """Train these whole, and freeze the rest: head, tokens, norm, or other parts of paths. With
    --lora-rank they train beside the adapters. Without it, head alone is a linear probe."""
    compress_base: bool = False
    """With --lora-rank, store the frozen kernels in FP8."""
    dry_run: bool = False
    """Compile a step, and say whether it fits and how fast it should be. Reads no data, and writes
    no run."""
    target: str | None = None
    """The GPU that --dry-run compiles for, which need not be here: h100, h200, b200, a100,
    a100-40gb, l40s, l4, rtx4090 or rtx5090. None: this machine's device."""
    json: bool = False
    """Print --dry-run's figures as one JSON object, and its words on standard error."""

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
    """HOST:PORT at which process 0 listens."""
    processes: int = 1
    """How many there are."""
    process_id: int = 0
    """This one's number, from 0."""

    def __post_init__(self) -> None:
        if not 0 <= self.process_id < self.processes:
            raise UserError(
                f"--process-id ({self.process_id}) must be from 0 to one less than --processes "
                f"({self.processes})."
            )
        if self.processes > 1 and self.coordinator is None:
            raise UserError("Several --processes need a --coordinator HOST:PORT to meet at.")


def _names(*classes: Any) -> list[str]:
    return [field.name for cls in classes for field in dataclasses.fields(cls)]


# These belong to one launch: from a config file, they would pause, amend or misjoin the next one.
_NOT_WRITTEN = {"config", "stop_at", "amend", "dry_run", "target", "json", "profile"}
_NOT_WRITTEN.update(_names(Cluster))
RECIPE_FIELDS = frozenset(_names(*RECIPES.values()))


@dataclasses.dataclass(frozen=True)
class Flags:
    given: dict[str, Any]
    """What the command line and the config file say."""
    defaults: dict[str, Any]
    """What the preset says."""

    def build(self, cls: type[T], base: T | None = None) -> T:
        """One group's dataclass. The fields of `base` stand in for the preset's."""
        values = self.defaults | (vars(base) if base else {}) | self.given
        return cls(**{name: values[name] for name in _names(cls) if name in values})

    @property
    def microbatch_size(self) -> int:
        """Also the size of a held-out batch, which must fit in the memory of one microbatch."""
        return self.build(RunOptions).batch_size // self.build(TrainConfig).microbatches

    def architecture(self, cls: type[T], stored: T | None) -> T:
        """The config of the preset, or of the `stored` model that the run starts from."""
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
        """The same job without FP8."""
        given = {name: value for name, value in self.given.items() if name not in RECIPE_FIELDS}
        return Flags(given | {"recipe": "none", "dtype": "bfloat16"}, self.defaults)

    def check(self) -> None:
        """Reports at once the mistakes that can be seen without the data or a device."""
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
        """The text that --config reads back. The flags `derived` from the data are left out."""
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
    return dataclasses.asdict(RECIPES[name]()) if name in RECIPES else {}
