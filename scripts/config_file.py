"""The file of flags that --config reads, in YAML or JSON, and that a run writes as config.yaml."""

import collections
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
_FLAT = "The limit for a key is one value, or one list of values."


class _Loader(yaml.SafeLoader):
    """Leaves numbers and dates as text, for the flag that they belong to to convert.

    By YAML's own rules, `steps: 0100` is octal, and `out: 1.10` is the folder 1.1.
    """

    def __init__(self, content: bytes):
        super().__init__(content)
        self._size = 0
        self._sizes: dict[yaml.Node | None, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        """Counts an alias as all that it stands for. A few lines of them can mean gigabytes."""
        before, is_alias = self._size, self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        if is_alias:  # A node that has no size yet contains itself.
            self._size += self._sizes.get(node, MAX_SIZE + 1)
        else:
            self._size += 1 + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
            self._sizes[node] = self._size - before
        if self._size > MAX_SIZE:
            raise UserError(f"The --config file, with its aliases spelled out, {_TOO_LARGE}")
        return node

    def construct_text(self, node: yaml.ScalarNode) -> str:
        return re.sub(r"(?i)\.(inf|nan)$", r"\1", node.value)  # Python spells them without a dot.

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _refuse_repeats(key.value for key, _ in node.value)
        return super().construct_mapping(node, deep)


for _kind in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.construct_text)


def read(path: Path) -> dict[Any, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_SIZE + 1)
        if len(content) > MAX_SIZE:
            raise UserError(f"--config {path} {_TOO_LARGE}")
        values = _parse(content)
    except RecursionError:
        raise UserError(f"--config {path} is nested. {_FLAT}") from None
    except OSError as error:
        raise UserError(f"Cannot read --config {path}: {error.strerror}.") from error
    except yaml.YAMLError as error:
        cause = str(error).replace('"<byte string>"', path.name)
        raise UserError(f"--config {path} is neither YAML nor JSON: {cause}") from error
    if not isinstance(values, dict):
        raise UserError(f"--config {path} must hold lines such as `learning_rate: 3e-4`.")
    for key, value in values.items():
        items = value if isinstance(value, list) else [value]
        if any(isinstance(item, dict | list | tuple | set) for item in items):
            raise UserError(f"In {path}, {key} is nested. {_FLAT}")
    version = values.pop("version", VERSION)
    if str(version) != str(VERSION):
        raise UserError(
            f"{path} has version {version}, and this nnx-fp8 reads version {VERSION}. "
            "Upgrade nnx-fp8."
        )
    return values


def to_text(sections: Iterable[Mapping[str, Any]]) -> str:
    """YAML, with an empty line between the sections."""
    sections = [{"version": VERSION}, *sections]
    return "\n".join(yaml.safe_dump(s, sort_keys=False, allow_unicode=True) for s in sections)


def _parse(content: bytes) -> Any:
    def to_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        _refuse_repeats(key for key, _ in pairs)
        return dict(pairs)

    try:  # JSON comes first, since YAML refuses some of it, such as indenting by tabs.
        return json.loads(content, parse_int=str, parse_float=str, object_pairs_hook=to_dict)
    except (json.JSONDecodeError, UnicodeDecodeError):
        return yaml.load(content, _Loader)


def _refuse_repeats(keys: Iterable[Any]) -> None:
    counts = collections.Counter(str(key).replace("-", "_") for key in keys)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise UserError(f"The --config file sets {repeated[0]} twice. Remove one of the two.")
