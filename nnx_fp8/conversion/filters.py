"""Resolves the `include=` and `exclude=` of `convert`, `compress` and `add_lora` to layers.

A filter is a glob over layers' paths, a function of a path and a layer, or a list of these.
"""

import fnmatch
from collections.abc import Callable, Sequence
from typing import Any

from flax import nnx

from nnx_fp8.conversion.report import collapsed
from nnx_fp8.errors import UserError
from nnx_fp8.layers.kinds import LayerKind
from nnx_fp8.layers.site import path_name

Filter = str | Sequence[str] | Callable[[str, nnx.Module], bool] | None
NOT_INCLUDED = "not included"


def left_out(
    model: nnx.Module, layers: dict[str, LayerKind], include: Filter, exclude: Filter
) -> dict[str, str]:
    """Returns the paths of the layers that the filters leave out, each with the reason."""
    chosen = layers if include is None else matching(model, layers, "include", include)
    reasons = {path: NOT_INCLUDED for path in layers if path not in chosen}
    return reasons | dict.fromkeys(matching(model, layers, "exclude", exclude), "excluded")


def matching(
    model: nnx.Module, layers: dict[str, LayerKind], name: str, wanted: Filter
) -> set[str]:
    """Returns the paths of the layers that the filter `wanted` matches.

    A glob or function that matches no layer raises a `UserError`, which calls the filter `name`.
    """
    tests = [wanted] if isinstance(wanted, str) or callable(wanted) else list(wanted or ())
    aliases = _aliases_in(model) if tests else {}

    def matches(test: Any, path: str, layer: nnx.Module) -> bool:
        if callable(test):
            return test(path, layer)
        # A glob also matches all that lies under its path, and a Param's further sites, whose paths
        # end in "@2" and so on.
        return any(fnmatch.fnmatchcase(path, glob) for glob in (test, f"{test}[.@]*"))

    found: set[str] = set()
    for test in tests:
        hits = {
            path
            for path, layer in layers.items()
            if any(matches(test, p, layer.module) for p in aliases.get(id(layer.module), [path]))
        }
        if not hits:
            known = collapsed(layers) if len(layers) > 20 else layers
            raise UserError(f"{name}={test!r} matches no layer. The layers: {', '.join(known)}.")
        found |= hits
    return found


def _aliases_in(model: nnx.Module) -> dict[int, list[str]]:
    """Maps each module's id to all of its paths, since a filter may name a shared layer by any."""
    paths: dict[int, list[str]] = {}

    def visit(node: Any, path: tuple, ancestors: frozenset[int]) -> None:
        paths.setdefault(id(node), []).append(path_name(path))
        for key, child in nnx.iter_children(node, graph=True):
            if isinstance(child, nnx.Pytree) and id(child) not in ancestors:
                visit(child, (*path, key), ancestors | {id(child)})

    visit(model, (), frozenset([id(model)]))
    return paths
