"""Device meshes, and the one table that says how arrays are laid out on them.

Models give logical names, such as "batch" and "embed", to the axes of their parameters (`annotate`)
and activations (`constrain`). `LOGICAL_AXES` maps those names to mesh axes. A model never sees a
mesh, so the same model runs on one device or on any shape of mesh.
"""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from nnx_fp8.errors import UserError

T = TypeVar("T")

MESH_AXES = ("data", "fsdp", "expert", "tensor")
LOGICAL_AXES: dict[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "embed": ("fsdp",),
    "expert": ("fsdp",),
    "whole_expert": ("fsdp", "tensor"),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
}


def axes_for(name: str, sizes: Mapping[str, int]) -> tuple[str, ...]:
    """Returns the mesh axes that the logical axis `name` maps to, on a mesh with these `sizes`.

    If the mesh has an "expert" axis, that joins "fsdp" in the table. For the two logical axes of
    experts, it replaces "fsdp".
    """
    wanted = list(LOGICAL_AXES[name])
    if "fsdp" in wanted and sizes.get("expert", 1) > 1:
        at = wanted.index("fsdp")
        wanted[at : at + 1] = ["expert"] if name.endswith("expert") else ["fsdp", "expert"]
    return tuple(axis for axis in wanted if axis in sizes)


def mesh_axes(name: str, length: int) -> tuple[str, ...]:
    """Returns the current mesh's axes that shard an array's first axis, of this name and length."""
    mesh = jax.sharding.get_abstract_mesh()
    return _cuts([length], [name], {axis: mesh.shape[axis] for axis in mesh.auto_axes})[0]


def annotate(variable: nnx.Variable, *names: str | None) -> None:
    """Gives logical names to a Variable's last axes, which decide how it is sharded on a mesh.

    It only stores the names, in place. `create` and `train` then lay the Variable out by them. A
    mesh axis goes to the first axis of the array that asks for it and whose length it divides. All
    other axes, such as a leading one of stacked layers, are replicated.

    | Logical axis | Mesh axes |
    |---|---|
    | `batch` | `data` and `fsdp` |
    | `embed`, `expert` | `fsdp` |
    | `whole_expert` | `fsdp` and `tensor` |
    | `heads`, `mlp`, `vocab` | `tensor` |

    A mesh's `expert` axis joins `fsdp` in this table, and replaces it for the two kinds of expert.

    Args:
        variable: The Variable, such as a layer's kernel.
        *names: A logical axis for each of the last axes, or None for one that is replicated.

    Raises:
        ValueError: If a name is not in the table.

    Examples:
        >>> from nnx_fp8.sharding import annotate
        >>> layer = fp8.Fp8Linear(8, 16, rngs=nnx.Rngs(0))
        >>> annotate(layer.kernel, "embed", "mlp")
        >>> layer.kernel.get_metadata("logical_axes")
        ('embed', 'mlp')
    """
    variable.set_metadata(logical_axes=_checked(names))


def constrain(x: jax.Array, *names: str | None) -> jax.Array:
    """Asks the compiler to shard an activation by the logical names of its last axes.

    It acts on the automatic axes of the mesh that `jax.set_mesh` has set, as `train` does. Without
    a mesh it returns `x` as it is.

    Args:
        x: The activation.
        *names: A logical axis from the table in `annotate` for each of the last axes, or None for
            one that is replicated. Leading axes without a name are replicated too.

    Returns:
        The values of `x`, with a sharding constraint.

    Raises:
        ValueError: If a name is unknown.

    Examples:
        >>> from nnx_fp8.sharding import constrain, make_mesh
        >>> with jax.set_mesh(make_mesh("fsdp=-1")):
        ...     constrain(jnp.ones((8, 16)), "batch", "mlp").shape
        (8, 16)
    """
    mesh = jax.sharding.get_abstract_mesh()
    sizes = {axis: mesh.shape[axis] for axis in mesh.auto_axes}
    spec = partition_spec(x.shape, _checked(names), sizes)
    return jax.lax.with_sharding_constraint(x, spec) if sizes else x


def splits(name: str, mesh: Mesh | None = None) -> int:
    """Returns into how many shards a mesh, by default the current one, splits a logical axis."""
    sizes = (jax.sharding.get_abstract_mesh() if mesh is None else mesh).shape
    return math.prod(sizes[axis] for axis in axes_for(name, sizes))


def _checked(names: tuple[str | None, ...]) -> tuple[str | None, ...]:
    """Returns `names`, or raises `ValueError` if one is not a logical axis."""
    if unknown := [name for name in names if name is not None and name not in LOGICAL_AXES]:
        raise ValueError(f"Unknown logical axes {unknown}. Choose from {list(LOGICAL_AXES)}.")
    return names


def partition_spec(
    shape: Sequence[int], names: Sequence[str | None], sizes: Mapping[str, int]
) -> PartitionSpec:
    """Returns the spec for an array whose last axes have these logical `names`, on a mesh."""
    if len(names) > len(shape):  # A factored optimizer's state inherits its parameter's names.
        return PartitionSpec()
    padded = [*[None] * (len(shape) - len(names)), *names]
    return PartitionSpec(*(axes or None for axes in _cuts(shape, padded, sizes)))


def _cuts(
    shape: Sequence[int], names: Sequence[str | None], sizes: Mapping[str, int]
) -> list[tuple[str, ...]]:
    """Returns, for each axis of an array, the mesh axes that shard it.

    Each mesh axis goes to the first array axis whose name asks for it, and whose length it divides.
    """
    free, cuts = {axis: size for axis, size in sizes.items() if size > 1}, []
    for length, name in zip(shape, names, strict=True):
        taken = []
        for axis in axes_for(name, sizes) if name else ():
            if axis in free and length % free[axis] == 0:
                length //= free.pop(axis)
                taken.append(axis)
        cuts.append(tuple(taken))
    return cuts


def parse_mesh(spec: str, devices: int, *, use_all: bool = False) -> dict[str, int]:
    """Returns the size of each mesh axis, from a text such as "data=2,fsdp=-1".

    Raises `UserError` if the mesh needs more than `devices`, or with `use_all` any other number.
    """
    given: dict[str, int] = {}
    for part in spec.split(","):
        axis, _, size = (text.strip() for text in part.partition("="))
        valid = size == "-1" or (size.isdecimal() and int(size) > 0)
        if axis not in MESH_AXES or axis in given or not valid:
            raise UserError(
                f"Cannot read {part!r} in the mesh {spec!r}. Give each of {', '.join(MESH_AXES)} "
                "at most once, with a size, as in data=2,fsdp=4."
            )
        given[axis] = int(size)
    if list(given.values()).count(-1) > 1:
        raise UserError(f"Only one size may be -1 in the mesh {spec!r}.")
    rest = max(devices // abs(math.prod(given.values())), 1)
    sizes = {axis: rest if given.get(axis) == -1 else given.get(axis, 1) for axis in MESH_AXES}
    if sizes["expert"] == 1:  # A user's `shard_map` need not know of an axis that nobody uses.
        del sizes["expert"]
    needed = math.prod(sizes.values())
    if needed > devices or (use_all and needed != devices):
        raise UserError(
            f"The mesh {spec!r} is for {needed} devices, and there are {devices}. "
            f"Choose sizes whose product is {devices}."
        )
    return sizes


def make_mesh(spec: str | None, devices: Sequence[Any] | None = None) -> Mesh | None:
    """Builds a device mesh from a text such as `"data=2,fsdp=4"`.

    | Mesh axis | Splits |
    |---|---|
    | `data` | The batch |
    | `fsdp` | The batch, the parameters and the optimizer's state |
    | `expert` | What `fsdp` splits, and in its place the experts |
    | `tensor` | Attention heads, the MLP's hidden features, the vocabulary, and whole experts |

    Args:
        spec: The axes' sizes. An axis left out has size 1, and one size may be -1 for all remaining
            devices. With None, one process uses one device, and several use `"data=-1"`.
        devices: The devices to take, in order. By default, `jax.devices()`. One process may use
            only the first few, but several processes must use all.

    Returns:
        A mesh with automatic axes, or None for one process without a `spec`. It has an `expert`
            axis only if that is larger than 1.

    Raises:
        UserError: If the text cannot be read, or its sizes do not suit the number of devices.

    Examples:
        >>> from nnx_fp8.sharding import make_mesh
        >>> dict(make_mesh("fsdp=-1", jax.devices()[:1]).shape)
        {'data': 1, 'fsdp': 1, 'tensor': 1}
    """
    if spec is None and jax.process_count() == 1:
        return None
    devices = devices or jax.devices()
    sizes = parse_mesh(spec or "data=-1", len(devices), use_all=jax.process_count() > 1)
    # The devices stay in order, which `jax.make_mesh` would not promise. Each process must hold
    # consecutive rows of the batch, and the expert and tensor axes, which send most, neighbours.
    grid = np.array(devices[: math.prod(sizes.values())]).reshape(tuple(sizes.values()))
    return Mesh(grid, tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))


def mesh_of(node: Any) -> Mesh | None:
    """Returns the mesh that a model's arrays lie on, or None if they lie on none."""
    for array in jax.tree.leaves(nnx.state(node, graph=True)):
        sharding = getattr(array, "sharding", None)
        if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh):
            return sharding.mesh
    return None


def traced_mesh(x: jax.Array | None) -> jax.sharding.AbstractMesh:
    """Returns the mesh that the traced code runs on: the one that is set, or else that of `x`."""
    mesh = jax.sharding.get_abstract_mesh()
    return jax.typeof(x).sharding.mesh if mesh.empty and x is not None else mesh


def using(mesh: Mesh | None) -> contextlib.AbstractContextManager:
    """Returns a context that sets `mesh`, so that `constrain` acts. For None, it does nothing."""
    return contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh)


def create(factory: Callable[..., T], *args: Any, mesh: Mesh | None) -> T:
    """Builds a model or an optimizer straight into its shards, so that no device holds it whole.

    It calls `factory(*args)` under `jax.jit`, and lays each Variable out by the names that
    `annotate` gave it. A Variable without names is replicated.

    Args:
        factory: A function that returns the NNX object.
        *args: Arguments of `factory`, such as the model that an optimizer is for.
        mesh: The mesh, as from `make_mesh`, or None for one device.

    Returns:
        What `factory` returns, with its arrays on the mesh.

    Examples:
        >>> from nnx_fp8.sharding import annotate, create, make_mesh
        >>> def build():
        ...     layer = fp8.Fp8Linear(8, 16, rngs=nnx.Rngs(0))
        ...     annotate(layer.kernel, "embed", "mlp")
        ...     return layer
        >>> mesh = make_mesh("fsdp=-1")
        >>> create(build, mesh=mesh).kernel[...].sharding.mesh == mesh
        True
    """
    graphdef, state = nnx.split(args, graph=True)

    def build(state: nnx.State) -> tuple[nnx.GraphDef, nnx.State]:
        graphdef_out, out = nnx.split(factory(*nnx.merge(graphdef, state)), graph=True)
        if mesh is not None:
            out = _map_arrays(jax.lax.with_sharding_constraint, out, mesh)
        return graphdef_out, out

    with using(mesh):
        return nnx.merge(*jax.jit(build)(state))


def abstract(factory: Callable[..., T], mesh: Mesh | None, *args: Any) -> T:
    """Returns `factory(*args)` with a sharded `ShapeDtypeStruct` in place of each array.

    Unlike `create` it allocates nothing, and the result is enough to compile a step.
    """
    graphdef, state = nnx.split(args, graph=True)

    def build(state: nnx.State) -> tuple[nnx.GraphDef, nnx.State]:
        return nnx.split(factory(*nnx.merge(graphdef, state)), graph=True)

    def describe(x: Any, sharding: Sharding) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    graphdef_out, out = jax.eval_shape(build, state)
    return nnx.merge(graphdef_out, out if mesh is None else _map_arrays(describe, out, mesh))


def place(node: Any, mesh: Mesh | None) -> None:
    """Replaces a model's arrays by copies laid out on `mesh`, or with None on its own device."""
    state = nnx.state(node, graph=True)
    layout = mesh or _device_of(state)
    # One Variable at a time, so that memory never holds two whole models.
    for _, variable in nnx.to_flat_state(nnx.filter_state(state, nnx.Variable)):
        variable.set_raw_value(_map_arrays(copy_to, variable, layout).get_raw_value())
    nnx.update(node, _map_arrays(copy_to, nnx.filter_state(state, nnx.Not(nnx.Variable)), layout))


def _device_of(state: nnx.State) -> Sharding:
    """Returns the sharding for the one device that `state` is committed to, or else the default."""
    arrays = [x for x in jax.tree.leaves(state) if isinstance(x, jax.Array)]
    chosen = (x.sharding for x in arrays if x.committed and x.sharding.num_devices == 1)
    device, *_ = next(chosen, jax.device_put(0).sharding).device_set
    return jax.sharding.SingleDeviceSharding(device)


def copy_to(x: Any, sharding: Sharding) -> jax.Array:
    """Returns a copy of an array or a number with this `sharding`, sharing no memory with `x`."""
    if not isinstance(x, jax.Array):
        _check_fits_in_jax(np.asarray(x))
    if getattr(x, "is_fully_addressable", True):
        return jax.device_put(x, sharding, may_alias=False)
    return jax.jit(jnp.copy, out_shardings=sharding)(x)  # `device_put` refuses keys here.


def _check_fits_in_jax(x: np.ndarray) -> None:
    """Raises `UserError` if a 64-bit value would overflow the 32-bit type that JAX gives it.

    JAX itself would wrap an integer around, and make a float infinite, without an error.
    """
    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    if dtype == x.dtype:
        return
    with np.errstate(over="ignore"):
        narrow = x.astype(dtype)
    lost = narrow != x if x.dtype.kind in "iu" else np.isfinite(narrow) != np.isfinite(x)
    if lost.any():
        raise UserError(
            f"The model or its optimizer holds the {x.dtype} value {x[lost][0]}, which does not "
            f"fit in the {dtype} that JAX would compute with. Set JAX_ENABLE_X64=1, or keep that "
            "value outside the model."
        )


def _map_arrays(f: Callable[[Any, Sharding], Any], tree: T, layout: Mesh | Sharding) -> T:
    """Applies `f(array, sharding)` to the arrays of a State or a Variable."""

    def visit(leaf: Any) -> Any:
        names = leaf.get_metadata("logical_axes", ()) if isinstance(leaf, nnx.Variable) else ()
        return jax.tree.map(lambda x: f(x, _sharding(x, names, layout)), leaf)

    return jax.tree.map(visit, tree, is_leaf=lambda x: isinstance(x, nnx.Variable))


def _sharding(x: Any, names: Sequence[str | None], layout: Mesh | Sharding) -> Sharding:
    """Returns the sharding for `x`, whose last axes have these logical `names`, on `layout`."""
    if isinstance(layout, Sharding):
        return layout
    own = None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    if not names and isinstance(own, NamedSharding) and own.mesh == layout:
        return own  # An array without names keeps the sharding that the user gave it.
    return NamedSharding(layout, partition_spec(np.shape(x), names, layout.shape))
