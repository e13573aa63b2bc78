"""Moves tokens to their experts and the results back, on one device or on a mesh.

The devices that share the experts gather each other's tokens. Each picks out the rows of its own
experts, and lays them out in *tiles*: equal runs of *slots*, each for one row of a single expert.
The weighted results are summed over those devices, and each keeps its own tokens' sums. So what
crosses the links does not depend on the load. A *choice* is one of the experts that a token picked.

`rounds.py` drives this, and `ragged.py` multiplies the tiles. Between the two exchanges, tiles are
ordinary sharded arrays, so their casts find the scales that a single device would.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from nnx_fp8.backends.tiles import move_rows, summed_rows
from nnx_fp8.scaling.transforms import vary_alike
from nnx_fp8.sharding import mesh_axes

MeshAxes = tuple[str, ...]
_STATIC = {"static": True}
_NOWHERE = 2**30  # An index beyond any array.


class Shares(NamedTuple):
    """The mesh axes that shard the tokens, and those that shard the experts."""

    tokens: MeshAxes = ()
    experts: MeshAxes = ()

    @classmethod
    def of(cls, tokens: int, experts: int) -> Self:
        """Chooses the current mesh's axes for this many tokens and experts.

        A tensor axis that does not divide the experts shards the tokens instead.
        """
        batch, owners = mesh_axes("batch", tokens), mesh_axes("whole_expert", experts)
        spare = mesh_axes("mlp", tokens // devices_along(batch))
        return cls(batch + tuple(axis for axis in spare if axis not in owners), owners)

    @property
    def gathered(self) -> MeshAxes:
        """The mesh axes that shard both tokens and experts, along which tokens are exchanged."""
        return tuple(axis for axis in self.tokens if axis in self.experts)

    @property
    def replicas(self) -> MeshAxes:
        """The mesh axes along which devices have different tokens, but the same experts."""
        return tuple(axis for axis in self.tokens if axis not in self.experts)

    @property
    def tiles(self) -> MeshAxes:
        """The mesh axes that shard the tiles: all that shard tokens or experts."""
        return self.replicas + self.experts

    def run(self, function: Callable, inputs: tuple[MeshAxes, ...], results: Any) -> Callable:
        """Wraps `function` in a `shard_map`, or returns it as it is if nothing is sharded.

        `inputs` has the mesh axes that shard the first axis of each argument, and `results` those
        that shard the first axis of all results.
        """
        if not self.tiles:
            return function

        def call(*args: Any) -> Any:
            def spec(axes: MeshAxes, arg: Any) -> Any:
                return jax.tree.map(lambda x: jax.P(axes or None) if x.ndim else jax.P(), arg)

            mesh = jax.sharding.get_abstract_mesh()
            return jax.shard_map(
                function,
                in_specs=tuple(map(spec, inputs, args)),
                out_specs=jax.P(results or None),
                axis_names=set(mesh.auto_axes),
            )(*args)

        return call

    def gather(self, x: jax.Array) -> jax.Array:
        """Gathers the rows of all devices that exchange tokens with this one. Use inside `run`."""
        return lax.all_gather(x, self.gathered, tiled=True) if self.gathered else x

    def first_expert(self, own: int) -> jax.Array | int:
        """Returns the index of the first of this device's `own` experts. Use inside `run`."""
        return lax.axis_index(self.experts) * own if self.experts else 0


def devices_along(axes: MeshAxes) -> int:
    """Returns the product of the sizes of these axes of the current mesh."""
    return math.prod(jax.sharding.get_abstract_mesh().shape[axis] for axis in axes)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Routes:
    """The index tables that move tokens into one round's tiles, and the results back.

    Each tile holds rows of one expert. On a mesh, the devices' tables are joined on the first axis.
    """

    groups: jax.Array
    """`(tiles,)`: the expert of each tile, or the number of experts for an empty tile."""
    sources: jax.Array
    """`(tiles, tile)`: the choice that each slot holds, as a flat index of `slots`, or _NOWHERE."""
    slots: jax.Array
    """`(gathered tokens, choices)`: each choice's slot in this device and round, or _NOWHERE."""
    shares: Shares = dataclasses.field(metadata=_STATIC)

    @property
    def filled(self) -> jax.Array:
        """Whether each slot holds a token, `(tiles, tile)`."""
        return self.sources < _NOWHERE

    def to_tiles(self, x: jax.Array) -> jax.Array:
        """Copies `(tokens, width)` into `(tiles, tile, width)`, with zeros in the empty slots."""

        def pick(x: jax.Array, sources: jax.Array, slots: jax.Array) -> jax.Array:
            rows = move_rows(self.shares.gather(x), _tokens_of(sources, slots), slots)
            return rows.reshape(*sources.shape, -1)

        return self._from_tokens(pick, x)

    def weights_to_tiles(self, weights: jax.Array) -> jax.Array:
        """Copies the router's weights, `(tokens, choices)`, to their slots, `(tiles, tile, 1)`."""

        def pick(*arrays: jax.Array) -> jax.Array:
            columns = (
                array.reshape(-1, 1) for array in (self.shares.gather(arrays[0]), *arrays[1:])
            )
            return move_rows(*columns).reshape(*arrays[1].shape, 1)

        return self._from_tokens(pick, weights)

    def add_by_token(self, y: jax.Array, total: jax.Array | None, in_order: bool) -> jax.Array:
        """Adds each slot's result in `y`, `(tiles, tile, width)`, to its token's row of `total`.

        `total` is `(gathered tokens, width)` on each device, or None in the first round. `in_order`
        adds one expert after another, so that the result does not depend on where rounds end.
        """

        def add(y: jax.Array, total: Any, sources: jax.Array, slots: jax.Array) -> jax.Array:
            rows = lax.collapse(y, 0, 2)
            if in_order:
                return summed_rows(rows, jnp.sort(slots), total)
            sums = move_rows(rows, slots, _tokens_of(sources, slots))
            return sums if total is None else total + sums

        axes = self.shares.tiles
        return self.shares.run(add, (axes,) * 4, axes)(y, total, self.sources, self.slots)

    def _from_tokens(self, pick: Callable, x: jax.Array) -> jax.Array:
        """Runs `pick(x, sources, slots)` on each device, with its own tokens and tables."""
        tokens, tiles = self.shares.tokens, self.shares.tiles
        return self.shares.run(pick, (tokens, tiles, tiles), tiles)(x, self.sources, self.slots)


def _tokens_of(sources: jax.Array, slots: jax.Array) -> jax.Array:
    """Returns the index of the gathered token that each slot holds, `(tiles * tile, 1)`."""
    return sources.reshape(-1, 1) // slots.shape[1]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Assignment:
    """The slot of each choice of each token, before the slots are divided into rounds.

    A device's experts follow one another, each with its rows in the batch's order, padded to
    whole tiles. Rounds take whole tiles, so a scale block has the same rows on any mesh.
    """

    slots: jax.Array
    """`(gathered tokens, choices)` for each device: each choice's slot there, or _NOWHERE."""
    loads: jax.Array
    """`(own experts,)` for each device: how many rows each of its experts has there."""
    shares: Shares = dataclasses.field(metadata=_STATIC)
    experts: int = dataclasses.field(metadata=_STATIC)
    tile: int = dataclasses.field(metadata=_STATIC)

    @classmethod
    def of(cls, chosen: jax.Array, experts: int, shares: Shares, tile: int) -> Self:
        """Gives each of the tokens' choices a slot, on the device that has the chosen expert.

        `chosen` is `(tokens, choices)`: distinct expert indices in each row, or -1 for none.
        """
        own = experts // devices_along(shares.experts)

        def assign(chosen: jax.Array) -> tuple[jax.Array, jax.Array]:
            chosen = shares.gather(chosen) - shares.first_expert(own)
            is_for = chosen[..., None] == jnp.arange(own)[None, None]
            counts = jnp.cumsum(is_for.any(1), axis=0, dtype=jnp.int32)
            padded = counts[-1] + -counts[-1] % tile
            slot = (jnp.cumsum(padded) - padded - 1)[None] + counts
            return jnp.where(is_for, slot[:, None], _NOWHERE).min(-1), counts[-1]

        slots, loads = shares.run(assign, (shares.tokens,), shares.tiles)(chosen)
        return cls(slots, loads, shares, experts, tile)

    @property
    def own_experts(self) -> int:
        """How many experts each device has."""
        return self.experts // devices_along(self.shares.experts)

    def tiles_for(self, load: float) -> int:
        """Returns how many tiles a device needs for `load` times its rows at an even load.

        That includes padding, and is at most what any routing could need.
        """
        tokens, choices = self.slots.shape
        tokens, own = tokens // devices_along(self.shares.tiles), self.own_experts
        rows = min(load * tokens * choices * own / self.experts, tokens * min(choices, own))
        return (math.ceil(rows) + own * (self.tile - 1)) // self.tile

    def most_tiles(self) -> jax.Array:
        """Returns how many tiles the busiest device fills."""
        return (-(-self.loads // self.tile)).reshape(-1, self.own_experts).sum(1).max()

    def expert_loads(self) -> jax.Array:
        """Returns how many rows each expert has on all devices together, `(experts,)`."""
        return self.loads.reshape(-1, self.experts).sum(0)

    def routes(self, first: jax.Array | int, count: int) -> Routes:
        """Returns the tables of the round that takes `count` tiles of each device, from `first`."""
        shares, own, room = self.shares, self.own_experts, count * self.tile

        def cut(slots: jax.Array, loads: jax.Array, first: jax.Array) -> tuple[jax.Array, ...]:
            ends = jnp.cumsum(-(-loads // self.tile))
            groups = ((first + jnp.arange(count))[:, None] >= ends[None]).sum(1, dtype=jnp.int32)
            groups = jnp.where(groups < own, groups + shares.first_expert(own), self.experts)
            slots -= first * self.tile
            slots = jnp.where((slots >= 0) & (slots < room), slots, _NOWHERE)
            empty, choices = vary_alike(
                (jnp.full(room, _NOWHERE, jnp.int32), jnp.arange(slots.size, dtype=jnp.int32)),
                slots,
            )
            sources = empty.at[slots.ravel()].set(choices, mode="drop")
            return groups, sources.reshape(count, self.tile), slots

        on_each = shares.run(cut, (shares.tiles, shares.tiles, ()), shares.tiles)
        groups, sources, slots = on_each(self.slots, self.loads, jnp.asarray(first, jnp.int32))
        return Routes(groups, sources, slots, shares)

    def to_tokens(self, total: jax.Array) -> jax.Array:
        """Sums the devices' totals from `Routes.add_by_token` to the result, `(tokens, width)`."""
        shares = self.shares

        def add(total: jax.Array) -> jax.Array:
            if shares.gathered:
                total = lax.psum_scatter(total, shares.gathered, tiled=True)
            others = tuple(axis for axis in shares.experts if axis not in shares.tokens)
            return lax.psum(total, others) if others else total

        return shares.run(add, (shares.tiles,), shares.tokens)(total)
