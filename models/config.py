"""The architectures of the zoo's GPT and ViT, as frozen configs, and the presets among them.

`GPT`, `ViT` and their blocks are built from these, and checkpoints store them. The training
commands make a flag of each field, with the field's docstring as its help. This module imports no
JAX, so that `--help` is quick.
"""

import dataclasses
import math
import typing
from collections.abc import Mapping
from typing import Any, Literal, Self

from nnx_fp8.errors import UserError
from nnx_fp8.models.variant import Mixer, Variant, repeated, shortest_pattern

# The embedding's rows are padded to a multiple of this, for aligned matmuls and even shards.
VOCAB_MULTIPLE = 64

# The fields that have no effect in a model without experts.
_EXPERT_FIELDS = (
    *("experts_per_token", "expert_weights", "dense_layers", "dense_hidden", "shared_hidden"),
)
# The fields that only some kinds of rotary scaling read, each with those kinds.
_ROPE_FIELDS = {
    "rope_context": ("llama3", "yarn", "longrope"),
    "rope_turns": ("yarn",),
    "rope_truncate": ("yarn",),
}
# The fields that bear on training, speed or rounding, but not on what stored weights mean.
_TRAINING_FIELDS = {
    *("dtype", "param_dtype", "plain_blocks", "scan_layers", "remat", "attention"),
    *("dropout", "attention_dropout", "drop_path", "init_std", "balance_weight"),
}

ExportFormat = Literal["float32", "bfloat16", "fp8", "peft"]


def dtype_name(dtype: object) -> str:
    """Returns a dtype's name, given that name, a type like `jnp.bfloat16` or an array's dtype."""
    return str(getattr(dtype, "__name__", dtype))


def yarn_gain(stretch: float, strength: float = 1.0) -> float:
    """Returns YaRN's usual factor on queries and keys, for wavelengths stretched by `stretch`.

    The factor keeps attention as sharp over the longer context as it was over the original one.
    """
    return 0.1 * strength * math.log(max(stretch, 1)) + 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """The fields that `GPTConfig` and `ViTConfig` share. The defaults give GPT-2's block."""

    layers: int = 4
    """The number of transformer blocks."""
    heads: int = 4
    """The number of attention heads. Without `head_dim`, it must divide `width`."""
    kv_heads: int | None = None
    """The number of key and value heads, for grouped-query attention. It must divide `heads`. None:
    one for each head."""
    width: int = 128
    """The features of each token between the blocks, in the residual stream."""
    head_dim: int | None = None
    """The features of each attention head. None: `width` / `heads`."""
    hidden: int | None = None
    """The features inside the MLP, or inside each expert. None: four times `width`."""
    norm: Literal["layernorm", "rmsnorm", "rmsnorm_offset"] = "layernorm"
    """The normalization before attention, the MLP and the head. rmsnorm_offset multiplies by one
    plus its weight, as in Gemma."""
    qk_norm: bool = False
    """Also normalize each head's queries and keys, as in Qwen3."""
    post_norms: bool = False
    """Also normalize the outputs of attention and the MLP before they join the residual stream, as
    in Gemma."""
    norm_epsilon: float = 1e-5
    """Added to the variance in every norm."""
    activation: Literal["gelu", "gelu_tanh", "silu", "relu"] = "gelu_tanh"
    """The MLP's activation function. gelu is exact, and gelu_tanh is GPT-2's approximation of
    it."""
    gated: bool = False
    """Multiply the MLP's activation by a second projection of its input. With silu, this is Llama's
    SwiGLU."""
    bias: bool = True
    """Give the blocks' linear layers a bias."""
    attention_bias: Literal["same", "none", "qkv", "all"] = "same"
    """Which of attention's projections have a bias. qkv: all but the output's. same: all or none,
    as `bias` says."""
    score_size: float | None = None
    """Attention scores are divided by the square root of this. None: the features of a head."""
    experts: int = 0
    """The number of experts that take the MLP's place in each block. A float32 router chooses among
    them, and drops no token. 0: a plain MLP."""
    experts_per_token: int = 2
    """How many of the experts each token is sent to."""
    expert_weights: Literal["auto", "normalized", "raw"] = "auto"
    """Whether the router probabilities that weigh a token's chosen experts are normalized to sum to
    1, or left raw. auto: normalized if `experts_per_token` is above 1."""
    dense_layers: tuple[int, ...] = ()
    """The blocks that have a plain MLP in place of experts, counted from 0."""
    dense_hidden: int | None = None
    """The features inside the MLPs of `dense_layers`. None: as many as inside an expert."""
    balance_weight: float = 0.01
    """The weight of the auxiliary loss that spreads tokens evenly over the experts, as in the
    Switch Transformer. It is added to the training loss only."""
    dropout: float = 0.0
    """The dropout rate on the embeddings and on each residual branch."""
    attention_dropout: float = 0.0
    """The dropout rate on the attention weights. Above 0, it rules out cuDNN's attention in
    training."""
    init_std: float = 0.02
    """The standard deviation of the initial weights. Layers that write to the residual stream
    divide it by the square root of twice `layers`."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The dtype of activations. Unless it is given, the training commands choose bfloat16 for a new
    run on an accelerator."""
    param_dtype: Literal["float32", "bfloat16"] = "float32"
    """The dtype of parameters and their gradients. bfloat16 saves memory together with the adamw8
    optimizer, or with LoRA."""
    plain_blocks: int | None = None
    """How many of the last blocks stay out of FP8. None: no block, or 15% of them with the nvfp4
    recipe."""
    scan_layers: bool = False
    """Stack the blocks' weights and loop over them, so that compile time does not grow with depth.
    A layer's path then has no block number, and stands for that layer in all blocks."""
    remat: Literal["none", "full", "save-fp8", "dots"] = "none"
    """Save memory by recomputing each block in the backward pass. full recomputes all of it.
    save-fp8 keeps the FP8 inputs of the matmuls. dots keeps the results of the matmuls and of
    attention, and is the fastest of the three."""
    attention: Literal["auto", "cudnn", "blockwise", "plain"] = "auto"
    """The implementation of attention. All give the same result up to rounding. cudnn is NVIDIA's
    fused GPU kernel, for bfloat16 on Ampere or later. blockwise runs on any device. The memory of
    both is linear in the tokens. plain holds every score at once, and alone has forward-mode and
    second derivatives. auto: cudnn where it can serve, and otherwise blockwise, or plain for short
    sequences."""
    variant: Variant = Variant()  # noqa: RUF009 (it is frozen)
    """The further details in which Hugging Face's families differ. Loading a pretrained model sets
    them, and they are no flags."""

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        """Builds a config from a flat mapping in which the variant's fields stand among its own.

        This is the reverse of `fields`.
        """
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
        """The features of each attention head: `head_dim`, or else `width / heads`."""
        return self.head_dim or self.width // self.heads

    @property
    def num_kv_heads(self) -> int:
        """The number of key and value heads: `kv_heads`, or else `heads`."""
        return self.kv_heads or self.heads

    @property
    def hidden_size(self) -> int:
        """The features inside the MLP, or inside each expert: `hidden`, or else `4 * width`."""
        return self.hidden or 4 * self.width

    @property
    def can_scan(self) -> bool:
        """Whether `scan_layers` is allowed. It is not if only some blocks have experts."""
        return not (self.experts and self.dense_layers)

    @property
    def mixers(self) -> tuple[Mixer, ...]:
        """For each block, the kind of layer that mixes its tokens: "attention" or "delta_net"."""
        return repeated(self.variant.mixers, self.layers)

    @property
    def period(self) -> int:
        """The number of blocks in one iteration of the scan over layers.

        It is the length of the shortest pattern of mixers, such as 1 where all blocks are alike. If
        that does not divide `layers`, it is `layers`.
        """
        length = len(shortest_pattern(self.mixers))
        return self.layers if self.layers % length else length

    @property
    def stacks(self) -> dict[str, range]:
        """The numbers of the blocks in each stack of scanned weights, by the stack's name.

        Each place in the `period` has a stack. With a period of 4, "4n+1" holds blocks 1, 5, 9 and
        so on.
        """
        period = self.period
        return {f"{period}n+{i}": range(i, self.layers, period) for i in range(period)}

    @property
    def path_rates(self) -> tuple[float, ...]:
        """For each block, the chance that stochastic depth skips a branch. Empty if it is off."""
        return ()

    @property
    def drops(self) -> bool:
        """Whether training draws random masks, for dropout or for stochastic depth."""
        return bool(self.dropout or self.attention_dropout or self.path_rates)

    @property
    def biased_attention(self) -> str:
        """Which of attention's layers have a bias: "none", "qkv" or "all", and never "same"."""
        same = "all" if self.bias else "none"
        return same if self.attention_bias == "same" else self.attention_bias

    @property
    def normalizes_experts(self) -> bool:
        """Whether the router probabilities of a token's chosen experts are scaled to sum to 1."""
        if self.expert_weights == "auto":  # A lone weight would be 1, and teach the router nothing.
            return self.experts_per_token > 1
        return self.expert_weights == "normalized"

    def flops_per_token(self, keys: float, *, frozen: bool = False) -> float:
        """Returns the FLOPs of all blocks' matmuls for one token, forward and backward.

        Recomputation does not count.

        Args:
            keys: How many keys the token attends to, on average.
            frozen: Whether the kernels are frozen, and so need no product for their gradient.
        """
        variant, queries = self.variant, self.heads * self.head_size
        columns = (2 + variant.attention_gate) * queries + 2 * self.num_kv_heads * self.head_size
        # For each kind of mixer: its multiply-adds with kernels, and those between activations.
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
        """Returns the config of block `number`, from 0, with that block's own mixer and MLP."""
        changes: dict[str, Any] = {}
        if len(pattern := self.variant.mixers) > 1:
            own = (pattern[number % len(pattern)],)
            changes["variant"] = dataclasses.replace(self.variant, mixers=own)
        if number in self.dense_layers:
            changes |= {"experts": 0, "hidden": self.dense_hidden or self.hidden}
        return dataclasses.replace(self, **changes) if changes else self

    def fields(self) -> dict[str, Any]:
        """Returns all fields by name, with the variant's own fields in the place of `variant`."""
        return {k: v for k, v in (vars(self) | vars(self.variant)).items() if k != "variant"}

    def computation(self) -> dict[str, Any]:
        """Returns the fields that decide what stored weights compute, in a canonical form.

        Two configs with equal results describe the same function. Defaults are spelled out, fields
        without effect are None, and those that only bear on training or speed are left out.
        """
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
        """Makes the field `name` a sorted tuple, and refuses a number that is no block's."""
        numbers = tuple(sorted(set(getattr(self, name))))  # JSON gives a list.
        object.__setattr__(self, name, numbers)
        if not set(numbers) <= set(range(self.layers)):
            raise UserError(f"{name} must be from 0 to {self.layers - 1}, not {numbers}.")

    def _check_choices(self) -> None:
        """Refuses a value that is not among those of its field's `Literal` type."""
        for field in dataclasses.fields(self):
            choices, value = typing.get_args(field.type), getattr(self, field.name)
            if typing.get_origin(field.type) is Literal and value not in choices:
                raise UserError(f"{field.name} must be one of {', '.join(choices)}, not {value!r}.")

    def _check_positive(self, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and not value > 0:
                raise UserError(f"{name} must be positive, not {value}.")

    def _check_rates(self, *names: str) -> None:
        """Refuses a value of the named fields that is not at least 0 and below 1."""
        for name in names:
            if not 0 <= (rate := getattr(self, name)) < 1:
                raise UserError(f"{name} must be at least 0 and below 1, not {rate}.")

    def _check_divides(self, part: str, whole: str) -> None:
        """Refuses a config whose field named `part` does not divide the one named `whole`."""
        if getattr(self, whole) % getattr(self, part):
            raise UserError(
                f"{whole} ({getattr(self, whole)}) must be divisible by {part} "
                f"({getattr(self, part)}). Change one of them."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class GPTConfig(TransformerConfig):
    """The architecture of a decoder-only language model: a tiny GPT-2 by default.

    Pass it to `GPT`. Its options give the later families too, and `GPT_PRESETS` has ready-made
    configs. Every field but `variant` is also a flag of `nnx-fp8 train-gpt`. The config is frozen
    and takes keywords only, so change one with `dataclasses.replace`. Values that are out of range,
    or do not fit together, raise `UserError`.

    Beside the fields below, it has those of `TransformerConfig`, such as `layers`, `heads` and
    `width`.

    Examples:
        Llama's kind of block, with grouped-query attention:

        >>> from nnx_fp8.models import GPTConfig
        >>> config = GPTConfig(
        ...     vocab_size=1000, layers=2, width=32, heads=4, kv_heads=2, norm="rmsnorm",
        ...     positions="rotary", activation="silu", gated=True, bias=False,
        ... )
        >>> config.head_size, config.hidden_size, config.padded_vocab_size
        (8, 128, 1024)
    """

    vocab_size: int = 256
    """The number of token ids. Unless it is given, the training command takes the tokenizer's.
    Inside the model it is padded to a multiple of 64, and the padding gets no probability."""
    context: int = 64
    """The length of a training sequence, in tokens. Unless it is given, a fine-tune takes its
    model's, up to 1,024, and chat data raises it to hold the longest chat."""
    max_context: int | None = None
    """The most tokens that the model takes at once, where that is more than `context`. A fine-tune
    sets it to its model's own, for sampling and export. None: `context`."""
    positions: Literal["learned", "rotary"] = "learned"
    """How tokens are told their position: by a learned embedding as in GPT-2, or by rotating
    queries and keys (RoPE) as in Llama."""
    rope_base: float = 10_000.0
    """The base of the rotary wavelengths, which Hugging Face calls rope_theta."""
    rope_stretch: float = 1.0
    """Stretch the rotary wavelengths by this factor, to reach a longer context. `rope_scaling` says
    how. 1: no stretching."""
    rope_context: int = 8192
    """The context before stretching, in tokens. llama3 and yarn scaling leave the wavelengths that
    are far shorter than it alone."""
    rope_scaling: Literal["llama3", "linear", "yarn"] = "llama3"
    """How `rope_stretch` is applied. llama3 stretches the long wavelengths, as Llama 3.1 does, and
    linear all alike. yarn has its own blend, and sharpens attention."""
    window: int | None = None
    """Sliding-window attention: a token sees only the last so many tokens, itself included. None:
    it sees all before it."""
    global_layers: tuple[int, ...] = ()
    """The blocks that ignore `window`, counted from 0."""
    window_rope_base: float | None = None
    """The rotary base of the blocks that have the window. Their wavelengths are then never
    stretched. None: the same rotary positions as in the other blocks."""
    scale_embeddings: bool = False
    """Multiply the token embeddings by the square root of `width`, as in Gemma."""
    tie_head: bool = True
    """Use the token embedding as the output layer too, in place of a matrix of its own."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_positive("vocab_size", "context", "rope_base", "rope_stretch", "rope_context")
        self._check_positive("max_context", "window", "window_rope_base")
        self._check_block_numbers("global_layers")
        if self.positions == "rotary":
            self._check_rotary()

    @property
    def longest(self) -> int:
        """The most tokens that the model takes at once: `context`, or `max_context` if larger."""
        return max(self.context, self.max_context or 0)

    @property
    def windowed(self) -> tuple[bool, ...]:
        """For each block, whether its attention is limited to the sliding `window`."""
        return tuple(bool(self.window) and i not in self.global_layers for i in range(self.layers))

    @property
    def turning(self) -> tuple[bool, ...]:
        """For each block, whether rotary positions are applied to its queries and keys."""
        return repeated(self.variant.rope_layers, self.layers)

    @property
    def rotary_size(self) -> int:
        """How many of a head's features the rotary positions rotate."""
        return int(self.head_size * self.variant.rope_share)

    @property
    def rope_kind(self) -> str:
        """How rotary positions are stretched, as Hugging Face's `rope_type`."""
        if self.variant.rope_long_factors:
            return "longrope"
        only_sharpens = self.rope_scaling == "yarn" and self.variant.rope_gain is not None
        return self.rope_scaling if self.rope_stretch != 1 or only_sharpens else "default"

    @property
    def rotary_gain(self) -> float:
        """The factor on the rotated features of queries and keys: 1 but for YaRN and LongRoPE."""
        if self.rope_kind == "yarn":
            return self.variant.rope_gain or yarn_gain(self.rope_stretch)
        return (self.variant.rope_gain or 1.0) if self.rope_kind == "longrope" else 1.0

    def computation(self) -> dict[str, Any]:
        """As the base class's, with the context, the window and rotary positions canonical too."""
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
        """Returns the matmul FLOPs of one sequence of `context` tokens, forward and backward.

        A token attends to half of the context on average, or to less under a window. With `frozen`,
        the kernels and the head need no product for their own gradient.
        """
        window = min(self.window or self.context, self.context)
        seen = [
            window * (1 - window / self.context / 2) if w else self.context / 2
            for w in self.windowed
        ]
        head = (4 if frozen else 6) * self.width * self.vocab_size
        return self.context * (self.flops_per_token(sum(seen) / self.layers, frozen=frozen) + head)

    @property
    def padded_vocab_size(self) -> int:
        """The rows of the embedding table: `vocab_size`, rounded up to a multiple of 64."""
        return self.vocab_size + -self.vocab_size % VOCAB_MULTIPLE

    def _check_rotary(self) -> None:
        """Refuses rotary settings that do not fit the size of a head, or each other."""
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
    """The architecture of a vision transformer that classifies square images.

    Pass it to `ViT`. The defaults give a tiny model for grey images of 28 x 28 pixels, and
    `VIT_PRESETS` has ready-made configs. Every field but `variant` is also a flag of `nnx-fp8
    train-vit`. The config is frozen and takes keywords only, so change one with
    `dataclasses.replace`. Values that are out of range, or do not fit together, raise `UserError`.

    Beside the fields below, it has those of `TransformerConfig`, such as `layers` and `heads`.

    Examples:
        >>> from nnx_fp8.models import ViTConfig
        >>> config = ViTConfig(image_size=32, patch_size=8, channels=3, classes=5, layers=2)
        >>> config.patches, config.tokens  # The class token is one more.
        (16, 17)
    """

    width: int = 96
    """The features of each token between the blocks, in the residual stream."""
    activation: Literal["gelu", "gelu_tanh", "silu", "relu"] = "gelu"
    """The MLP's activation function. gelu is exact, and gelu_tanh is a cheaper approximation of
    it."""
    image_size: int = 28
    """The height and width at which the model sees an image, in pixels. A fine-tune may change it,
    and the model's position embeddings are then resampled."""
    patch_size: int = 7
    """The height and width of a patch, in pixels. It must divide `image_size`."""
    channels: int = 1
    """The colour channels of an image. Unless it is given, a new model of the training command has
    1 if all training images are grey, and otherwise 3."""
    classes: int = 10
    """The number of classes, which the training command takes from the data. 0: a backbone without
    a head."""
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
        """The number of patches in one image."""
        return (self.image_size // self.patch_size) ** 2

    @property
    def class_tokens(self) -> int:
        """How many tokens have a position but are no patch: the class token, and DeiT's second."""
        return 1 + self.variant.distillation_token

    @property
    def tokens(self) -> int:
        """The number of tokens in one image: class tokens, then registers, then patches."""
        return self.class_tokens + self.variant.registers + self.patches

    @property
    def path_rates(self) -> tuple[float, ...]:
        step = self.drop_path / max(self.layers - 1, 1)
        return tuple(step * i for i in range(self.layers)) if self.drop_path else ()

    def flops_per_example(self, *, frozen: bool = False) -> float:
        """Returns the FLOPs of the blocks' matmuls for one image, forward and backward.

        With `frozen`, the kernels need no product for their own gradient.
        """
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
"""The configs that `train-gpt --preset` names. The three tiny ones are for a CPU, and compute in
float32. The others compute in bfloat16."""

_VIT_16 = ViTConfig(image_size=224, patch_size=16, channels=3, classes=1000, dtype="bfloat16")

VIT_PRESETS: dict[str, ViTConfig] = {
    # The tanh form of GELU is the cheaper one on a CPU.
    "tiny": ViTConfig(activation="gelu_tanh"),
    "s16": dataclasses.replace(_VIT_16, layers=12, heads=6, width=384),
    "b16": dataclasses.replace(_VIT_16, layers=12, heads=12, width=768),
    "l16": dataclasses.replace(_VIT_16, layers=24, heads=16, width=1024),
}
"""The configs that `train-vit --preset` names: a tiny one for a CPU, and ViT-S, ViT-B and ViT-L for
images of 224 x 224 pixels in patches of 16 x 16."""
