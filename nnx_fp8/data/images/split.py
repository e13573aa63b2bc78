"""The types that every reader of labelled images returns: `Labelled` splits, within a `Found`.

`loading.py` turns them into an `ImageData`, and so need not know how the images are stored.
"""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from nnx_fp8.data.images.pixels import Packed
from nnx_fp8.data.messages import LeftOut


@dataclasses.dataclass(frozen=True, eq=False)
class Labelled:
    """One split of labelled images, at their stored sizes and with their stored labels."""

    source: str
    """Where it was found, for messages."""
    images: np.ndarray | list[Path] | Callable[[np.ndarray], list[Packed]]
    """A uint8 `(count, height, width, channels)` array, files, or a function that reads shards."""
    labels: np.ndarray
    """Class numbers or class names."""
    short_side: int
    """The median of the images' shorter sides, in pixels."""
    grey: bool
    """Whether every image is grey."""
    digest: str
    """A hash of all the images, for the fingerprint."""
    keys: np.ndarray
    """For each image, a 64-bit hash of its pixels, which its copies share."""
    class_names: tuple[str, ...] | None = None


@dataclasses.dataclass(frozen=True)
class Found:
    """The splits that lie at one path. At least one of `train` and `held_out` is set."""

    train: Labelled | None
    held_out: Labelled | None = None
    unused: Sequence[np.ndarray] = ()
    """The keys of further held-out splits, which are not scored."""
    left_out: Sequence[LeftOut] = ()

    @property
    def splits(self) -> list[Labelled]:
        """Those of `train` and `held_out` that are set, in that order."""
        return [split for split in (self.train, self.held_out) if split]
