"""A run's folder: claiming it, and writing to it in the background."""

import concurrent.futures
import contextlib
import errno
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from nnx_fp8 import processes
from nnx_fp8.errors import UserError
from nnx_fp8.training import earlier, launches, metrics
from nnx_fp8.training.checkpoint import saving, storage
from nnx_fp8.training.config import TrainConfig

# Present once a run has claimed the folder, and with it the names of the files that it writes.
_CLAIM = "checkpoints/.nnx-fp8"


class RunFolder:
    """Holds a folder for one run, as a context manager. Every process calls every method."""

    def __init__(self, config: TrainConfig, files: Mapping[str, str]) -> None:
        assert config.out is not None
        self.path = Path(config.out).expanduser()
        self._config = config
        self._files = files
        self._log: metrics.MetricsLog | None = None
        self._saving: concurrent.futures.Future[None] | None = None
        self._bases: set[Path] = set()
        self._cleanup = contextlib.ExitStack()
        self._writer = concurrent.futures.ThreadPoolExecutor(1)

    def __enter__(self) -> "RunFolder":
        processes.on_leader(self._claim)
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            self._writer.shutdown()  # Even after an error, a save under way is completed.

    def _claim(self) -> None:
        claim = self.path / _CLAIM
        with storage.writing(self.path):
            if not claim.exists():
                self._refuse_to_replace_files()
                claim.parent.mkdir(parents=True, exist_ok=True)
                claim.touch()
            self._lock(claim.with_name(".lock"))

    def _lock(self, path: Path) -> None:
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
        names = metrics.FILE, launches.FILE, *self._files
        if taken := [name for name in names if (self.path / name).exists()]:
            raise UserError(
                f"{self.path} holds {' and '.join(taken)} but no run to resume, and a new run "
                "would write over that. Move it away, or choose another `out`."
            )

    def begin(self, step: int, launch: Mapping[str, Any]) -> None:
        """Clears away what lies beyond `step`, and opens the log. Files that change are kept."""

        def prepare() -> None:
            with storage.writing(self.path):
                storage.remove_unfinished(self.path)
                earlier.keep(self.path, self._about_to_change(step))
                for name, text in self._files.items():
                    storage.write_atomically(self.path / name, text)
                launches.append(self.path, launch)
            self._log = metrics.MetricsLog(self.path, step, self._config.tensorboard)
            self._cleanup.callback(self._log.close)

        processes.on_leader(prepare)

    def _about_to_change(self, step: int) -> Iterator[str]:
        if metrics.goes_beyond(self.path, step):
            yield metrics.FILE
        for name, text in self._files.items():
            path = self.path / name
            if path.is_file() and path.read_text("utf-8", errors="replace") != text:
                yield name

    def log(self, record: metrics.Record) -> None:
        if self._log is not None:
            self._log.write(record)

    def save(
        self,
        nodes: Mapping[str, Any],
        step: int,
        metadata: Mapping[str, Any],
        *,
        best: int | None,
    ) -> None:
        """Returns once the arrays are copied off their devices, and writes them meanwhile.

        Old checkpoints are then deleted, except that of the step `best`.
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

        self._saving = self._writer.submit(finish_and_prune)

    @property
    def failed(self) -> bool:
        """Whether `wait` would raise."""
        return bool(self._saving and self._saving.done() and self._saving.exception())

    def wait(self) -> None:
        if self._saving is not None:
            processes.together(self._saving.result)
            self._saving = None
