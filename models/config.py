"""The shapes of the zoo's models. Every field is also a command-line flag, so JAX stays out."""

import dataclasses
import typing
from typing import Literal

from nnx_fp8.errors import UserError

# The embedding's rows are padded to a multiple of this, for aligned matmuls and even shards.
VOCAB_MULTIPLE = 64

ExportFormat = Literal["float32", "bfloat16", "fp8"]


def dtype_name(dtype: object) -> str:
    """The name "bfloat16", from that name, from `jnp.bfloat16` or from an array's `.dtype`."""
    return str(getattr(dtype, "__name__", dtype))


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """What GPT and ViT have in common. The defaults are GPT-2's block."""

    layers: int = 4
    """Number of blocks."""
    heads: int = 4
    """Attention heads. They must divide the width."""
    kv_heads: int | None = None
    """Key and value heads, for grouped-query attention. None: one for each head."""
    width: int = 128
    """Features of the residual stream."""
    hidden: int | None = None
    """Features inside the MLP, or inside each expert. None: four times the width."""
    norm: Literal["layernorm", "rmsnorm"] = "layernorm"
    """The normalization before attention, the MLP and the head."""
    norm_epsilon: float = 1e-5
    """Added to the variance in every norm."""
    activation: Literal["gelu", "gelu_tanh", "silu", "relu"] = "gelu_tanh"
    """The MLP's activation."""
    gated: bool = False
    """Gate the MLP. With silu, this is SwiGLU."""
    bias: bool = True
    """Give the blocks' linear layers a bias."""
    experts: int = 0
    """Experts in each block. 0: a plain MLP."""
    experts_per_token: int = 2
    """Experts that each token is sent to."""
    balance_weight: float = 0.01
    """Weight of the loss that spreads tokens evenly over the experts."""
    dropout: float = 0.0
    """Dropout on the embeddings and on each residual branch."""
    attention_dropout: float = 0.0
    """Dropout on the attention weights. It rules out cuDNN's attention in training."""
    init_std: float = 0.02
    """Standard deviation of the initial weights."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The dtype of activations. Parameters are always float32."""
    scan_layers: bool = False
    """Stack the blocks and loop over them, so that compile time does not grow with depth."""
    remat: Literal["none", "full", "save-fp8"] = "none"
    """Recompute each block in the backward pass: never, wholly, or all but its FP8 operands."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", dtype_name(self.dtype))
        self._check_choices()
        self._check_positive("layers", "heads", "kv_heads", "width", "hidden", "experts_per_token")
        self._check_positive("norm_epsilon", "init_std")
        self._check_divides("heads", "width")
        if self.kv_heads is not None:
            self._check_divides("kv_heads", "heads")
        if self.experts and self.experts < self.experts_per_token:
            raise UserError(
                f"experts ({self.experts}) must be 0, or at least experts_per_token "
                f"({self.experts_per_token})."
            )
        for name in ("dropout", "attention_dropout"):
            if not 0 <= (rate := getattr(self, name)) < 1:
                raise UserError(f"{name} must be at least 0 and below 1, not {rate}.")

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def num_kv_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def hidden_size(self) -> int:
        return self.hidden or 4 * self.width

    def _check_choices(self) -> None:
        for field in dataclasses.fields(self):
            choices, value = typing.get_args(field.type), getattr(self, field.name)
            if typing.get_origin(field.type) is Literal and value not in choices:
                raise UserError(f"{field.name} must be one of {', '.join(choices)}, not {value!r}.")

    def _check_positive(self, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and not value > 0:
                raise UserError(f"{name} must be positive, not {value}.")

    def _check_divides(self, part: str, whole: str) -> None:
        if getattr(self, whole) % getattr(self, part):
            raise UserError(
                f"{whole} ({getattr(self, whole)}) must be divisible by {part} "
                f"({getattr(self, part)}). Change one of them."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class GPTConfig(TransformerConfig):
    """A decoder-only language model: GPT-2 by default, and the Llama family by its options."""

    vocab_size: int = 256
    """Number of token ids."""
    context: int = 64
    """The longest sequence, in tokens."""
    positions: Literal["learned", "rotary"] = "learned"
    """How tokens are told their position."""
    rope_base: float = 10_000.0
    """Base of the rotary wavelengths."""
    rope_stretch: float = 1.0
    """Stretch the long rotary wavelengths by this factor, as Llama 3.1 does."""
    rope_context: int = 8192
    """The context before stretching. Wavelengths under a quarter of it are left alone."""
    tie_head: bool = True
    """Use the token embedding as the output layer."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_positive("vocab_size", "context", "rope_base", "rope_stretch", "rope_context")
        if self.positions == "rotary" and self.head_size % 2:
            raise UserError(
                f"Rotary positions turn features in pairs, but width / heads is {self.head_size}. "
                "Make it even."
            )

    @property
    def padded_vocab_size(self) -> int:
        return self.vocab_size + -self.vocab_size % VOCAB_MULTIPLE


@dataclasses.dataclass(frozen=True, kw_only=True)
class ViTConfig(TransformerConfig):
    """A vision transformer that classifies square images."""

    width: int = 96
    """Features of the residual stream."""
    activation: Literal["gelu", "gelu_tanh", "silu", "relu"] = "gelu"
    """The MLP's activation."""
    image_size: int = 28
    """Height and width of an image, in pixels."""
    patch_size: int = 7
    """Height and width of a patch. It must divide the image size."""
    channels: int = 1
    """Colour channels."""
    classes: int = 10
    """Number of labels."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_positive("image_size", "patch_size", "channels", "classes")
        self._check_divides("patch_size", "image_size")

    @property
    def patches(self) -> int:
        return (self.image_size // self.patch_size) ** 2


_GPT2 = GPTConfig(vocab_size=50257, context=1024, layers=12, heads=12, width=768, dtype="bfloat16")
_LLAMA = GPTConfig(
    norm="rmsnorm", positions="rotary", activation="silu", gated=True, bias=False, tie_head=False
)

GPT_PRESETS: dict[str, GPTConfig] = {
    "tiny": GPTConfig(),
    "shakespeare-char": GPTConfig(
        context=256,
        layers=6,
        heads=6,
        width=384,
        dropout=0.2,
        attention_dropout=0.2,
        dtype="bfloat16",
    ),
    "gpt2": _GPT2,
    "gpt2-medium": dataclasses.replace(_GPT2, layers=24, heads=16, width=1024),
    "gpt2-large": dataclasses.replace(_GPT2, layers=36, heads=20, width=1280, scan_layers=True),
    "gpt2-xl": dataclasses.replace(_GPT2, layers=48, heads=25, width=1600, scan_layers=True),
    "llama-tiny": dataclasses.replace(_LLAMA, kv_heads=2, hidden=384),
    "moe-tiny": dataclasses.replace(_LLAMA, kv_heads=2, hidden=128, experts=4),
    "llama3-8b": dataclasses.replace(
        _LLAMA,
        vocab_size=128256,
        context=4096,
        layers=32,
        heads=32,
        kv_heads=8,
        width=4096,
        hidden=14336,
        rope_base=500_000.0,
        dtype="bfloat16",
        scan_layers=True,
        remat="full",
    ),
}

_VIT_16 = ViTConfig(image_size=224, patch_size=16, channels=3, classes=1000, dtype="bfloat16")

VIT_PRESETS: dict[str, ViTConfig] = {
    # The tanh form of GELU is the cheaper one on a CPU.
    "tiny": ViTConfig(activation="gelu_tanh"),
    "s16": dataclasses.replace(_VIT_16, layers=12, heads=6, width=384),
    "b16": dataclasses.replace(_VIT_16, layers=12, heads=12, width=768),
    "l16": dataclasses.replace(_VIT_16, layers=24, heads=16, width=1024),
}
