"""The options that choose and split each kind of data, as plain dataclasses.

The training scripts turn their fields into flags, and the fields' docstrings into the help. A
`Task` is opened from them. This module imports neither JAX nor Grain, so that `--help` is quick.
"""

import dataclasses
import glob
import math
import os
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from nnx_fp8 import buckets
from nnx_fp8.errors import UserError

Augment = Literal["none", "shift", "flip", "shift-flip", "imagenet"]


@dataclasses.dataclass(frozen=True)
class DataOptions:
    """The options that text and images share: where the data is, and what is held out."""

    data: str | None = None
    val_data: str | None = None
    val_fraction: float = 0.1

    def with_absolute_paths(self) -> Self:
        """Returns the options with absolute paths, so that they work from any folder."""
        data, val_data = (path and absolute(path) for path in (self.data, self.val_data))
        return dataclasses.replace(self, data=data, val_data=val_data)


def absolute(path: str) -> str:
    """Makes a local path or a glob absolute. A URL or a name such as `tinyshakespeare` stays."""
    if buckets.is_url(path := os.fspath(path)):
        return path
    is_relative_glob = glob.escape(path) != path and not path.startswith("~")
    is_here = Path(path).exists() or Path(f"{path}.idx").exists()  # or Megatron's prefix
    return str(Path(path).absolute()) if is_here or is_relative_glob else path


class MixEntry(NamedTuple):
    """One corpus of a mix, which is written as PATH=WEIGHT or PATH=WEIGHT@N.

    N, or `joined`, is 0 for the corpora that a run began with, 1 for the first ones added, etc.
    """

    path: str | None
    weight: str = "1"
    joined: int = 0

    @classmethod
    def parse(cls, text: str) -> "MixEntry":
        path, _, rest = text.rpartition("=")
        found = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)(?:@(\d{1,9}))?", rest)
        if not (path and found) or re.search(r"=[\d.]+,", path):
            raise UserError(
                f"Cannot read {text!r} in `mix`. Give each corpus as PATH=WEIGHT, with a "
                "positive weight, and spaces between them: web/=0.8 code/=0.2"
            )
        return cls(path, found[1], int(found[2] or 0))

    def __str__(self) -> str:
        return f"{self.path}={self.weight}" + (f"@{self.joined}" if self.joined else "")


@dataclasses.dataclass(frozen=True)
class TextOptions(DataOptions):
    """The text, which also decides --vocab-size."""

    data: str | None = None
    """A text, JSON Lines, Parquet or CSV file, compressed or not; a folder or a quoted glob of
    them; a folder from `nnx-fp8 prepare`; nanoGPT's, llm.c's or Megatron's token files; or
    `tinyshakespeare`. Rows of JSON or Parquet may be chats: `messages`, `prompt` and `completion`,
    ShareGPT or Alpaca. Files may be in a bucket. None: Python's language reference."""
    val_data: str | None = None
    """Held-out text. None: the validation or test split in the folder --data, or else a part of
    each file."""
    val_fraction: float = 0.1
    """How much of --data to hold out where there is no other held-out text."""
    tokenizer: str = "char"
    """`char`, `byte`, or a Hugging Face name or folder. --init-from brings its own."""
    chat_template: str | None = None
    """A Jinja file, in place of the tokenizer's chat template. The run and its export keep it."""
    add_tokens: tuple[str, ...] = ()
    """Special tokens to add to the tokenizer and the model: --add-tokens '<|user|>' '<|end|>'"""
    encoding: str | None = None
    """The encoding of text files that have no byte order mark. None: UTF-8."""
    text_field: str | None = None
    """The field of JSON Lines, or the column of a table, that holds the text. None: `text`."""
    eval_batches: int | None = None
    """Evaluate on only the first so many batches. None: on all held-out text."""
    sample_tokens: int = 300
    """Length of the sample that ends the run. 0: none."""
    mix: tuple[str, ...] = ()
    """In place of --data, several corpora or chat sets, each as PATH=WEIGHT:
    --mix web/=0.8 code/=0.2. One with a weight of 0 is only evaluated."""
    mask_documents: bool = False
    """Let no token see an earlier document, and start positions again with each."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "mix", tuple(self.mix))  # JSON gives a list.
        if self.mix and (self.data or self.val_data):
            raise UserError(
                "`mix` names all the corpora, and holds out some of each. Drop `data` and "
                "`val_data`."
            )
        if not 0 < sum(weight for _, weight in self.corpora()) < math.inf:
            raise UserError("The weights in `mix` must have a positive, finite sum.")

    def entries(self) -> list[MixEntry]:
        """Returns the parsed entries of `mix`, or else one entry for `data`."""
        return [MixEntry.parse(text) for text in self.mix] or [MixEntry(self.data)]

    def corpora(self) -> list[tuple[str | None, float]]:
        """Returns the path and the weight of each corpus."""
        return [(entry.path, float(entry.weight)) for entry in self.entries()]

    def for_reading(self, **instead: Any) -> dict[str, Any]:
        """Returns these options as keywords for `load_text` or `load_chats`.

        Keywords in `instead` are added or override them, unless they are None.
        """
        names = "val_data", "val_fraction", "tokenizer", "encoding", "text_field"
        own = {name: getattr(self, name) for name in names}
        return own | {name: value for name, value in instead.items() if value is not None}

    def with_absolute_paths(self) -> Self:
        parts = (entry.rpartition("=") for entry in self.mix)
        mix = tuple(f"{absolute(path)}={weight}" for path, _, weight in parts)
        template = self.chat_template and absolute(self.chat_template)
        return dataclasses.replace(super().with_absolute_paths(), mix=mix, chat_template=template)


@dataclasses.dataclass(frozen=True)
class ImageOptions(DataOptions):
    """The images, which also decide --classes and --channels. They are resized to --image-size."""

    data: str | None = None
    """A folder with a folder of images per class; Parquet files or WebDataset's tar shards, as a
    file, a folder or a quoted glob; IDX files; an .npz file; or `fashion-mnist`. None:
    scikit-learn's handwritten digits."""
    val_data: str | None = None
    """Held-out images. None: the test split of --data, or else a part of each class."""
    val_fraction: float = 0.1
    """How much of each class to hold out where there is no other held-out data."""
    augment: Augment = "none"
    """Move each training image by up to an eighth of its size, mirror half of them, or both.
    imagenet: a random resized crop, a flip, RandAugment and random erasing."""
    mixup: float = 0.0
    """Blend pairs of images and their labels, by a share drawn from Beta(mixup, mixup). 0: no."""
    cutmix: float = 0.0
    """Paste a box from another image, whose area is drawn from Beta(cutmix, cutmix). 0: no. With
    --mixup too, each step takes one of the two."""
    label_smoothing: float = 0.0
    """The share of each training label that is spread evenly over all classes."""
    label_field: str | None = None
    """The column of Parquet, or in tar shards the field of a .json, that holds the label. None:
    `label`, the only column of classes, or a .cls file."""
    workers: int = 0
    """Processes that decode and augment. They change no batch. 0: threads of this process."""

    def __post_init__(self) -> None:
        for name in ("mixup", "cutmix", "workers"):
            if not 0 <= getattr(self, name) < math.inf:
                raise UserError(f"{name} must be finite and at least 0, not {getattr(self, name)}.")
        if not 0 <= self.label_smoothing < 1:
            raise UserError(
                f"label_smoothing must be at least 0 and below 1, not {self.label_smoothing}."
            )
        if self.workers > (most := 4 * (os.cpu_count() or 1)):
            raise UserError(f"workers is at most 4 for each core, so {most}, not {self.workers}.")
