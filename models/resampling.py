"""Resamples a ViT's learned position embeddings for another image size, as transformers does.

`weights.at_image_size` calls it during loading and export. It has PyTorch's bicubic filters in
NumPy, so that the positions match those of transformers.
"""

import math

import numpy as np

from nnx_fp8.models.config import ViTConfig


def resample_positions(positions: np.ndarray, config: ViTConfig) -> np.ndarray:
    """Resamples position embeddings, `(tokens, width)`, from any square grid to `config`'s patches.

    The rows of the class and distillation tokens come first, and stay as they are.
    """
    own, patches = np.split(np.asarray(positions), [config.class_tokens])
    old, new = math.isqrt(len(patches)), math.isqrt(config.patches)
    if old == new:
        return positions
    # Of the families, only DINOv2 with registers antialiases.
    weights = _antialiased(old, new) if config.variant.registers else _bicubic(old, new)
    grid = np.einsum(
        "iy,jx,yxc->ijc", weights, weights, patches.reshape(old, old, -1), optimize=True
    )
    return np.vstack([own, grid.reshape(config.patches, -1)]).astype(np.float32)


def _bicubic(old: int, new: int) -> np.ndarray:
    """Returns the matrix, `(new, old)`, of PyTorch's bicubic interpolation along one axis.

    Past an edge, the filter repeats the edge's value.
    """
    taps = np.arange(-2, old + 2)
    weights = _cubic(taps - _centres(old, new), a=-0.75)
    return weights @ np.eye(old)[taps.clip(0, old - 1)]


def _antialiased(old: int, new: int) -> np.ndarray:
    """Returns the matrix, `(new, old)`, of PyTorch's antialiased bicubic resize along one axis.

    The filter widens when the grid shrinks, and is cut off and renormalized at an edge.
    """
    weights = _cubic((np.arange(old) - _centres(old, new)) / max(old / new, 1), a=-0.5)
    return weights / weights.sum(axis=1, keepdims=True)


def _centres(old: int, new: int) -> np.ndarray:
    """Returns the centre of each new patch in the old grid's coordinates, as `(new, 1)`."""
    return (np.arange(new)[:, None] + 0.5) * old / new - 0.5


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    """Evaluates Keys' cubic interpolation filter, whose slope at a distance of 1 is `a`."""
    x = np.abs(distance)
    near, far = ((a + 2) * x - a - 3) * x**2 + 1, a * (x - 1) * (x - 2) ** 2
    return np.select([x < 1, x < 2], [near, far])
