"""The training scripts' settings: a preset, under a config file, under the command line.

Every field of a group's dataclass is a flag, and a key of the config file.
"""

import dataclasses
import difflib
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import tyro
import yaml

from nnx_fp8.errors import UserError
from nnx_fp8.recipes import RECIPES, Recipe
from nnx_fp8.training.config import OptimizerConfig, TrainConfig

T = TypeVar("T")

CONFIG_VERSION = 1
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
    batch_size: int = 12
    """Examples in one step, over all devices and microbatches."""
    seed: int = 0
    """Decides the initial weights, the order of the data and dropout."""
    init_from: str | None = None
    """Start from this model: a Hugging Face name or folder, or RUN, RUN@best or RUN@STEP.
    Without --preset, the schedule is a short one for fine-tuning."""
    init_optimizer: bool = False
    """Take Adam's moments from the --init-from run too. The schedule starts anew."""

    def __post_init__(self) -> None:
        if self.batch_size < 1:
            raise UserError(f"--batch-size must be at least 1, not {self.batch_size}.")
        if not 0 <= self.seed < 2**32:
            raise UserError(f"--seed must be from 0 to 2^32 - 1, not {self.seed}.")
        if self.init_optimizer and self.init_from is None:
            raise UserError("--init-optimizer needs a run to take it from: add --init-from.")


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


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


# These belong to one launch: from a config file, they would pause or misjoin the next one.
_NOT_WRITTEN = ("config", "stop_at", *_names(Cluster))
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

    def to_yaml(self, groups: Sequence[Any], derived: Collection[str]) -> str:
        """The text that --config reads back. What follows from the data is left to follow again."""
        left_out = {*_NOT_WRITTEN, *(name for name in derived if name not in self.given)}
        sections = [{"version": CONFIG_VERSION}]
        sections += [{k: v for k, v in vars(g).items() if k not in left_out} for g in groups if g]
        return "\n".join(yaml.safe_dump(s, sort_keys=False, allow_unicode=True) for s in sections)


def read_flags(
    argv: Sequence[str],
    description: str | None,
    *,
    data: type,
    models: Mapping[str, Any],
    schedules: Mapping[str, Mapping[str, Any]],
    fine_tuning: Mapping[str, Any],
    out: str,
) -> Flags:
    """Parses a training script's command line. `data` is the dataclass of its own options."""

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
    parser = _Parser(groups, preset(DEFAULT_PRESET), list(models), description)
    given = parser.parse(argv)
    if path := given.get("config"):
        given = _override(parser.parse_file(Path(path).expanduser()), given, preset)
    defaults = preset(given.get("preset", DEFAULT_PRESET))
    if given.get("init_from") and "preset" not in given:
        defaults = {"out": out, **fine_tuning}
    return Flags(given, defaults)


def _recipe_defaults(name: str) -> dict[str, Any]:
    return vars(RECIPES[name]()) if name in RECIPES else {}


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
        self,
        groups: Mapping[str, Sequence[Any]],
        shown_defaults: Mapping[str, Any],
        presets: Sequence[str],
        description: str | None,
    ) -> None:
        self._description = (
            f"{description}\nThe defaults shown are those of --preset {DEFAULT_PRESET}."
        )
        self._types = {
            field.name: field.type
            for classes in groups.values()
            for cls in classes
            for field in dataclasses.fields(cls)
        } | {"preset": Literal[tuple(presets)]}
        self._schema = dataclasses.make_dataclass(
            "Flags", [(name, self._group(cs, shown_defaults)) for name, cs in groups.items()]
        )

    def _group(self, classes: Sequence[Any], defaults: Mapping[str, Any]) -> type:
        """A subclass, so that the fields keep their docstrings, but one that checks nothing."""
        fields: dict[str, Any] = {}
        for cls in classes:
            for field in dataclasses.fields(cls):
                fields.setdefault(field.name, defaults.get(field.name, field.default))
        return dataclasses.make_dataclass(
            classes[0].__name__,
            [(name, self._types[name], default) for name, default in fields.items()],
            bases=tuple(classes),
            namespace={"__post_init__": lambda self: None, "__doc__": self._group_help(classes)},
            frozen=True,
            kw_only=True,
        )

    @staticmethod
    def _group_help(classes: Sequence[Any]) -> str:
        return classes[0].__doc__ if len(classes) == 1 else "Each applies to some or all recipes."

    def parse(self, argv: Sequence[str]) -> dict[str, Any]:
        """The values of the flags that occur in `argv`."""
        parsed: Any = tyro.cli(
            self._schema,
            args=argv,
            description=self._description,
            config=(tyro.conf.OmitArgPrefixes,),
        )
        words = {word.partition("=")[0].replace("_", "-") for word in argv}
        return {
            name: value
            for group in vars(parsed).values()
            for name, value in vars(group).items()
            if words & {flag(name), flag(f"no_{name}")}
        }

    def parse_file(self, path: Path) -> dict[str, Any]:
        """A file's keys go through the same parser as the flags that they stand for."""
        argv = []
        for key, value in _read_config(path).items():
            name = str(key).replace("-", "_")
            if name not in self._types or name == "config":
                close = difflib.get_close_matches(name, self._types.keys() - {"config"}, n=1)
                hint = f"Did you mean {close[0]!r}?" if close else "Its keys are those of --help."
                raise UserError(f"{path} has the unknown key {key!r}. {hint}")
            is_switch = self._types[name] is bool
            if isinstance(value, dict | list) or is_switch != isinstance(value, bool):
                wanted = "true or false" if is_switch else f"one value, as after {flag(name)}"
                raise UserError(f"In {path}, {key} must be {wanted}, not {value!r}.")
            switch = flag(name if value else f"no_{name}")
            argv.append(switch if is_switch else f"{flag(name)}={value}")
        try:
            return self.parse(argv)
        except SystemExit:
            raise UserError(f"The value above is from {path}. Correct it there.") from None


def _read_config(path: Path) -> dict[Any, Any]:
    try:
        values = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read --config {path}: {error.strerror}.") from error
    except yaml.YAMLError as error:
        raise UserError(f"--config {path} is neither YAML nor JSON: {error}") from error
    if not isinstance(values, dict):
        raise UserError(f"--config {path} must hold lines such as `learning_rate: 3e-4`.")
    if str(version := values.pop("version", CONFIG_VERSION)) != str(CONFIG_VERSION):
        raise UserError(
            f"{path} has version {version!r}, and this nnx-fp8 reads version {CONFIG_VERSION}. "
            "Upgrade nnx-fp8."
        )
    return values
