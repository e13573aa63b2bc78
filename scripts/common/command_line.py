"""The `main` of both training scripts: it reads their flags, and then trains or dry-runs the job.

The command line overrides a config file, which overrides the preset. The result is a `Flags`
(`flags.py`), from which the script makes its `Job` (`job.py`). JAX is imported only after the flags
have been checked, so that the help and most mistakes are answered at once.
"""

import dataclasses
import difflib
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

import tyro

from nnx_fp8.data import remote
from nnx_fp8.data.options import DataOptions
from nnx_fp8.errors import UserError
from nnx_fp8.recipes import RECIPES
from nnx_fp8.scripts.common import config_file
from nnx_fp8.scripts.common.arguments import exit_on_signal, parse, short_errors
from nnx_fp8.scripts.common.flags import (
    DEFAULT_PRESET,
    RECIPE_FIELDS,
    Cluster,
    Flags,
    RunOptions,
    recipe_defaults,
)
from nnx_fp8.scripts.common.help_pages import Help, flag
from nnx_fp8.scripts.common.presets import LORA_TUNING
from nnx_fp8.training.config import OptimizerConfig, TrainConfig

if TYPE_CHECKING:
    from nnx_fp8.scripts.common.job import Job


def run_training(
    make_job: "Callable[[Flags], Job]",
    argv: Sequence[str] | None,
    description: str,
    help: Help,
    *,
    data: type[DataOptions],
    models: Mapping[str, Any],
    schedules: Mapping[str, Mapping[str, Any]],
    fine_tuning: Mapping[str, Any],
    out: str,
    run: "Callable[[Job], object]" = lambda job: job.train(),
) -> None:
    """Parses a training script's flags, and then runs or dry-runs the job that they describe.

    Args:
        make_job: Builds the script's job from the flags.
        argv: The words of the command line. None takes them from `sys.argv`.
        description: What the script does, for its help.
        help: The help's examples, and its choice of flags.
        data: The dataclass of options for the script's kind of data. Its fields become flags.
        models: The model's config for each preset, by name. Its fields become flags too.
        schedules: The defaults of the other flags, for each preset.
        fine_tuning: The defaults that replace a preset's under --init-from without --preset.
        out: The default of --out.
        run: What to do with the job, unless this is a dry run.
    """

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
    parser = _Parser(groups, list(models))
    argv = sys.argv[1:] if argv is None else argv
    with exit_on_signal(), short_errors(parser.names):
        # The preset is looked up before parsing, so that the help and errors show its defaults.
        named = [
            name for name in re.findall(r"--preset[= ](\S+)", " ".join(argv)) if name in models
        ]
        chosen = named[-1] if named else DEFAULT_PRESET
        shown = {"preset": chosen, **preset(chosen)}
        description += " The defaults shown are those of the chosen --preset."
        help.exit_if_asked(argv, description, parser.groups, shown)
        given = parser.parse(argv, shown)
        if path := given.get("config"):
            given = _override(
                parser.parse_file(Path(remote.local(path)).expanduser()), given, preset
            )
        defaults = preset(given.get("preset", DEFAULT_PRESET))
        if given.get("init_from") and "preset" not in given:
            defaults = {"out": out, **fine_tuning} | (LORA_TUNING if given.get("lora_rank") else {})
        flags = Flags(given, defaults)
        flags.check()

        from nnx_fp8.numerics.hardware import use_kernels  # These import JAX.
        from nnx_fp8.scripts.common.devices import cached_compiles

        with cached_compiles(flags.build(Cluster)), use_kernels(flags.build(RunOptions).kernels):
            if flags.build(RunOptions).dry_run:
                from nnx_fp8.scripts.common.dry_run import dry_run

                dry_run(make_job, flags)
            else:
                run(make_job(flags))


def _override(
    file: dict[str, Any], line: dict[str, Any], preset: Callable[[str], dict[str, Any]]
) -> dict[str, Any]:
    """Returns a config file's values, overridden by those of the command line.

    A run's config.yaml spells out every value of its preset and its recipe, which would mask the
    choice of another on the command line. So such a choice drops the values that the file only had
    from its own preset or recipe, and the fields that the new recipe lacks.
    """
    for choice, defaults in (("preset", preset), ("recipe", recipe_defaults)):
        old = file.get(choice, getattr(RunOptions, choice))
        if (new := line.get(choice, old)) != old:
            repeated = defaults(old).items()
            inapplicable = RECIPE_FIELDS & defaults(old).keys() - defaults(new).keys()
            file = {
                k: v for k, v in file.items() if (k, v) not in repeated and k not in inapplicable
            }
    # --data and --mix both name the data, so either on the command line replaces the file's other.
    replaced = ["mix"] if line.get("data") else ["data", "val_data"] if line.get("mix") else []
    # The same goes for --steps and --epochs, which both give the length of the run.
    replaced += ["steps"] if line.get("epochs") else ["epochs"] if "steps" in line else []
    return {k: v for k, v in file.items() if k not in replaced} | line


class _Parser:
    """Parses flags into values of the right types, from a command line or a config file.

    Each value is checked only by itself. `Flags.check` checks them together, once all are known.
    """

    def __init__(self, groups: Mapping[str, Sequence[Any]], presets: Sequence[str]) -> None:
        self._types = {
            field.name: field.type
            for classes in groups.values()
            for cls in classes
            for field in dataclasses.fields(cls)
        } | {"preset": Literal[tuple(presets)]}
        self.names = self._types.keys() - {"variant"}  # Only a checkpoint sets the variant.
        self._types["variant"] = Annotated[Any, tyro.conf.Suppress]
        self.groups = {name: self._unchecked(classes) for name, classes in groups.items()}
        self._schema = dataclasses.make_dataclass("Flags", self.groups.items())

    def _unchecked(self, classes: Sequence[Any]) -> type:
        """Returns one dataclass with all the fields of `classes`, and without their validation.

        It is a subclass of them, so that the fields keep their docstrings for the help.
        """
        defaults: dict[str, Any] = {}
        for cls in classes:
            for field in dataclasses.fields(cls):
                defaults.setdefault(field.name, field.default)
        about = (classes[0].__doc__ or "").partition("\n")[0]
        if len(classes) > 1:
            about = "Each applies to some or all recipes, and each --recipe has its own defaults."
        return dataclasses.make_dataclass(
            classes[0].__name__,
            [(name, self._types[name], default) for name, default in defaults.items()],
            bases=tuple(classes),
            namespace={"__post_init__": lambda self: None, "__doc__": about},
            frozen=True,
            kw_only=True,
        )

    def parse(self, argv: Sequence[str], defaults: dict[str, Any]) -> dict[str, Any]:
        """Returns the values of the flags that occur in `argv`, by field name, and no others.

        `defaults` are only shown, in the message about a bad flag.
        """
        words = [word.partition("=")[0].replace("_", "-") for word in argv]
        for name in (flag(name) for name, kind in self._types.items() if get_origin(kind) is tuple):
            if words.count(name) > 1:  # The last one would silently replace the others.
                raise UserError(f"Give {name} once, followed by all of its values.")
        preset = Flags({}, defaults)
        default = self._schema(*map(preset.build, self.groups.values()))
        parsed = parse(self._schema, argv, default=default)
        return {
            name: value
            for group in vars(parsed).values()
            for name, value in vars(group).items()
            if flag(name) in words or flag(f"no_{name}") in words
        }

    def parse_file(self, path: Path) -> dict[str, Any]:
        """Returns a config file's values by field name, parsed like the flags of those names."""
        pairs = config_file.read(path).items()
        argv = [word for name, value in pairs for word in self._as_arguments(path, name, value)]
        try:
            return self.parse(argv, {})
        except SystemExit:
            raise UserError(f"The value above is from {path}. Correct it there.") from None

    def _as_arguments(self, path: Path, name: str, value: Any) -> list[str]:
        """Returns the command-line words for one key and value of the config file at `path`."""
        if name not in self.names or name == "config":
            close = difflib.get_close_matches(name, self.names - {"config"}, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else "Its keys are those of --help-all."
            raise UserError(f"{path} has the unknown key {name!r}. {hint}")
        kind = self._types[name]
        if get_origin(kind) is tuple and isinstance(value, list | None):
            return [flag(name), *map(str, value or [])]
        if value is None and type(None) not in get_args(kind):  # It would become the text "None".
            raise UserError(f"In {path}, {name} has no value. Give it one, or remove it.")
        if kind in (int, int | None) and re.fullmatch(r"\d+\.0", str(value)):
            value = value.removesuffix(".0")  # Some programs write every number as a float.
        is_switch = kind is bool
        if isinstance(value, list) or is_switch != isinstance(value, bool):
            wanted = "true or false" if is_switch else f"one value, as after {flag(name)}"
            raise UserError(f"In {path}, {name} must be {wanted}, not {value!r:.80}.")
        if is_switch:
            return [flag(name if value else f"no_{name}")]
        return [f"{flag(name)}={value}"]
