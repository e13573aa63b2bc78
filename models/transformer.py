"""The stack of transformer blocks that GPT and ViT share, unrolled or scanned.

`GPT` and `ViT` hand it embeddings, and put their heads on its output. It builds the `Block`s of
`blocks.py`, and runs them with the config's `scan_layers`, `remat` and dropout.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnx_fp8.conversion import convert
from nnx_fp8.layers.site import sites_in
from nnx_fp8.models.blocks import Block
from nnx_fp8.models.config import TransformerConfig
from nnx_fp8.models.experts import Balance
from nnx_fp8.models.layers import dropout, norm_layer, split_key
from nnx_fp8.models.positions import Positions
from nnx_fp8.ops import attention
from nnx_fp8.ops.matmul import SAVE_AMAXES, SAVE_FP8, SAVE_PRODUCTS
from nnx_fp8.recipes import Recipe
from nnx_fp8.scaling import max_dtype
from nnx_fp8.sharding import constrain

# The mixers' caches: one for each block, or a stack of them for each stack of blocks.
Caches = list[Any]

# What each setting of `remat` keeps for the backward pass, beside a block's input. Even "full"
# keeps the amaxes. Without them, XLA reads each tensor again, and all-reduces its amax again.
_KEPT = {
    "full": SAVE_AMAXES,
    "save-fp8": SAVE_FP8,
    "dots": jax.checkpoint_policies.save_from_both_policies(SAVE_PRODUCTS, attention.is_result),
}


def plain_blocks(config: TransformerConfig, recipe: Recipe | None) -> int:
    """Returns how many of the last blocks run without quantization.

    That is `config.plain_blocks` if it is set, and else the share that the recipe asks for.
    """
    if recipe is None or config.plain_blocks is not None:
        return config.plain_blocks or 0
    share = recipe.plain_share
    return max(int(share * config.layers), 1) if share and config.layers > 1 else 0


class Output(NamedTuple):
    """What `Transformer` returns: the final features, and the by-products of its blocks."""

    features: jax.Array
    """The tokens after the final norm, `(batch, tokens, width)`."""
    balance_loss: jax.Array
    """The experts' balancing loss, already times `config.balance_weight`. 0 without experts."""
    caches: Caches | None
    """The updated decoding caches, if any were passed in."""
    metrics: dict[str, jax.Array]
    """The largest and the smallest load of any expert, where 1 is an even share. Else empty."""


class Transformer(nnx.Module):
    """The body of a GPT or ViT: dropout on the embeddings, then the blocks, then a final norm.

    Scanned or unrolled, the same seed gives the same weights and the same dropout masks.

    Unrolled, `blocks` is a list. Scanned, it is a stack: one `Block` whose arrays have a leading
    axis of layers. Where several kinds of block alternate, each place in their pattern has a stack:
    `blocks["4n+1"]` holds blocks 1, 5, 9 and so on.
    """

    def __init__(self, config: TransformerConfig, *, recipe: Recipe | None, rngs: nnx.Rngs):
        def stack_of(numbers: Sequence[int]) -> Block:
            def block(key: jax.Array) -> Block:
                return Block(kinds[numbers[0]], recipe=recipe, rngs=nnx.Rngs(key))

            return jax.vmap(block)(keys[np.array(numbers)])

        self.config = config
        keys = jax.random.split(rngs.params(), config.layers)
        kinds = [config.block(i) for i in range(config.layers)]
        if config.scan_layers:
            stacks = {name: stack_of(numbers) for name, numbers in config.stacks.items()}
            self.blocks: Any = nnx.Dict(stacks) if config.period > 1 else stacks.popitem()[1]
        else:
            # Unrolled blocks are initialized as a stack too, and then taken apart, so that the
            # initialization is not compiled once for each layer.
            blocks = {}
            for kind in dict.fromkeys(kinds):
                numbers = [i for i, own in enumerate(kinds) if own == kind]
                stack = stack_of(numbers)
                for place, number in enumerate(numbers):
                    blocks[number] = jax.tree.map(operator.itemgetter(place), stack)
            self.blocks = nnx.List(blocks[number] for number in range(config.layers))
            for number in range(config.layers - plain_blocks(config, recipe), config.layers):
                convert(self.blocks[number], None)
        self.norm = norm_layer(config, rngs)
        # This one layer holds the mode and the random stream for all of the model's dropout.
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs if config.drops else None)

    def __call__(
        self, x: jax.Array, positions: Positions | Sequence[Positions], caches: Caches | None = None
    ) -> Output:
        """Runs embeddings, `(batch, tokens, width)`, through the blocks and the final norm.

        `positions` is one `Positions` for all blocks, or a list with an entry for each. With
        `caches`, as in decoding, there is no dropout, and the output has the updated caches.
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

    @property
    def parts(self) -> list[Block]:
        """The `Block` modules in order: one for each block, or if scanned one for each stack."""
        if not self.config.scan_layers:
            return list(self.blocks)
        names = self.config.stacks
        return [self.blocks[name] for name in names] if len(names) > 1 else [self.blocks]

    def empty_caches(self, batch: int, capacity: int) -> Caches:
        """Returns zeroed decoding caches for `batch` rows of up to `capacity` tokens each."""
        caches = [block.mixer.empty_cache(batch, capacity) for block in self.parts]
        if not self.config.scan_layers:
            return caches
        turns = self.config.layers // self.config.period
        return jax.tree.map(lambda x: jnp.zeros((turns, *x.shape), x.dtype), caches)

    def _scan(
        self, x: jax.Array, positions: Sequence[Positions], caches: Any, key: jax.Array | None
    ) -> tuple[jax.Array, Any, Balance | None]:
        """Runs the stacked blocks in `lax.scan`. Returns the new `x`, the caches and the balances.

        One iteration runs one block of each stack. `key` seeds dropout, which is off without it.
        """
        count, period = self.config.layers, self.config.period
        keys = None if key is None else jax.random.split(key, count)
        layers, choices, rates = [], [], self._path_rates(key)
        for i, stack in enumerate(self.parts):
            # The stack's distinct `Positions`, and for each of its blocks the index of its own.
            kinds = {id(own): own for own in positions[i::period]}
            chosen = jnp.array([list(kinds).index(id(own)) for own in positions[i::period]])
            own_keys = None if keys is None else keys[i::period]
            own_rates = None if rates is None else rates[i::period]
            layers.append((stack, caches and caches[i], own_keys, own_rates, chosen))
            choices.append(list(kinds.values()))

        def turn(x: jax.Array, layers: list[tuple]) -> tuple[jax.Array, list]:
            results = []
            for (block, cache, key, rate, chosen), kinds in zip(layers, choices, strict=True):
                x, result = self._block_call()(block, x, _choose(chosen, kinds), cache, key, rate)
                results.append(result)
            return x, results

        # A stack has one recipe for all its layers. So the last blocks, which stay unquantized, run
        # in a scan of their own, over a slice of the stack whose recipe is removed.
        recipes = (site.recipe for _, site in sites_in(self.blocks))
        first_plain = count - max((plain_blocks(self.config, r) for r in recipes), default=0)
        cuts = sorted({0, first_plain // period, -(-first_plain // period), count // period})
        loops = []
        for start, stop in itertools.pairwise(cuts):
            part, layers = _split(layers, stop - start) if stop < cuts[-1] else (layers, [])
            part = jax.tree.map(lambda array: array, part)  # New modules, for `convert` to change.
            for block, *_ in part[max(first_plain - start * period, 0) :]:
                convert(block, None)
            x, results = jax.lax.scan(turn, x, part)
            loops.append(results)
        new_caches, balances = zip(*_joined(loops), strict=True)
        return x, caches and list(new_caches), _joined(balances)

    def _unroll(
        self, x: jax.Array, positions: Sequence[Positions], caches: Any, key: jax.Array | None
    ) -> tuple[jax.Array, Any, Balance | None]:
        """Runs the blocks in a Python loop. Returns the new `x`, the caches and the balances.

        The experts' balances are stacked over the blocks that have experts, or None if none has.
        """
        call, keys, results = self._block_call(), split_key(key, self.config.layers), []
        rates = self._path_rates(key)
        for i, block in enumerate(self.blocks):
            rate = None if rates is None else rates[i]
            with jax.named_scope(f"block{i}"):
                x, result = call(block, x, positions[i], caches and caches[i], keys[i], rate)
            results.append(result)
        new_caches, balances = zip(*results, strict=True)
        sparse = [balance for balance in balances if balance is not None]
        stacked = jax.tree.map(lambda *figures: jnp.stack(figures), *sparse) if sparse else None
        return x, caches and list(new_caches), stacked

    def _path_rates(self, key: jax.Array | None) -> jax.Array | None:
        """Returns each block's rate of stochastic depth, `(layers,)`, or None if that is off."""
        rates = self.config.path_rates
        return jnp.array(rates, jnp.float32) if rates and key is not None else None

    def _block_call(self) -> Callable:
        """Returns `call(block, *args)`, inside `jax.checkpoint` if the config asks for remat."""

        def call(block: Block, *args: Any) -> tuple:
            return block(*args)

        if self.config.remat == "none":
            return call
        policy = _KEPT[self.config.remat]
        # `prevent_cse` is needless where each iteration of a scan is one block: the loop already
        # keeps XLA from recomputing any of them too early.
        is_alone = self.config.scan_layers and self.config.period == 1
        return jax.checkpoint(call, policy=policy, prevent_cse=not is_alone)


def _choose(number: jax.Array, kinds: Sequence[Positions]) -> Positions:
    """Selects `kinds[number]` for a traced `number`, array by array.

    Scanned blocks share one program, so each picks its own mask and rotary angles at run time.
    """
    if len(kinds) == 1:
        return kinds[0]
    return jax.tree.map(lambda *xs: jax.lax.select_n(number, *map(jnp.asarray, xs)), *kinds)


def _split(stacks: Any, count: int) -> tuple[Any, Any]:
    """Splits a pytree of stacked arrays in two: the first `count` layers, and the rest."""
    arrays, structure = jax.tree.flatten(stacks)
    first, rest = zip(*(max_dtype.split(array, count) for array in arrays), strict=True)
    return jax.tree.unflatten(structure, first), jax.tree.unflatten(structure, rest)


def _joined(stacks: Sequence[Any]) -> Any:
    """Concatenates pytrees of stacked arrays along their leading axis of layers."""
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *stacks)
