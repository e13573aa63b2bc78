"""A Task for each kind of data: all that training and evaluation need to know about it.

The scripts make flags of the options here, so the readers are imported only when they are called.
"""

import abc
import dataclasses
import glob
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from nnx_fp8 import data
from nnx_fp8.data import versions
from nnx_fp8.errors import UserError

if TYPE_CHECKING:
    import grain
    import jax

    from nnx_fp8.data.order import Shard

    Batch = Mapping[str, jax.Array]

LONGEST_FITTED = 8192
"""The most tokens to which a context that nobody chose grows, to hold long chats."""


@dataclasses.dataclass(frozen=True)
class DataOptions:
    """What the options of every Task have."""

    data: str | None = None
    val_data: str | None = None
    val_fraction: float = 0.1

    def with_absolute_paths(self) -> Self:
        """The same options, for use from any working directory."""
        data, val_data = (path and _absolute(path) for path in (self.data, self.val_data))
        return dataclasses.replace(self, data=data, val_data=val_data)


def _absolute(path: str) -> str:
    """A name such as `tinyshakespeare` stays as it is."""
    path = os.fspath(path)
    is_relative_glob = glob.escape(path) != path and not path.startswith("~")
    return str(Path(path).absolute()) if Path(path).exists() or is_relative_glob else path


class Task(abc.ABC):
    """One kind of data, opened. A subclass reads it in its constructor and sets these fields."""

    options: DataOptions
    summary: Sequence[str]
    """Lines for the user that say what was read and held out."""
    fingerprint: str
    """Changes with the data and with its split, wherever the files lie."""
    settings: Mapping[str, Any]
    """What else may not change when a run is resumed."""
    metadata: Mapping[str, Any]
    """What a checkpoint stores so that its model can be used, and its held-out data found again."""
    unit: ClassVar[str]
    """What the progress display counts."""
    units_per_example: int = 1
    microbatch_weight: Callable[[Any], Any] | None = None
    """As for `train`. Data whose training batches have a mask needs one."""
    class_names: Sequence[str] | None = None
    """The meaning of the labels, if the data has any."""

    @abc.abstractmethod
    def batches(
        self, batch_size: int, *, seed: int, shard: "Shard" = (0, 1)
    ) -> "grain.MapDataset | grain.IterDataset":
        """Endless training batches, with this process's rows of each."""

    def on_device(self, batch: "Batch") -> "Batch":
        """What the model's loss takes, from a training batch. This runs inside the step."""
        return batch

    @abc.abstractmethod
    def held_out(self, batch_size: int, *, shard: "Shard" = (0, 1)) -> "grain.MapDataset":
        """The batches to evaluate on."""

    def _origin(self, version: int, *more: str) -> dict[str, Any]:
        """The options that find and split the data, and those named in `more`."""
        options = self.options.with_absolute_paths()
        names = [field.name for field in dataclasses.fields(DataOptions)]
        return {name: getattr(options, name) for name in (*names, *more)} | {"version": version}


@dataclasses.dataclass(frozen=True)
class TextOptions(DataOptions):
    """The text, which also decides --vocab-size."""

    data: str | None = None
    """A text, JSON Lines, Parquet or CSV file, compressed or not; a folder or a quoted glob of
    them; a .bin of token ids; or `tinyshakespeare`. Rows of JSON Lines or Parquet may be chats:
    `messages`, or `prompt` and `completion`. None: Python's language reference."""
    val_data: str | None = None
    """Held-out text. None: the validation or test split in the folder --data, or else a part of
    each file."""
    val_fraction: float = 0.1
    """How much of --data to hold out where there is no other held-out text."""
    tokenizer: str = "char"
    """`char`, `byte`, or a Hugging Face name or folder. --init-from brings its own."""
    encoding: str | None = None
    """The encoding of text files that have no byte order mark. None: UTF-8."""
    text_field: str | None = None
    """The field of JSON Lines, or the column of a table, that holds the text. None: `text`."""
    eval_batches: int | None = None
    """Evaluate on only the first so many batches. None: on all held-out text."""
    sample_tokens: int = 300
    """Length of the sample that ends the run. 0: none."""
    mix: tuple[str, ...] = ()
    """In place of --data, several corpora, each as PATH=WEIGHT: --mix web/=0.8 code/=0.2"""
    mask_documents: bool = False
    """Let no token see an earlier document, and start positions again with each."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "mix", tuple(self.mix))  # JSON gives a list.
        if self.mix and (self.data or self.val_data):
            raise UserError(
                "`mix` names all the corpora, and holds out some of each. Drop `data` and "
                "`val_data`."
            )
        self.corpora()

    def corpora(self) -> list[tuple[str | None, float]]:
        """The path and the weight of each."""
        corpora: list[tuple[str | None, float]] = []
        for entry in self.mix:
            path, _, weight = entry.rpartition("=")
            is_number = re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d+)?", weight)
            if not (path and is_number and float(weight)) or re.search(r"=[\d.]+,", path):
                raise UserError(
                    f"Cannot read {entry!r} in `mix`. Give each corpus as PATH=WEIGHT, with a "
                    "positive weight, and spaces between them: web/=0.8 code/=0.2"
                )
            corpora.append((path, float(weight)))
        return corpora or [(self.data, 1.0)]

    def with_absolute_paths(self) -> Self:
        parts = (entry.rpartition("=") for entry in self.mix)
        mix = tuple(f"{_absolute(path)}={weight}" for path, _, weight in parts)
        return dataclasses.replace(super().with_absolute_paths(), mix=mix)


class LanguageTask(Task):
    """What plain text and chats have in common."""

    options: TextOptions
    tokenizer: "data.Tokenizer"
    unit = "tokens"
    context: int
    """The length of a row."""
    masks_attention = False
    """Whether its rows hold several documents that must not see each other."""

    @abc.abstractmethod
    def largest_id(self) -> int:
        """It reads all the data."""

    def sample_prompt(self) -> list[int]:
        """The ids for the trained model to continue, as a sample of what it has learned."""
        return []

    def _describe(self, fingerprint: str, context: int, version: int) -> None:
        tokenizer, options = self.tokenizer, self.options
        self.fingerprint, self.context, self.units_per_example = fingerprint, context, context
        self.summary = [*self.summary, *versions.notes(version)]
        self.settings = {
            "tokenizer": f"{tokenizer.vocab_size} ids, {tokenizer.fingerprint[:16]}",
            "eval_batches": options.eval_batches,
            "mask_documents": options.mask_documents,
        }
        newer = [name for name in ("mix", "mask_documents") if getattr(options, name)]
        origin = self._origin(version, "encoding", "text_field", *newer)
        self.metadata = {"tokenizer": tokenizer.to_dict(), "data": origin}
        if self.masks_attention:
            self.microbatch_weight = lambda batch: batch["mask"].sum()


def open_language_task(
    options: TextOptions, *, longest: int | None = None, **keywords: Any
) -> LanguageTask:
    """A `TextTask`, or a `ChatTask` if the rows turn out to be chats. It takes their keywords."""
    from nnx_fp8.data.text.corpus import ChatRowError

    try:
        return TextTask(options, **keywords)
    except ChatRowError:
        if options.mix:
            raise
    return ChatTask(options, longest=longest, **keywords)


class TextTask(LanguageTask):
    """Predicting the next token, in windows of `context` tokens of one corpus or of a mix.

    `tokenizer` takes the place of the one that the options name. The other keywords are those
    of `load_text`.
    """

    def __init__(
        self,
        options: TextOptions,
        *,
        context: int,
        tokenizer: "data.Tokenizer | None" = None,
        ignore: Sequence[str | Path] = (),
        version: int = versions.CURRENT,
    ) -> None:
        from nnx_fp8.data.text.mixing import Mix

        self._mix = Mix.load(
            options.corpora(),
            val_data=options.val_data,
            val_fraction=options.val_fraction,
            tokenizer=tokenizer or options.tokenizer,
            encoding=options.encoding,
            text_field=options.text_field,
            ignore=ignore,
            version=version,
            find_documents=options.mask_documents,
        )
        self.masks_attention = options.mask_documents
        self.options, self.tokenizer = options, self._mix.texts[0].tokenizer
        self.summary = self._mix.summary()
        self._describe(self._mix.fingerprint, context, version)

    def batches(self, batch_size: int, *, seed: int, shard: "Shard" = (0, 1)) -> "grain.MapDataset":
        return self._mix.batches(self.context, batch_size, seed, shard)

    def held_out(self, batch_size: int, *, shard: "Shard" = (0, 1)) -> "grain.MapDataset":
        return self._mix.held_out(self.context, batch_size, self.options.eval_batches, shard)

    def largest_id(self) -> int:
        splits, size = [ids for t in self._mix.texts for ids in (t.train, t.val)], 1 << 24
        return max(int(ids[i : i + size].max()) for ids in splits for i in range(0, len(ids), size))


class ChatTask(LanguageTask):
    """Predicting the assistant's turns, in rows that are packed with whole conversations.

    With `longest`, the context grows up to that many tokens to hold them, and none is cut.
    """

    masks_attention = True

    def __init__(
        self,
        options: TextOptions,
        *,
        context: int,
        longest: int | None = None,
        tokenizer: "data.Tokenizer | None" = None,
        ignore: Sequence[str | Path] = (),
        version: int = versions.CURRENT,
    ) -> None:
        from nnx_fp8.data.chat.loading import load_chats

        self._chats = load_chats(
            options.data,
            val_data=options.val_data,
            val_fraction=options.val_fraction,
            tokenizer=tokenizer or options.tokenizer,
            context=context,
            longest=longest,
            encoding=options.encoding,
            text_field=options.text_field,
            ignore=ignore,
            version=version,
        )
        self.options, self.tokenizer = options, self._chats.tokenizer
        self.summary = self._chats.summary()
        self._describe(self._chats.fingerprint, self._chats.train.context, version)

    def batches(self, batch_size: int, *, seed: int, shard: "Shard" = (0, 1)) -> "grain.MapDataset":
        return self._chats.train.batches(batch_size, seed, shard)

    def held_out(self, batch_size: int, *, shard: "Shard" = (0, 1)) -> "grain.MapDataset":
        return self._chats.val.eval_batches(batch_size, self.options.eval_batches, shard)

    def largest_id(self) -> int:
        return max(int(split.ids.max(initial=0)) for split in (self._chats.train, self._chats.val))

    def sample_prompt(self) -> list[int]:
        return self._chats.held_out_prompt()


@dataclasses.dataclass(frozen=True)
class ImageOptions(DataOptions):
    """The images, which also decide --classes and --channels. They are resized to --image-size."""

    data: str | None = None
    """A folder with a folder of images per class, IDX files, an .npz file, or `fashion-mnist`.
    None: scikit-learn's handwritten digits."""
    val_data: str | None = None
    """Held-out images. None: the test split of --data, or else a part of each class."""
    val_fraction: float = 0.1
    """How much of each class to hold out where there is no other held-out data."""
    augment: Literal["none", "shift", "flip", "shift-flip"] = "none"
    """Move each training image by up to an eighth of its size, mirror half of them, or both."""


class ImageTask(Task):
    """Classifying images.

    `normalization` is the mean and the standard deviation that trained weights expect. By default
    they are those of the data. The other keywords are those of `load_images`.
    """

    options: ImageOptions
    class_names: Sequence[str]
    unit = "images"

    def __init__(
        self,
        options: ImageOptions,
        *,
        image_size: int,
        channels: int | None = None,
        class_names: Sequence[str] | None = None,
        normalization: tuple[Sequence[float], Sequence[float]] | None = None,
        ignore: Sequence[str | Path] = (),
        version: int = versions.CURRENT,
    ) -> None:
        images = data.load_images(
            options.data,
            val_data=options.val_data,
            val_fraction=options.val_fraction,
            image_size=image_size,
            channels=channels,
            class_names=class_names,
            ignore=ignore,
            version=version,
        )
        self._images = images
        self._mean, self._std = normalization or (images.mean, images.std)
        self.options, self.class_names, self.channels = options, images.class_names, images.channels
        self.summary = [*images.summary(), *versions.notes(version)]
        counts = f"{len(images.train):,} images to train on and {len(images.val):,} held out"
        self.fingerprint = f"{counts}, {images.fingerprint[:16]}"
        self.settings = {"augment": options.augment}
        self.metadata = {
            "images": {"class_names": self.class_names, "mean": self._mean, "std": self._std},
            "data": self._origin(version),
        }

    def batches(
        self, batch_size: int, *, seed: int, shard: "Shard" = (0, 1)
    ) -> "grain.IterDataset":
        import grain

        from nnx_fp8.data.images.loading import pixel_batches

        batches = pixel_batches(
            self._images.train,
            batch_size=batch_size,
            seed=seed,
            augment=self.options.augment,
            shard=shard,
        )
        # Files are decoded as they are needed, so a few batches are kept under way.
        return batches.to_iter_dataset(grain.ReadOptions(num_threads=2, prefetch_buffer_size=4))

    def on_device(self, batch: "Batch") -> "Batch":
        from nnx_fp8.data.images import augmentation

        return augmentation.on_device(batch, self._mean, self._std)

    def held_out(self, batch_size: int, *, shard: "Shard" = (0, 1)) -> "grain.MapDataset":
        return data.image_eval_batches(
            self._images.val, batch_size=batch_size, mean=self._mean, std=self._std, shard=shard
        )
