"""Reads and writes the file of flags that --config takes, and that a run keeps as config.yaml.

The file is YAML or JSON, with one value or one list for each key. Numbers are read as text, so that
`command_line.py` can parse each value exactly as it would after its flag.
"""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from nnx_fp8.errors import UserError

VERSION = 1
MAX_SIZE = 100_000
"""The most bytes in a file, and the most characters once its aliases are spelled out."""

_TOO_LARGE = f"is over the limit of {MAX_SIZE:,} bytes. It should hold only flags."
_NESTED = "is nested. The limit for a key is one value, or one list of values."


def _text(_: Any, node: yaml.ScalarNode) -> str:
    """Returns a YAML number or date as the text that was written, in a form that Python parses."""
    return re.sub(r"(?i)\.(inf|nan)$", r"\1", node.value)  # Python spells them without a dot.


class _Loader(yaml.SafeLoader):
    """A YAML loader that keeps numbers and dates as text, and a mapping as a tuple of its pairs.

    By YAML's own rules, `steps: 0100` would be octal, and `out: 1.10` the folder 1.1. The pairs let
    `read` notice a repeated key.
    """


for _kind in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _text)
for _kind in ("map", "set"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda x, n: tuple(x.construct_pairs(n)))


def read(path: Path) -> dict[str, Any]:
    """Returns a config file's keys, spelled with underscores, and their values.

    A value is a string, a bool, None or a list of those. A file that is nested, too large, of
    another version or with a repeated key raises `UserError`.
    """
    values, size = {}, 0
    for key, value in _pairs(path):
        parts = [key, *(value if isinstance(value, list) else [value])]
        if any(isinstance(part, list | tuple) for part in parts):
            raise UserError(f"In {path}, {key if isinstance(key, str) else 'a key'} {_NESTED}")
        if (size := size + sum(len(str(part)) for part in parts)) > MAX_SIZE:
            raise UserError(f"--config {path}, with its aliases spelled out, {_TOO_LARGE}")
        if (name := str(key).replace("-", "_")) in values:
            raise UserError(f"--config {path} sets {name} twice. Remove one of the two.")
        values[name] = value
    if str(version := values.pop("version", VERSION)) != str(VERSION):
        raise UserError(
            f"{path} has version {version}, and this nnx-fp8 reads version {VERSION}. "
            "Upgrade nnx-fp8."
        )
    return values


def _pairs(path: Path) -> tuple[tuple[Any, Any], ...]:
    """Parses the file as JSON or YAML, and returns its top-level keys and values, in order."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_SIZE + 1)
        if len(content) > MAX_SIZE:
            raise UserError(f"--config {path} {_TOO_LARGE}")
        try:  # JSON comes first, since YAML refuses some of it, such as indenting by tabs.
            pairs = json.loads(content, parse_int=str, parse_float=str, object_pairs_hook=tuple)
        except ValueError:
            pairs = yaml.load(content, _Loader)
    except RecursionError:
        raise UserError(f"--config {path} {_NESTED}") from None
    except OSError as error:
        raise UserError(f"Cannot read --config {path}: {error.strerror}.") from error
    except yaml.YAMLError as error:
        cause = str(error).replace('"<byte string>"', path.name)
        raise UserError(f"--config {path} is neither YAML nor JSON: {cause}") from error
    if not isinstance(pairs, tuple):
        raise UserError(f"--config {path} must hold lines such as `learning_rate: 3e-4`.")
    return pairs


def to_text(sections: Iterable[Mapping[str, Any]]) -> str:
    """Returns a config file's YAML: its version, then each section after an empty line."""
    sections = [{"version": VERSION}, *sections]
    return "\n".join(yaml.safe_dump(s, sort_keys=False, allow_unicode=True) for s in sections)
