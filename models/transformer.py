"""The stack of pre-norm blocks that GPT and ViT share, unrolled or scanned."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

import nnx_fp8 as fp8
from nnx_fp8.matmul import SAVE_FP8
from nnx_fp8.models.attention import Attention, KVCache, Positions
from nnx_fp8.models.config import TransformerConfig
from nnx_fp8.models.experts import MixtureOfExperts
from nnx_fp8.models.layers import (
    annotate_linear,
    dropout,
    narrow_kernel_grads,
    norm_layer,
    normal,
    residual_init,
    split_key,
)
from nnx_fp8.recipes import Recipe
from nnx_fp8.sharding import constrain

# One cache for each block: in a list, or stacked where the blocks are.
Caches = list[KVCache] | KVCache


class Block(nnx.Module):
    """Attention, then an MLP or a mixture of experts, each added to the residual stream.

    A block changes no state of its own: its dropout key is an argument, and amaxes leave as
    gradients. So JAX's plain `scan` and `checkpoint` can take it as a pytree.
    """

    def __init__(
        self, config: TransformerConfig, *, causal: bool, recipe: Recipe | None, rngs: nnx.Rngs
    ):
        self.config = config
        self.norm = norm_layer(config, rngs)
        self.attention = Attention(config, causal=causal, recipe=recipe, rngs=rngs)
        self.mlp: Any = (MixtureOfExperts if config.experts else _dense_mlp)(
            config, recipe=recipe, rngs=rngs
        )

    def __call__(
        self, x: jax.Array, positions: Positions, cache: KVCache | None, key: jax.Array | None
    ) -> tuple[jax.Array, tuple[KVCache | None, jax.Array | float]]:
        """Returns the new stream, and beside it the new cache and the experts' imbalance."""
        keys = split_key(key, 3)
        with jax.named_scope("attention"):
            y, cache = self.attention(self.norm(x), positions, cache, keys[0])
            x = self._add(x, y, keys[1])
        with jax.named_scope("mlp"):
            y, imbalance = self.mlp(x) if self.config.experts else (self.mlp(x), 0.0)
            x = self._add(x, y, keys[2])
        return x, (cache, imbalance)

    def _add(self, x: jax.Array, branch: jax.Array, key: jax.Array | None) -> jax.Array:
        return constrain(x + dropout(branch, self.config.dropout, key), "batch", None, None)


def _dense_mlp(
    config: TransformerConfig, *, recipe: Recipe | None, rngs: nnx.Rngs
) -> fp8.Fp8NormMLP:
    mlp = fp8.Fp8NormMLP(
        config.width,
        config.hidden_size,
        norm=config.norm,
        activation=config.activation,
        gated=config.gated,
        use_bias=config.bias,
        epsilon=config.norm_epsilon,
        recipe=recipe,
        dtype=jnp.dtype(config.dtype),
        kernel_init=normal(config.init_std),
        down_kernel_init=residual_init(config),
        rngs=rngs,
    )
    annotate_linear(mlp.up, "embed", "mlp")
    annotate_linear(mlp.down, "mlp", "embed")
    narrow_kernel_grads(mlp.up, mlp.down)
    return mlp


class Output(NamedTuple):
    features: jax.Array
    balance_loss: jax.Array
    caches: Caches | None


class Transformer(nnx.Module):
    """Dropout on the embeddings, the blocks, and a final norm.

    Scanned or unrolled, the same seed gives the same weights and the same dropout masks.
    """

    def __init__(
        self, config: TransformerConfig, *, causal: bool, recipe: Recipe | None, rngs: nnx.Rngs
    ):
        def make_block(key: jax.Array) -> Block:
            return Block(config, causal=causal, recipe=recipe, rngs=nnx.Rngs(key))

        self.config = config
        # Unrolled blocks are drawn stacked too, so that no initialization compiles once per layer.
        self.blocks: Any = jax.vmap(make_block)(jax.random.split(rngs.params(), config.layers))
        if not config.scan_layers:
            layers = map(operator.itemgetter, range(config.layers))
            self.blocks = nnx.List(jax.tree.map(pick, self.blocks) for pick in layers)
        self.norm = norm_layer(config, rngs)
        # This one layer holds the mode and the random stream for all of the model's dropout.
        drops = config.dropout or config.attention_dropout
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs if drops else None)

    @property
    def recipe(self) -> Recipe | None:
        """The first layer's recipe, which `convert` may have changed since it was built."""
        block = self.blocks if self.config.scan_layers else self.blocks[0]
        return getattr(block.attention.qkv, "recipe", None)

    def __call__(self, x: jax.Array, positions: Positions, caches: Caches | None = None) -> Output:
        """Maps embeddings, `[batch, tokens, width]`, to features. With caches, drops nothing."""
        drops = caches is None and self.dropout.rngs is not None and not self.dropout.deterministic
        key, blocks_key = split_key(self.dropout.rngs() if drops else None, 2)
        x = dropout(x.astype(self.config.dtype), self.config.dropout, key)
        run = self._scan if self.config.scan_layers else self._unroll
        x, caches, imbalances = run(
            constrain(x, "batch", None, None), positions, caches, blocks_key
        )
        return Output(self.norm(x), self.config.balance_weight * jnp.mean(imbalances), caches)

    def empty_caches(self, batch: int, capacity: int) -> Caches:
        config = self.config
        shape = (batch, config.num_kv_heads, capacity, config.head_size)

        def empty(*layers: int) -> KVCache:
            return KVCache(*(jnp.zeros((*layers, *shape), config.dtype) for _ in range(2)))

        return empty(config.layers) if config.scan_layers else [empty() for _ in self.blocks]

    def _scan(
        self, x: jax.Array, positions: Positions, caches: Any, key: jax.Array | None
    ) -> tuple[jax.Array, Any, jax.Array]:
        def step(x: jax.Array, layer: tuple) -> tuple[jax.Array, tuple]:
            block, cache, key = layer
            return self._block_call()(block, x, positions, cache, key)

        keys = None if key is None else jax.random.split(key, self.config.layers)
        x, (caches, imbalances) = jax.lax.scan(step, x, (self.blocks, caches, keys))
        return x, caches, imbalances

    def _unroll(
        self, x: jax.Array, positions: Positions, caches: Any, key: jax.Array | None
    ) -> tuple[jax.Array, Any, jax.Array]:
        call, keys, results = self._block_call(), split_key(key, self.config.layers), []
        for i, block in enumerate(self.blocks):
            with jax.named_scope(f"block{i}"):
                x, result = call(block, x, positions, caches and caches[i], keys[i])
            results.append(result)
        new_caches, imbalances = zip(*results, strict=True)
        return x, caches and list(new_caches), jnp.array(imbalances, jnp.float32)

    def _block_call(self) -> Callable:
        def call(block: Block, *args: Any) -> tuple:
            return block(*args)

        if self.config.remat == "none":
            return call
        policy = SAVE_FP8 if self.config.remat == "save-fp8" else None
        # A loop already keeps XLA from merging the recomputation with the forward pass.
        return jax.checkpoint(call, policy=policy, prevent_cse=not self.config.scan_layers)
