"""A Task for each kind of data: all that training and evaluation need to know about it.

The scripts make flags of the options here, so the readers are imported only when they are called.
"""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from nnx_fp8 import data

if TYPE_CHECKING:
    import grain
    import jax

    from nnx_fp8.data.order import Shard

    Batch = Mapping[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class DataOptions:
    """What the options of every Task have."""

    data: str | None = None
    val_data: str | None = None
    val_fraction: float = 0.1

    def with_absolute_paths(self) -> Self:
        """The same options, for use from any working directory."""
        paths = {"data": self.data, "val_data": self.val_data}
        found = {name: path for name, path in paths.items() if path and Path(path).exists()}
        absolute: dict[str, Any] = {
            name: str(Path(path).absolute()) for name, path in found.items()
        }
        return dataclasses.replace(self, **absolute)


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

    def _origin(self, *more: str) -> dict[str, Any]:
        """The options that find and split the data, and those named in `more`."""
        options = self.options.with_absolute_paths()
        names = [field.name for field in dataclasses.fields(DataOptions)]
        return {name: getattr(options, name) for name in (*names, *more)}


@dataclasses.dataclass(frozen=True)
class TextOptions(DataOptions):
    """The text, which also decides --vocab-size."""

    data: str | None = None
    """A text, JSON Lines or CSV file, compressed or not, a folder of them, a .bin of token ids,
    or `tinyshakespeare`. None: Python's language reference."""
    val_data: str | None = None
    """Held-out text. None: the validation or test split in the folder --data, or else its end."""
    val_fraction: float = 0.1
    """How much of --data to hold out where there is no other held-out text."""
    tokenizer: str = "char"
    """`char`, `byte`, or a Hugging Face name or folder. --init-from brings its own."""
    encoding: str | None = None
    """The encoding of text files that have no byte order mark. None: UTF-8."""
    text_field: str = "text"
    """The field of JSON Lines, or the column of CSV, that holds the text."""
    eval_batches: int | None = None
    """Evaluate on only the first so many batches. None: on all held-out text."""
    sample_tokens: int = 300
    """Length of the sample that ends the run. 0: none."""


class TextTask(Task):
    """Predicting the next token, in windows of `context` tokens.

    `tokenizer` takes the place of the one that the options name. `ignore` is that of `load_text`.
    """

    options: TextOptions
    unit = "tokens"

    def __init__(
        self,
        options: TextOptions,
        *,
        context: int,
        tokenizer: "data.Tokenizer | None" = None,
        ignore: Sequence[str | Path] = (),
    ) -> None:
        text = data.load_text(
            options.data,
            val_data=options.val_data,
            val_fraction=options.val_fraction,
            tokenizer=tokenizer or options.tokenizer,
            encoding=options.encoding,
            text_field=options.text_field,
            ignore=ignore,
        )
        self._text, self._context = text, context
        self.options, self.tokenizer = options, text.tokenizer
        self.units_per_example = context
        self.summary = text.summary()
        self.fingerprint = f"{len(text.train)} + {len(text.val)} tokens, {text.fingerprint[:16]}"
        self.settings = {
            "tokenizer": f"{text.tokenizer.vocab_size} ids, {text.tokenizer.fingerprint[:16]}",
            "eval_batches": options.eval_batches,
        }
        self.metadata = {
            "tokenizer": text.tokenizer.to_dict(),
            "data": self._origin("encoding", "text_field"),
        }

    def batches(self, batch_size: int, *, seed: int, shard: "Shard" = (0, 1)) -> "grain.MapDataset":
        return data.text_batches(
            self._text.train, context=self._context, batch_size=batch_size, seed=seed, shard=shard
        )

    def held_out(self, batch_size: int, *, shard: "Shard" = (0, 1)) -> "grain.MapDataset":
        return data.text_eval_batches(
            self._text.val,
            context=self._context,
            batch_size=batch_size,
            max_batches=self.options.eval_batches,
            shard=shard,
        )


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
    ) -> None:
        images = data.load_images(
            options.data,
            val_data=options.val_data,
            val_fraction=options.val_fraction,
            image_size=image_size,
            channels=channels,
            class_names=class_names,
            ignore=ignore,
        )
        self._images = images
        self._mean, self._std = normalization or (images.mean, images.std)
        self.options, self.class_names, self.channels = options, images.class_names, images.channels
        self.summary = images.summary()
        counts = f"{len(images.train):,} images to train on and {len(images.val):,} held out"
        self.fingerprint = f"{counts}, {images.fingerprint[:16]}"
        self.settings = {"augment": options.augment}
        self.metadata = {
            "images": {"class_names": self.class_names, "mean": self._mean, "std": self._std},
            "data": self._origin(),
        }

    def batches(
        self, batch_size: int, *, seed: int, shard: "Shard" = (0, 1)
    ) -> "grain.IterDataset":
        import grain

        from nnx_fp8.data.images import pixel_batches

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
        from nnx_fp8.data import augmentation

        return augmentation.on_device(batch, self._mean, self._std)

    def held_out(self, batch_size: int, *, shard: "Shard" = (0, 1)) -> "grain.MapDataset":
        return data.image_eval_batches(
            self._images.val, batch_size=batch_size, mean=self._mean, std=self._std, shard=shard
        )
