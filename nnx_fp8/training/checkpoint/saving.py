"""Saves a model, its optimizer and any further state as a checkpoint.

Users call `save`, which waits for the write. `train` calls `start_save`, and finishes the write on
a background thread. `arrays.py` writes the arrays, and `storage.py` commits the folder.
"""

import hashlib
import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from nnx_fp8 import buckets, processes
from nnx_fp8.errors import UserError
from nnx_fp8.layers.weights import Frozen
from nnx_fp8.numerics.hashing import flat_indices, scramble
from nnx_fp8.optim.arrays import STARTS_AT_ZERO
from nnx_fp8.training.checkpoint import arrays, parts, storage
from nnx_fp8.training.checkpoint.entries import entries_of
from nnx_fp8.training.checkpoint.storage import PathLike


def save(
    path: PathLike,
    model: nnx.Module,
    optimizer: nnx.Optimizer | None = None,
    *,
    step: int | None = None,
    metadata: Mapping[str, Any] | None = None,
    state: parts.State | None = None,
) -> Path:
    """Writes a checkpoint of any NNX model into a run's folder, and returns once it is whole.

    The format is the one that `train` writes, and `restore` reads it. A checkpoint gets its final
    name only after all its files are on disk, so a crash leaves no half-written one. Nothing is
    ever replaced or deleted. With several processes, all must call this.

    For a `GPT` or a `ViT` the config is stored too, so that `load_run` and the commands can build
    the model again. That is not done for a subclass of either.

    Args:
        path: The run's folder, which is made if need be. It cannot be in a bucket.
        model: Any NNX model. All its state is saved: parameters, amax histories, batch statistics
            and random streams. So is the recipe of each layer.
        optimizer: The model's optimizer, to save its state too.
        step: The checkpoint's number. By default the optimizer's count of updates, or else 0.
        metadata: JSON-able values, which `read_metadata` gives back. Give a `GPT` its tokenizer
            with `{"tokenizer": tokenizer.to_dict()}`, and a `ViT` its classes and normalization
            with `{"images": {"class_names": ..., "mean": ..., "std": ...}}`.
        state: Further NNX objects by name, such as `{"average": copy}`. Each becomes a part of the
            checkpoint, which `restore` can read alone.

    Returns:
        The checkpoint's own folder, such as `path/checkpoints/step-00000100`.

    Raises:
        UserError: If that step exists already, the folder cannot be written, or `metadata` is not
            JSON-able or has a key that checkpoints use themselves, such as `"step"`.

    Examples:
        >>> import optax
        >>> from nnx_fp8.training import save
        >>> model = fp8.Fp8Linear(8, 8, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)
        >>> save("run", model, optimizer, step=100).as_posix()
        'run/checkpoints/step-00000100'
    """
    buckets.refuse_url(path, "A checkpoint from `save`")
    if step is None:
        step = 0 if optimizer is None else int(optimizer.step[...])
    if step < 0:
        raise UserError(f"A checkpoint's step cannot be negative, as {step} is.")
    folder = storage.folder_of(Path(path).expanduser(), int(step))
    nodes = parts.by_name(model, optimizer, state)
    processes.together(start_save(folder, nodes, int(step), metadata or {}))
    return folder


def start_save(
    folder: Path,
    nodes: Mapping[str, Any],
    step: int,
    metadata: Mapping[str, Any],
    whole_bases: set[Path] | None = None,
) -> Callable[[], None]:
    """Starts a save by copying the arrays off their devices, and returns the function that ends it.

    That function may be called in any thread. `nodes` maps each part's name to its object. With
    `whole_bases`, the model's frozen weights go to a base folder that checkpoints share, and the
    set remembers the bases that have been written or checked.
    """
    entries = {part: entries_of(node) for part, node in nodes.items()}
    own = {"step": step, **parts.describe(nodes["model"], entries["model"])}
    if further := [part for part in nodes if part not in parts.MAIN]:
        own[parts.FURTHER] = {part: parts.describe(nodes[part], entries[part]) for part in further}
    # This is how the zoo's models describe themselves, since the library does not import them.
    description: dict[str, Any] = getattr(nodes["model"], "checkpoint_metadata", dict)()
    text = encode_metadata({**description, **metadata}, **own)
    items = {
        parts.item_of(part): {name: entry.stored() for name, entry in named.items()}
        for part, named in entries.items()
        if named or part in parts.MAIN
    }
    frozen = [name for name, entry in entries["model"].items() if isinstance(entry.owner, Frozen)]
    base = None
    if whole_bases is not None and 0 < len(frozen) < len(items["model"]):
        base = _save_base(folder, {name: items["model"].pop(name) for name in frozen}, whole_bases)
    return _start_writing(folder, items, text, base)


def _save_base(checkpoint: Path, weights: dict[str, Any], whole: set[Path]) -> Path:
    """Writes the frozen weights beside `checkpoint`, unless they are there, and returns the base.

    A base is named by its content, so that weights which a callback changed get a new one.
    """
    sums = [(name, int(_checksum(array))) for name, array in sorted(weights.items())]
    base = checkpoint.with_name("base-" + hashlib.sha256(repr(sums).encode()).hexdigest()[:16])

    def is_missing() -> bool:
        # Reading a whole base takes long, so later saves check only that its files are still there.
        verify = storage.METADATA if base in whole else storage.ARRAYS
        if base in whole and not base.exists():
            processes.warn(f"{base} held the frozen weights, and is gone. It is written again.")
        elif base.exists() and storage.base_damage(base, verify):
            processes.warn(f"The damaged base is kept as {storage.set_aside(base)}.")
        return not base.exists()

    if processes.on_leader(is_missing):
        metadata = json.dumps({"name": base.name})
        processes.together(_start_writing(base, {"model": weights}, metadata, None))
    whole.add(base)
    return base


@jax.jit
def _checksum(array: jax.Array) -> jax.Array:
    """Hashes an array's bits to a uint32. It is a sum of integers, so every mesh gives the same."""
    words = array.view(f"uint{8 * min(array.dtype.itemsize, 4)}").astype(jnp.uint32)
    return jnp.sum(scramble(words ^ scramble(flat_indices(words.shape))), dtype=jnp.uint32)


def _start_writing(
    folder: Path, items: arrays.Items, metadata: str, base: Path | None
) -> Callable[[], None]:
    """Starts writing a checkpoint under its temporary name. Returns a function that commits it."""
    partial = storage.unfinished(folder).absolute()
    keys = {key for name in items.get("optimizer", ()) for key in name.split("/")}
    # The lowest format version that holds these items. `storage.commit` raises it for a base.
    version = 4 if items.keys() - parts.MAIN else 3 if STARTS_AT_ZERO & keys else 1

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
            shutil.rmtree(partial, ignore_errors=True)  # The disk may be full, so free the space.
            raise

    processes.on_leader(prepare)
    with storage.writing(folder):
        finish_writing = arrays.start_writing(partial, items)
    return finish


def encode_metadata(metadata: Mapping[str, Any], **own: Any) -> str:
    """Returns the text of `metadata.json`: the user's `metadata`, beside our `own` keys."""
    if taken := sorted({*own, "layer_recipes", parts.FURTHER} & metadata.keys()):
        raise UserError(f"Checkpoints use the metadata keys {taken} themselves. Rename yours.")
    try:
        return json.dumps({**own, **metadata}, indent=1)
    except TypeError as error:
        raise UserError(f"A checkpoint's metadata must be JSON-able: {error}.") from error
