"""Compares a model's recipes with a checkpoint's, layer by layer, or applies the stored ones.

`restoring.py` uses it to report the layers that differ, and for `restore(..., convert=True)`.
"""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nnx_fp8.conversion import convert
from nnx_fp8.data.messages import some
from nnx_fp8.errors import UserError
from nnx_fp8.layers.kinds import matmul_layers
from nnx_fp8.recipes import UnknownRecipe, recipe_from_json, recipe_to_json
from nnx_fp8.sharding import mesh_of, using
from nnx_fp8.training.checkpoint.parts import recipes_of

Stored = Mapping[str, Mapping[str, Any]]


def differences(model: Any, stored: Stored) -> dict[str, tuple[str, str]]:
    """Returns `(stored recipe, own recipe)`, in words, for each layer in which the two differ."""
    own, found = recipes_of(model), {}
    for path in {**stored, **own}:
        there, here = _with_defaults(stored.get(path)), recipe_to_json(own.get(path))
        if there != here:
            found[path] = _label(there, here), _label(here, there)
    return found


def _with_defaults(recipe: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """Adds to a stored recipe the fields that are newer than it, if it can be built here."""
    with contextlib.suppress(UnknownRecipe, TypeError):
        return recipe_to_json(recipe_from_json(recipe))
    return recipe


def _label(recipe: Mapping[str, Any] | None, other: Mapping[str, Any] | None) -> str:
    """Returns a recipe's name, with the fields that differ if `other` has the same name."""
    if recipe is None:
        return "none"
    if other is None or other["name"] != recipe["name"]:
        return recipe["name"]
    fields = [f"{k}={v!r}" for k, v in recipe.items() if k != "table" and other.get(k) != v]
    return f"{recipe['name']}({', '.join(fields) or 'with other casts'})"


def apply(model: Any, stored: Stored | None, folder: Path) -> None:
    """Gives each layer its stored recipe, and takes the others out of FP8."""
    if stored is None:
        raise UserError(
            f"{folder} was saved before checkpoints held their recipes. Call fp8.convert on the "
            "model yourself, and leave out convert=True."
        )
    layers = matmul_layers(model)
    changed = [path for path in differences(model, stored) if path in layers]
    if recipes := {path: recipe_from_json(stored.get(path)) for path in changed}:
        with using(mesh_of(model)):  # New metas then lie where the weights do.
            convert(model, recipes)
    if left := list(differences(model, stored)):
        raise UserError(
            f"{folder} has recipes for {some(left, 3)}, and this model has no such layers to "
            "convert. Build it as it was when it was saved. If it multiplies by its own Params, "
            "first call fp8.convert(model, trace=...), in any recipe."
        )
