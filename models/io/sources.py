"""`Source`, the interface to a stored model, and its implementation for Hugging Face models.

`open_source` in `loading.py` returns these. A source reads weights by name, through `hf/`, and
`models/weights.py` puts them into a model. Runs and PEFT folders have subclasses of their own, in
`loading.py` and `adapters.py`.
"""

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
"""The field of an origin's config.json that holds the model's commit on the hub."""
WRAPPER = "_wrapper"
"""The field of an origin's config.json with the `model_type` of the multimodal model around it."""
# The small files of a Hugging Face model that its exports repeat.
_REPEATED = (
    *("config.json", "generation_config.json"),
    *("special_tokens_map.json", preprocessing.PROCESSOR),
)


class Source(abc.ABC):
    """A stored model, as `open_source` returns it: a run, a Hugging Face model or a PEFT folder.

    Opening one reads its description, and no weights. `load` or `load_into` reads those.
    """

    name: str
    """The name or folder that was opened."""
    config: Any
    """The stored model's `GPTConfig` or `ViTConfig`."""
    recipe: Recipe | None = None
    """The recipe that a run was trained in. None for no FP8, and for any other source."""
    other_recipes: Mapping[str, Recipe | None] = {}
    """The layers that were trained in another recipe or in none, by path."""
    has_tokenizer = True
    """False for a run that was saved without a tokenizer."""
    images: ImageInfo | None = None
    """A ViT's class names, and how its images are framed and normalized."""
    data: Mapping[str, Any] | None = None
    """The keywords with which `load_text` or `load_images` opened a run's data."""
    data_fingerprint: str | None = None
    """The fingerprint that a run's data had during training."""
    seed: int | None = None
    """The seed that decided the order of a run's data."""
    optimizer: str | None = None
    """A run's `--optimizer`."""
    folder: Path | None = None
    """A run's folder."""
    origin = ""
    """The JSON files of the Hugging Face model that the weights came from, as `ZooModel.origin`."""
    notes: Sequence[str] = ()
    """Messages for the user about the loaded weights, such as that a vision tower is unused."""
    may_grow = False
    """Whether `load_into` takes a model with a larger vocabulary, as after --add-tokens."""

    @property
    @abc.abstractmethod
    def tokenizer(self) -> Tokenizer:
        """The tokenizer of a stored GPT. Raises `UserError` if none was stored."""

    @property
    def data_name(self) -> str:
        """A phrase for messages that names the data on which the model is scored by default."""
        return "the run's held-out split" if self.data else "the built-in data's held-out split"

    @property
    def can_scan(self) -> bool:
        """Whether the model can be loaded with `scan_layers=True` and still compute the same."""
        return self.config.can_scan

    def expecting(self, kind: type) -> Self:
        """Returns this source if its config is of the class `kind`, and else raises `UserError`."""
        if not isinstance(self.config, kind):
            own = type(self.config).__name__.removesuffix("Config")
            raise UserError(f"{self.name} is a {own}. Use {own}.from_pretrained.")
        return self

    def load(self, recipe: RecipeLike, *, compressed: bool = False, **changes: Any) -> Any:
        """Builds the stored model, and fills it with the stored weights.

        Args:
            recipe: The FP8 recipe of the blocks' linear layers, or `None` for no FP8. `"saved"`
                gives each layer of a run the recipe that it was trained in.
            compressed: Store the blocks' kernels in FP8, as `fp8.compress` does.
            **changes: Fields of the config to replace, such as `dtype` or `scan_layers`. Those that
                are `None` are ignored.

        Returns:
            A `GPT` or a `ViT`.

        Raises:
            UserError: If the stored weights do not fit the changed config.

        Examples:
            >>> from nnx_fp8.models import GPT, GPTConfig, export, open_source
            >>> tiny = GPT(GPTConfig(layers=1, heads=2, width=16), None, rngs=nnx.Rngs(0))
            >>> source = open_source(export(tiny, "to-load").folder)
            >>> source.load(None, dtype="bfloat16").config.dtype
            'bfloat16'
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
        """Copies the stored weights into a model that you built, in place, and resets its scales.

        Args:
            model: A `GPT` or `ViT` of the stored architecture, in any recipe, sharded or not, and
                scanned or not. It may have a shorter context, other rotary settings or another
                image size.
            class_names: The names of a ViT's classes. If they, or the number of classes, differ
                from the stored ones, the model keeps its own head.
            optimizer: For bfloat16 parameters, their `fp8.optim.adamw` optimizer. Its remainders
                get the low bits that the parameters cannot hold.

        Returns:
            Notes to show the user, such as that the head is new.

        Raises:
            UserError: If the model's architecture does not fit the stored weights.

        Examples:
            >>> from nnx_fp8.models import GPT, GPTConfig, export, open_source
            >>> config = GPTConfig(layers=1, heads=2, width=16)
            >>> stored, model = (GPT(config, None, rngs=nnx.Rngs(seed)) for seed in (0, 1))
            >>> open_source(export(stored, "to-copy").folder).load_into(model)
            []
            >>> np.array_equal(model.tokens.embedding[...], stored.tokens.embedding[...])
            True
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
        """Resizes, crops and normalizes one image for the stored ViT.

        A run's images are prepared as in its evaluation, and a Hugging Face model's as its
        processor says.

        Args:
            image: An image file's path, a Pillow image or an array of pixels.
            image_size: The height and width in pixels, for a model that was loaded with an
                `image_size`. By default the stored one.

        Returns:
            Normalized float32 pixels, `(size, size, channels)`.

        Raises:
            UserError: If the source does not say how its images are prepared.

        Examples:
            >>> from nnx_fp8.models import ViT, ViTConfig, export, open_source
            >>> model = ViT(ViTConfig(layers=1, heads=2, width=16), None, rngs=nnx.Rngs(0))
            >>> source = open_source(export(model, "tiny-vit").folder)
            >>> source.prepare_image(np.zeros((40, 60, 3), np.uint8)).shape
            (28, 28, 1)
        """
        if self.images is None:
            raise UserError(f"{self.name} does not say how images are prepared for it.")
        size, channels = image_size or self.config.image_size, self.config.channels
        how = {"mean": self.images.mean, "std": self.images.std, **self.images.framing._asdict()}
        return data.prepare_image(image, size=size, channels=channels, **how)

    def origin_under(self, new_weights: Sequence[str]) -> str:
        """Returns the `origin` for a model that loaded all weights but `new_weights` from here.

        New weights mean a new head, so the stored class labels are left out.
        """
        if not (new_weights and self.origin):
            return self.origin
        files = json.loads(self.origin)
        for field in ("id2label", "label2id"):
            files["config.json"].pop(field, None)
        return json.dumps(files)

    @abc.abstractmethod
    def weights(self, skip: Sequence[str] = ()) -> Weights:
        """Returns a function that reads one weight by name, at full precision and adapters merged.

        The weights named in `skip` need not exist. A ViT's positions are as they were stored, which
        may be for another image size than `config`'s.
        """

    def check_weights(self, skip: Sequence[str] = ()) -> None:  # noqa: B027 (a run has checksums)
        """Raises if the stored weights contradict `config`, before a model of its size is built."""

    def stored_casts(self) -> Mapping[str, Cast]:
        """Returns the `Cast` of each kernel that is stored in FP8, by its layer's unrolled path."""
        return {}

    def _card(self, config: Any, recipe: RecipeLike) -> Card:
        """Describes the model that `load` builds for a `config` and a `recipe`, or "saved"."""
        return weights.plain_card(config, self.recipe if recipe == "saved" else recipe)

    def _fill(self, model: Model) -> None:
        """Gives the stored weights to the blank model that `load` has built."""
        self.load_into(model)

    def new_weights(self, config: Any, class_names: Sequence[str] | None) -> Sequence[str]:
        """Names the weights that a model of `config` cannot load from here: a new head, or none.

        The head is new if the classes differ in number or name. Any other misfit is a `UserError`.
        """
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
    """A Hugging Face model of one of the families in `hf/families`, on the hub or in a folder.

    The hub's revision is resolved once, so the config, the tokenizer and the weights are of one
    commit. Of a model that also reads images (`hf/wrappers.py`), only the text model is loaded.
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
            # An export needs these files, and may run offline, so they are cached at once.
            self.snapshot.fetch(*wrappers.PROCESSOR_FILES)
            said[WRAPPER] = self._outer["model_type"]
            files.pop(preprocessing.PROCESSOR, None)  # That file belongs to the vision tower.
            self.notes = [f"Only the text model of {name} is loaded. Its vision tower is unused."]
        self.origin = json.dumps(files | {"config.json": said})
        if isinstance(self.config, ViTConfig):
            processor, names = files.get(preprocessing.PROCESSOR, {}), hf_class_names(theirs)
            self.images = preprocessing.read_images(processor, names, self.config.channels)
            if self.family.takes_any_size and (size := processed_size(processor)):
                self._take_size(size)

    def _take_size(self, size: int) -> None:
        """Sets `config.image_size` to the processor's `size`, rounded down to whole patches.

        The two can differ: DINOv2 stores positions for 518 pixels, and its processor crops to 224.
        """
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
        # A multimodal model may keep its chat template with its processor, and its stop ids in
        # `text_config`.
        path, settings = self.snapshot.folder / wrappers.TEMPLATE, own.config
        if path.is_file() and not settings.get("chat_template"):
            settings = settings | {"chat_template": io.read_json(path).get("chat_template")}
        return with_ends(own, [self._outer["text_config"]], tokenizer_config=settings)

    def weights(self, skip: Sequence[str] = ()) -> Checkpoint:
        folder, config = self._weights_folder, self._stored_config
        check_count(folder, self.family, config)
        return Checkpoint(folder, TensorTable(self.family, config), self._fp8, skip, self.wrapper)

    def surroundings(self) -> wrappers.Surroundings:
        """Reads all of a multimodal model but its text model, for an export to put back.

        That is the outer config, the vision tower and the processor's files. Any FP8 weight of the
        tower becomes bfloat16.
        """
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
        """Lists the names of the stored tensors, or returns None if the model has no weights.

        They are read from the index where there is one, so that no shard is downloaded.
        """
        folder = self.snapshot.folder
        self.snapshot.fetch(io.INDEX)
        if (folder / io.INDEX).is_file() and not (folder / io.WEIGHTS).is_file():
            return io.read_index(folder)
        return io.open_tensors(folder) if io.weight_files(self._weights_folder) else None


def with_ends(tokenizer: Any, configs: Iterable[Mapping[str, Any]], **changes: Any) -> Tokenizer:
    """Returns a Hugging Face tokenizer whose stop ids also include each config's `eos_token_id`.

    `changes` replace fields of the tokenizer's stored form, such as `tokenizer_config`.
    """
    listed = (config.get("eos_token_id") for config in configs)
    ends = [i for ids in listed for i in (ids if isinstance(ids, list) else [ids])]
    ends = [int(i) for i in ends if isinstance(i, int | float) and 0 <= i < tokenizer.vocab_size]
    stored = tokenizer.to_dict()
    changed = stored | changes | {"stop_ids": [*dict.fromkeys([*tokenizer.stop_ids, *ends])]}
    return tokenizer if changed == stored else load_tokenizer(changed)


def storage_casts(card: Card, source: Source | None) -> dict[str, Cast]:
    """Chooses the FP8 format and scaling for compressing each layer of a card's model, by path.

    An FP8 `source` decides them, and the layers that it left out of FP8 are not compressed.
    Otherwise each layer's recipe decides, and a layer with none or with FP4 is scaled rowwise.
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
    """Returns the config.json in a model's `origin`, the files of its Hugging Face source.

    The result is empty for a model that did not come from Hugging Face.
    """
    return json.loads(origin or "{}").get("config.json", {})


def lasting_name(name: str) -> str:
    """Makes a model's name valid in any working directory: a folder becomes an absolute path."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.is_dir() else name


def _differences(stored: Any, wanted: Any) -> list[str]:
    """Lists, in words, the fields in which the `wanted` config does not fit the `stored` weights.

    The classes, the image size and rotary settings may differ. The vocabulary and learned positions
    may be shorter.
    """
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
