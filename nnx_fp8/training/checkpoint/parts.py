"""The parts of a checkpoint, and what is stored about each beside its arrays.

A part is the model, its optimizer, or further state under a name of the user's.
"""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from nnx_fp8.conversion.lora import adapters_in
from nnx_fp8.errors import UserError
from nnx_fp8.layers.kinds import matmul_layers
from nnx_fp8.recipes import Recipe, recipe_to_json
from nnx_fp8.scaling.meta import Fp8Meta
from nnx_fp8.scaling.seeds import RoundingSeed
from nnx_fp8.training.checkpoint.entries import Entry

State = Mapping[str, Any]
"""NNX objects by name."""

MAIN = ("model", "optimizer")
# The metadata's key for the descriptions of further state. The model's lies at the top.
FURTHER = "further_state"
# State that a model may gain or lose between a save and a restore. All else must match.
OPTIONAL: dict[str, Any] = {"meta": Fp8Meta, "rng": (nnx.RngState, RoundingSeed)}

# `train` hands a user's functions what they name, so these are taken as well.
_RESERVED = (*MAIN, "batch", "step", "key")


def by_name(model: Any, optimizer: nnx.Optimizer | None, state: State | None) -> dict[str, Any]:
    main = {"model": model} if optimizer is None else {"model": model, "optimizer": optimizer}
    return main | checked_state(state)


def checked_state(state: State | None) -> dict[str, Any]:
    """Further state in the order of its names, so that the order given changes nothing."""
    if state is None:
        return {}
    if not isinstance(state, dict):
        raise UserError(
            f'state must be a dict such as {{"average": copy}}, not a {type(state).__name__}.'
        )
    for name, node in state.items():
        if not (isinstance(name, str) and name.isidentifier()) or name in _RESERVED:
            raise UserError(
                f"{name!r} cannot name further state. Use a name that an argument could have, "
                f"other than {', '.join(_RESERVED)}."
            )
        if not isinstance(node, nnx.Pytree):
            raise UserError(
                f"The state {name!r} is a {type(node).__name__}, which cannot be updated in place. "
                "Give an NNX object, such as nnx.clone(model) or nnx.Dict(x=nnx.Variable(array))."
            )
    return dict(sorted(state.items()))


def item_of(part: str) -> str:
    """A part's folder among the arrays. The prefix keeps it from the names that Orbax reserves."""
    return part if part in MAIN else f"state_{part}"


def describe(node: Any, entries: Mapping[str, Entry]) -> dict[str, Any]:
    """What a restore must know of a model, or of further state, that its arrays do not say."""
    optional = {
        kind: [name for name, entry in entries.items() if isinstance(entry.owner, cls)]
        for kind, cls in OPTIONAL.items()
    }
    recipes = {path: recipe_to_json(recipe) for path, recipe in recipes_of(node).items()}
    description = {"optional": optional, "layer_recipes": recipes}
    return description | ({"lora_alphas": alphas} if (alphas := alphas_of(node)) else {})


def description_in(metadata: Mapping[str, Any], part: str) -> Mapping[str, Any]:
    """What `describe` gave. An optimizer has its model's."""
    return metadata if part in MAIN else metadata[FURTHER][part]


def recipes_of(node: Any) -> dict[str, Recipe]:
    """The recipe of each layer that is in FP8, by its path."""
    return {path: layer.recipe for path, layer in matmul_layers(node).items() if layer.recipe}


def alphas_of(node: Any) -> dict[str, float]:
    """Alpha scales an adapter's output but is not among its arrays, so it is stored apart."""
    return {path: adapter.alpha for path, adapter in adapters_in(node).items()}
