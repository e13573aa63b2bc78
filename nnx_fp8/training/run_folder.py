"""A run's folder: claiming and locking it, and writing its logs and checkpoints.

`Run` decides what to save, and `RunFolder` writes it on a background thread. For a run in a bucket
the folder is a local copy, which `mirror.py` uploads.
"""

import concurrent.futures
import contextlib
import errno
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from nnx_fp8 import buckets, processes
from nnx_fp8.errors import UserError
from nnx_fp8.training import earlier, launches, metrics, trackers
from nnx_fp8.training.checkpoint import saving, storage
from nnx_fp8.training.config import TrainConfig
from nnx_fp8.training.mirror import Mirror

# Present once a run has claimed the folder, and with it the names of the files that it writes.
_CLAIM = "checkpoints/.nnx-fp8"


class RunFolder:
    """Holds a folder for one run, as a context manager, and does all the writing to it.

    Every process calls every method. `files` are texts to write there by name, such as config.yaml.
    """

    def __init__(self, config: TrainConfig, files: Mapping[str, str]) -> None:
        assert config.out is not None
        self.path, self._mirror = Path(config.out).expanduser(), None
        """Where the run writes. For one in a bucket, that is a folder in the cache."""
        self.name = str(self.path)
        if buckets.is_url(config.out):
            names = _CLAIM, "earlier", *files, launches.FILE, trackers.WANDB_FILE, metrics.FILE
            self._mirror = Mirror(config.out, names)
            self.path, self.name = self._mirror.path, config.out
        self._config = config
        self._files = files
        self._log: metrics.MetricsLog | None = None
        self._saving: concurrent.futures.Future[None] | None = None
        self._bases: set[Path] = set()
        self._cleanup = contextlib.ExitStack()
        self._writer = concurrent.futures.ThreadPoolExecutor(1)

    def __enter__(self) -> "RunFolder":
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self._cleanup)
            if mark := processes.on_leader(self._claim):
                processes.together(lambda: self._check_shared(mark))
            on_failure.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            self._writer.shutdown()  # Even after an error, a save under way is completed.

    def _claim(self) -> str | None:
        """Marks the folder as a run's, and locks it. Runs on the leader.

        For a run in a bucket it returns the name of the mirror's mark, and otherwise None.
        """
        claim = self.path / _CLAIM
        if self._mirror:
            self._cleanup.enter_context(self._mirror.held())
        with storage.writing(self.path):
            if not claim.exists():
                if not storage.was_trained(self.path):  # A copy may lack its hidden files.
                    self._refuse_to_replace_files()
                claim.parent.mkdir(parents=True, exist_ok=True)
                claim.touch()
            self._lock(claim.with_name(".lock"))
        return self._mirror.mark if self._mirror else None

    def _check_shared(self, mark: str) -> None:
        """Raises unless this process sees the leader's `mark` file, and so shares its folder."""
        if not (self.path / mark).exists():
            raise UserError(
                f"All processes write a checkpoint to one folder, from which it is uploaded to "
                f"{self.name}. Set NNX_FP8_CACHE to the same folder on a shared file system."
            )

    def _lock(self, path: Path) -> None:
        """Locks the folder against a second run, or warns if the file system has no locks."""
        # The system releases this lock however its holder dies. A soft one would outlive a kill.
        try:
            lock = filelock.FileLock(path, blocking=False, fallback_to_soft=False)
            self._cleanup.enter_context(lock)
        except filelock.Timeout:
            raise UserError(
                f"Another run is using {self.path}. Stop it, or choose another `out`."
            ) from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            processes.warn(  # As on Lustre that is mounted without `flock`.
                f"The file system of {self.path} has no locks, so nothing will stop a second run "
                "from writing there too."
            )

    def _refuse_to_replace_files(self) -> None:
        """Raises if a folder with no run has files under the names that a run would write."""
        names = metrics.FILE, launches.FILE, *self._files
        if taken := [name for name in names if (self.path / name).exists()]:
            raise UserError(
                f"{self.name} holds {' and '.join(taken)} but no run to resume, and a new run "
                "would write over that. Move it away, or choose another `out`."
            )

    def begin(self, step: int, launch: Mapping[str, Any]) -> None:
        """Prepares the folder for a launch that starts after `step`, and opens the logs.

        It removes unfinished checkpoints and log lines beyond `step`, writes `files`, and adds
        `launch` to launches.jsonl. A file that would lose content is first copied to `earlier/`.
        """

        def prepare() -> None:
            with storage.writing(self.path):
                storage.remove_unfinished(self.path)
                earlier.keep(self.path, self._about_to_change(step))
                for name, text in self._files.items():
                    storage.write_atomically(self.path / name, text)
                launches.append(self.path, launch)
            watchers = trackers.Trackers(self.path, self.name, step, self._config, launch)
            self._cleanup.callback(watchers.close)
            self._log = metrics.MetricsLog(self.path, step, watchers.write)
            if self._mirror:
                self._mirror.push()

        processes.on_leader(prepare)

    def _about_to_change(self, step: int) -> Iterator[str]:
        """Yields the names of the files that a launch after `step` would cut or write over."""
        if metrics.goes_beyond(self.path, step):
            yield metrics.FILE
        for name, text in self._files.items():
            path = self.path / name
            if path.is_file() and path.read_text("utf-8", errors="replace") != text:
                yield name

    def log(self, line: metrics.LogLine) -> None:
        """Writes a log line to metrics.jsonl and the trackers. Only the leader has them open."""
        if self._log is not None:
            self._log.write(line)

    def save(
        self,
        nodes: Mapping[str, Any],
        step: int,
        metadata: Mapping[str, Any],
        *,
        best: int | None,
    ) -> None:
        """Copies the arrays off their devices, and writes the checkpoint in the background.

        It first waits for the save before. After the write, old checkpoints are deleted, except
        that of the step `best`, and a run in a bucket is uploaded.
        """
        self.wait()
        folder = storage.folder_of(self.path, step)
        finish = saving.start_save(folder, nodes, step, metadata, self._bases)

        def finish_and_prune() -> None:
            if self._log is not None:
                self._log.sync()
            finish()
            if processes.is_leader():
                with storage.writing(self.path):
                    storage.prune(self.path, self._config.keep_checkpoints, best)
                if self._mirror:
                    self._mirror.push()

        self._saving = self._writer.submit(finish_and_prune)

    @property
    def failed(self) -> bool:
        """Whether the background save has ended in an error, which `wait` would raise."""
        return bool(self._saving and self._saving.done() and self._saving.exception())

    def wait(self) -> None:
        """Blocks until the background save is done, and raises its error if it had one."""
        if self._saving is not None:
            processes.together(self._saving.result)
            self._saving = None
