"""What a block is told about its tokens, besides their features."""

from typing import NamedTuple

import jax

from nnx_fp8.models.rotary import Rotation
from nnx_fp8.ops.attention import Mask


class Positions(NamedTuple):
    """Where a run of tokens lies in its sequences. A `batch` of 1 stands for all rows."""

    mask: Mask
    rotation: Rotation | None = None
    real: jax.Array | None = None
    """`[batch, tokens]`: false for padding, which experts and recurrent caches pass over."""
    indices: jax.Array | None = None
    """`[batch, tokens]`: each token's place in its document, counted from 0."""
