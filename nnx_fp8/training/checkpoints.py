"""Saving a model and its optimizer, and restoring them into another layout or recipe."""

import dataclasses
import json
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint.experimental.v1 as ocp
from flax import nnx

from nnx_fp8.errors import UserError
from nnx_fp8.scaling.meta import Fp8Meta
from nnx_fp8.training import processes, storage
from nnx_fp8.training.storage import PathLike, Step

# State that a model may gain or lose between a save and a restore. All else must match.
_OPTIONAL = {"meta": Fp8Meta, "rng": nnx.RngState}


@dataclasses.dataclass(frozen=True)
class Restored:
    """What `restore` did, by the names of the arrays."""

    step: int
    created: tuple[str, ...]
    """In the model only. Such histories are now empty; such random streams are as they were."""
    dropped: tuple[str, ...]
    """In the checkpoint only."""
    resized: tuple[str, ...]
    """Histories of another length, whose newest entries were kept."""

    def __str__(self) -> str:
        changes = {"created": self.created, "dropped": self.dropped, "resized": self.resized}
        parts = [f"{what} {_some(names)}" for what, names in changes.items() if names]
        return "; ".join([f"Restored step {self.step}", *parts]) + "."


def save(
    path: PathLike,
    model: nnx.Module,
    optimizer: nnx.Optimizer | None = None,
    *,
    step: int | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> Path:
    """Adds a checkpoint to the folder `path`. With several processes, all must call this.

    Args:
        path: The run's folder. Nothing in it is replaced or deleted.
        model: Any NNX model. All its state is saved: parameters, metas, statistics and RNGs.
        optimizer: Its optimizer, to save that too.
        step: The checkpoint's number. By default the optimizer's count of updates, or else 0.
        metadata: Anything JSON-able, for `read_metadata`.

    Returns:
        The checkpoint's own folder.
    """
    if step is None:
        step = 0 if optimizer is None else int(optimizer.step[...])
    if step < 0:
        raise UserError(f"A checkpoint's step cannot be negative, as {step} is.")
    folder = storage.folder_of(Path(path).expanduser(), int(step))
    processes.together(start_save(folder, model, optimizer, int(step), metadata or {}))
    return folder


def start_save(
    folder: Path,
    model: nnx.Module,
    optimizer: nnx.Optimizer | None,
    step: int,
    metadata: Mapping[str, Any],
) -> Callable[[], None]:
    """Copies the arrays off their devices. The result, called in any thread, ends the save."""
    entries = _entries(model, optimizer)
    optional = {
        kind: [name for name, entry in entries["model"].items() if isinstance(entry.owner, cls)]
        for kind, cls in _OPTIONAL.items()
    }
    text = encode_metadata(metadata, step=step, optional=optional)
    partial = storage.unfinished(folder).absolute()

    def prepare() -> None:
        if folder.exists():
            raise UserError(f"{folder} exists already. Give another step or folder.")
        with storage.writing(folder):
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)

    def finish() -> None:
        try:
            with storage.writing(folder):
                response.result()
                if processes.is_leader():
                    storage.commit(folder, text)
        except UserError:
            shutil.rmtree(partial, ignore_errors=True)  # On a full disk, the space is wanted.
            raise

    processes.on_leader(prepare)
    arrays = {
        item: {name: _as_stored(entry.value) for name, entry in named.items()}
        for item, named in entries.items()
    }
    with storage.writing(folder), jax.set_mesh(None):
        response = ocp.save_checkpointables_async(partial / storage.ARRAYS, arrays)
    return finish


def encode_metadata(metadata: Mapping[str, Any], **own: Any) -> str:
    if taken := sorted(own.keys() & metadata.keys()):
        raise UserError(f"Checkpoints use the metadata keys {taken} themselves. Rename yours.")
    try:
        return json.dumps({**own, **metadata}, indent=1)
    except TypeError as error:
        raise UserError(f"A checkpoint's metadata must be JSON-able: {error}.") from error


def restore(
    path: PathLike,
    model: nnx.Module,
    optimizer: nnx.Optimizer | None = None,
    *,
    step: Step | None = None,
) -> Restored:
    """Fills a model, and its optimizer if given, from a checkpoint. On an error, neither changes.

    Each array keeps the sharding that it has in `model`, whatever mesh it was saved from. The
    model may have another recipe or history length, or none, and it may be abstract. What that
    creates or drops is printed. A parameter that is missing, extra, or of another shape or dtype
    is an error. With several processes, all must call this.

    Args:
        path: A run's folder, which may end in `@best` or `@1200`, or one checkpoint's folder.
        model: The model to fill.
        optimizer: The optimizer to fill.
        step: "latest" (the default), "best" or a number.
    """
    verify = storage.ARRAYS + ("/model/" if optimizer is None else "/")
    folder = processes.on_leader(lambda: str(storage.find(path, step, verify=verify)))
    return load(Path(folder), model, optimizer)


def load(folder: Path, model: nnx.Module, optimizer: nnx.Optimizer | None) -> Restored:
    """`restore` from a folder that has been checked."""
    metadata = storage.read_metadata(folder)
    path = (folder / storage.ARRAYS).absolute()
    entries = _entries(model, optimizer)
    stored = ocp.checkpointables_metadata(path).metadata
    if optimizer is not None and "optimizer" not in stored:
        raise UserError(f"{folder} was saved without an optimizer. Restore the model alone.")
    renamed = _stored_meta_names(entries["model"], metadata["optional"]["meta"])
    entries["model"] = {renamed.get(name, name): x for name, x in entries["model"].items()}
    droppable = {name for names in metadata["optional"].values() for name in names}
    for item, named in entries.items():
        _check_fit(folder, item, named, stored[item], droppable)

    targets = {
        item: {
            name: _target(named[name], saved)
            for name, saved in stored[item].items()
            if name in named
        }
        for item, named in entries.items()
    }
    context = ocp.Context()
    context.pytree.loading.partial_load = True
    with context, jax.set_mesh(None):
        arrays = ocp.load_checkpointables(path, {item: t for item, t in targets.items() if t})
        for own_name, stored_name in renamed.items():
            arrays["model"][own_name] = arrays["model"].pop(stored_name)
        for item, node in (("model", model), ("optimizer", optimizer)):
            if node is not None:
                _fill(node, arrays.get(item, {}))

    ours, theirs = entries["model"], stored["model"]
    restored = Restored(
        step=metadata["step"],
        created=tuple(name for name in ours if name not in theirs),
        dropped=tuple(name for name in theirs if name not in ours),
        resized=tuple(
            name
            for name, entry in ours.items()
            if name in theirs and entry.stored_type.shape != theirs[name].shape
        ),
    )
    if restored.created or restored.dropped or restored.resized:
        processes.warn(str(restored))
    return restored


@dataclasses.dataclass(frozen=True)
class _Entry:
    """One array, or in an abstract model its shape, and the Variable that holds it."""

    value: Any
    owner: Any

    @property
    def stored_type(self) -> Any:
        if _is_key(self.value):
            return jax.eval_shape(jax.random.key_data, self.value)
        return self.value

    @property
    def sharding(self) -> jax.sharding.Sharding:
        sharding = getattr(self.value, "sharding", None)
        if sharding is None or isinstance(
            getattr(sharding, "mesh", None), jax.sharding.AbstractMesh
        ):
            return jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
        return sharding


def _map_entries(f: Callable[[str, _Entry], Any], node: Any) -> nnx.State:
    """A node's state, with each array replaced by `f(name, entry)`."""

    def visit(path: Sequence[Any], owner: Any) -> Any:
        def apply(inner: Sequence[Any], value: Any) -> Any:
            value = value if hasattr(value, "shape") else jnp.asarray(value)
            # The first key leads into the Variable; any others, into a pytree that it holds.
            name = jax.tree_util.keystr((*path, *inner[1:]), simple=True, separator="/")
            # Orbax refuses an empty array, and there is nothing in one to keep.
            return f(name, _Entry(value, owner)) if value.size else value

        return jax.tree.map_with_path(apply, owner)

    state = nnx.state(node, graph=True)
    return jax.tree.map_with_path(visit, state, is_leaf=lambda x: isinstance(x, nnx.Variable))


def _entries(model: nnx.Module, optimizer: nnx.Optimizer | None) -> dict[str, dict[str, _Entry]]:
    entries: dict[str, dict[str, _Entry]] = {}
    for item, node in (("model", model), ("optimizer", optimizer)):
        if node is not None:
            _map_entries(entries.setdefault(item, {}).setdefault, node)
    return entries


def _stored_meta_names(ours: dict[str, _Entry], stored: Sequence[str]) -> dict[str, str]:
    """The stored names of the metas that a built layer and a converted one keep in other places.

    The first has `layer/input_meta`, and the second `layer/dot_general/input_meta`.
    """

    def without_hook(name: str) -> str:
        return re.sub(r"(^|/)dot_general/(?=\w+$)", r"\1", name)

    unclaimed = {without_hook(name): name for name in stored if name not in ours}
    return {
        name: unclaimed[without_hook(name)]
        for name, entry in ours.items()
        if isinstance(entry.owner, Fp8Meta)
        and name not in stored
        and without_hook(name) in unclaimed
    }


def _check_fit(
    folder: Path, item: str, ours: dict[str, _Entry], theirs: dict[str, Any], droppable: set[str]
) -> None:
    def describe(x: Any) -> str:
        return f"{x.dtype}{list(x.shape)}"

    missing, different = [], []
    for name, entry in ours.items():
        if name not in theirs:
            if not isinstance(entry.owner, tuple(_OPTIONAL.values())):
                missing.append(name)
            continue
        wanted, saved = entry.stored_type, theirs[name]
        axes = slice(-1 if isinstance(entry.owner, Fp8Meta) else None)
        if wanted.shape[axes] != saved.shape[axes] or wanted.dtype != saved.dtype:
            different.append(f"{name} is {describe(saved)} there and {describe(wanted)} here")
    problems = {
        "Missing from the checkpoint": missing,
        f"Missing from the {item}": [n for n in theirs if n not in ours and n not in droppable],
        "Different": different,
    }
    if lines := [f"\n  {what}: {_some(names)}" for what, names in problems.items() if names]:
        raise UserError(
            f"{folder} does not fit this {item}.{''.join(lines)}\n"
            f"Build the {item} as it was when it was saved."
        )


def _target(entry: _Entry, saved: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(saved.shape, saved.dtype, sharding=entry.sharding)


def _fill(node: Any, arrays: dict[str, jax.Array]) -> None:
    def value(name: str, entry: _Entry) -> Any:
        old, new = entry.value, arrays.get(name)
        if isinstance(entry.owner, Fp8Meta):
            if new is None:  # What it holds was recorded for the weights that are being replaced.
                return jnp.zeros(old.shape, old.dtype, device=entry.sharding)
            return new if new.shape == old.shape else _resize(new, old.shape[-1])
        if new is None:
            return old
        return jax.random.wrap_key_data(new, dtype=old.dtype) if _is_key(old) else new

    nnx.update(node, _map_entries(value, node))


def _resize(history: jax.Array, length: int) -> jax.Array:
    padding = max(length - history.shape[-1], 0)
    return jnp.pad(history[..., :length], [(0, 0)] * (history.ndim - 1) + [(0, padding)])


def _is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _as_stored(x: Any) -> Any:
    return jax.random.key_data(x) if _is_key(x) else x


def _some(names: Sequence[str], limit: int = 3) -> str:
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
