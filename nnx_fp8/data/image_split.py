"""What every reader of labelled images returns."""

import dataclasses
from pathlib import Path

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class Labelled:
    """One split, as it was found."""

    source: str
    images: np.ndarray | list[Path]
    """uint8 `[count, height, width, channels]`, or files."""
    labels: np.ndarray
    """Class numbers or class names."""
    short_side: int
    grey: bool
    digest: str
    class_names: tuple[str, ...] | None = None
