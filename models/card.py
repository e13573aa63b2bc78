"""A model's description, which checkpoints store so that it can be built again from them alone."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from flax import nnx

from nnx_fp8.conversion import convert, fp8_part, matmul_layers
from nnx_fp8.layers.own_params import ParamSite
from nnx_fp8.models.config import GPTConfig, TransformerConfig, ViTConfig
from nnx_fp8.recipes import RECIPES, Recipe

CONFIGS: dict[str, type[TransformerConfig]] = {"gpt": GPTConfig, "vit": ViTConfig}


@dataclasses.dataclass(frozen=True)
class Card:
    config: TransformerConfig
    recipe: Recipe | None
    """That of the first layer that is in FP8, and of every layer not named below."""
    other_recipes: Mapping[str, Recipe | None]
    """The layers that have another recipe or none, by path."""

    @classmethod
    def of(cls, model: Any) -> "Card":
        parts = {path: fp8_part(layer) for path, layer in matmul_layers(model).items()}
        # A site that `convert(trace=...)` added is not in the model that the config builds.
        built = {path: p for path, p in parts.items() if p and not isinstance(p, ParamSite)}
        recipes = {path: part.recipe for path, part in built.items()}
        first = next((recipe for recipe in recipes.values() if recipe is not None), None)
        others = {path: recipe for path, recipe in recipes.items() if recipe != first}
        return cls(model.config, first, others)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Card":
        """A field that `stored` lacks takes its default. An unknown one is a TypeError."""
        others = {path: _recipe(fields) for path, fields in stored.get("other_recipes", {}).items()}
        return cls(CONFIGS[stored["type"]](**stored["config"]), _recipe(stored["recipe"]), others)

    def to_dict(self) -> dict[str, Any]:
        return {
            "type": "gpt" if isinstance(self.config, GPTConfig) else "vit",
            "config": dataclasses.asdict(self.config),
            "recipe": _fields(self.recipe),
            "other_recipes": {path: _fields(recipe) for path, recipe in self.other_recipes.items()},
        }

    def mix(self, model: nnx.Module) -> None:
        """Gives the other recipes to their layers, in a model that was built with `recipe`."""
        for recipe in dict.fromkeys(self.other_recipes.values()):
            paths = [path for path, own in self.other_recipes.items() if own == recipe]
            convert(model, recipe, include=paths)


def _fields(recipe: Recipe | None) -> dict[str, Any] | None:
    return None if recipe is None else {"name": recipe.name, **dataclasses.asdict(recipe)}


def _recipe(fields: Mapping[str, Any] | None) -> Recipe | None:
    if fields is None:
        return None
    return RECIPES[fields["name"]](**{k: v for k, v in fields.items() if k != "name"})
