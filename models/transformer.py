"""The stack of pre-norm blocks that GPT and ViT share, unrolled or scanned."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from nnx_fp8.conversion import convert
from nnx_fp8.layers.site import sites_in
from nnx_fp8.models.attention import KVCache, Positions
from nnx_fp8.models.blocks import Block
from nnx_fp8.models.config import TransformerConfig
from nnx_fp8.models.experts import Balance
from nnx_fp8.models.layers import dropout, norm_layer, split_key
from nnx_fp8.ops import attention
from nnx_fp8.ops.matmul import SAVE_AMAXES, SAVE_FP8, SAVE_PRODUCTS
from nnx_fp8.recipes import Recipe
from nnx_fp8.scaling import max_dtype
from nnx_fp8.sharding import constrain

# One cache for each block: in a list, or stacked where the blocks are.
Caches = list[KVCache] | KVCache

# What each setting of `remat` keeps for the backward pass, beside a block's input.
_KEPT = {
    "full": SAVE_AMAXES,
    "save-fp8": SAVE_FP8,
    "dots": jax.checkpoint_policies.save_from_both_policies(SAVE_PRODUCTS, attention.is_result),
}


def plain_blocks(config: TransformerConfig, recipe: Recipe | None) -> int:
    """How many of the last blocks stay out of the recipe."""
    if recipe is None or config.plain_blocks is not None:
        return config.plain_blocks or 0
    share = recipe.plain_share
    return max(int(share * config.layers), 1) if share and config.layers > 1 else 0


class Output(NamedTuple):
    features: jax.Array
    balance_loss: jax.Array
    caches: Caches | None
    metrics: dict[str, jax.Array]
    """With experts, the largest and the smallest load of any, where 1 is an even share."""


class Transformer(nnx.Module):
    """Dropout on the embeddings, the blocks, and a final norm.

    Scanned or unrolled, the same seed gives the same weights and the same dropout masks.
    """

    def __init__(self, config: TransformerConfig, *, recipe: Recipe | None, rngs: nnx.Rngs):
        def stack_of(kind: TransformerConfig) -> Block:
            def block(key: jax.Array) -> Block:
                return Block(kind, recipe=recipe, rngs=nnx.Rngs(key))

            return jax.vmap(block)(keys)

        self.config = config
        keys = jax.random.split(rngs.params(), config.layers)
        kinds = [config.block(i) for i in range(config.layers)]
        # Unrolled blocks are drawn stacked too, so that no initialization compiles once per layer.
        stacks = {kind: stack_of(kind) for kind in dict.fromkeys(kinds)}
        if config.scan_layers:
            self.blocks: Any = stacks[kinds[0]]
        else:
            picked = (jax.tree.map(operator.itemgetter(i), stacks[k]) for i, k in enumerate(kinds))
            self.blocks = nnx.List(picked)
            for number in range(config.layers - plain_blocks(config, recipe), config.layers):
                convert(self.blocks[number], None)
        self.norm = norm_layer(config, rngs)
        # This one layer holds the mode and the random stream for all of the model's dropout.
        drops = config.dropout or config.attention_dropout
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs if drops else None)

    def __call__(
        self, x: jax.Array, positions: Positions | Sequence[Positions], caches: Caches | None = None
    ) -> Output:
        """Maps embeddings, `[batch, tokens, width]`, to features. With caches, drops nothing.

        `positions` serve all blocks, or are a list with an entry for each.
        """
        if isinstance(positions, Positions):
            positions = [positions] * self.config.layers
        drops = caches is None and self.dropout.rngs is not None and not self.dropout.deterministic
        key, blocks_key = split_key(self.dropout.rngs() if drops else None, 2)
        x = dropout(x.astype(self.config.dtype), self.config.dropout, key)
        run = self._scan if self.config.scan_layers else self._unroll
        x, caches, balance = run(constrain(x, "batch", None, None), positions, caches, blocks_key)
        if balance is None:
            return Output(self.norm(x), jnp.zeros((), jnp.float32), caches, {})
        loads = {
            "largest_expert_load": balance.largest_load.max(),
            "smallest_expert_load": balance.smallest_load.min(),
        }
        loss = self.config.balance_weight * balance.imbalance.mean()
        return Output(self.norm(x), loss, caches, loads)

    def empty_caches(self, batch: int, capacity: int) -> Caches:
        config = self.config
        shape = (batch, config.num_kv_heads, capacity, config.head_size)

        def empty(*layers: int) -> KVCache:
            return KVCache(*(jnp.zeros((*layers, *shape), config.dtype) for _ in range(2)))

        return empty(config.layers) if config.scan_layers else [empty() for _ in self.blocks]

    def _scan(
        self, x: jax.Array, positions: Sequence[Positions], caches: Any, key: jax.Array | None
    ) -> tuple[jax.Array, Any, Balance | None]:
        # A model has at most two kinds of positions: those of its windowed blocks, and the others.
        first, count = positions[0], self.config.layers
        other = next((p for p in positions if p is not first), None)

        def step(x: jax.Array, layer: tuple) -> tuple[jax.Array, tuple]:
            block, cache, key, is_first = layer
            own = first
            if other is not None:
                own = jax.tree.map(lambda a, b: jnp.where(is_first, a, b), first, other)
            return self._block_call()(block, x, own, cache, key)

        keys = None if key is None else jax.random.split(key, count)
        layers = self.blocks, caches, keys, jnp.array([p is first for p in positions])
        recipes = (site.recipe for _, site in sites_in(self.blocks))
        plain = max((plain_blocks(self.config, recipe) for recipe in recipes), default=0)
        if not plain:
            x, (caches, balance) = jax.lax.scan(step, x, layers)
            return x, caches, balance
        # A stack has one recipe, so its last blocks run in a second loop, on a view without one.
        arrays, structure = jax.tree.flatten(layers)
        parts = zip(*(max_dtype.split(array, count - plain) for array in arrays), strict=True)
        rest, last = (jax.tree.unflatten(structure, part) for part in parts)
        convert(last[0], None)
        x, early = jax.lax.scan(step, x, rest)
        x, late = jax.lax.scan(step, x, last)
        caches, balance = jax.tree.map(lambda *parts: jnp.concatenate(parts), early, late)
        return x, caches, balance

    def _unroll(
        self, x: jax.Array, positions: Sequence[Positions], caches: Any, key: jax.Array | None
    ) -> tuple[jax.Array, Any, Balance | None]:
        call, keys, results = self._block_call(), split_key(key, self.config.layers), []
        for i, block in enumerate(self.blocks):
            with jax.named_scope(f"block{i}"):
                x, result = call(block, x, positions[i], caches and caches[i], keys[i])
            results.append(result)
        new_caches, balances = zip(*results, strict=True)
        sparse = [balance for balance in balances if balance is not None]
        stacked = jax.tree.map(lambda *figures: jnp.stack(figures), *sparse) if sparse else None
        return x, caches and list(new_caches), stacked

    def _block_call(self) -> Callable:
        def call(block: Block, *args: Any) -> tuple:
            return block(*args)

        if self.config.remat == "none":
            return call
        policy = _KEPT[self.config.remat]
        # A loop already keeps XLA from merging the recomputation with the forward pass.
        return jax.checkpoint(call, policy=policy, prevent_cse=not self.config.scan_layers)
