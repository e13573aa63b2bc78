"""Maps each of our weights to the Hugging Face tensors that hold it, in both directions.

`TensorTable` expands a `Family`'s patterns for one config. Loading joins tensors through it, in
`checkpoint.py`, and export splits weights through it.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from nnx_fp8.models.config import TransformerConfig
from nnx_fp8.models.hf.family import BLOCK, OF_AN_EXPERT, Family, Layout, Part
from nnx_fp8.models.weights import BLOCKS, by_kind, fp8_kernels, weight_shapes

_SUFFIXES = {"kernel": ".weight", "scale": ".weight", "embedding": ".weight", "bias": ".bias"}


class _Entry(NamedTuple):
    """One of our weights in a `TensorTable`: its shape, its layout and its tensors' names."""

    shape: tuple[int, ...]
    layout: Layout
    theirs: list[list[str]]
    """The Hugging Face tensors' names: one list, or one for each expert."""
    has_experts: bool


class TensorTable:
    """For one model, the mapping between our weights and the Hugging Face tensors that hold them.

    Iterating over it gives our weights' names, in the order to read them in.
    """

    def __init__(self, family: Family, config: TransformerConfig):
        self.family, self.config = family, config
        self._entries, tensors = {}, {**family.tensors, **family.other_tensors(config)}
        for name, shape in weight_shapes(config).items():
            numbered = re.match(rf"{re.escape(BLOCKS)}(\d+)\.", name)
            key = BLOCK + name[numbered.end() :] if numbered else name
            layer, _, leaf = (key, "", "") if key in tensors else key.rpartition(".")
            has_experts = len(shape) == 3
            layout, *patterns = tensors[layer + OF_AN_EXPERT * has_experts]
            theirs = [
                [
                    pattern.format(block=numbered and numbered[1], expert=expert)
                    + _SUFFIXES.get(leaf, "")
                    for pattern in patterns
                ]
                for expert in range(shape[0] if has_experts else 1)
            ]
            self._entries[name] = _Entry(shape, layout, theirs, has_experts)

    def __iter__(self) -> Iterator[str]:
        return iter(by_kind(self._entries))

    def linear_kernels(self) -> list[str]:
        """Returns our names of the kernels that can be FP8: most of those in the blocks."""
        return by_kind(fp8_kernels(self.config))

    def shape(self, name: str) -> tuple[int, ...]:
        """Returns the shape that our weight `name` has in the zoo."""
        return self._entries[name].shape

    def shapes(self, name: str) -> dict[str, tuple[int, ...]]:
        """Returns the names and shapes of the Hugging Face tensors that hold our weight `name`."""
        nothing = np.broadcast_to(np.float32(0), self.shape(name))
        return {their: shape for their, (_, shape) in self._parts(name, nothing)}

    def split(self, name: str, weight: np.ndarray) -> dict[str, np.ndarray]:
        """Cuts our weight `name` into the Hugging Face tensors that hold it, by their names.

        `weight` may also be another array with the same columns, such as its scales or LoRA's B.
        """
        tensors = {}
        for their, (views, shape) in self._parts(name, weight):
            rows = [view.reshape(-1, *shape[1:]) for view in views]
            tensors[their] = np.concatenate(rows) if rows[1:] else rows[0]
        return tensors

    def join(
        self,
        name: str,
        tensor: Callable[[str], np.ndarray],
        dtype: Any = np.float32,
        shape: tuple[int, ...] | None = None,
    ) -> np.ndarray:
        """Assembles our weight `name` from Hugging Face's tensors, which `tensor` gives by name.

        This is the reverse of `split`. Give a `shape` to assemble another array with the weight's
        columns, such as its scales.
        """
        weight = np.empty(shape or self.shape(name), dtype)
        for their, (views, _) in self._parts(name, weight):
            cuts = np.cumsum([view.size for view in views[:-1]], dtype=int)
            for view, values in zip(views, np.split(tensor(their).ravel(), cuts), strict=True):
                view[...] = values.reshape(view.shape)
        return weight

    def _parts(self, name: str, weight: np.ndarray) -> Iterator[tuple[str, Part]]:
        """Yields each Hugging Face tensor's name, with its views into `weight` and its shape."""
        entry = self._entries[name]
        matrices = list(weight) if entry.has_experts else [weight]
        for names, matrix in zip(entry.theirs, matrices, strict=True):
            for their, (view, shape) in zip(names, entry.layout(matrix, self.config), strict=True):
                yield their, (view if isinstance(view, list) else [view], shape)
