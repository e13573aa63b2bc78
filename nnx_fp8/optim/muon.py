"""The Muon optimizer: Nesterov momentum, of which each matrix is then made nearly orthogonal.

`training/optimizer.py` chains it into the scripts' `--optimizer muon`. Orthogonalizing takes
fifteen products that need a whole matrix. So on a mesh the devices exchange their shards of all
matrices for a few whole ones each, and exchange the results back.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import lax

from nnx_fp8.layers.linear import fused_widths
from nnx_fp8.sharding import partition_spec

_MOMENTUM = 0.95
# Keller Jordan's polynomial. Five rounds of it bring singular values to between 0.7 and 1.2.
_COEFFICIENTS, _ROUNDS = (3.4445, -4.7750, 2.0315), 5
_EPSILON = 1e-8
# AdamW's updates have about this root mean square. Muon's are scaled to it, so that both can take
# the same learning rate.
_UPDATE_RMS = 0.2


class MuonState(NamedTuple):
    """Muon's step count, momentum and Newton-Schulz coefficients.

    Checkpoints name their arrays after these fields, so the names must stay.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: Any
    ns_coeffs: jax.Array


class _Kind(NamedTuple):
    """A kernel's shape, the names of its axes, and the widths of the matrices fused in it."""

    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    widths: tuple[int, ...]

    @classmethod
    def of(cls, kernel: Any) -> "_Kind":
        """Reads the kind from a kernel's metadata. A bare array has no axis names or parts."""
        if not isinstance(kernel, nnx.Variable):
            return cls(kernel.shape, (), kernel.shape[-1:])
        return cls(kernel.shape, kernel.get_metadata("logical_axes", ()), fused_widths(kernel))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Kinds:
    """Static optimizer state that holds each kernel's `_Kind`.

    `init` sees the Variables and their metadata, but Flax hands `update` bare arrays.
    """

    kinds: tuple[_Kind, ...]


def scale_by_muon() -> optax.GradientTransformation:
    """Returns the Optax transformation that turns gradients into Muon's orthogonalized directions.

    Every parameter must be a kernel of shape `(..., inputs, outputs)`. Each layer of a stack, each
    expert, and each part of a kernel that `mark_fused` describes is orthogonalized by itself. The
    result has about the size of AdamW's, and no learning rate is applied.
    """

    def init(params: Any) -> tuple[MuonState, _Kinds]:
        kernels = jax.tree.leaves(params, is_leaf=lambda x: isinstance(x, nnx.Variable))
        zeros = optax.tree.zeros_like(params)
        state = MuonState(jnp.zeros((), jnp.int32), zeros, jnp.array(_COEFFICIENTS))
        return state, _Kinds(tuple(map(_Kind.of, kernels)))

    def update(grads: Any, states: Any, params: Any = None) -> tuple[Any, tuple[MuonState, _Kinds]]:
        state, known = states
        count = state.count + 1
        mu = optax.tree.update_moment(grads, state.mu, _MOMENTUM, 1)
        ahead = optax.tree.update_moment(
            optax.tree.bias_correction(grads, _MOMENTUM, count),
            optax.tree.bias_correction(mu, _MOMENTUM, count + 1),
            _MOMENTUM,
            1,
        )
        kernels, structure = jax.tree.flatten(ahead)
        for kind, places in _teams(known.kinds):
            results = _orthogonalize_team([kernels[i] for i in places], state.ns_coeffs, kind)
            for place, result in zip(places, results, strict=True):
                kernels[place] = result
        return jax.tree.unflatten(structure, kernels), (state._replace(count=count, mu=mu), known)

    return optax.GradientTransformation(init, update)


def _mesh_sizes() -> dict[str, int]:
    """Returns the size of each automatic axis of the current mesh. Without a mesh it is empty."""
    mesh = jax.sharding.get_abstract_mesh()
    return {axis: mesh.shape[axis] for axis in mesh.auto_axes}


def _teams(kinds: Sequence[_Kind]) -> list[tuple[_Kind, list[int]]]:
    """Groups kernels of one kind into teams, to be orthogonalized together.

    Returns each team's kind, and its indices into `kinds`. A team has the fewest kernels whose
    matrices divide evenly among the devices. The last team of a kind may be smaller.
    """
    places = collections.defaultdict(list)
    for place, kind in enumerate(kinds):
        places[kind].append(place)
    devices, teams = math.prod(_mesh_sizes().values()), []
    for kind, alike in places.items():
        size = devices // math.gcd(devices, math.prod(kind.shape[:-2]))
        teams += [(kind, alike[start : start + size]) for start in range(0, len(alike), size)]
    return teams


@functools.partial(jax.jit, static_argnames="kind")
def _orthogonalize_team(
    kernels: list[jax.Array], coefficients: jax.Array, kind: _Kind
) -> list[jax.Array]:
    """Orthogonalizes each matrix of these kernels, sharing the work among devices.

    All the kernels have the shape, the axis names and the fused parts that `kind` gives.
    """
    sizes = _mesh_sizes()
    spec = partition_spec(kind.shape, kind.axes, sizes)

    def on_each_device(shards: list[jax.Array], coefficients: jax.Array) -> list[jax.Array]:
        stack = jnp.stack(shards)
        matrices = _on_whole_matrices(
            lambda whole: _orthogonalize_parts(whole, coefficients, kind.widths),
            stack.reshape(-1, *stack.shape[-2:]),
            spec,
            sizes,
        )
        return list(matrices.reshape(stack.shape))

    if not sizes:
        return on_each_device(kernels, coefficients)
    # `check_vma` is off, since JAX cannot tell that a gather gives every replica the same values.
    return jax.shard_map(
        on_each_device,
        in_specs=(spec, jax.P()),
        out_specs=spec,
        axis_names=set(sizes),
        check_vma=False,
    )(kernels, coefficients)


def _on_whole_matrices(
    function: Callable[[jax.Array], jax.Array], shards: jax.Array, spec: Any, sizes: dict[str, int]
) -> jax.Array:
    """Applies `function`, which needs whole matrices, to sharded ones inside a `shard_map`.

    `shards` is this device's `(matrices, rows, columns)`, from kernels that are laid out by `spec`.
    The devices exchange shards until each holds a few whole matrices, and afterwards exchange the
    results back, so the result has the shape of `shards`.
    """
    cuts = [(axes,) if isinstance(axes, str) else axes or () for axes in spec]
    replicas = tuple(axis for axis in sizes if not any(axis in cut for cut in cuts))
    trades = [(axes, side) for side, axes in enumerate(cuts[-2:], 1) if axes]
    copies = math.prod(sizes[axis] for axis in replicas)
    devices = copies * math.prod(sizes[axis] for axes, _ in trades for axis in axes)

    x = jnp.pad(shards, [(0, -len(shards) % devices), (0, 0), (0, 0)])
    if copies > 1:
        x = x.reshape(copies, -1, *x.shape[1:])[lax.axis_index(replicas)]
    for axes, side in trades:
        x = lax.all_to_all(x, axes, split_axis=0, concat_axis=side, tiled=True)
    x = function(x)
    for axes, side in reversed(trades):
        x = lax.all_to_all(x, axes, split_axis=side, concat_axis=0, tiled=True)
    if copies > 1:
        x = lax.all_gather(x, replicas, tiled=True)
    return x[: len(shards)]


def _orthogonalize_parts(x: jax.Array, coefficients: jax.Array, widths: Sequence[int]) -> jax.Array:
    """Orthogonalizes each of the matrices that are fused side by side in `x`.

    `x` is `(matrices, rows, columns)`. Its columns are runs of `widths`, in a repeating pattern,
    and the runs at the same place in that pattern form one matrix.
    """
    runs = jnp.split(x.reshape(*x.shape[:2], -1, sum(widths)), np.cumsum(widths)[:-1], axis=-1)
    parts = [_orthogonalize(lax.collapse(r, 2), coefficients).reshape(r.shape) for r in runs]
    return jnp.concatenate(parts, axis=-1).reshape(x.shape)


def _orthogonalize(x: jax.Array, coefficients: jax.Array) -> jax.Array:
    """Makes each matrix of `(matrices, rows, columns)` nearly orthogonal, by Newton-Schulz steps.

    The result is scaled to a root mean square of about `_UPDATE_RMS`.
    """
    if x.shape[1] > x.shape[2]:  # The Gram matrix of the shorter side is the cheaper one.
        return _orthogonalize(x.mT, coefficients).mT
    a, b, c = coefficients.astype(x.dtype)

    def one_round(_: int, x: jax.Array) -> jax.Array:
        gram = x @ x.mT
        return a * x + (b * gram + c * (gram @ gram)) @ x

    x /= jnp.linalg.norm(x, axis=(1, 2), keepdims=True) + _EPSILON
    return lax.fori_loop(0, _ROUNDS, one_round, x) * (_UPDATE_RMS * math.sqrt(x.shape[2]))
