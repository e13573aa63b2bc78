"""Models from where they are stored: our runs, and Hugging Face names and folders."""

import abc
import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from jax.sharding import Mesh
from jax.typing import DTypeLike

from nnx_fp8 import training
from nnx_fp8.data import Tokenizer, load_tokenizer
from nnx_fp8.errors import UserError
from nnx_fp8.models import hf_config, hf_reading
from nnx_fp8.models.card import CONFIGS, Card
from nnx_fp8.models.config import GPTConfig, ViTConfig
from nnx_fp8.models.gpt import GPT
from nnx_fp8.models.hf_preprocessing import OWN_TOKENIZER
from nnx_fp8.models.hf_tensors import TensorTable
from nnx_fp8.models.vit import ViT
from nnx_fp8.models.weights import Model, Weights, blank_model, get_weights, set_weights
from nnx_fp8.recipes import Recipe, RecipeLike
from nnx_fp8.sharding import mesh_of
from nnx_fp8.training import storage
from nnx_fp8.training.storage import Step

M = TypeVar("M")

NO_TOKENIZER = (
    'It was stored without a tokenizer: pass metadata={"tokenizer": tokenizer.to_dict()} to '
    "train() or save()."
)
_CLASSIFIER = ("head.kernel", "head.bias")
# The fields that may differ between stored weights and the model that takes them.
_FREE_FIELDS = {
    *("dtype", "scan_layers", "remat", "dropout", "attention_dropout", "init_std"),
    *("balance_weight", "rope_base", "rope_stretch", "rope_context", "classes"),
}


class ImageInfo(NamedTuple):
    """What a classifier's outputs mean, and how pixels from 0 to 1 are normalized for it."""

    class_names: Sequence[str]
    mean: Sequence[float]
    std: Sequence[float]


class Source(abc.ABC):
    """A stored model. Opening one reads its description, and no weights."""

    name: str
    config: Any
    """A GPTConfig or a ViTConfig."""
    recipe: Recipe | None = None
    """The recipe that it was trained in."""
    other_recipes: Mapping[str, Recipe | None] = {}
    """The layers that were trained in another recipe or in none, by path."""
    has_tokenizer = True
    images: ImageInfo | None = None
    data: Mapping[str, Any] | None = None
    """The keywords with which `load_text` or `load_images` opened a run's data."""
    data_fingerprint: str | None = None
    """The fingerprint that the Task of that data had during the run."""
    folder: Path | None = None
    """A run's folder."""

    @property
    @abc.abstractmethod
    def tokenizer(self) -> Tokenizer:
        """A GPT's tokenizer. It is an error to ask for one that was not stored."""

    @property
    def data_name(self) -> str:
        """The data that it is scored on by default, in words."""
        return "the run's held-out split" if self.data else "the built-in data's held-out split"

    def load(self, recipe: RecipeLike, **changes: Any) -> Any:
        """Builds the model in `recipe`, where "saved" gives each layer the one it was trained in.

        `changes` are to its config, such as `dtype`. Those that are None are passed over.
        """
        changes = {field: value for field, value in changes.items() if value is not None}
        config = dataclasses.replace(self.config, **changes)
        if self._kept(config, None):
            raise UserError("A new head needs initial values: build the model, and use load_into.")
        model = self._blank_as_saved(config) if recipe == "saved" else blank_model(config, recipe)
        self._fill(model)
        return model

    def load_into(self, model: Model, class_names: Sequence[str] | None = None) -> list[str]:
        """Gives the weights to a model in any recipe, sharded or not, scanned or not.

        Its scales start afresh. It may have a shorter context, and a ViT keeps its own head if its
        classes, or their `class_names`, are not the stored ones. Returns notes for the user.
        """
        kept = self._kept(model.config, class_names)
        set_weights(model, self._weights(model, kept), kept)
        return [f"The classes are not those of {self.name}, so the head is new."] if kept else []

    def _blank_as_saved(self, config: Any, mesh: Mesh | None = None) -> Model:
        if self.other_recipes and config.scan_layers != self.config.scan_layers:
            raise UserError(
                f"{self.name} mixes recipes, and `scan_layers` would change its layers' paths. "
                "Leave that as it was stored, or choose one recipe."
            )
        model = blank_model(config, self.recipe, mesh)
        Card(config, self.recipe, self.other_recipes).mix(model)
        return model

    def _fill(self, model: Model) -> None:
        self.load_into(model)

    @abc.abstractmethod
    def _weights(self, model: Model, kept: Sequence[str]) -> Weights: ...

    def _kept(self, config: Any, class_names: Sequence[str] | None) -> Sequence[str]:
        """The parameters that a model with `config` cannot take from here."""
        if differences := _differences(self.config, config):
            raise UserError(
                f"The weights of {self.name} do not fit this model: {'; '.join(differences)}. "
                "Leave these settings as they were stored."
            )
        if not isinstance(config, ViTConfig):
            return ()
        renamed = class_names and self.images and list(class_names) != list(self.images.class_names)
        return _CLASSIFIER if renamed or config.classes != self.config.classes else ()


class RunSource(Source):
    """One checkpoint of one of our runs."""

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
        try:
            card = Card.from_dict(model)
        except (TypeError, KeyError) as error:
            raise UserError(
                f"{name} has a setting that is unknown here ({error}). Upgrade nnx-fp8."
            ) from error
        self.config, self.recipe, self.other_recipes = card.config, card.recipe, card.other_recipes
        self.has_tokenizer = bool(self.metadata.get("tokenizer"))
        if isinstance(self.metadata.get("data"), dict):  # Else it is a note of the user's own.
            self.data = self.metadata["data"]
            self.data_fingerprint = (
                self.metadata.get("training", {}).get("settings", {}).get("data")
            )
        if isinstance(self.metadata.get("images"), dict):
            self.images = ImageInfo(**self.metadata["images"])

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        if not self.has_tokenizer:
            raise UserError(f"{self.name} cannot read or write text. {NO_TOKENIZER}")
        return load_tokenizer(self.metadata["tokenizer"])

    def _fill(self, model: Model) -> None:
        """Brings the recorded scales along too, where the model is the run's own."""
        layout = ("scan_layers", "context", "vocab_size")
        same = all(getattr(model.config, f, None) == getattr(self.config, f, None) for f in layout)
        if same and Card.of(model) == Card(model.config, self.recipe, self.other_recipes):
            training.restore(self.name, model, step=self.step)
        else:
            self.load_into(model)

    def _weights(self, model: Model, kept: Sequence[str]) -> Weights:
        stored = self._blank_as_saved(self.config, mesh_of(model))
        training.restore(self.name, stored, step=self.step)
        return get_weights(stored)


class HuggingFaceSource(Source):
    """A GPT-2, Llama or ViT, by its name on the hub or its folder."""

    def __init__(self, name: str):
        self.name = name
        folder = hf_reading.fetch(name, "config.json", "preprocessor_config.json")
        theirs = hf_reading.read_json(folder / "config.json")
        try:
            self.config = hf_config.from_hf(theirs)
        except UserError as error:
            raise UserError(f"Cannot load {name}: {error}") from None
        self._model_type = theirs["model_type"]
        self._own_tokenizer = theirs.get(OWN_TOKENIZER)
        if isinstance(self.config, ViTConfig):
            mean, std = hf_reading.read_normalization(folder, self.config.channels)
            self.images = ImageInfo(hf_config.class_names(theirs), mean, std)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._own_tokenizer or self.name)

    def _weights(self, model: Model, kept: Sequence[str]) -> Weights:
        table = TensorTable(self._model_type, self.config)
        return hf_reading.read_weights(self._weights_folder, table, kept)

    @functools.cached_property
    def _weights_folder(self) -> Path:
        return hf_reading.fetch(self.name, *hf_reading.WEIGHT_FILES)


def open_source(name: str | os.PathLike) -> Source:
    """Opens a run (`FOLDER`, `FOLDER@best`, `FOLDER@1200`), or a Hugging Face name or folder."""
    name = os.fspath(name)
    folder = Path(name).expanduser()
    if (folder / "config.json").is_file() or not (folder.exists() or "@" in name):
        return HuggingFaceSource(name)
    return RunSource(name)


def load_run(
    path: str | os.PathLike,
    *,
    step: Step | None = None,
    recipe: RecipeLike = "saved",
    dtype: DTypeLike | None = None,
) -> Any:
    """A run's GPT or ViT from its folder alone, in `eval()` mode and with its recorded scales.

    Args:
        step: "latest" (the default), "best" or a number. `FOLDER@best` says the same.
        recipe: One recipe for all layers, or None for no FP8. By default each has the run's.
        dtype: Another dtype for the activations.
    """
    source = RunSource(os.fspath(path), step)
    model = source.load(recipe, dtype=dtype)
    model.eval()
    return model


def from_pretrained(
    cls: type[M], name: str | os.PathLike, *, recipe: RecipeLike, dtype: DTypeLike | None
) -> M:
    source = open_source(name)
    kind = GPT if isinstance(source.config, GPTConfig) else ViT
    if not issubclass(cls, kind):
        raise UserError(f"{source.name} is a {kind.__name__}. Use {kind.__name__}.from_pretrained.")
    return source.load(recipe, dtype=dtype)


def _differences(stored: Any, wanted: Any) -> list[str]:
    """What makes a model of the `wanted` config compute something else from the same weights."""
    if type(stored) is not type(wanted):
        return [f"it has a {type(stored).__name__}, not a {type(wanted).__name__}"]
    old, new = (
        dataclasses.asdict(config) | {"hidden": config.hidden_size, "kv_heads": config.num_kv_heads}
        for config in (stored, wanted)
    )

    def fits(field: str) -> bool:
        if field == "context" and stored.positions == "rotary":
            return True
        if field in ("context", "vocab_size"):  # A table can be cut, but not extended.
            return new[field] <= old[field]
        return field in _FREE_FIELDS or new[field] == old[field]

    return [f"{field} is {old[field]}, not {new[field]}" for field in old if not fits(field)]
