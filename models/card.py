"""A model's description, or card, which checkpoints store so that they alone can rebuild the model.

`ZooModel`, the base class of `GPT` and `ViT`, hands the card to `training.save`. `io/loading.py`
reads it back, and `weights.build` makes a model from it.
"""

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
    """Everything about a zoo model but its arrays: the config, and what was done to each layer.

    That is each layer's recipe, and whether it is compressed, frozen or has an adapter.
    """

    config: TransformerConfig
    recipe: Recipe | None
    """The recipe of the first layer that is in FP8, and of every layer not in `other_recipes`."""
    other_recipes: Mapping[str, Recipe | None]
    """The layers that have another recipe or none, by path."""
    compressed: Mapping[str, Cast] = dataclasses.field(default_factory=dict)
    """The layers whose kernels are stored in FP8, by path, each with its format and scaling."""
    adapters: Mapping[str, tuple[int, float]] = dataclasses.field(default_factory=dict)
    """The rank and the alpha of each layer's adapter."""
    trainable: Sequence[str] = ()
    """In a partly frozen model, the paths of the Params that still train, adapters aside."""
    origin: str = ""
    """The JSON files of the Hugging Face model that the weights came from, as `ZooModel.origin`."""
    widened: Sequence[str] = ()
    """The layers whose kernels are float32 among narrower weights, as `merge_lora` leaves them."""
    adapted_parts: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    """For an adapter that changes only some of a fused kernel's matrices, their indices."""

    @classmethod
    def of(cls, model: Any) -> "Card":
        """Describes a GPT or ViT as it stands. The model may be abstract, from `nnx.eval_shape`."""
        # Leave out the sites that `convert(trace=...)` added. The config does not build those.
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
        """Reads a card from the JSON form that `to_dict` gives.

        A field that `stored` lacks takes its default. An unknown config field is a TypeError.
        """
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
        """Returns the card as plain data, for a checkpoint's JSON metadata."""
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
        """Changes a fresh model in place to match the card: its recipes, compression and adapters.

        The model must have been built from the card's `config` and `recipe`. Weights that the card
        does not train are frozen, and `rngs` initializes the adapters.
        """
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
    """The base class of `GPT` and `ViT`: it loads from Hugging Face, and describes itself."""

    config_class: ClassVar[type[TransformerConfig]]
    transformer: Transformer
    origin = ""
    """The `config.json` and other small files of the Hugging Face model that the weights came from,
    as one JSON object by file name. Exports repeat them. It is empty if there was no such model."""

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
        """Builds a model with the weights of a Hugging Face model, or of a PEFT adapter on one.

        It needs the `hf` extra, but no PyTorch. The weights are read from safetensors, one array at
        a time. The loaded model has no dropout. Of a model that also reads images, only the text
        model is loaded. Its tokenizer is `open_source(name).tokenizer`.

        Args:
            name: A model on the hub, as `org/name` or `org/name@revision`, or a folder with a
                `config.json`. A PEFT folder loads as its base, with the adapters merged in.
            recipe: The FP8 recipe of the blocks' linear layers, or `None` for no FP8.
            dtype: The dtype of activations, float32 or bfloat16. By default float32.
            param_dtype: The dtype of the parameters, float32 or bfloat16. By default float32.
            compressed: Store the blocks' kernels in FP8, as `fp8.compress` does, so that they do
                not train. An FP8 checkpoint then keeps its own values and scales, and the layers
                that it left out of FP8 stay uncompressed. By default it is dequantized.
            revision: A branch, tag or commit on the hub. Use this argument for one that is
                `latest`, `best` or all digits, which after `@` would be a run's step.
            image_size: For a ViT, another height and width of its images, in pixels, which must be
                a multiple of the patch size. The stored positions are resampled bicubically.

        Returns:
            The model, a `GPT` or a `ViT` as the class that this is called on.

        Raises:
            UserError: If the stored model is of the other class, if a tensor is missing, extra or
                misshapen, or if its config has an option that the zoo does not compute.

        Examples:
            >>> from nnx_fp8.models import GPT, GPTConfig, export
            >>> tiny = GPT(GPTConfig(layers=1, heads=2, width=16), None, rngs=nnx.Rngs(0))
            >>> folder = export(tiny, "tiny-gpt2").folder
            >>> model = GPT.from_pretrained(folder, recipe="rowwise")
            >>> model.config.width, type(model.recipe).__name__
            (16, 'RowwiseScaling')
            >>> np.array_equal(model.tokens.embedding[...], tiny.tokens.embedding[...])
            True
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
        """The current recipe of the first block's `qkv` layer, or `None` if that has no FP8."""
        return getattr(self.transformer.parts[0].mixer.qkv, "recipe", None)

    def checkpoint_metadata(self) -> dict[str, Any]:
        """Returns the model's description, which `save` and `train` store for `load_run`.

        A user's subclass gives an empty dict, since `load_run` could not build that class.
        """
        return {"model": Card.of(self).to_dict()} if ZooModel in type(self).__bases__ else {}
