"""The local copy of a run that lies in a bucket.

A bucket cannot rename, so there a checkpoint counts once its manifest exists, which is written last
and deleted first. The copy has the small files of every such checkpoint. It has the arrays only of
those that were asked for.
"""

from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

import filelock

from nnx_fp8 import buckets
from nnx_fp8.buckets import Bucket
from nnx_fp8.data import remote

CHECKPOINTS = "checkpoints"
MANIFEST = "manifest.json"
ARRAYS = "arrays"


def whole_checkpoints(names: Iterable[str]) -> set[str]:
    """Of the files of a run, the folders such as "checkpoints/step-00000100" with a manifest."""
    paths = (PurePosixPath(name) for name in names)
    found = (path.parent for path in paths if path.parts[::2] == (CHECKPOINTS, MANIFEST))
    return {str(folder) for folder in found if folder.suffix != ".partial"}


class RunCopy:
    """Hold `copying` while calling the methods, since other processes may share the copy."""

    def __init__(self, url: str) -> None:
        self.bucket = Bucket(url)
        self.path = remote.place_of(self.bucket, "runs")
        self.copying = remote.lock_of(self.path)
        self.training = remote.lock_of(self.path, "training")
        """A run holds this for as long as it writes to the copy."""

    def refresh(self, names: Collection[str] = (CHECKPOINTS,)) -> None:
        """Makes these files and folders as the bucket has them, except for missing arrays.

        A copy that another run is writing to is left alone, since it is ahead of the bucket.
        """
        try:
            with self.training.acquire(blocking=False):
                for name in names:
                    self._refresh(name)
        except filelock.Timeout:
            return

    def _refresh(self, under: str) -> None:
        listed = self.bucket.list(under)
        whole, kept, small = whole_checkpoints(listed), set(), {}
        for name, found in listed.items():
            parts = name.split("/")
            if under != CHECKPOINTS or len(parts) == 2 or "/".join(parts[:2]) in whole:
                kept.add(name)
                if under != CHECKPOINTS or parts[2:3] != [ARRAYS]:
                    small[name] = found
        buckets.remove_others(self.path, under, kept)
        self.bucket.download(buckets.outdated(small, self.path), self.path)

    def fetch(self, checkpoint: Path) -> None:
        """Copies all of one checkpoint, over whatever is here of it."""
        listed = self.bucket.list(checkpoint.relative_to(self.path).as_posix())
        if whole_checkpoints(listed):
            self.bucket.download(listed, self.path)
