"""Reads a user's dataset as global batches on the mesh, and finds its place again after a restart.

`train` wraps every dataset in `Batches`. One that cannot report its position gets a `Stream` from
`streams.py`, and `checkpoint/positions.py` turns a position into JSON.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import grain
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from nnx_fp8 import processes
from nnx_fp8.errors import UserError
from nnx_fp8.sharding import axes_for, splits
from nnx_fp8.training.checkpoint import positions
from nnx_fp8.training.streams import Stream, is_stream_state, require_batches

Dataset: TypeAlias = grain.MapDataset | grain.IterDataset | grain.DataLoader
Data: TypeAlias = Iterable[Any] | Callable[[int], Iterable[Any]]
"""An iterable of batches, or a function from the number of batches already read to the rest."""

TOO_SHORT = "Make it repeat, as `.repeat()` does in Grain, or lower `steps`."


def _batch_axes(mesh: Mesh) -> tuple[str, ...]:
    """Returns the names of the mesh axes over which a batch's rows are split."""
    return axes_for("batch", mesh.shape)


def batch_splits(mesh: Mesh | None) -> int:
    """Returns the number of parts into which the mesh splits a batch's rows."""
    return 1 if mesh is None else splits("batch", mesh)


def data_shard(mesh: Mesh | None) -> tuple[int, int]:
    """Says which rows of each global batch this process must feed to `train`.

    Processes that differ only along the `tensor` axis feed the same rows. A mesh may have its axes
    and devices in any order. Where a process's devices are not neighbours in it, the global batch
    still has each row once, though in another order.

    Args:
        mesh: The mesh that the run trains on, or `None` for a single device.

    Returns:
        `(index, count)`. Cut the batch's rows into `count` equal, consecutive parts, and feed part
            number `index`. With one process this is `(0, 1)`.

    Raises:
        UserError: If the processes would get unequal shares, or one has no device in the mesh.

    Examples:
        >>> from nnx_fp8.sharding import make_mesh
        >>> from nnx_fp8.training.batches import data_shard
        >>> index, count = data_shard(make_mesh("data=-1"))
        >>> index, count
        (0, 1)
        >>> np.split(np.zeros((32, 8)), count)[index].shape  # This process's rows of a batch.
        (32, 8)
    """
    if mesh is None:
        return 0, 1
    parts = batch_splits(mesh)
    layout: Any = NamedSharding(mesh, PartitionSpec(_batch_axes(mesh))).devices_indices_map(
        (parts,)
    )
    rows: dict[int, set[int]] = {}
    for device, (part,) in layout.items():
        rows.setdefault(device.process_index, set()).add(part.start or 0)
    shares = sorted({tuple(sorted(own)) for own in rows.values()})
    if any(len(share) * len(shares) != parts for share in shares):
        raise UserError(
            f"The mesh {dict(mesh.shape)} shares a batch unevenly among the processes. Each must "
            "have equally many devices in it, and the tensor axis must divide the devices of one "
            "process, or be a multiple of them."
        )
    if len(rows) < jax.process_count():
        raise UserError(
            f"The mesh {dict(mesh.shape)} has devices of only {len(rows)} of the "
            f"{jax.process_count()} processes. Build it from all of jax.devices()."
        )
    return shares.index(tuple(sorted(rows[jax.process_index()]))), len(shares)


def to_mesh(batch: Any, mesh: Mesh | None) -> Any:
    """Builds the global batch, sharded over the mesh, from this process's rows of it.

    Each array is split on its first axis, and scalars are replicated. Without a mesh, the batch is
    returned as it is.
    """
    if mesh is None:
        return batch

    def put(rows: Any) -> jax.Array:
        if np.ndim(rows) == 0:
            return jax.device_put(rows, NamedSharding(mesh, PartitionSpec()))
        parts = batch_splits(mesh)
        if len(rows) % parts and (size := len(rows) * data_shard(mesh)[1]) % parts:
            raise UserError(
                f"A batch of {size} cannot be split {parts} ways over the mesh "
                f"{dict(mesh.shape)}. Use a multiple of {parts}, and drop any remainder."
            )
        sharding = NamedSharding(mesh, PartitionSpec(_batch_axes(mesh)))
        return jax.make_array_from_process_local_data(sharding, np.asarray(rows))

    return jax.tree.map(put, batch)


class Batches:
    """Reads a user's dataset as global batches on the mesh, and can save and seek its position."""

    def __init__(self, dataset: Data, mesh: Mesh | None, steps: int) -> None:
        if isinstance(dataset, grain.MapDataset | list | tuple) and len(dataset) < steps:
            raise UserError(
                f"The dataset has {len(dataset)} batches, too few for {steps} steps. {TOO_SHORT}"
            )
        if isinstance(dataset, grain.MapDataset):
            # No threads: they slow down data in memory, and the device works meanwhile anyway.
            dataset = dataset.to_iter_dataset(grain.ReadOptions(0, 0))
        source: Any = dataset
        if isinstance(dataset, Iterable) or not callable(dataset):
            require_batches(dataset)
            source = iter(source)
        has_state = hasattr(source, "get_state") and hasattr(source, "set_state")
        self._iterator: Any = source if has_state else Stream(source)
        self._opened = None if source is dataset else source  # The user's own stays open.
        self._mesh = mesh

    def next(self) -> Any | None:
        """Returns the next batch, on the mesh, or None if there are no more."""
        return to_mesh(next(self._iterator, None), self._mesh)

    def position(self) -> list[Any]:
        """Returns the iterator's position as a JSON-able list. All processes must call this.

        The list has one state if all processes have the same, as with a MapDataset, and otherwise
        one for each process.
        """
        state = self._iterator.get_state()
        states = processes.gather(positions.encode(state))
        return states[:1] if all(state == states[0] for state in states) else states

    def seek(self, position: list[Any], version: int) -> None:
        """Moves the iterator to a stored `position()`, whose encoding has that `version`."""
        if len(position) not in (1, jax.process_count()):
            raise UserError(
                f"This run's dataset has a position of its own in each of {len(position)} "
                "processes. Resume it with that many."
            )
        state = position[jax.process_index() % len(position)]
        processes.together(lambda: self._set_state(state, version))

    def _set_state(self, state: Any, version: int) -> None:
        """Decodes this process's stored state and gives it to the iterator, if it is its kind."""
        if is_stream_state(state) != isinstance(self._iterator, Stream):
            kind = "a plain iterable" if is_stream_state(state) else "data that stores its position"
            raise UserError(
                f"This run has read from {kind}, and its place there means nothing to this "
                "dataset. Resume it with the kind of dataset that it had."
            )
        if version == 1:
            self._iterator.set_state(positions.decode_untagged(state, self._iterator.get_state()))
        else:
            self._iterator.set_state(positions.decode(state))

    def close(self) -> None:
        """Closes the iterator if it was opened here. One that the user passed in stays open."""
        if self._opened is not None and hasattr(self._opened, "close"):
            self._opened.close()
