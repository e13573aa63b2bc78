"""`Variant`: the architectural details that only a checkpoint sets, so none of them is a flag.

A config holds one as `config.variant`. The families in `hf/families/` fill it in, and the blocks
and models read it. Like `config.py`, this module imports no JAX.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal, TypeVar, get_args

from nnx_fp8.errors import UserError

T = TypeVar("T")

Mixer = Literal["attention", "delta_net"]
Readout = Literal["class", "class_and_mean", "two_heads"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Variant:
    """The details in which a model family departs from what the config's other fields describe.

    `from_pretrained` and `--init-from` set it, and a run stores it. To set it yourself, pass
    `variant=Variant(...)` to a config. The defaults change nothing.

    `mixers` and `rope_layers` are patterns: they have an entry for each block, and repeat if there
    are more blocks than entries. A pattern is stored in its shortest form.

    Examples:
        >>> from nnx_fp8.models.variant import Variant
        >>> Variant(mixers=("delta_net", "attention") * 3).mixers
        ('delta_net', 'attention')
    """

    pre_norms: bool = True
    """Normalize the inputs of the mixer and the MLP. OLMo normalizes only their outputs."""
    joint_qk_norm: bool = False
    """`qk_norm` spans all heads together, as in OLMo."""
    attention_gate: bool = False
    """Multiply attention's result by a sigmoid gate, which is projected beside the queries."""
    shared_hidden: int = 0
    """Hidden features of a shared expert, which every token passes through. 0: there is none."""
    layer_scale: bool = False
    """Multiply each branch by a learned vector before it joins the stream, as in DINOv2."""

    registers: int = 0
    """The number of a ViT's register tokens, which have no position, and which no head reads."""
    distillation_token: bool = False
    """A ViT has a second token beside its class token, as DeiT does."""
    mask_token: bool = False
    """A ViT keeps the token that hid patches in its pre-training. Only an export reads it."""
    readout: Readout = "class"
    """What a ViT's head reads: the class token, or that joined with the mean of the patches.
    two_heads gives the distillation token a head too, and takes the mean of their logits."""

    mixers: tuple[Mixer, ...] = ("attention",)
    """The pattern of the blocks' mixers: which have attention, and which a Gated DeltaNet."""
    delta_key_heads: int = 16
    """A DeltaNet's heads of queries and keys. They must divide its heads of values."""
    delta_value_heads: int = 32
    """A DeltaNet's heads of values."""
    delta_key_size: int = 128
    """Features of each of a DeltaNet's query and key heads."""
    delta_value_size: int = 128
    """Features of each of a DeltaNet's value heads."""
    delta_taps: int = 4
    """The tokens that a DeltaNet's convolution sees."""

    rope_layers: tuple[bool, ...] = (True,)
    """The pattern of the blocks that have rotary positions."""
    rope_share: float = 1.0
    """The share of a head's features that rotary positions rotate. They are its first ones."""
    rope_gain: float | None = None
    """YaRN and LongRoPE multiply the rotated features by this. None: YaRN's usual factor, or 1."""
    rope_turns: tuple[float, ...] = (1.0, 32.0)
    """YaRN wholly stretches pairs with fewer turns in `rope_context` than the first number, and
    leaves alone those with more than the second."""
    rope_truncate: bool = True
    """Round the two ends of YaRN's blend, which `rope_turns` sets, to whole pairs."""
    rope_short_factors: tuple[float, ...] = ()
    """LongRoPE's stretch of each pair, in a document of up to `rope_context` tokens."""
    rope_long_factors: tuple[float, ...] = ()
    """LongRoPE's stretch of each pair, in a longer document."""

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if isinstance(value, list):  # JSON gives a list.
                object.__setattr__(self, name, tuple(value))
        for name in ("mixers", "rope_layers"):
            if not getattr(self, name):
                raise UserError(f"{name} needs at least one entry.")
            object.__setattr__(self, name, shortest_pattern(getattr(self, name)))
        if not set(self.mixers) <= set(get_args(Mixer)):
            raise UserError(f"mixers must be of {', '.join(get_args(Mixer))}, not {self.mixers}.")
        if self.readout not in get_args(Readout):
            choices = ", ".join(get_args(Readout))
            raise UserError(f"readout must be one of {choices}, not {self.readout!r}.")
        if self.readout == "two_heads" and not self.distillation_token:
            raise UserError("The second of two_heads reads the distillation_token. Set that too.")
        if self.registers < 0:
            raise UserError(f"registers must be 0 or more, not {self.registers}.")
        sizes = (name for name in vars(self) if name.startswith("delta_"))
        for name in (*sizes, "rope_gain", "rope_turns", "rope_short_factors", "rope_long_factors"):
            value = getattr(self, name)
            numbers = value if isinstance(value, tuple) else () if value is None else (value,)
            if not all(0 < number < math.inf for number in numbers):
                raise UserError(f"{name} must be positive, not {value}.")
        if not 0 < self.rope_share <= 1:
            raise UserError(f"rope_share must be above 0 and at most 1, not {self.rope_share}.")
        if self.delta_value_heads % self.delta_key_heads:
            raise UserError(
                f"delta_value_heads ({self.delta_value_heads}) must be divisible by "
                f"delta_key_heads ({self.delta_key_heads}). Change one of them."
            )

    def delta_products(self, width: int) -> tuple[int, int]:
        """Counts a DeltaNet layer's multiplications for one token, as `(by weights, by its state)`.

        `width` is the model's. The config's count of FLOPs uses them.
        """
        keys = self.delta_key_heads * self.delta_key_size
        values = self.delta_value_heads * self.delta_value_size
        by_weights = width * (2 * keys + 3 * values + 2 * self.delta_value_heads)
        # A key reads the state and writes to it, and a query reads it.
        return by_weights, 3 * self.delta_key_size * values


def repeated(pattern: Sequence[T], count: int) -> tuple[T, ...]:
    """Repeats or cuts `pattern` to exactly `count` entries, one for each block."""
    return tuple(pattern[i % len(pattern)] for i in range(count))


def shortest_pattern(entries: Sequence[T]) -> tuple[T, ...]:
    """Returns the shortest prefix of `entries` that, repeated and cut, gives all of them."""
    entries = tuple(entries)
    return next(entries[:n] for n in range(1, len(entries) + 1) if entries[n:] == entries[:-n])
