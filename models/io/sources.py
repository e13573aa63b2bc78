"""What every stored model offers, and the one that a Hugging Face name or folder holds."""

import abc
import dataclasses
import functools
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from flax import nnx

from nnx_fp8 import data, processes
from nnx_fp8.conversion import compression
from nnx_fp8.data import Tokenizer, load_tokenizer
from nnx_fp8.errors import UserError
from nnx_fp8.layers.kinds import matmul_layers
from nnx_fp8.models import weights
from nnx_fp8.models.card import Card
from nnx_fp8.models.config import ViTConfig
from nnx_fp8.models.hf import configs, io, preprocessing, wrappers
from nnx_fp8.models.hf.checkpoint import Checkpoint, check_count
from nnx_fp8.models.hf.families.vit import class_names as hf_class_names
from nnx_fp8.models.hf.hub import Snapshot
from nnx_fp8.models.hf.image_size import processed_size
from nnx_fp8.models.hf.preprocessing import ImageInfo
from nnx_fp8.models.hf.quantized import Fp8Format
from nnx_fp8.models.hf.tensors import TensorTable
from nnx_fp8.models.weights import Model, Weights, unrolled
from nnx_fp8.recipes import Cast, Recipe, RecipeLike, RowwiseScaling

NAME = "_name_or_path"
"""The field of an origin's config.json that names the model, as the base of its adapters."""
COMMIT = "_commit_hash"
"""The field beside it that records the hub's commit."""
WRAPPER = "_wrapper"
"""The field beside it that has the `model_type` of the wrapper that held the text model."""
# The small files of a Hugging Face model that its exports repeat.
_REPEATED = (
    *("config.json", "generation_config.json"),
    *("special_tokens_map.json", preprocessing.PROCESSOR),
)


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
    seed: int | None = None
    """The seed that decided the order of that data."""
    optimizer: str | None = None
    """The --optimizer of that run."""
    folder: Path | None = None
    """A run's folder."""
    origin = ""
    """As a model's."""
    notes: Sequence[str] = ()
    """What the user should know of the weights that it gives."""
    may_grow = False
    """Whether `load_into` takes a model with a larger vocabulary, as after --add-tokens."""

    @property
    @abc.abstractmethod
    def tokenizer(self) -> Tokenizer:
        """A GPT's tokenizer. It is an error to ask for one that was not stored."""

    @property
    def data_name(self) -> str:
        """The data that it is scored on by default, in words."""
        return "the run's held-out split" if self.data else "the built-in data's held-out split"

    @property
    def can_scan(self) -> bool:
        """Whether it computes the same when loaded with `scan_layers`."""
        return self.config.can_scan

    def expecting(self, kind: type) -> Self:
        """Itself, provided that its config is of this kind."""
        if not isinstance(self.config, kind):
            own = type(self.config).__name__.removesuffix("Config")
            raise UserError(f"{self.name} is a {own}. Use {own}.from_pretrained.")
        return self

    def load(self, recipe: RecipeLike, *, compressed: bool = False, **changes: Any) -> Any:
        """Builds the model in `recipe`, where "saved" gives each layer the one it was trained in.

        With `compressed`, the blocks' kernels are stored in FP8. `changes` are to the config, such
        as `dtype`. Those that are None are passed over.
        """
        changes = {field: value for field, value in changes.items() if value is not None}
        config = dataclasses.replace(self.config, **changes)
        if self.new_weights(config, None):
            raise UserError("A new head needs initial values: build the model, and use load_into.")
        self.check_weights()
        card = self._card(config, recipe)
        if compressed and not card.compressed:
            card = dataclasses.replace(card, compressed=storage_casts(card, self))
        model = weights.blank_model_of(card)
        self._fill(model)
        for note in self.notes:
            processes.warn(note)
        return model

    def load_into(
        self,
        model: Model,
        class_names: Sequence[str] | None = None,
        optimizer: nnx.Optimizer | None = None,
    ) -> list[str]:
        """Gives the weights to a model in any recipe, sharded or not, scanned or not.

        Its scales start afresh. It may have a shorter context or another image size, and a ViT
        keeps its own head if its classes, or their `class_names`, are not the stored ones. The
        `optimizer` of bfloat16 parameters gets the bits that they cannot hold. Returns notes for
        the user.
        """
        new = self.new_weights(model.config, class_names)
        read = weights.at_image_size(self.weights(new), model.config)
        if self.may_grow:
            read = weights.with_new_tokens(read, getattr(model.config, "vocab_size", 0))
        weights.set_weights(model, read, new, optimizer)
        model.origin = self.origin_under(new)
        about_head = f"The classes are not those of {self.name}, so the head is new."
        if new and not self.config.classes:
            about_head = f"{self.name} is a bare backbone, so the head is new."
        return [*self.notes, about_head] if new else [*self.notes]

    def prepare_image(self, image: Any, image_size: int | None = None) -> np.ndarray:
        """A file or an array as this ViT takes it: normalized float32, `[size, size, channels]`.

        Give `image_size` for a model that was loaded with one.
        """
        if self.images is None:
            raise UserError(f"{self.name} does not say how images are prepared for it.")
        size, channels = image_size or self.config.image_size, self.config.channels
        how = {"mean": self.images.mean, "std": self.images.std, **self.images.framing._asdict()}
        return data.prepare_image(image, size=size, channels=channels, **how)

    def origin_under(self, new_weights: Sequence[str]) -> str:
        """The origin of a model that took all weights but those. A new head has other labels."""
        if not (new_weights and self.origin):
            return self.origin
        files = json.loads(self.origin)
        for field in ("id2label", "label2id"):
            files["config.json"].pop(field, None)
        return json.dumps(files)

    @abc.abstractmethod
    def weights(self, skip: Sequence[str] = ()) -> Weights:
        """At their full precision, with adapters merged. Those in `skip` need not exist.

        A ViT's positions are as they were stored, which may be for another size than `config`'s.
        """

    def check_weights(self, skip: Sequence[str] = ()) -> None:  # noqa: B027 (a run has checksums)
        """Refuses weights that contradict `config`, before a model of that size is built."""

    def stored_casts(self) -> Mapping[str, Cast]:
        """How the kernels that are stored in FP8 are scaled, by their layers' unrolled paths."""
        return {}

    def _card(self, config: Any, recipe: RecipeLike) -> Card:
        return weights.plain_card(config, self.recipe if recipe == "saved" else recipe)

    def _fill(self, model: Model) -> None:
        self.load_into(model)

    def new_weights(self, config: Any, class_names: Sequence[str] | None) -> Sequence[str]:
        """The parameters that a model with `config` cannot take from here."""
        if self.may_grow:
            config = dataclasses.replace(config, vocab_size=self.config.vocab_size)
        if differences := _differences(self.config, config):
            raise UserError(
                f"The weights of {self.name} do not fit this model: {'; '.join(differences)}. "
                "Leave these settings as they were stored."
            )
        if not isinstance(config, ViTConfig):
            return ()
        renamed = class_names and self.images and list(class_names) != list(self.images.class_names)
        if not renamed and config.classes == self.config.classes:
            return ()
        heads = ["head", *["distillation_head"] * (config.variant.readout == "two_heads")]
        return [f"{head}.{leaf}" for head in heads for leaf in ("kernel", "bias")]


class HuggingFaceSource(Source):
    """A model of one of the families in `hf/families`, by its name on the hub or its folder.

    The hub's revision is resolved once, so the config, the tokenizer and the weights are of one
    commit. Of a model in one of `hf/wrappers`, it is the text model.
    """

    def __init__(self, name: str):
        self.name, self.snapshot = name, Snapshot.of(name, *_REPEATED)
        folder = self.snapshot.folder
        present = [file for file in _REPEATED if file == "config.json" or (folder / file).is_file()]
        files = {file: io.read_json(folder / file) for file in present}
        self._outer = theirs = files["config.json"]
        self.wrapper = wrappers.wrapper_of(theirs)
        try:
            if self.wrapper:
                theirs = wrappers.text_config(theirs, self._tensor_names)
            self.config = self._stored_config = configs.from_hf(theirs)
            settings = theirs.get("quantization_config")
            self._fp8 = Fp8Format.of(settings) if settings else None
        except UserError as error:
            raise UserError(f"Cannot load {name}: {error}") from None
        self.family = configs.all_families()[theirs["model_type"]]
        self._own_tokenizer = theirs.get(preprocessing.OWN_TOKENIZER)
        said = {field: value for field, value in theirs.items() if field not in (COMMIT, WRAPPER)}
        said[NAME] = lasting_name(name)
        if self.snapshot.commit:
            said[COMMIT] = self.snapshot.commit
        if self.wrapper:
            self.snapshot.fetch(*wrappers.PROCESSOR_FILES)  # Now, since an export may be offline.
            said[WRAPPER] = self._outer["model_type"]
            files.pop(preprocessing.PROCESSOR, None)  # It belongs to the tower.
            self.notes = [f"Only the text model of {name} is loaded. Its vision tower is unused."]
        self.origin = json.dumps(files | {"config.json": said})
        if isinstance(self.config, ViTConfig):
            processor, names = files.get(preprocessing.PROCESSOR, {}), hf_class_names(theirs)
            self.images = preprocessing.read_images(processor, names, self.config.channels)
            if self.family.takes_any_size and (size := processed_size(processor)):
                self._take_size(size)

    def _take_size(self, size: int) -> None:
        """Sizes the model for its processor's pictures. DINOv2 stores 518, and is shown 224."""
        patch = self.config.patch_size
        self.config = dataclasses.replace(self.config, image_size=max(size // patch, 1) * patch)
        if size % patch:
            self.notes = [
                f"The processor of {self.name} makes pictures of {size} pixels, which are no whole "
                f"patches. Here they have {self.config.image_size}, unless an image size is given."
            ]

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        own: Any = load_tokenizer(self._own_tokenizer or self.snapshot.name)
        if self._own_tokenizer or not self.wrapper:
            return own
        # A wrapper may keep its chat template with its processor, and its ends in `text_config`.
        path, settings = self.snapshot.folder / wrappers.TEMPLATE, own.config
        if path.is_file() and not settings.get("chat_template"):
            settings = settings | {"chat_template": io.read_json(path).get("chat_template")}
        return with_ends(own, [self._outer["text_config"]], tokenizer_config=settings)

    def weights(self, skip: Sequence[str] = ()) -> Checkpoint:
        folder, config = self._weights_folder, self._stored_config
        check_count(folder, self.family, config)
        return Checkpoint(folder, TensorTable(self.family, config), self._fp8, skip, self.wrapper)

    def surroundings(self) -> wrappers.Surroundings:
        """What lies around a wrapper's text model. Any FP8 weight there becomes bfloat16."""
        assert self.wrapper is not None
        tensors = io.open_tensors(self._weights_folder)
        tower = {name: tensor for name, tensor in tensors.items() if self.wrapper.in_tower(name)}
        paths = map(self.snapshot.folder.joinpath, wrappers.PROCESSOR_FILES)
        return wrappers.Surroundings(
            self._outer,
            self._fp8.without_fp8(tower) if self._fp8 else tower,
            {path.name: path.read_bytes() for path in paths if path.is_file()},
            wrappers.Surroundings.prefix_in(tensors),
        )

    def check_weights(self, skip: Sequence[str] = ()) -> None:
        self.weights(skip)

    def stored_casts(self) -> Mapping[str, Cast]:
        if self._fp8 is None:
            return {}
        checkpoint = self.weights()
        casts = {name: checkpoint.stored_cast(name) for name in weights.weight_shapes(self.config)}
        return {name.removesuffix(".kernel"): cast for name, cast in casts.items() if cast}

    @functools.cached_property
    def _weights_folder(self) -> Path:
        return self.snapshot.fetch_weights()

    def _tensor_names(self) -> Collection[str] | None:
        """From the index where there is one, so that no shard is fetched. None without weights."""
        folder = self.snapshot.folder
        self.snapshot.fetch(io.INDEX)
        if (folder / io.INDEX).is_file() and not (folder / io.WEIGHTS).is_file():
            return io.read_index(folder)
        return io.open_tensors(folder) if io.weight_files(self._weights_folder) else None


def with_ends(tokenizer: Any, configs: Iterable[Mapping[str, Any]], **changes: Any) -> Tokenizer:
    """A Hugging Face tokenizer that also stops at each config's `eos_token_id`."""
    listed = (config.get("eos_token_id") for config in configs)
    ends = [i for ids in listed for i in (ids if isinstance(ids, list) else [ids])]
    ends = [int(i) for i in ends if isinstance(i, int | float) and 0 <= i < tokenizer.vocab_size]
    stored = tokenizer.to_dict()
    changed = stored | changes | {"stop_ids": [*dict.fromkeys([*tokenizer.stop_ids, *ends])]}
    return tokenizer if changed == stored else load_tokenizer(changed)


def storage_casts(card: Card, source: Source | None) -> dict[str, Cast]:
    """How to compress each layer of a card's model: as the source has it, or else for its recipe.

    What an FP8 source has left out of FP8 is not compressed.
    """
    model = nnx.eval_shape(lambda: weights.build(card))
    sites = {path: layer.site for path, layer in matmul_layers(model).items() if layer.site}
    stored = source.stored_casts() if source else {}
    casts = {}
    for path, site in sites.items():
        own = {stored.get(name) for name in unrolled(card.config, path)}
        if not stored:
            recipe = site.recipe
            if recipe is None or recipe.has_four_bits:
                recipe = RowwiseScaling()
            casts[path] = compression.storage_cast(recipe)
        elif len(own) == 1 and (cast := own.pop()):
            casts[path] = cast
    return casts


def said_in(origin: str) -> dict[str, Any]:
    """The config.json of the Hugging Face model that some weights came from. Empty if none did."""
    return json.loads(origin or "{}").get("config.json", {})


def lasting_name(name: str) -> str:
    """A model's name that holds in any working directory."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.is_dir() else name


def _differences(stored: Any, wanted: Any) -> list[str]:
    """What makes a model of the `wanted` config compute something else from the same weights."""
    if type(stored) is not type(wanted):
        return [f"it has a {type(stored).__name__}, not a {type(wanted).__name__}"]
    old, new = stored.computation(), wanted.computation()

    def fits(field: str) -> bool:
        if field == "context" and stored.positions == "rotary":
            return True
        if field in ("context", "vocab_size"):  # A table can be cut, but not extended.
            return new[field] <= old[field]
        return field in ("classes", "image_size") or "rope_" in field or new[field] == old[field]

    return [f"{field} is {old[field]}, not {new[field]}" for field in old if not fits(field)]
