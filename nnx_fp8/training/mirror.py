"""Keeping a run in a bucket: it trains in a local folder, whose changes are uploaded.

The bucket is the truth. A launch first makes the folder agree with it, and so goes on from the same
checkpoint on any machine.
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

# No launch reads what an earlier one put in these, so they only go up.
_ONLY_UPLOADED = ("tensorboard", "profile", "wandb")


class Mirror:
    """`names` are the run's files and folders beside its checkpoints, in the order of upload."""

    def __init__(self, url: str, names: Collection[str]) -> None:
        self._copy, self._names = RunCopy(url), names
        self._bucket, self.path = self._copy.bucket, self._copy.path
        self._lease = Lease(buckets.Bucket(url, shared=False))  # It must beat during an upload.
        self._checkpoints: set[str] = set()  # that are whole in the bucket
        self._uploaded: dict[str, tuple[int, int]] = {}  # The size and time of each other file.
        self._failed = False
        self.mark = f".launch-{secrets.token_hex(8)}"
        """A file that shows that the local folder is the one which this launch prepared."""

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Takes the lease and brings the folder up to date. In the end, uploads the last logs."""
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
        """Uploads what is new, and only then deletes the checkpoints that were pruned."""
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
        self._push_files()  # First, so that no checkpoint is ever ahead of the log.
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
        self._check()
        for name, state in self._changed_files().items():
            # A log may grow during its upload, so it is read first.
            self._bucket.write(name, (self.path / name).read_bytes())
            self._uploaded[name] = state

    def _push_last_logs(self) -> None:
        try:
            if not self._failed:
                self._push_files()
        except UserError as error:
            warn(f"The last lines of the logs are only in {self.path}. {error}")

    def _changed_files(self) -> dict[str, tuple[int, int]]:
        tops = *self._names, *_ONLY_UPLOADED
        names = (name for top in tops for name in buckets.files_in(self.path, top))
        stats = ((name, (self.path / name).stat()) for name in names)
        states = {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats}
        return {name: state for name, state in states.items() if self._uploaded.get(name) != state}

    def _check(self) -> None:
        self._lease.check()
        if not (self.path / self.mark).exists():  # Its checkpoints would pass for pruned ones.
            raise UserError(
                f"{self.path} was emptied while the run was using it. {self._bucket.url} is "
                "unharmed, and the same command goes on from there."
            )
