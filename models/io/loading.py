"""Opens a stored model by its name: one of our runs, a Hugging Face model or a PEFT folder.

`open_source` picks the kind of `Source`, for `from_pretrained` and for every command that takes a
model. `RunSource`, the kind for runs, is defined here on top of `training.checkpoint`.
"""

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
    """The model in one checkpoint of one of our runs.

    If the checkpoint has an average of the weights (`--ema-decay`), that average is what loads.
    """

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
        """Verifies the checkpoint's arrays, and returns a reader of its weights by name."""

        def find() -> str:
            # Verify more than the model's arrays if more will be read: the averaged weights, or the
            # optimizer's remainders, which are the low bits of bfloat16 parameters.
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
        # Adapters are merged on reading, which turns compressed kernels into float32.
        casts = {} if self.card.adapters else self.card.compressed
        return {name: cast for path, cast in casts.items() for name in unrolled(self.config, path)}

    def _card(self, config: Any, recipe: RecipeLike) -> Card:
        """Describes the model to build from this run, for a `config` and a `recipe` or "saved".

        It keeps the run's adapters and compressed kernels, provided that the stored arrays have the
        shapes and dtypes that `config` needs.
        """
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
        """Copies the run's weights into `model`, as `Source.load_into` does, and returns the notes.

        If `model` has the run's own adapters and compression, the adapters are restored unmerged,
        to train further. Otherwise they are merged into the weights.
        """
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
        """Whether a model of `config` has arrays of the stored shapes and dtypes."""
        return all(getattr(config, f, None) == getattr(self.config, f, None) for f in _LAYOUT)

    def _fill(self, model: Model) -> None:
        """Fills a blank model with the run's weights, and with its histories if it matches the run.

        It matches if it has the run's recipes, adapters, compression and array shapes.
        """
        own = dataclasses.replace(self.card, config=model.config)
        is_own = Card.of(model) == own and not self._unknown_recipe
        if is_own and self._has_layout_of(model.config):
            self._restore(model)
        else:
            self.load_into(model)

    def _restore(self, model: Model) -> None:
        """Restores the checkpoint's state into `model`, with averaged weights if it has them."""
        state = {averaging.PART: averaging.WeightAverage(model)} if self.is_averaged else {}
        training.restore(self.name, model, step=self.step, state=state)
        for average in state.values():
            average.into(model)


def open_source(name: str | os.PathLike, *, revision: str | None = None) -> Source:
    """Opens a stored model, to read its config and tokenizer or to load its weights later.

    No weights are loaded yet. A revision on the hub is resolved once, so that the config, the
    tokenizer and the weights all come from one commit. Offline, Hugging Face's cache is used.

    Args:
        name: A run's folder, which stands for its latest checkpoint, or `FOLDER@best` or
            `FOLDER@1200` for another. Or a Hugging Face model: `org/name`, `org/name@revision` or a
            folder with a `config.json`. Or a PEFT folder, which opens as its base with the adapters
            merged. Any of these folders may be in a bucket.
        revision: A branch, tag or commit on the hub. Use this argument for one that is `latest`,
            `best` or all digits, which after `@` would be a run's step.

    Returns:
        A `Source`. Its `config` is a `GPTConfig` or a `ViTConfig`, and a GPT's has a `tokenizer`.
            `load(recipe)` builds the model, and `load_into(model)` fills one that you built. For a
            ViT, `prepare_image(file)` gives the array that the model takes.

    Raises:
        UserError: If there is no such model, or the zoo cannot compute its architecture.

    Examples:
        >>> from nnx_fp8.data import load_tokenizer
        >>> from nnx_fp8.models import GPT, GPTConfig, export, open_source
        >>> model = GPT(GPTConfig(layers=1, heads=2, width=16), None, rngs=nnx.Rngs(0))
        >>> _ = export(model, "tiny-gpt2", tokenizer=load_tokenizer("byte"))
        >>> source = open_source("tiny-gpt2")
        >>> source.config.width, source.tokenizer.encode("Hi").tolist()
        (16, [72, 105])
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
    """Rebuilds a run's GPT or ViT from its folder alone, ready for inference.

    It takes the runs of the training scripts, and those that `train` or `save` wrote for a `GPT`
    or a `ViT`. A run with `--ema-decay` gives its averaged weights. In the run's own recipes, the
    model also has the amax histories that were saved.

    Args:
        path: The run's folder. `FOLDER@best` or `FOLDER@1200` also chooses the step.
        step: `"latest"` (the default), `"best"` by validation, or a step's number.
        recipe: One recipe for all layers, or `None` for no FP8. With `"saved"` each layer has the
            recipe that it was trained in, and the class of a recipe of your own must have been
            imported.
        dtype: The dtype of activations, float32 or bfloat16. By default the run's.

    Returns:
        The `GPT` or `ViT`, in `eval()` mode.

    Raises:
        UserError: If the run holds any other model, a subclass included. Build that model yourself,
            and fill it with `nnx_fp8.training.restore`.

    Examples:
        >>> from nnx_fp8.models import GPT, GPTConfig, load_run
        >>> from nnx_fp8.training import save
        >>> model = GPT(GPTConfig(layers=1, heads=2, width=16), None, rngs=nnx.Rngs(0))
        >>> _ = save("runs/tiny", model)
        >>> loaded = load_run("runs/tiny")
        >>> loaded.config == model.config
        True
        >>> np.array_equal(loaded.tokens.embedding[...], model.tokens.embedding[...])
        True
    """
    source = RunSource(os.fspath(path), step)
    model = source.load(recipe, dtype=dtype)
    model.eval()
    return model
