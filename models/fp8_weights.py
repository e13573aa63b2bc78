"""`Fp8Weight`: an FP8 kernel with its scales on the host, on its way between a file and a model.

The readers in `weights.py` and `hf/checkpoint.py` return it, so that loading and export can pass
FP8 values on without rounding them again.
"""

import dataclasses
from typing import Any

import numpy as np

from nnx_fp8.numerics.stored import StoredKernel
from nnx_fp8.recipes import WHOLE_AXIS, Cast


@dataclasses.dataclass(frozen=True)
class Fp8Weight:
    """An FP8 kernel and its scales as NumPy arrays. `np.asarray` dequantizes it to float32.

    `data` is `(..., inputs, outputs)`, and `scale` is `(..., ceil(inputs / rows), outputs)`: one
    scale for every `rows` inputs of each column. Every column has scales of its own so that columns
    can be reordered, as when a file's queries, keys and values are joined.
    """

    data: np.ndarray
    scale: np.ndarray
    rows: int

    @classmethod
    def of(cls, stored: StoredKernel) -> "Fp8Weight":
        """Copies a compressed kernel to the host, and repeats its scales for every column."""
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
        """Returns the scales, one for each scale block of `cast`, or None if that would be lossy.

        It would be if `cast` has another format, or scale blocks other than those of the values.
        """
        *_, inputs, outputs = self.data.shape
        pairs = zip(cast.block, (outputs, inputs), strict=True)
        across, along = (side if size == WHOLE_AXIS else min(size, side) for size, side in pairs)
        same_format = self.data.dtype.name.removesuffix("fn") == f"float8_{cast.format}"
        if not same_format or cast.scale_format != "float32" or along != min(self.rows, inputs):
            return None
        scale = self.scale[..., ::across]
        fits = np.array_equal(scale.repeat(across, axis=-1)[..., :outputs], self.scale)
        return scale if fits else None
