"""A kernel in FP8 on the host, on its way between a file and a model."""

import dataclasses
from typing import Any

import numpy as np

from nnx_fp8.numerics.stored import StoredKernel
from nnx_fp8.recipes import WHOLE_AXIS, Cast


@dataclasses.dataclass(frozen=True)
class Fp8Weight:
    """FP8 values, `[..., inputs, outputs]`. `np.asarray` gives the real values.

    Every column has scales of its own, so that columns can be reordered, as when a file's queries,
    keys and values are joined. `scale` is `[..., runs, outputs]`, for runs of `rows` inputs.
    """

    data: np.ndarray
    scale: np.ndarray
    rows: int

    @classmethod
    def of(cls, stored: StoredKernel) -> "Fp8Weight":
        across, along = stored.cast.block
        *_, inputs, outputs = stored.shape
        scale = np.asarray(stored.matrices().real_scale()).reshape(stored.scale.shape)
        columns = scale.repeat(outputs if across == WHOLE_AXIS else across, axis=-1)
        rows = inputs if along == WHOLE_AXIS else along
        return cls(np.asarray(stored.data), columns[..., :outputs], rows)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        scale = self.scale.repeat(self.rows, axis=-2)[..., : self.data.shape[-2], :]
        return (self.data.astype(np.float32) * scale).astype(dtype or np.float32, copy=False)

    def scale_for(self, cast: Cast) -> np.ndarray | None:
        """The same scales in the shape that `cast` gives them. None if they do not fit it."""
        *_, inputs, outputs = self.data.shape
        pairs = zip(cast.block, (outputs, inputs), strict=True)
        across, along = (side if size == WHOLE_AXIS else min(size, side) for size, side in pairs)
        same_format = self.data.dtype.name.removesuffix("fn") == f"float8_{cast.format}"
        if not same_format or cast.scale_format != "float32" or along != min(self.rows, inputs):
            return None
        scale = self.scale[..., ::across]
        fits = np.array_equal(scale.repeat(across, axis=-1)[..., :outputs], self.scale)
        return scale if fits else None
