"""Saving a model and its optimizer, and restoring them into another layout or recipe."""

import dataclasses
import hashlib
import json
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from nnx_fp8 import processes
from nnx_fp8.conversion.lora import adapters_in
from nnx_fp8.data.messages import some
from nnx_fp8.errors import UserError
from nnx_fp8.layers.weights import Frozen
from nnx_fp8.numerics.hashing import flat_indices, scramble
from nnx_fp8.optim import adam
from nnx_fp8.optim.arrays import STARTS_AT_ZERO
from nnx_fp8.scaling.meta import Fp8Meta
from nnx_fp8.scaling.seeds import RoundingSeed
from nnx_fp8.training.checkpoint import arrays, storage
from nnx_fp8.training.checkpoint.entries import Entry, entries_of, map_entries
from nnx_fp8.training.checkpoint.storage import PathLike, Step

# State that a model may gain or lose between a save and a restore. All else must match.
_OPTIONAL: dict[str, Any] = {"meta": Fp8Meta, "rng": (nnx.RngState, RoundingSeed)}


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
        parts = [f"{what} {some(names, 3)}" for what, names in changes.items() if names]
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
        metadata: Anything JSON-able, for `read_metadata`. A model of the zoo adds its own
            description. Give a GPT its tokenizer with `{"tokenizer": tokenizer.to_dict()}`.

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
    whole_bases: set[Path] | None = None,
) -> Callable[[], None]:
    """Copies the arrays off their devices. The result, called in any thread, ends the save.

    With `whole_bases`, frozen weights go to a base that checkpoints share. The set remembers the
    bases that have been written or checked.
    """
    entries = _entries(model, optimizer)
    optional = {
        kind: [name for name, entry in entries["model"].items() if isinstance(entry.owner, cls)]
        for kind, cls in _OPTIONAL.items()
    }
    # This is how the zoo's models describe themselves, since the library does not import them.
    description: dict[str, Any] = getattr(model, "checkpoint_metadata", dict)()
    own: dict[str, Any] = {"step": step, "optional": optional}
    if alphas := _alphas(model):
        own["lora_alphas"] = alphas
    text = encode_metadata({**description, **metadata}, **own)
    items = {
        item: {name: entry.stored() for name, entry in named.items()}
        for item, named in entries.items()
    }
    frozen = [name for name, entry in entries["model"].items() if isinstance(entry.owner, Frozen)]
    base = None
    if whole_bases is not None and 0 < len(frozen) < len(items["model"]):
        base = _save_base(folder, {name: items["model"].pop(name) for name in frozen}, whole_bases)
    return _start_writing(folder, items, text, base)


def _save_base(checkpoint: Path, weights: dict[str, Any], whole: set[Path]) -> Path:
    """A base is named by its content, so that weights which a callback changed get a new one."""
    sums = [(name, int(_checksum(array))) for name, array in sorted(weights.items())]
    base = checkpoint.with_name("base-" + hashlib.sha256(repr(sums).encode()).hexdigest()[:16])

    def is_missing() -> bool:
        if base.exists() and storage.damage(base, storage.ARRAYS):
            processes.warn(f"The damaged base is kept as {storage.set_aside(base)}.")
        return not base.exists()

    if base not in whole and processes.on_leader(is_missing):
        processes.together(_start_writing(base, {"model": weights}, "{}", None))
    whole.add(base)
    return base


@jax.jit
def _checksum(array: jax.Array) -> jax.Array:
    """A sum of integers, which is the same on every mesh."""
    words = array.view(f"uint{8 * min(array.dtype.itemsize, 4)}").astype(jnp.uint32)
    return jnp.sum(scramble(words ^ scramble(flat_indices(words.shape))), dtype=jnp.uint32)


def _start_writing(
    folder: Path, items: arrays.Items, metadata: str, base: Path | None
) -> Callable[[], None]:
    partial = storage.unfinished(folder).absolute()
    keys = {key for name in items.get("optimizer", ()) for key in name.split("/")}
    version = 3 if STARTS_AT_ZERO & keys else 1

    def prepare() -> None:
        if folder.exists():
            raise UserError(f"{folder} exists already. Give another step or folder.")
        with storage.writing(folder):
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)

    def finish() -> None:
        try:
            with storage.writing(folder):
                finish_writing()
                if processes.is_leader():
                    storage.commit(folder, metadata, base, version)
        except UserError:
            shutil.rmtree(partial, ignore_errors=True)  # On a full disk, the space is wanted.
            raise

    processes.on_leader(prepare)
    with storage.writing(folder):
        finish_writing = arrays.start_writing(partial, items)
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
    entries = _entries(model, optimizer)
    stored = arrays.describe(folder)
    if optimizer is not None and "optimizer" not in stored:
        raise UserError(f"{folder} was saved without an optimizer. Restore the model alone.")
    renamed = _stored_meta_names(entries["model"], metadata["optional"]["meta"])
    entries["model"] = {renamed.get(name, name): x for name, x in entries["model"].items()}
    droppable = {name for names in metadata["optional"].values() for name in names}
    # `train` gives an optimizer these remainders, so one that is newly built has no place for them.
    added = [name for name in stored.get("optimizer", ()) if name.startswith("last_state/")]
    droppable |= set(added)
    for item, named in entries.items():
        _check_fit(folder, item, named, stored[item], droppable)
    _check_alphas(folder, _alphas(model), metadata.get("lora_alphas", {}))

    targets = {
        item: {
            name: named[name].target(saved) for name, saved in stored[item].items() if name in named
        }
        for item, named in entries.items()
    }
    loaded = arrays.read(folder, targets)
    for item, node in (("model", model), ("optimizer", optimizer)):
        if node is not None:
            _fill(node, entries[item], loaded.get(item, {}))
    if optimizer is not None and not any("/nu_octaves/" in name for name in stored["optimizer"]):
        adam.migrate(optimizer)

    ours, theirs = entries["model"], stored["model"]
    restored = Restored(
        step=metadata["step"],
        created=tuple(name for name in ours if name not in theirs),
        dropped=tuple(name for name in theirs if name not in ours)
        + tuple(name for name in added if name not in entries.get("optimizer", added)),
        resized=tuple(
            name
            for name, entry in ours.items()
            if name in theirs and entry.stored_type.shape != theirs[name].shape
        ),
    )
    if restored.created or restored.dropped or restored.resized:
        processes.warn(str(restored))
    return restored


def _entries(model: nnx.Module, optimizer: nnx.Optimizer | None) -> dict[str, dict[str, Entry]]:
    nodes = {"model": model, "optimizer": optimizer}
    return {item: entries_of(node) for item, node in nodes.items() if node is not None}


def _stored_meta_names(ours: dict[str, Entry], stored: Sequence[str]) -> dict[str, str]:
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
    folder: Path, item: str, ours: dict[str, Entry], theirs: Mapping[str, Any], droppable: set[str]
) -> None:
    def describe(x: Any) -> str:
        return f"{x.dtype}{list(x.shape)}"

    missing, different = [], []
    for name, entry in ours.items():
        if name not in theirs:
            if not (
                isinstance(entry.owner, tuple(_OPTIONAL.values())) or STARTS_AT_ZERO & {*entry.keys}
            ):
                missing.append(name)
        elif not entry.fits(theirs[name]):
            there, here = describe(theirs[name]), describe(entry.stored_type)
            different.append(f"{name} is {there} there and {here} here")
    problems = {
        "Missing from the checkpoint": missing,
        f"Missing from the {item}": [n for n in theirs if n not in ours and n not in droppable],
        "Different": different,
    }
    if lines := [f"\n  {what}: {some(names, 3)}" for what, names in problems.items() if names]:
        raise UserError(
            f"{folder} does not fit this {item}.{''.join(lines)}\n"
            f"Build the {item} as it was when it was saved."
        )


def _alphas(model: nnx.Module) -> dict[str, float]:
    """Alpha scales an adapter's output but is not among its arrays, so it is stored apart."""
    return {path: adapter.alpha for path, adapter in adapters_in(model).items()}


def _check_alphas(folder: Path, ours: Mapping[str, float], theirs: Mapping[str, float]) -> None:
    for path, alpha in ours.items():
        if theirs.get(path, alpha) != alpha:
            raise UserError(
                f"{folder} does not fit this model: {path} has an alpha of {theirs[path]:g} there "
                f"and {alpha:g} here. Give add_lora alpha={theirs[path]:g}."
            )


def _fill(node: Any, entries: Mapping[str, Entry], loaded: Mapping[str, Any]) -> None:
    by_keys = {entry.keys: loaded.get(name) for name, entry in entries.items()}
    with jax.set_mesh(None):
        nnx.update(node, map_entries(lambda entry: entry.restored(by_keys[entry.keys]), node))
