"""Runs a GPU kernel on each device's shard of its operands. Here "kernel" always means that.

XLA cannot look into a custom kernel. Left alone, it would gather the operands and have every device
compute everything. It also crashes when it partitions its own block-scaled matmul over Blackwells.
So `xla.py` and `hopper/` call through this module, and name their arrays' axes as an einsum does.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from nnx_fp8.scaling.transforms import vary_alike

Arrays = Sequence[jax.Array]
MeshAxes = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Axes:
    """Describes how a GPU kernel may be sharded, by a letter for each axis of each array.

    "." is an axis that every device needs whole. A capital letter counts the scale blocks of the
    axis with the small one, as in an array of scales. A letter that no result has is summed over.
    """

    operands: Sequence[str]
    results: Sequence[str]
    units: dict[str, int]
    """How many indivisible parts each small letter has. Earlier ones choose mesh axes first."""
    spread: str = ""
    """A letter that also takes the mesh axes that no array is sharded over."""

    @property
    def summed(self) -> list[str]:
        """The letters that no result has, over which the devices' results are summed."""
        return [letter for letter in self.units if letter not in "".join(self.results).lower()]


def partitioned(kernel: Callable[..., Arrays], axes: Axes, *operands: jax.Array) -> Arrays:
    """Computes `kernel(*operands)`, with each device running it on its own shards.

    `axes` says which axes may be sharded. Results are summed over devices that split a summed one.
    """
    if jax.sharding.get_abstract_mesh().manual_axes:  # The operands are shares already.
        return vary_alike(kernel(*operands), operands)
    return _partitioned_by_xla(kernel, axes, operands)


def partitioned_dot(
    dot: Callable[..., jax.Array], contract: tuple[int, int], *operands: jax.Array
) -> jax.Array:
    """Computes `dot(a, b)` or `dot(a, b, a_scale, b_scale)`, each device on its own shards.

    `contract` says which of the last two axes of `a` and of `b` is summed over. The axes before
    those are batch axes, and `dot` must take any number of them. Scales count whole scale blocks
    along the summed axis, and no scale block is split between devices.
    """

    @custom_vmap
    def call(*operands: jax.Array) -> jax.Array:
        batch = "abcdefghij"[: operands[0].ndim - 2]
        sides = [
            batch + (kept + "k" if axis == -1 else "k" + kept)
            for kept, axis in zip("mn", contract, strict=True)
        ]
        # The last two operands are the scales, if there are any.
        shapes = (array.shape for array in operands[-2:])
        sizes = dict(zip("".join(sides), itertools.chain(*shapes), strict=True))
        units = {letter: sizes[letter] for letter in f"k{batch}mn"}
        axes = Axes(sides * (len(operands) // 2), [f"{batch}mn"], units)
        return partitioned(lambda *shares: [dot(*shares)], axes, *operands)[0]

    @call.def_vmap
    def _(size: int, batched: Sequence[bool], *operands: jax.Array) -> tuple[jax.Array, bool]:
        """JAX cannot batch `partitioned`, so the mapped axis becomes one more batch axis."""
        pairs = zip(operands, batched, strict=True)
        return call(*(x if mapped else lax.broadcast(x, [size]) for x, mapped in pairs)), True

    return call(*operands)


def unless_vmapped(function: Callable, otherwise: Callable, *args: Any) -> Any:
    """Calls `function(*args)`, or under `vmap` calls `otherwise(*args)` in its place.

    It gives a fallback to code that uses `partitioned`, which JAX cannot batch.
    """
    call = custom_vmap(function)

    @call.def_vmap
    def _(size: int, batched: Sequence, *args: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
        out = jax.vmap(otherwise, axes, axis_size=size)(*args)
        return out, jax.tree.map(lambda _: True, out)

    return call(*args)


def _partitioned_by_xla(kernel: Callable[..., Arrays], axes: Axes, operands: Arrays) -> Arrays:
    """Calls `kernel` by `custom_partitioning`, so that its shards are chosen at compile time."""

    def partition(mesh: Mesh, operands: Any, results: Any) -> tuple:
        chosen = _choose(mesh, axes, operands, results)
        summed = sum((chosen[letter] for letter in axes.summed), ())

        def on_one_device(*shares: jax.Array) -> Arrays:
            # Under an Explicit mesh JAX would give each result a sharding, too late for XLA.
            manual = dict.fromkeys(mesh.axis_names, AxisType.Manual)
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh.update_axis_types(manual)):
                results = tuple(kernel(*shares))
                return lax.psum(results, summed) if summed else results

        def shardings(arrays: Sequence[str]) -> tuple[NamedSharding, ...]:
            specs = ([chosen.get(letter) or None for letter in a.lower()] for a in arrays)
            return tuple(NamedSharding(mesh, PartitionSpec(*spec)) for spec in specs)

        return mesh, on_one_device, shardings(axes.results), shardings(axes.operands)

    def rule(_: Mesh, operands: Sequence, results: Sequence) -> tuple[str, dict]:
        return _propagation_rule(axes, [array.shape for array in (*operands, *results)])

    call = custom_partitioning(lambda *operands: tuple(kernel(*operands)))
    # JAX fails to decode a sharding over part of a mesh axis, so `_mesh_axes` reads them.
    call.def_partition(partition, decode_shardings=False, sharding_rule=rule)
    return call(*operands)


def _propagation_rule(axes: Axes, shapes: Sequence[Sequence[int]]) -> tuple[str, dict]:
    """Translates `axes` into a sharding rule for Shardy, and that rule's keyword arguments.

    An axis becomes two factors: its units, which may be sharded, and the inside of a unit, which
    may not. `shapes` are those of the operands, then of the results.
    """
    inside: dict[str, int] = {}
    whole: list[str] = []  # In order of appearance, which Shardy insists on.

    def factors(letter: str, size: int) -> str:
        letter = letter.lower()
        if letter == "." or axes.units[letter] == 1:  # Shardy refuses a factor of 1.
            whole.append(f"whole{len(whole)}")
            return whole[-1]
        if size == axes.units[letter]:
            return letter
        name = f"{letter}{size // axes.units[letter]}"
        if name not in inside:
            inside[name] = size // axes.units[letter]
            whole.append(name)
        return f"({letter} {name})"

    arrays = [
        " ".join(map(factors, letters, shape))
        for letters, shape in zip((*axes.operands, *axes.results), shapes, strict=True)
    ]
    count, alone = len(axes.operands), " ".join(arrays).split()
    cut = {letter: units for letter, units in axes.units.items() if units > 1}
    sizes = {letter: units for letter, units in cut.items() if letter not in alone}
    return f"{', '.join(arrays[:count])} -> {', '.join(arrays[count:])}", {
        **sizes,
        **inside,
        "reduction_factors": tuple(letter for letter in axes.summed if letter in cut),
        "need_replication_factors": tuple(whole),
    }


def _choose(mesh: Mesh, axes: Axes, operands: Sequence, results: Sequence) -> dict[str, MeshAxes]:
    """Chooses the mesh axes that shard each array dimension, by its einsum letter in `axes`.

    A dimension gets those that its arrays are sharded by already, if they are free and divide it.
    """
    arrays = zip((*axes.operands, *axes.results), (*operands, *results), strict=True)
    found = [
        pair
        for letters, array in arrays
        for pair in zip(letters, _mesh_axes(mesh, array.sharding, len(letters)), strict=True)
    ]
    chosen: dict[str, MeshAxes] = dict.fromkeys(axes.units, ())
    free = [axis for axis, size in mesh.shape.items() if size > 1]

    def offer(letter: str, wanted: Sequence[str]) -> None:
        """Gives the letter each of the `wanted` mesh axes that is free and divides its units."""
        for axis in wanted:
            parts = math.prod(mesh.shape[name] for name in (*chosen[letter], axis))
            if axis in free and axes.units[letter] % parts == 0:
                chosen[letter] += (axis,)
                free.remove(axis)

    for letter in axes.units:
        offers = [names for name, names in found if name == letter]
        if letter in axes.summed:  # If only one operand is cut along the sum, it is gathered.
            offer(letter, [axis for axis in offers[0] if axis in offers[1]])
        else:
            offer(letter, sum(offers, ()))
    if axes.spread:
        offer(axes.spread, list(free))
    return chosen


def _mesh_axes(mesh: Mesh, sharding: Sharding, rank: int) -> Iterator[MeshAxes]:
    """Yields, for each axis of an array, the mesh axes that shard it, major first."""
    slices = sharding.devices_indices_map((mesh.size,) * rank)
    for axis in range(rank):
        starts = [slices[device][axis].start or 0 for device in mesh.devices.flat]
        grid = np.reshape(starts, mesh.devices.shape)
        strides = {name: np.ptp(grid, i).max() for i, name in enumerate(mesh.axis_names)}
        yield tuple(sorted(filter(strides.get, strides), key=lambda name: -strides[name]))
