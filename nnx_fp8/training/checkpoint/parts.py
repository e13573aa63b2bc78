"""The parts of a checkpoint, and what is stored about each beside its arrays.

A part is the model, its optimizer, or further state under a name of the user's. `saving.py` writes
each part's description into the metadata, and `restoring.py` checks an object against it.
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

# Names that further state cannot have. `train` passes it to a user's functions by name, and
# already uses these for other arguments.
_RESERVED = (*MAIN, "batch", "step", "key")


def by_name(model: Any, optimizer: nnx.Optimizer | None, state: State | None) -> dict[str, Any]:
    """Returns the model, any optimizer and any further state as one dict, by their parts' names."""
    main = {"model": model} if optimizer is None else {"model": model, "optimizer": optimizer}
    return main | checked_state(state)


def checked_state(state: State | None) -> dict[str, Any]:
    """Validates a user's `state=`, and returns it sorted by name, so its order cannot matter."""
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
    """Returns a part's folder name under `arrays/`. The prefix avoids names that Orbax reserves."""
    return part if part in MAIN else f"state_{part}"


def describe(node: Any, entries: Mapping[str, Entry]) -> dict[str, Any]:
    """Returns the metadata that a restore needs about a model or further state, beside its arrays.

    That is the names of its optional arrays, each layer's recipe, and each adapter's alpha.
    """
    optional = {
        kind: [name for name, entry in entries.items() if isinstance(entry.owner, cls)]
        for kind, cls in OPTIONAL.items()
    }
    recipes = {path: recipe_to_json(recipe) for path, recipe in recipes_of(node).items()}
    description = {"optional": optional, "layer_recipes": recipes}
    return description | ({"lora_alphas": alphas} if (alphas := alphas_of(node)) else {})


def description_in(metadata: Mapping[str, Any], part: str) -> Mapping[str, Any]:
    """Returns what `describe` stored for a part. For the optimizer, that is the model's."""
    return metadata if part in MAIN else metadata[FURTHER][part]


def recipes_of(node: Any) -> dict[str, Recipe]:
    """Returns the recipe of each layer that is in FP8, by its path."""
    return {path: layer.recipe for path, layer in matmul_layers(node).items() if layer.recipe}


def alphas_of(node: Any) -> dict[str, float]:
    """Returns each LoRA adapter's alpha by path. It is no array, so the metadata stores it."""
    return {path: adapter.alpha for path, adapter in adapters_in(node).items()}
