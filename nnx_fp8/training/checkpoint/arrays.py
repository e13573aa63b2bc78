"""Writes and reads a checkpoint's arrays with Orbax, in a folder of any name.

`saving.py` and `restoring.py` pass it flat dicts of arrays, one for each part. It also reads frozen
weights from the base, and works around the paths that Orbax misreads.
"""

import collections
import contextlib
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp

from nnx_fp8 import processes
from nnx_fp8.errors import UserError
from nnx_fp8.training.checkpoint.storage import ARRAYS, base_of

# Arrays, or stand-ins with their shape and dtype, by item and then by name. An item is Orbax's
# folder for one part of the checkpoint.
Items = Mapping[str, Mapping[str, Any]]

_INDEX = "manifest.ocdbt"


def start_writing(checkpoint: Path, items: Items) -> Callable[[], None]:
    """Copies the arrays off their devices, and starts writing them in the background.

    Returns a function that waits for the write, and then checks that every array opens again.
    """
    shapes = _shapes(items)
    with contextlib.ExitStack() as stack, jax.set_mesh(None):
        folder = stack.enter_context(_plainly_named(checkpoint, in_all_processes=True))
        response = ocp.save_checkpointables_async(folder / ARRAYS, dict(items))
        cleanup = stack.pop_all()

    def finish() -> None:
        with cleanup:
            response.result()
        if not processes.is_leader():
            return
        with _plainly_named(checkpoint) as folder:
            if _shapes(_list(folder / ARRAYS)) != shapes:
                raise UserError(
                    f"The arrays written to {checkpoint} do not open again, so this checkpoint "
                    "was not saved. Earlier ones are intact. Use a folder on another file system."
                )

    return finish


def describe(checkpoint: Path) -> Items:
    """Returns the shape and dtype of each stored array, those of the base included."""
    with _readable(checkpoint) as path:
        items = _list(path)
    if not all(named is not None for named in items.values()):
        raise UserError(
            f"The arrays of {checkpoint} do not open. Put back a copy, or choose another step."
        )
    base = base_of(checkpoint)
    return {**items, "model": {**describe(base)["model"], **items["model"]}} if base else items


def read(checkpoint: Path, targets: Items) -> dict[str, dict[str, Any]]:
    """Reads the arrays that `targets` names, from the checkpoint or its base.

    Each comes in the form of its target: a JAX array with that sharding, or a NumPy array.
    """
    base = base_of(checkpoint)
    if base is None:
        return _read(checkpoint, targets)
    in_base, wanted = describe(base)["model"], targets.get("model", {})
    frozen = _read(base, {"model": {name: t for name, t in wanted.items() if name in in_base}})
    rest = {name: target for name, target in wanted.items() if name not in in_base}
    own = _read(checkpoint, {**targets, "model": rest})
    return own | {"model": frozen.get("model", {}) | own.get("model", {})}


class Reader:
    """Reads a checkpoint's arrays into NumPy a few at a time, so that it never holds them all."""

    _BYTES_AT_ONCE = 256 << 20

    def __init__(self, checkpoint: Path) -> None:
        self.stored = describe(checkpoint)
        self._checkpoint = checkpoint
        self._recent: collections.deque[dict[tuple[str, str], Any]] = collections.deque(maxlen=4)

    def __call__(self, item: str, name: str) -> np.ndarray:
        """Returns one array of an item, from a recently read group if one has it."""
        group = next((group for group in self._recent if (item, name) in group), None)
        if group is None:
            group = self._read_from(item, name)
            self._recent.append(group)
        return group[item, name]

    def _read_from(self, item: str, first: str) -> dict[tuple[str, str], Any]:
        """Reads the array `first`, and with it as many with similar names as fit in a group.

        Each call of Orbax is slow, and the same array of the next block is likely to be wanted.
        """
        names = sorted(self.stored[item], key=lambda name: re.sub(r"\d+", "", name))
        at, size = names.index(first), 0
        targets: dict[str, np.ndarray] = {}
        for name in names[at:] + names[:at]:
            target = np.empty(self.stored[item][name].shape, self.stored[item][name].dtype)
            size += target.nbytes
            if targets and size > self._BYTES_AT_ONCE:
                break
            targets[name] = target
        loaded = read(self._checkpoint, {item: targets})[item]
        return {(item, name): array for name, array in loaded.items()}


def _read(checkpoint: Path, targets: Items) -> dict[str, dict[str, Any]]:
    """Reads the arrays that `targets` names from this one folder, and ignores any base."""
    if not any(targets.values()):
        return {}
    context = ocp.Context()
    context.pytree.loading.partial_load = True
    with _readable(checkpoint) as path, context, jax.set_mesh(None):
        return ocp.load_checkpointables(path, {item: t for item, t in targets.items() if t})


def _list(path: Path) -> Items:
    """Lists each array's shape and dtype, without reading it. An unreadable item is None."""
    return ocp.checkpointables_metadata(path).metadata


def _shapes(items: Items) -> dict[tuple[str, str], tuple[int, ...]]:
    """Returns each array's shape by `(item, name)`, leaving out items that did not open."""
    return {
        (item, name): tuple(array.shape)
        for item, named in items.items()
        for name, array in (named or {}).items()
    }


def _is_plain(path: Path) -> bool:
    """Whether Orbax and TensorStore take every character of this path literally."""
    text = path.as_posix().removeprefix(path.drive)
    return re.fullmatch(r"[\w/. =,+@-]*", text) is not None and ".__lock" not in text


@contextlib.contextmanager
def _plainly_named(folder: Path, *, in_all_processes: bool = False) -> Iterator[Path]:
    """Yields `folder` under a name that Orbax takes literally: its own, or a temporary link's.

    Orbax uses a path as a glob pattern, where brackets match other names, and TensorStore takes
    a backslash for a slash. Neither reports it, and what they write then cannot be read.
    For a save, Orbax wants the same name in all processes, which must then all call this.
    """
    # TensorStore would drop "link/.." from a path without following the link.
    folder = folder.resolve() if ".." in folder.parts else folder.absolute()
    if _is_plain(folder):
        yield folder
        return
    name = processes.on_leader(tempfile.mkdtemp) if in_all_processes else tempfile.mkdtemp()
    scratch = Path(name)
    link = scratch / "checkpoint"
    try:
        scratch.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):  # Another process on this machine has made it.
            link.symlink_to(folder, target_is_directory=True)
        yield link
    finally:
        shutil.rmtree(scratch, ignore_errors=True)  # This does not follow the link.


@contextlib.contextmanager
def _readable(checkpoint: Path) -> Iterator[Path]:
    """Yields a path from which Orbax can read a checkpoint's arrays.

    Orbax ends a save by joining the indexes of all processes. Some checkpoints of format 1, written
    under a path with brackets, lack the joint index. If one process wrote them, its own index is
    complete, so a temporary tree of links puts that in the joint one's place.
    """
    arrays = checkpoint.resolve() / ARRAYS
    parts = list(arrays.glob("model/ocdbt.process_*"))
    if (arrays / "model" / _INDEX).exists() or len(parts) != 1:
        with _plainly_named(checkpoint) as folder:
            yield folder / ARRAYS
        return
    with tempfile.TemporaryDirectory() as scratch:
        for file in filter(Path.is_file, arrays.rglob("*")):
            names = (name for name in file.relative_to(arrays).parts if name != parts[0].name)
            link = Path(scratch, *names)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)
        yield Path(scratch)
