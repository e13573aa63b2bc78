"""What every reader of labelled images returns."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from nnx_fp8.data.images.pixels import Packed
from nnx_fp8.data.messages import LeftOut


@dataclasses.dataclass(frozen=True, eq=False)
class Labelled:
    """One split, as it was found."""

    source: str
    images: np.ndarray | list[Path] | Callable[[np.ndarray], list[Packed]]
    """uint8 `[count, height, width, channels]`, or files, or what fetches them from shards."""
    labels: np.ndarray
    """Class numbers or class names."""
    short_side: int
    grey: bool
    digest: str
    keys: np.ndarray
    """For each image, a number that only its copies share."""
    class_names: tuple[str, ...] | None = None


@dataclasses.dataclass(frozen=True)
class Found:
    """All that lies at one path. It has at least one of the two splits."""

    train: Labelled | None
    held_out: Labelled | None = None
    unused: Sequence[np.ndarray] = ()
    """The keys of further held-out splits, which are not scored."""
    left_out: Sequence[LeftOut] = ()

    @property
    def splits(self) -> list[Labelled]:
        return [split for split in (self.train, self.held_out) if split]
