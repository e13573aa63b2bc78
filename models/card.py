"""A model's description, which checkpoints store so that it can be built again from them alone."""

import dataclasses
import glob
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from flax import nnx
from jax.typing import DTypeLike

from nnx_fp8 import models
from nnx_fp8.conversion import compression, lora
from nnx_fp8.conversion.converting import convert
from nnx_fp8.conversion.kernels import chosen_kernels
from nnx_fp8.errors import UserError
from nnx_fp8.layers.kinds import OwnParam, matmul_layers
from nnx_fp8.layers.site import path_name
from nnx_fp8.layers.weights import Compressed, Frozen, retype
from nnx_fp8.models.config import GPTConfig, TransformerConfig, ViTConfig
from nnx_fp8.models.transformer import Transformer
from nnx_fp8.recipes import Cast, Recipe, RecipeLike, recipe_from_json, recipe_to_json

CONFIGS: dict[str, type[TransformerConfig]] = {"gpt": GPTConfig, "vit": ViTConfig}


@dataclasses.dataclass(frozen=True)
class Card:
    config: TransformerConfig
    recipe: Recipe | None
    """That of the first layer that is in FP8, and of every layer not named below."""
    other_recipes: Mapping[str, Recipe | None]
    """The layers that have another recipe or none, by path."""
    compressed: Mapping[str, Cast] = dataclasses.field(default_factory=dict)
    """The layers whose kernels are stored in FP8, and how."""
    adapters: Mapping[str, tuple[int, float]] = dataclasses.field(default_factory=dict)
    """The rank and the alpha of each layer's adapter."""
    trainable: Sequence[str] = ()
    """The Params that train, beside any adapters, in a model whose others are frozen."""
    origin: str = ""
    widened: Sequence[str] = ()
    """The layers whose kernels are float32 among narrower weights, as `merge_lora` leaves them."""
    adapted_parts: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    """For an adapter that changes only some of a fused kernel's matrices, their places."""

    @classmethod
    def of(cls, model: Any) -> "Card":
        # A site that `convert(trace=...)` added is not in the model that the config builds.
        built = {
            p: x for p, x in matmul_layers(model).items() if x.site and type(x) is not OwnParam
        }
        recipes = {path: layer.recipe for path, layer in built.items()}
        first = next((recipe for recipe in recipes.values() if recipe is not None), None)
        others = {path: recipe for path, recipe in recipes.items() if recipe != first}
        kernels = {path: layer.kernel for path, layer in built.items()}
        compressed = {path: k.cast for path, k in kernels.items() if isinstance(k, Compressed)}
        adapters = {path: (a.rank, a.alpha) for path, a in lora.adapters_in(model).items()}
        params = nnx.to_flat_state(nnx.state(model, nnx.All(nnx.Param, nnx.Not(nnx.LoRAParam))))
        is_partial = adapters or nnx.state(model, nnx.All(Frozen, nnx.Not(Compressed)))
        trainable = tuple(path_name(path) for path, _ in params if is_partial)
        widened = tuple(
            path
            for path, kernel in kernels.items()
            if kernel is not None and path not in compressed and kernel.dtype == "float32"
            if model.config.param_dtype != "float32"
        )
        parts = {path: a.parts for path, a in lora.adapters_in(model).items() if a.parts}
        return cls(
            model.config,
            first,
            others,
            compressed,
            adapters,
            trainable,
            model.origin,
            widened,
            parts,
        )

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Card":
        """A field that `stored` lacks takes its default. An unknown one is a TypeError."""
        others = {path: recipe_from_json(x) for path, x in stored.get("other_recipes", {}).items()}
        return cls(
            CONFIGS[stored["type"]](**stored["config"]),
            recipe_from_json(stored["recipe"]),
            others,
            {path: Cast.from_json(x) for path, x in stored.get("compressed", {}).items()},
            {path: (rank, alpha) for path, (rank, alpha) in stored.get("adapters", {}).items()},
            tuple(stored.get("trainable", ())),
            json.dumps(stored["origin"]) if stored.get("origin") else "",
            tuple(stored.get("widened", ())),
            {path: tuple(parts) for path, parts in stored.get("adapted_parts", {}).items()},
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "type": "gpt" if isinstance(self.config, GPTConfig) else "vit",
            "config": dataclasses.asdict(self.config),
            "recipe": recipe_to_json(self.recipe),
            "other_recipes": {path: recipe_to_json(x) for path, x in self.other_recipes.items()},
            "compressed": {path: cast._asdict() for path, cast in self.compressed.items()},
            "adapters": dict(self.adapters),
            "trainable": self.trainable,
            "origin": json.loads(self.origin or "{}"),
            "widened": self.widened,
            "adapted_parts": dict(self.adapted_parts),
        }

    def apply(self, model: Any, rngs: nnx.Rngs) -> None:
        """Gives all that it describes to a model that was built with `config` and `recipe`."""
        wanted = dict.fromkeys(Card.of(model).other_recipes, self.recipe) | {**self.other_recipes}
        convert(model, wanted)
        changed = self.compressed or self.widened
        for path, layer in chosen_kernels(model, None, None).items() if changed else ():
            if path in self.compressed:
                compression.store(layer, self.compressed[path])
            elif path in self.widened:
                layer.kernel.set_raw_value(layer.kernel[...].astype("float32"))
        for rank, alpha in dict.fromkeys(self.adapters.values()):
            paths = [path for path, own in self.adapters.items() if own == (rank, alpha)]
            spared = [glob.escape(path) for path in self.trainable]
            lora.add_lora(model, rank, alpha=alpha, include=paths, trainable=spared, rngs=rngs)
        if self.trainable and not self.adapters:
            for parts, param in nnx.to_flat_state(nnx.state(model, nnx.Param)):
                if path_name(parts) not in self.trainable:
                    retype(param, Frozen)
        for path, adapter in lora.adapters_in(model).items() if self.adapted_parts else ():
            adapter.parts = self.adapted_parts.get(path, ())
        model.origin = self.origin


class ZooModel(nnx.Module):
    """What GPT and ViT share: a card in their checkpoints, and loading from Hugging Face."""

    config_class: ClassVar[type[TransformerConfig]]
    transformer: Transformer
    origin = ""
    """What the Hugging Face model that the weights came from said, as JSON. Exports repeat it."""

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike,
        *,
        recipe: RecipeLike = "delayed",
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike | None = None,
        compressed: bool = False,
        revision: str | None = None,
        image_size: int | None = None,
    ) -> Self:
        """Loads a model from a Hugging Face name or folder, or PEFT's, one array at a time.

        With `compressed`, the blocks' kernels are stored in FP8, as by `fp8.compress`. Those of an
        FP8 checkpoint then keep their own values and scales. `revision` is a branch, tag or commit
        on the hub. A ViT takes pictures of another `image_size` by resampling its positions.
        """
        source = models.open_source(name, revision=revision).expecting(cls.config_class)
        if image_size is not None and cls.config_class is not ViTConfig:
            raise UserError(f"{name} is a language model, so it has no `image_size`. Drop that.")
        changes: dict[str, Any] = {
            "dtype": dtype,
            "param_dtype": param_dtype,
            "image_size": image_size,
        }
        return source.load(recipe, compressed=compressed, **changes)

    @property
    def recipe(self) -> Recipe | None:
        """The first layer's recipe, which `convert` may have changed since it was built."""
        return getattr(self.transformer.parts[0].mixer.qkv, "recipe", None)

    def checkpoint_metadata(self) -> dict[str, Any]:
        """What `save` and `train` store for `load_run`, which could not build a user's subclass."""
        return {"model": Card.of(self).to_dict()} if ZooModel in type(self).__bases__ else {}
