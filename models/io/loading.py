"""Models from where they are stored: our runs, Hugging Face names and folders, and PEFT's."""

import dataclasses
import functools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from flax import nnx
from jax.typing import DTypeLike

from nnx_fp8 import buckets, processes, training
from nnx_fp8.data import Tokenizer, load_tokenizer, remote
from nnx_fp8.errors import UserError
from nnx_fp8.layers.serving import reset
from nnx_fp8.layers.weights import WEIGHTS
from nnx_fp8.models import weights
from nnx_fp8.models.card import CONFIGS, Card
from nnx_fp8.models.hf import peft
from nnx_fp8.models.hf.preprocessing import ImageInfo
from nnx_fp8.models.io.adapters import PeftSource
from nnx_fp8.models.io.sources import HuggingFaceSource, Source
from nnx_fp8.models.weights import Model, Weights, unrolled
from nnx_fp8.recipes import Cast, RecipeLike, UnknownRecipe
from nnx_fp8.training import averaging
from nnx_fp8.training.checkpoint import arrays, parts, storage
from nnx_fp8.training.checkpoint.entries import entries_of
from nnx_fp8.training.checkpoint.storage import Step

NO_TOKENIZER = (
    'It was stored without a tokenizer: pass metadata={"tokenizer": tokenizer.to_dict()} to '
    "train() or save()."
)
# The fields that decide the shapes and dtypes of a model's arrays, though not what it computes.
_LAYOUT = ("scan_layers", "longest", "vocab_size", "param_dtype", "image_size")


class RunSource(Source):
    """One checkpoint of one of our runs. If that has averaged weights, they are the model's."""

    def __init__(self, name: str, step: Step | None = None):
        self.name, self.step = name, step
        checkpoint = storage.find(name, step)
        self.folder = storage.run_of(checkpoint)
        self.metadata = storage.read_metadata(checkpoint)
        model = self.metadata.get("model")
        if not isinstance(model, dict) or model.get("type") not in CONFIGS:
            raise UserError(
                f"{name} is not a run of the zoo's GPT or ViT. Build its model yourself, and fill "
                "it with nnx_fp8.training.restore."
            )
        self._unknown_recipe: UnknownRecipe | None = None
        try:
            card = Card.from_dict(model)
        except UnknownRecipe as error:  # The weights still open, in any recipe but the saved one.
            card = Card.from_dict(model | {"recipe": None, "other_recipes": {}})
            self._unknown_recipe = error
        except (TypeError, KeyError) as error:
            raise UserError(
                f"{name} has a setting that is unknown here ({error}). Upgrade nnx-fp8."
            ) from error
        self.config, self.recipe, self.other_recipes = card.config, card.recipe, card.other_recipes
        self.card, self.origin = card, card.origin
        self.is_averaged = averaging.PART in self.metadata.get(parts.FURTHER, ())
        self.has_tokenizer = bool(self.metadata.get("tokenizer"))
        if isinstance(self.metadata.get("data"), dict):  # Else it is a note of the user's own.
            self.data = self.metadata["data"]
            settings = self.metadata.get("training", {}).get("settings", {})
            self.data_fingerprint, self.seed = settings.get("data"), settings.get("seed")
            self.optimizer = settings.get("optimizer")
        if isinstance(self.metadata.get("images"), dict):
            self.images = ImageInfo(**self.metadata["images"])

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        if not self.has_tokenizer:
            raise UserError(f"{self.name} cannot read or write text. {NO_TOKENIZER}")
        return load_tokenizer(self.metadata["tokenizer"])

    def weights(self, skip: Sequence[str] = ()) -> Weights:
        def find() -> str:
            # The optimizer holds the last bits of bfloat16 parameters.
            needed = "/" if self.is_averaged or self.config.param_dtype == "bfloat16" else "/model/"
            return str(storage.find(self.name, self.step, verify=storage.ARRAYS + needed))

        reader = arrays.Reader(Path(processes.on_leader(find)))
        model = nnx.eval_shape(lambda: weights.build(self.card))
        expected = {name for name, e in entries_of(model).items() if isinstance(e.owner, WEIGHTS)}
        optional = {name for names in self.metadata["optional"].values() for name in names}
        if unknown := sorted((reader.stored["model"].keys() - optional) ^ expected):
            raise UserError(
                f"{self.name} and its architecture differ in parameters: {', '.join(unknown[:3])}. "
                "Build its model yourself, and fill it with nnx_fp8.training.restore."
            )
        if not self.is_averaged:
            return weights.weights_from(model, reader.stored, reader)
        average = parts.item_of(averaging.PART)

        def fetch(item: str, name: str) -> Any:
            is_trained = f"params/{name}" in reader.stored[average]
            return reader(average, f"params/{name}") if is_trained else reader(item, name)

        return weights.weights_from(model, {"model": reader.stored["model"]}, fetch)

    @property
    def can_scan(self) -> bool:
        return super().can_scan and not (self.card.adapters or self.card.compressed)

    def stored_casts(self) -> Mapping[str, Cast]:
        casts = {} if self.card.adapters else self.card.compressed  # Merged, they are FP8 no more.
        return {name: cast for path, cast in casts.items() for name in unrolled(self.config, path)}

    def _card(self, config: Any, recipe: RecipeLike) -> Card:
        """The run's own adapters and FP8 kernels stay as they are, if its arrays still fit."""
        if recipe != "saved":
            card = weights.plain_card(config, recipe)
        elif self._unknown_recipe:
            raise UserError(
                f"Cannot load {self.name} as it was saved. {self._unknown_recipe} Or open its "
                "weights without FP8, by load_run(..., recipe=None) or --recipe none."
            )
        elif config.scan_layers == self.config.scan_layers:
            card = Card(config, self.recipe, self.other_recipes)
        elif self.other_recipes == weights.plain_card(self.config, self.recipe).other_recipes:
            card = weights.plain_card(config, self.recipe)
        else:
            raise UserError(
                f"{self.name} mixes recipes, and `scan_layers` would change its layers' paths. "
                "Leave that as it was stored, or choose one recipe."
            )
        if not self._has_layout_of(config):
            return card
        return dataclasses.replace(
            self.card, config=config, recipe=card.recipe, other_recipes=card.other_recipes
        )

    def load_into(
        self,
        model: Model,
        class_names: Sequence[str] | None = None,
        optimizer: nnx.Optimizer | None = None,
    ) -> list[str]:
        """As for any source. A model with the run's own kind of adapters takes them unmerged."""
        own, stored = Card.of(model), self.card
        fields = "adapters", "adapted_parts", "compressed"
        alike = all(getattr(own, field) == getattr(stored, field) for field in fields)
        new = self.new_weights(model.config, class_names)
        if stored.adapters and alike and self._has_layout_of(model.config) and not new:
            self._restore(model)
            reset(model)
            model.origin = self.origin
            return [f"The adapters of {self.name} are trained further."]
        notes = super().load_into(model, class_names, optimizer)
        if stored.adapters:
            notes.append(f"The adapters of {self.name} are merged into the weights.")
        return notes

    def _has_layout_of(self, config: Any) -> bool:
        return all(getattr(config, f, None) == getattr(self.config, f, None) for f in _LAYOUT)

    def _fill(self, model: Model) -> None:
        """Brings the recorded scales along too, where the model is the run's own."""
        own = dataclasses.replace(self.card, config=model.config)
        is_own = Card.of(model) == own and not self._unknown_recipe
        if is_own and self._has_layout_of(model.config):
            self._restore(model)
        else:
            self.load_into(model)

    def _restore(self, model: Model) -> None:
        state = {averaging.PART: averaging.WeightAverage(model)} if self.is_averaged else {}
        training.restore(self.name, model, step=self.step, state=state)
        for average in state.values():
            average.into(model)


def open_source(name: str | os.PathLike, *, revision: str | None = None) -> Source:
    """Opens a run (`FOLDER`, `FOLDER@best`, `FOLDER@1200`), or a Hugging Face name or folder.

    Any of those folders may be in a bucket. One of PEFT's opens as its base, with the adapters
    merged. `revision` is a branch, tag or commit on the hub. `org/name@revision` says the same,
    unless it looks like a run's step.
    """
    name = os.fspath(name)
    if revision is not None:
        return HuggingFaceSource(f"{name}@{revision}")
    if buckets.is_url(name) and storage.is_run(storage.parse(name, None)[0]):
        return RunSource(name)
    folder, (stem, _, step) = Path(remote.local(name)).expanduser(), name.rpartition("@")
    if (folder / peft.CONFIG).is_file():
        return PeftSource(name)
    is_step = re.fullmatch(r"latest|best|\d+", step) or Path(stem, "checkpoints").is_dir()
    if (folder / "config.json").is_file() or not (folder.exists() or (stem and is_step)):
        return HuggingFaceSource(name)
    return RunSource(str(folder) if buckets.is_url(name) else name)


def load_run(
    path: str | os.PathLike,
    *,
    step: Step | None = None,
    recipe: RecipeLike = "saved",
    dtype: DTypeLike | None = None,
) -> Any:
    """A run's GPT or ViT from its folder alone, in `eval()` mode and with its recorded scales.

    A run with `--ema-decay` gives its averaged weights.

    Args:
        step: "latest" (the default), "best" or a number. `FOLDER@best` says the same.
        recipe: One recipe for all layers, or None for no FP8. By default each has the run's,
            and the class of a recipe of your own must have been imported.
        dtype: Another dtype for the activations.
    """
    source = RunSource(os.fspath(path), step)
    model = source.load(recipe, dtype=dtype)
    model.eval()
    return model
