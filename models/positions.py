"""`Positions`: what a block is told about its tokens, besides their features.

`GPT` and `ViT` build it for each call, and the mixers and the experts read it.
"""

from typing import NamedTuple

import jax

from nnx_fp8.models.rotary import Rotation
from nnx_fp8.ops.attention import Mask


class Positions(NamedTuple):
    """Where a call's tokens lie in their sequences: their attention mask, angles and padding.

    A batch axis of size 1 stands for all rows.
    """

    mask: Mask
    """The keys that each query may attend to."""
    rotation: Rotation | None = None
    """The rotary angles. None for a model with learned positions."""
    real: jax.Array | None = None
    """`(batch, tokens)`: false for padding, which experts and recurrent caches pass over."""
    indices: jax.Array | None = None
    """`(batch, tokens)`: each token's place in its document, counted from 0."""
