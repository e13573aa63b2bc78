"""A command's short `--help` and its full `--help-all`.

Each script declares a `Help`, which `arguments.py` and `command_line.py` ask before they parse.
Tyro draws the pages, from the docstrings of the function or the dataclasses that declare the flags.
"""

import contextlib
import dataclasses
import inspect
import re
import textwrap
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any

import docstring_parser
import tyro


def flag(name: str) -> str:
    """Returns the flag for a parameter's name: "--batch-size" for "batch_size"."""
    return "--" + name.replace("_", "-")


def with_flags(text: str, names: Collection[str]) -> str:
    """Rewrites each of `names` that stands in backticks as its flag, unless it names an extra."""
    return re.sub(r"`(\w+)`(?! extra\b)", lambda m: flag(m[1]) if m[1] in names else m[0], text)


@dataclasses.dataclass(frozen=True)
class Help:
    """A command's examples, and its choice of flags for `--help`. Each script has one, as `HELP`.

    A flag's type, default and text are read from the function or dataclass that declares it.
    """

    examples: str
    """Lines for a shell: each command under a comment that says what it does."""
    common: Sequence[str] = ()
    """The names of the flags that `--help` shows, each with the first sentence of its text. If
    empty, `--help` shows as much as `--help-all`."""

    def exit_if_asked(
        self,
        argv: Sequence[str],
        description: str,
        groups: Mapping[str, Any],
        defaults: Mapping[str, Any],
    ) -> None:
        """Prints the help and exits if `argv` has -h, --help or --help-all, whatever else it has.

        Args:
            argv: The words after the command's name.
            description: What the command does.
            groups: The functions or dataclasses whose parameters are the flags, by their titles.
            defaults: Values to show in place of those parameters' own defaults, by name.
        """
        words = argv[: argv.index("--")] if "--" in argv else argv
        wants_all = "--help-all" in words or "--help_all" in words
        if not (wants_all or "--help" in words or "-h" in words):
            return
        only = () if wants_all else self.common
        for paragraph in description.split("\n\n"):
            print(textwrap.fill(paragraph, 80, break_on_hyphens=False), end="\n\n")
        with contextlib.suppress(SystemExit):  # Tyro exits once it has printed the flags.
            schema = _help_schema(groups, defaults, only)
            tyro.cli(schema, args=["--help"], description="", config=(tyro.conf.OmitArgPrefixes,))
        print("", inspect.cleandoc(self.examples), sep="\n")
        if not wants_all:
            print("\n--help-all lists every flag, and explains each in full.")
        raise SystemExit(0)


def _help_schema(
    groups: Mapping[str, Any], defaults: Mapping[str, Any], only: Sequence[str]
) -> type:
    """Builds the dataclass from which tyro prints a help: of every flag, or briefly of `only`."""
    parameters = {title: inspect.signature(owner).parameters for title, owner in groups.items()}
    names = {name for group in parameters.values() for name in group} - {"model"}
    fields: dict[str, Any] = {}
    for title, owner in groups.items():
        # A dataclass inherits the texts of its fields, and the nearest class's text wins.
        sources = owner.__mro__[-2::-1] if isinstance(owner, type) else [owner]
        documented = (x for s in sources for x in docstring_parser.parse_from_object(s).params)
        texts = {x.arg_name: " ".join(x.description.split()) for x in documented if x.description}
        for name, parameter in parameters[title].items():
            text = with_flags(texts.get(name, ""), names)
            default = defaults.get(name, parameter.default)
            # An empty default is never printed. Nor, beside a first sentence, is None or False.
            is_empty = default in ((), parameter.empty)
            is_unset = is_empty or (only and (default is None or default is False))
            shown = tyro.conf.arg(
                help=re.split(r"(?<=[^.]\.) ", text)[0] if only else text,
                help_behavior_hint="" if is_unset else None,
            )
            given = () if default is parameter.empty else (default,)
            fields[name] = (name, Annotated[parameter.annotation, shown], *given)

    def group_of(names: Collection[str], about: str = "") -> type:
        chosen = [fields[name] for name in names]
        return dataclasses.make_dataclass("F", chosen, namespace={"__doc__": about}, kw_only=True)

    if only or len(groups) == 1:
        return group_of(only or fields)
    boxes = [(title, group_of(parameters[title], x.__doc__)) for title, x in groups.items()]
    return dataclasses.make_dataclass("Flags", boxes)
