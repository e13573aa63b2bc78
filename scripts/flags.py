"""The training scripts' settings: a preset, under a config file, under the command line.

Every field of a group's dataclass is a flag, and a key of the config file.
"""

import dataclasses
import difflib
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args, get_origin

import tyro

from nnx_fp8.data.tasks import DataOptions
from nnx_fp8.errors import UserError, require
from nnx_fp8.models.config import GPTConfig
from nnx_fp8.recipes import RECIPES, Recipe
from nnx_fp8.scripts import config_file
from nnx_fp8.scripts.arguments import exit_on_signal, flag, short_errors
from nnx_fp8.scripts.presets import LORA_TUNING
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
    """The adapters' output is multiplied by alpha / rank. None: the rank."""
    compress_base: bool = False
    """With --lora-rank, store the frozen kernels in FP8."""
    dry_run: bool = False
    """Compile a step, and say whether it fits and how fast it should be. Reads no data, and writes
    no run."""
    target: str | None = None
    """The GPU that --dry-run compiles for, which need not be here: h100, h200, b200, l40s or a100.
    None: this machine's device."""

    def __post_init__(self) -> None:
        if self.batch_size < 1:
            raise UserError(f"--batch-size must be at least 1, not {self.batch_size}.")
        if not 0 <= self.seed < 2**32:
            raise UserError(f"--seed must be from 0 to 2^32 - 1, not {self.seed}.")
        if self.init_optimizer and self.init_from is None:
            raise UserError("--init-optimizer needs a run to take it from: add --init-from.")
        if self.lora_rank < 0 or (self.lora_alpha is not None and not self.lora_alpha > 0):
            raise UserError("--lora-rank must be 0 or more, and --lora-alpha positive.")
        if not self.lora_rank and (self.compress_base or self.lora_alpha):
            given = "--compress-base" if self.compress_base else "--lora-alpha"
            raise UserError(f"{given} is for training adapters: add --lora-rank, such as 16.")
        if self.target and not self.dry_run:
            raise UserError("--target names a GPU to compile for, not to train on: add --dry-run.")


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


# These belong to one launch: from a config file, they would pause or misjoin the next one.
_NOT_WRITTEN = ("config", "stop_at", "dry_run", "target", "profile", *_names(Cluster))
_RECIPE_FIELDS = frozenset(_names(*RECIPES.values()))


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

    def architecture(self, cls: type[T], stored: T | None) -> T:
        """The config of the preset, or of the `stored` model that the run starts from."""
        config: Any = self.build(cls, stored)
        if not isinstance(stored, GPTConfig):
            return config
        # A pretrained context may be far too long to train on, but the model is to keep it.
        context = config.context if "context" in self.given else min(config.context, 1024)
        longest = stored.longest if stored.longest > context else None
        max_context = self.given.get("max_context") or longest
        return dataclasses.replace(config, context=context, max_context=max_context)

    def recipe(self) -> Recipe | None:
        name = self.given.get("recipe", RunOptions.recipe)
        if foreign := self.given.keys() & _RECIPE_FIELDS - _recipe_defaults(name).keys():
            field = min(foreign)
            owners = [other for other in RECIPES if field in _recipe_defaults(other)]
            raise UserError(
                f"{flag(field)} does not apply to --recipe {name}, only to {', '.join(owners)}. "
                "Drop it, or change the recipe."
            )
        return self.build(RECIPES[name]) if name in RECIPES else None

    def check(self) -> None:
        """Reports at once the mistakes that can be seen without the data or a device."""
        for group in (RunOptions, OptimizerConfig, Cluster):
            self.build(group)
        self.recipe()
        optimizer = self.build(OptimizerConfig)
        if optimizer.optimizer == "muon" and self.build(RunOptions).lora_rank:
            raise UserError("Muon acts on the kernels, which LoRA freezes. Use --optimizer adamw.")
        if optimizer.decay != "wsd" and optimizer.decay_fraction != OptimizerConfig.decay_fraction:
            raise UserError("--decay-fraction applies only to --decay wsd. Add that, or drop it.")
        if self.build(TrainConfig).tensorboard:
            require("tensorboardX", "tensorboard")

    @property
    def outputs(self) -> list[str]:
        """The paths that the run writes to, which are never part of its data."""
        out = self.build(TrainConfig).out
        return [out] if out else []

    def to_yaml(self, data: DataOptions, architecture: Any, derived: Collection[str]) -> str:
        """The text that --config reads back. The flags `derived` from the data are left out."""
        left_out = {*_NOT_WRITTEN, *(name for name in derived if name not in self.given)}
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


def run_training(
    function: Callable[[Flags], object],
    argv: Sequence[str] | None,
    description: str | None,
    *,
    data: type[DataOptions],
    models: Mapping[str, Any],
    schedules: Mapping[str, Mapping[str, Any]],
    fine_tuning: Mapping[str, Any],
    out: str,
) -> None:
    """Calls a training script's `function` with its flags. `data` is the options of its Task."""

    def preset(name: str) -> dict[str, Any]:
        return {"out": out, **vars(models[name]), **schedules[name]}

    groups: dict[str, Sequence[Any]] = {
        "run": [RunOptions],
        "data": [data],
        "training": [TrainConfig],
        "optimizer": [OptimizerConfig],
        "model": [type(models[DEFAULT_PRESET])],
        "recipe": list(RECIPES.values()),
        "cluster": [Cluster],
    }
    parser = _Parser(groups, list(models), description)
    argv = sys.argv[1:] if argv is None else argv
    with exit_on_signal(), short_errors(parser.names):
        # The first pass only learns the preset, so that --help shows that one's defaults.
        chosen = parser.parse([word for word in argv if word not in ("-h", "--help")], {})
        shown = chosen.get("preset", DEFAULT_PRESET)
        given = parser.parse(argv, {"preset": shown, **preset(shown)})
        if path := given.get("config"):
            given = _override(parser.parse_file(Path(path).expanduser()), given, preset)
        defaults = preset(given.get("preset", DEFAULT_PRESET))
        if given.get("init_from") and "preset" not in given:
            defaults = {
                "out": out,
                **fine_tuning,
                **(LORA_TUNING if given.get("lora_rank") else {}),
            }
        flags = Flags(given, defaults)
        flags.check()

        from nnx_fp8.hardware import use_kernels  # These import JAX.
        from nnx_fp8.scripts.devices import cached_compiles

        with cached_compiles(flags.build(Cluster)), use_kernels(flags.build(RunOptions).kernels):
            if flags.build(RunOptions).dry_run:
                from nnx_fp8.scripts.dry_run import dry_run

                dry_run(flags, type(models[DEFAULT_PRESET]))
            else:
                function(flags)


def _recipe_defaults(name: str) -> dict[str, Any]:
    return dataclasses.asdict(RECIPES[name]()) if name in RECIPES else {}


def _override(
    file: dict[str, Any], line: dict[str, Any], preset: Callable[[str], dict[str, Any]]
) -> dict[str, Any]:
    """Lays the command line over a file.

    A written config spells out its preset and its recipe, which would mask the choice of another.
    So that choice sheds the values that the file only repeats, and those that no longer apply.
    """
    for choice, defaults in (("preset", preset), ("recipe", _recipe_defaults)):
        old = file.get(choice, getattr(RunOptions, choice))
        if (new := line.get(choice, old)) != old:
            repeated = defaults(old).items()
            inapplicable = _RECIPE_FIELDS & defaults(old).keys() - defaults(new).keys()
            file = {
                k: v for k, v in file.items() if (k, v) not in repeated and k not in inapplicable
            }
    return file | line


class _Parser:
    """Converts and type-checks single values. They are checked together once all are known."""

    def __init__(
        self, groups: Mapping[str, Sequence[Any]], presets: Sequence[str], description: str | None
    ) -> None:
        self._description = f"{description}\nThe defaults shown are those of the chosen --preset."
        self._types = {
            field.name: field.type
            for classes in groups.values()
            for cls in classes
            for field in dataclasses.fields(cls)
        } | {"preset": Literal[tuple(presets)]}
        self.names = self._types.keys()
        self._groups = {name: self._unchecked(classes) for name, classes in groups.items()}
        self._schema = dataclasses.make_dataclass("Flags", self._groups.items())

    def _unchecked(self, classes: Sequence[Any]) -> type:
        """A subclass, so that the fields keep their docstrings, but one that checks nothing."""
        defaults: dict[str, Any] = {}
        for cls in classes:
            for field in dataclasses.fields(cls):
                defaults.setdefault(field.name, field.default)
        about = classes[0].__doc__ if len(classes) == 1 else "Each applies to some or all recipes."
        return dataclasses.make_dataclass(
            classes[0].__name__,
            [(name, self._types[name], default) for name, default in defaults.items()],
            bases=tuple(classes),
            namespace={"__post_init__": lambda self: None, "__doc__": about},
            frozen=True,
            kw_only=True,
        )

    def parse(self, argv: Sequence[str], defaults: dict[str, Any]) -> dict[str, Any]:
        """The values of the flags that occur in `argv`."""
        words = [word.partition("=")[0].replace("_", "-") for word in argv]
        for name in (flag(name) for name, kind in self._types.items() if get_origin(kind) is tuple):
            if words.count(name) > 1:  # The last one would silently replace the others.
                raise UserError(f"Give {name} once, followed by all of its values.")
        preset = Flags({}, defaults)
        parsed: Any = tyro.cli(
            self._schema,
            args=argv,
            default=self._schema(*map(preset.build, self._groups.values())),
            description=self._description,
            config=(tyro.conf.OmitArgPrefixes,),
        )
        return {
            name: value
            for group in vars(parsed).values()
            for name, value in vars(group).items()
            if flag(name) in words or flag(f"no_{name}") in words
        }

    def parse_file(self, path: Path) -> dict[str, Any]:
        """A file's keys go through the same parser as the flags that they stand for."""
        argv = []
        for key, value in config_file.read(path).items():
            argv += self._as_arguments(path, str(key), value)
        try:
            return self.parse(argv, {})
        except SystemExit:
            raise UserError(f"The value above is from {path}. Correct it there.") from None

    def _as_arguments(self, path: Path, key: str, value: Any) -> list[str]:
        name = key.replace("-", "_")
        if name not in self.names or name == "config":
            close = difflib.get_close_matches(name, self.names - {"config"}, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else "Its keys are those of --help."
            raise UserError(f"{path} has the unknown key {key!r}. {hint}")
        kind = self._types[name]
        if get_origin(kind) is tuple and isinstance(value, list | None):
            return [flag(name), *map(str, value or [])]
        if value is None and type(None) not in get_args(kind):  # It would become the text "None".
            raise UserError(f"In {path}, {key} has no value. Give it one, or remove it.")
        if kind in (int, int | None) and re.fullmatch(r"\d+\.0", str(value)):
            value = value.removesuffix(".0")  # Some programs write every number as a float.
        is_switch = kind is bool
        if isinstance(value, dict | list) or is_switch != isinstance(value, bool):
            wanted = "true or false" if is_switch else f"one value, as after {flag(name)}"
            raise UserError(f"In {path}, {key} must be {wanted}, not {value!r}.")
        if is_switch:
            return [flag(name if value else f"no_{name}")]
        return [f"{flag(name)}={value}"]
