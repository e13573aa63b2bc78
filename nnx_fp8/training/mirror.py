"""Keeps a run in a bucket: the run trains in a local folder, whose changes are uploaded.

`RunFolder` uses it when `out` is a URL. The bucket's state is the one that counts. A launch first
makes the folder agree with it, and so goes on from the same checkpoint on any machine.
"""

import contextlib
import re
import secrets
import shutil
from collections.abc import Collection, Iterator

import filelock

from nnx_fp8 import buckets
from nnx_fp8.buckets import BucketError
from nnx_fp8.errors import UserError
from nnx_fp8.processes import warn
from nnx_fp8.training.checkpoint.copies import CHECKPOINTS, MANIFEST, RunCopy, whole_checkpoints
from nnx_fp8.training.lease import Lease

# These folders are never downloaded, since no launch reads what an earlier one put in them.
_ONLY_UPLOADED = ("tensorboard", "profile", "wandb")


class Mirror:
    """Keeps a run's local folder, `path`, and its place in a bucket in step with each other.

    `names` are the run's files and folders beside its checkpoints, in the order of upload.
    """

    def __init__(self, url: str, names: Collection[str]) -> None:
        self._copy, self._names = RunCopy(url), names
        self._bucket, self.path = self._copy.bucket, self._copy.path
        # The lease has a client of its own, so that it can be renewed during an upload.
        self._lease = Lease(buckets.Bucket(url, shared=False))
        self._checkpoints: set[str] = set()  # The checkpoints that are whole in the bucket.
        self._uploaded: dict[str, tuple[int, int]] = {}  # The size and time of each other file.
        self._failed = False
        self.mark = f".launch-{secrets.token_hex(8)}"
        """The name of an empty file that marks the local folder as the one this launch prepared."""

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Takes the lease and updates the local folder. On exit, it uploads the last logs."""
        with contextlib.ExitStack() as stack:
            with self._copy.copying:
                try:
                    stack.enter_context(self._copy.training.acquire(blocking=False))
                except filelock.Timeout:
                    raise UserError(
                        f"Another run is using {self._bucket.url}. Stop it, or choose another "
                        "`out`."
                    ) from None
                stack.enter_context(self._lease)
                self._prepare()
            try:
                yield
            finally:
                self._push_last_logs()

    def _prepare(self) -> None:
        """Makes the local folder match the bucket, and deletes unfinished uploads there."""
        self._copy.refresh([CHECKPOINTS, *self._names])
        for name in _ONLY_UPLOADED:
            shutil.rmtree(self.path / name, ignore_errors=True)
        for earlier in self.path.glob(".launch-*"):
            earlier.unlink()
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / self.mark).touch()
        listed = self._bucket.list(CHECKPOINTS)
        self._checkpoints = whole_checkpoints(listed)
        ours = (re.match(rf"({CHECKPOINTS}/(step-\d{{8,}}|base-\w+))/.*", n, re.S) for n in listed)
        self._bucket.delete(x[0] for x in ours if x and x[1] not in self._checkpoints)
        self._uploaded = self._changed_files()

    def push(self) -> None:
        """Uploads what is new, and only then deletes the bucket's checkpoints that were pruned.

        A failed upload is tried again for a while, and then raises a UserError.
        """
        try:
            buckets.retried(self._push)
        except UserError as error:
            self._failed = True
            if not isinstance(error, BucketError):
                raise
            newest = max(self._checkpoints, default="").removeprefix(f"{CHECKPOINTS}/")
            kept = f"The same command goes on from {newest}, which is whole." if newest else ""
            raise UserError(f"The run stops, since its upload failed. {error} {kept}") from error

    def _push(self) -> None:
        """Makes one attempt at `push`. A manifest is uploaded last, and deleted first."""
        self._push_files()  # The logs go first, so that no checkpoint is ever ahead of them.
        here = whole_checkpoints(buckets.files_in(self.path, CHECKPOINTS))
        for folder in sorted(here - self._checkpoints):  # A base sorts before its steps.
            manifest = f"{folder}/{MANIFEST}"
            self._bucket.upload(self.path, {*buckets.files_in(self.path, folder)} - {manifest})
            self._check()
            self._bucket.upload(self.path, [manifest])
            self._checkpoints.add(folder)
        for folder in sorted(self._checkpoints - here):
            self._check()
            self._bucket.delete([f"{folder}/{MANIFEST}"])
            self._bucket.delete(self._bucket.list(folder))
            self._checkpoints.remove(folder)

    def _push_files(self) -> None:
        """Uploads the changed files that are no part of a checkpoint, such as the logs."""
        self._check()
        for name, state in self._changed_files().items():
            # A log may grow during its upload, so it is read first.
            self._bucket.write(name, (self.path / name).read_bytes())
            self._uploaded[name] = state

    def _push_last_logs(self) -> None:
        """Uploads the logs as a launch ends, unless an upload has failed. An error only warns."""
        try:
            if not self._failed:
                self._push_files()
        except UserError as error:
            warn(f"The last lines of the logs are only in {self.path}. {error}")

    def _changed_files(self) -> dict[str, tuple[int, int]]:
        """Returns the size and modification time of each file that changed since its upload."""
        tops = *self._names, *_ONLY_UPLOADED
        names = (name for top in tops for name in buckets.files_in(self.path, top))
        stats = ((name, (self.path / name).stat()) for name in names)
        states = {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats}
        return {name: state for name, state in states.items() if self._uploaded.get(name) != state}

    def _check(self) -> None:
        """Raises if the lease is lost or the local folder was emptied. Call it before a change."""
        self._lease.check()
        # An emptied folder's checkpoints would look pruned, and be deleted from the bucket too.
        if not (self.path / self.mark).exists():
            raise UserError(
                f"{self.path} was emptied while the run was using it. {self._bucket.url} is "
                "unharmed, and the same command goes on from there."
            )
