"""The local copy, in the cache, of a run that lies in a bucket.

`storage.py` reads checkpoints through it, and `training/mirror.py` trains in it. A bucket cannot
rename, so there a checkpoint counts once its manifest exists, which is written last and deleted
first. The copy has the small files of every such checkpoint, but only the arrays asked for.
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
    """Given a run's file names, returns the folders with a manifest, as "checkpoints/step-N"."""
    paths = (PurePosixPath(name) for name in names)
    found = (path.parent for path in paths if path.parts[::2] == (CHECKPOINTS, MANIFEST))
    return {str(folder) for folder in found if folder.suffix != ".partial"}


class RunCopy:
    """Downloads the files of a run in a bucket into its folder in the cache, `path`.

    Hold the lock `copying` while calling the methods, since other processes may share the copy.
    """

    def __init__(self, url: str) -> None:
        self.bucket = Bucket(url)
        self.path = remote.place_of(self.bucket, "runs")
        self.copying = remote.lock_of(self.path)
        self.training = remote.lock_of(self.path, "training")
        """A run holds this lock for as long as it writes to the copy."""

    def refresh(self, names: Collection[str] = (CHECKPOINTS,)) -> None:
        """Makes these files and folders of the copy match the bucket, but downloads no arrays.

        A copy that another run is writing to is left alone, since it is ahead of the bucket.
        """
        try:
            with self.training.acquire(blocking=False):
                for name in names:
                    self._refresh(name)
        except filelock.Timeout:
            return

    def _refresh(self, under: str) -> None:
        """Deletes local files in `under` that the bucket lacks, and downloads all but arrays."""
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
        """Downloads all of one checkpoint, arrays included, if the bucket has its manifest."""
        listed = self.bucket.list(checkpoint.relative_to(self.path).as_posix())
        if whole_checkpoints(listed):
            self.bucket.download(listed, self.path)
