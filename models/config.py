"""The shapes of the zoo's models. Their fields are command-line flags too, so JAX stays out."""

import dataclasses
import math
import typing
from collections.abc import Mapping
from typing import Any, Literal, Self

from nnx_fp8.errors import UserError
from nnx_fp8.models.variant import Mixer, Variant, repeated, shortest_pattern

# The embedding's rows are padded to a multiple of this, for aligned matmuls and even shards.
VOCAB_MULTIPLE = 64

_EXPERT_FIELDS = (
    *("experts_per_token", "expert_weights", "dense_layers", "dense_hidden", "shared_hidden"),
)
# The fields that only some kinds of rotary positions read.
_ROPE_FIELDS = {
    "rope_context": ("llama3", "yarn", "longrope"),
    "rope_turns": ("yarn",),
    "rope_truncate": ("yarn",),
}
_TRAINING_FIELDS = {
    *("dtype", "param_dtype", "plain_blocks", "scan_layers", "remat", "attention"),
    *("dropout", "attention_dropout", "drop_path", "init_std", "balance_weight"),
}

ExportFormat = Literal["float32", "bfloat16", "fp8", "peft"]


def dtype_name(dtype: object) -> str:
    """The name "bfloat16", from that name, from `jnp.bfloat16` or from an array's `.dtype`."""
    return str(getattr(dtype, "__name__", dtype))


def yarn_gain(stretch: float, strength: float = 1.0) -> float:
    """By how much YaRN usually lengthens queries and keys, to keep attention as sharp as it was."""
    return 0.1 * strength * math.log(max(stretch, 1)) + 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """What GPT and ViT have in common. The defaults are GPT-2's block."""

    layers: int = 4
    """Number of blocks."""
    heads: int = 4
    """Attention heads. Without --head-dim, they must divide the width."""
    kv_heads: int | None = None
    """Key and value heads, for grouped-query attention. None: one for each head."""
    width: int = 128
    """Features of the residual stream."""
    head_dim: int | None = None
    """Features of each head. None: width / heads."""
    hidden: int | None = None
    """Features inside the MLP, or inside each expert. None: four times the width."""
    norm: Literal["layernorm", "rmsnorm", "rmsnorm_offset"] = "layernorm"
    """The normalization before attention, the MLP and the head. rmsnorm_offset multiplies by one
    plus its weight, as in Gemma."""
    qk_norm: bool = False
    """Normalize each head's queries and keys too."""
    post_norms: bool = False
    """Normalize the outputs of attention and the MLP too, before they join the residual stream."""
    norm_epsilon: float = 1e-5
    """Added to the variance in every norm."""
    activation: Literal["gelu", "gelu_tanh", "silu", "relu"] = "gelu_tanh"
    """The MLP's activation."""
    gated: bool = False
    """Gate the MLP. With silu, this is SwiGLU."""
    bias: bool = True
    """Give the blocks' linear layers a bias."""
    attention_bias: Literal["same", "none", "qkv", "all"] = "same"
    """Which of attention's layers have a bias. same: all or none, as --bias says."""
    score_size: float | None = None
    """Attention scores are divided by the root of this. None: the size of a head."""
    experts: int = 0
    """Experts in each block. 0: a plain MLP."""
    experts_per_token: int = 2
    """Experts that each token is sent to."""
    expert_weights: Literal["auto", "normalized", "raw"] = "auto"
    """Whether the chosen experts' probabilities are scaled to add up to 1. auto: if several."""
    dense_layers: tuple[int, ...] = ()
    """The blocks that have a plain MLP in place of experts, counted from 0."""
    dense_hidden: int | None = None
    """Features inside the MLPs of --dense-layers. None: as inside an expert."""
    balance_weight: float = 0.01
    """Weight of the loss that spreads tokens evenly over the experts."""
    dropout: float = 0.0
    """Dropout on the embeddings and on each residual branch."""
    attention_dropout: float = 0.0
    """Dropout on the attention weights. It rules out cuDNN's attention in training."""
    init_std: float = 0.02
    """Standard deviation of the initial weights."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The dtype of activations."""
    param_dtype: Literal["float32", "bfloat16"] = "float32"
    """The dtype of parameters and their gradients. Train bfloat16 ones with --optimizer adamw8."""
    plain_blocks: int | None = None
    """How many of the last blocks are not quantized. None: none, but with nvfp4 15% of them."""
    scan_layers: bool = False
    """Stack the blocks and loop over them, so that compile time does not grow with depth."""
    remat: Literal["none", "full", "save-fp8", "dots"] = "none"
    """Recompute each block in the backward pass: never, wholly, all but its FP8 operands, or all
    but the results of its matmuls and its attention. dots is the fastest that saves memory."""
    attention: Literal["auto", "cudnn", "blockwise", "plain"] = "auto"
    """plain holds every score, and the other two never do. auto: NVIDIA's fused cudnn where it can
    serve, and otherwise blockwise, or plain for rows of a single block."""
    variant: Variant = Variant()  # noqa: RUF009 (it is frozen)
    """What only a checkpoint sets. It is no flag."""

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        """The reverse of `fields`."""
        details = {name: fields[name] for name in vars(Variant()) if name in fields}
        own = {name: value for name, value in fields.items() if name not in details}
        return cls(**own, variant=Variant(**details))

    def __post_init__(self) -> None:
        if isinstance(self.variant, Mapping):  # JSON gives a dict.
            object.__setattr__(self, "variant", Variant(**self.variant))
        for name in ("dtype", "param_dtype"):
            object.__setattr__(self, name, dtype_name(getattr(self, name)))
        self._check_block_numbers("dense_layers")
        self._check_choices()
        self._check_positive("layers", "heads", "kv_heads", "width", "hidden", "experts_per_token")
        self._check_positive("norm_epsilon", "init_std", "head_dim", "score_size", "dense_hidden")
        if self.head_dim is None:
            self._check_divides("heads", "width")
        if not 0 <= (self.plain_blocks or 0) <= self.layers:
            raise UserError(f"plain_blocks must be 0 to {self.layers}, not {self.plain_blocks}.")
        if self.scan_layers and not self.can_scan:
            raise UserError(
                "scan_layers needs blocks of one shape, and dense_layers gives some of them no "
                "experts. Leave scan_layers off."
            )
        if self.kv_heads is not None:
            self._check_divides("kv_heads", "heads")
        if self.experts and self.experts < self.experts_per_token:
            raise UserError(
                f"experts ({self.experts}) must be 0, or at least experts_per_token "
                f"({self.experts_per_token})."
            )
        self._check_rates("dropout", "attention_dropout")

    @property
    def head_size(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def num_kv_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def hidden_size(self) -> int:
        return self.hidden or 4 * self.width

    @property
    def can_scan(self) -> bool:
        return not (self.experts and self.dense_layers)

    @property
    def mixers(self) -> tuple[Mixer, ...]:
        """For each block, the kind of layer that mixes its tokens."""
        return repeated(self.variant.mixers, self.layers)

    @property
    def period(self) -> int:
        """The blocks in one turn of a scan: the fewest whose kinds repeat evenly to the end."""
        length = len(shortest_pattern(self.mixers))
        return self.layers if self.layers % length else length

    @property
    def stacks(self) -> dict[str, range]:
        """The numbers of the blocks in each stack of a scan, by a name such as "4n+1"."""
        period = self.period
        return {f"{period}n+{i}": range(i, self.layers, period) for i in range(period)}

    @property
    def path_rates(self) -> tuple[float, ...]:
        """For each block, the chance that an example skips a branch. Empty if none ever does."""
        return ()

    @property
    def drops(self) -> bool:
        """Whether training draws random masks."""
        return bool(self.dropout or self.attention_dropout or self.path_rates)

    @property
    def biased_attention(self) -> str:
        """`attention_bias`, with "same" spelled out."""
        same = "all" if self.bias else "none"
        return same if self.attention_bias == "same" else self.attention_bias

    @property
    def normalizes_experts(self) -> bool:
        if self.expert_weights == "auto":  # A lone weight would be 1, and teach the router nothing.
            return self.experts_per_token > 1
        return self.expert_weights == "normalized"

    def flops_per_token(self, keys: float, *, frozen: bool = False) -> float:
        """Of the blocks' matmuls, forward and backward, for a token that sees so many keys.

        Recomputation does not count. `frozen` kernels have two products in place of three.
        """
        variant, queries = self.variant, self.heads * self.head_size
        columns = (2 + variant.attention_gate) * queries + 2 * self.num_kv_heads * self.head_size
        # Each mixer's multiplications by its kernels, and its others.
        products = {
            "attention": (self.width * columns, 2 * queries * keys),
            "delta_net": variant.delta_products(self.width),
        }
        kernels, mixing = map(sum, zip(*(products[mixer] for mixer in self.mixers), strict=True))
        for block in map(self.block, range(self.layers)):
            mlp = (2 + block.gated) * block.hidden_size
            if block.experts:
                shared = variant.shared_hidden and (2 + block.gated) * variant.shared_hidden + 1
                mlp = mlp * block.experts_per_token + block.experts + shared
            kernels += self.width * mlp
        return (4 if frozen else 6) * kernels + 6 * mixing

    def block(self, number: int) -> Self:
        """The config that one block is built from."""
        changes: dict[str, Any] = {}
        if len(pattern := self.variant.mixers) > 1:
            own = (pattern[number % len(pattern)],)
            changes["variant"] = dataclasses.replace(self.variant, mixers=own)
        if number in self.dense_layers:
            changes |= {"experts": 0, "hidden": self.dense_hidden or self.hidden}
        return dataclasses.replace(self, **changes) if changes else self

    def fields(self) -> dict[str, Any]:
        """All fields by name, with the variant's among them."""
        return {k: v for k, v in (vars(self) | vars(self.variant)).items() if k != "variant"}

    def computation(self) -> dict[str, Any]:
        """The fields that decide what stored weights compute, each spelled in only one way."""
        fields = self.fields() | {
            "hidden": self.hidden_size,
            "kv_heads": self.num_kv_heads,
            "head_dim": self.head_size,
            "score_size": self.score_size or self.head_size,
            "attention_bias": self.biased_attention,
            "expert_weights": "normalized" if self.normalizes_experts else "raw",
            "dense_hidden": self.block(min(self.dense_layers, default=0)).hidden_size,
            "mixers": shortest_pattern(self.mixers),
        }
        if "delta_net" not in self.mixers:
            fields |= dict.fromkeys(name for name in fields if name.startswith("delta_"))
        if not self.experts:
            fields |= dict.fromkeys(_EXPERT_FIELDS)
        return {name: value for name, value in fields.items() if name not in _TRAINING_FIELDS}

    def _check_block_numbers(self, name: str) -> None:
        numbers = tuple(sorted(set(getattr(self, name))))  # JSON gives a list.
        object.__setattr__(self, name, numbers)
        if not set(numbers) <= set(range(self.layers)):
            raise UserError(f"{name} must be from 0 to {self.layers - 1}, not {numbers}.")

    def _check_choices(self) -> None:
        for field in dataclasses.fields(self):
            choices, value = typing.get_args(field.type), getattr(self, field.name)
            if typing.get_origin(field.type) is Literal and value not in choices:
                raise UserError(f"{field.name} must be one of {', '.join(choices)}, not {value!r}.")

    def _check_positive(self, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and not value > 0:
                raise UserError(f"{name} must be positive, not {value}.")

    def _check_rates(self, *names: str) -> None:
        for name in names:
            if not 0 <= (rate := getattr(self, name)) < 1:
                raise UserError(f"{name} must be at least 0 and below 1, not {rate}.")

    def _check_divides(self, part: str, whole: str) -> None:
        if getattr(self, whole) % getattr(self, part):
            raise UserError(
                f"{whole} ({getattr(self, whole)}) must be divisible by {part} "
                f"({getattr(self, part)}). Change one of them."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class GPTConfig(TransformerConfig):
    """A decoder-only language model: GPT-2 by default, and the later families by its options."""

    vocab_size: int = 256
    """Number of token ids."""
    context: int = 64
    """The length of a training sequence, in tokens."""
    max_context: int | None = None
    """The longest sequence that the model takes, where that is more. --init-from sets it."""
    positions: Literal["learned", "rotary"] = "learned"
    """How tokens are told their position."""
    rope_base: float = 10_000.0
    """Base of the rotary wavelengths."""
    rope_stretch: float = 1.0
    """Stretch the long rotary wavelengths by this factor, as Llama 3.1 does."""
    rope_context: int = 8192
    """The context before stretching. Wavelengths far shorter than it are left alone."""
    rope_scaling: Literal["llama3", "linear", "yarn"] = "llama3"
    """linear stretches all wavelengths alike. yarn has its own blend, and sharpens attention."""
    window: int | None = None
    """A token sees only so many tokens, itself included. None: all before it."""
    global_layers: tuple[int, ...] = ()
    """The blocks that ignore --window, counted from 0."""
    window_rope_base: float | None = None
    """The windowed blocks' own rotary base, which is never stretched. None: as the others."""
    scale_embeddings: bool = False
    """Multiply the token embeddings by the root of the width."""
    tie_head: bool = True
    """Use the token embedding as the output layer."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_positive("vocab_size", "context", "rope_base", "rope_stretch", "rope_context")
        self._check_positive("max_context", "window", "window_rope_base")
        self._check_block_numbers("global_layers")
        if self.positions == "rotary":
            self._check_rotary()

    @property
    def longest(self) -> int:
        """The most tokens that the model takes at once."""
        return max(self.context, self.max_context or 0)

    @property
    def windowed(self) -> tuple[bool, ...]:
        """For each block, whether it sees only the window."""
        return tuple(bool(self.window) and i not in self.global_layers for i in range(self.layers))

    @property
    def turning(self) -> tuple[bool, ...]:
        """For each block, whether rotary positions reach it."""
        return repeated(self.variant.rope_layers, self.layers)

    @property
    def rotary_size(self) -> int:
        """The features of a head that rotary positions turn."""
        return int(self.head_size * self.variant.rope_share)

    @property
    def rope_kind(self) -> str:
        """How rotary positions are stretched, by Hugging Face's `rope_type`."""
        if self.variant.rope_long_factors:
            return "longrope"
        only_sharpens = self.rope_scaling == "yarn" and self.variant.rope_gain is not None
        return self.rope_scaling if self.rope_stretch != 1 or only_sharpens else "default"

    @property
    def rotary_gain(self) -> float:
        """What the turned features are multiplied by."""
        if self.rope_kind == "yarn":
            return self.variant.rope_gain or yarn_gain(self.rope_stretch)
        return (self.variant.rope_gain or 1.0) if self.rope_kind == "longrope" else 1.0

    def computation(self) -> dict[str, Any]:
        fields = super().computation() | {
            "context": self.longest,
            "max_context": None,
            "rope_scaling": self.rope_kind,
            "rope_gain": self.rotary_gain,
            "rope_layers": shortest_pattern(self.turning),
        }
        if self.rope_kind == "default" and self.window_rope_base == self.rope_base:
            fields["window_rope_base"] = None
        if not any(self.windowed):
            fields |= dict.fromkeys(("window", "global_layers", "window_rope_base"))
        if self.positions != "rotary":
            fields |= dict.fromkeys(name for name in fields if "rope_" in name)
        unread = (name for name, kinds in _ROPE_FIELDS.items() if self.rope_kind not in kinds)
        return fields | dict.fromkeys(unread)

    def flops_per_example(self, *, frozen: bool = False) -> float:
        """A token sees half of the context on average, or its window."""
        window = min(self.window or self.context, self.context)
        seen = [
            window * (1 - window / self.context / 2) if w else self.context / 2
            for w in self.windowed
        ]
        head = (4 if frozen else 6) * self.width * self.vocab_size
        return self.context * (self.flops_per_token(sum(seen) / self.layers, frozen=frozen) + head)

    @property
    def padded_vocab_size(self) -> int:
        return self.vocab_size + -self.vocab_size % VOCAB_MULTIPLE

    def _check_rotary(self) -> None:
        size, variant = self.rotary_size, self.variant
        if size % 2 or not size:
            raise UserError(
                f"Rotary positions turn features in pairs, but a head has {size} to turn. "
                "Make it even."
            )
        counts = len(variant.rope_short_factors), len(variant.rope_long_factors)
        if any(counts) and counts != (size // 2,) * 2:
            raise UserError(
                f"LongRoPE needs a short and a long factor for each of a head's {size // 2} pairs, "
                f"but has {counts[0]} and {counts[1]}."
            )
        if any(counts) and self.rope_stretch != 1:
            raise UserError("LongRoPE has its own stretch for each pair. Leave rope_stretch at 1.")
        if self.rope_kind == "yarn" and self.rope_base <= 1:
            raise UserError(f"YaRN needs a rope_base above 1, not {self.rope_base}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ViTConfig(TransformerConfig):
    """A vision transformer that classifies square images."""

    width: int = 96
    """Features of the residual stream."""
    activation: Literal["gelu", "gelu_tanh", "silu", "relu"] = "gelu"
    """The MLP's activation."""
    image_size: int = 28
    """Height and width of an image, in pixels. The positions of --init-from are resampled to it."""
    patch_size: int = 7
    """Height and width of a patch. It must divide the image size."""
    channels: int = 1
    """Colour channels."""
    classes: int = 10
    """Number of labels. 0: a backbone without a head."""
    drop_path: float = 0.0
    """Stochastic depth: the chance that an image skips a branch of the last block. It rises
    linearly from 0 in the first."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_positive("image_size", "patch_size", "channels")
        if self.classes < 0:
            raise UserError(f"classes must be 0 or more, not {self.classes}.")
        self._check_rates("drop_path")
        self._check_divides("patch_size", "image_size")

    @property
    def patches(self) -> int:
        return (self.image_size // self.patch_size) ** 2

    @property
    def class_tokens(self) -> int:
        """The tokens that are no patches but have a position: for the class and distillation."""
        return 1 + self.variant.distillation_token

    @property
    def tokens(self) -> int:
        """Of one image. The class tokens come first, then the registers, then the patches."""
        return self.class_tokens + self.variant.registers + self.patches

    @property
    def path_rates(self) -> tuple[float, ...]:
        step = self.drop_path / max(self.layers - 1, 1)
        return tuple(step * i for i in range(self.layers)) if self.drop_path else ()

    def flops_per_example(self, *, frozen: bool = False) -> float:
        return self.tokens * self.flops_per_token(self.tokens, frozen=frozen)


_GPT2 = GPTConfig(vocab_size=50257, context=1024, layers=12, heads=12, width=768, dtype="bfloat16")
_LLAMA = GPTConfig(
    norm="rmsnorm", positions="rotary", activation="silu", gated=True, bias=False, tie_head=False
)
_LLAMA_8B = dataclasses.replace(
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
    "llama3-1b": dataclasses.replace(
        _LLAMA_8B, context=2048, layers=16, width=2048, hidden=8192, tie_head=True
    ),
    "llama3-8b": _LLAMA_8B,
    "qwen3-8b": dataclasses.replace(
        _LLAMA_8B,
        vocab_size=151936,
        layers=36,
        hidden=12288,
        qk_norm=True,
        norm_epsilon=1e-6,
        rope_base=1_000_000.0,
    ),
    "qwen3-30b-a3b": dataclasses.replace(
        _LLAMA_8B,
        vocab_size=151936,
        context=4096,
        layers=48,
        width=2048,
        kv_heads=4,
        head_dim=128,
        hidden=768,
        experts=128,
        experts_per_token=8,
        balance_weight=0.001,
        qk_norm=True,
        norm_epsilon=1e-6,
        rope_base=1_000_000.0,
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
