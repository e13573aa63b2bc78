"""A run's folder: claiming it, resuming from it, and saving to it in the background."""

import concurrent.futures
import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import filelock
from flax import nnx

from nnx_fp8.errors import UserError
from nnx_fp8.training import checkpoints, metrics, processes, storage
from nnx_fp8.training.config import TrainConfig
from nnx_fp8.training.settings import check_settings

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
            # The system releases this lock when its holder dies, however it dies.
            lock = filelock.FileLock(claim.with_name(".lock"), blocking=False)
            try:
                self._cleanup.enter_context(lock)
            except filelock.Timeout:
                raise UserError(
                    f"Another run is using {self.path}. Stop it, or choose another --out."
                ) from None

    def _refuse_to_replace_files(self) -> None:
        if taken := [name for name in (metrics.FILE, *self._files) if (self.path / name).exists()]:
            raise UserError(
                f"{self.path} holds {' and '.join(taken)} but no run to resume, and a new run "
                "would write over that. Move it away, or choose another --out."
            )

    def resume(
        self, model: nnx.Module, optimizer: nnx.Optimizer, settings: Mapping[str, Any]
    ) -> dict[str, Any] | None:
        """Restores the newest whole checkpoint and returns its metadata, if there is one."""
        if (folder := processes.on_leader(lambda: self._newest_whole(settings))) is None:
            return None
        checkpoints.load(Path(folder), model, optimizer)
        return storage.read_metadata(folder)

    def _newest_whole(self, settings: Mapping[str, Any]) -> str | None:
        if not (steps := storage.saved_steps(self.path)):
            return None
        folder = storage.find(self.path, verify=storage.ARRAYS)
        metadata = storage.read_metadata(folder)
        check_settings(self.path, metadata, settings)
        for step in steps:
            if step > metadata["step"]:
                with storage.writing(self.path):
                    aside = storage.set_aside(storage.folder_of(self.path, step))
                processes.warn(f"The damaged checkpoint is kept as {aside}.")
        return str(folder)

    def begin(self, step: int) -> None:
        """Clears away what a crash left beyond `step`, and opens the log."""

        def prepare() -> None:
            with storage.writing(self.path):
                storage.remove_unfinished(self.path)
                for name, text in self._files.items():
                    storage.write_atomically(self.path / name, text)
            self._log = metrics.MetricsLog(self.path, step, self._config.tensorboard)
            self._cleanup.callback(self._log.close)

        processes.on_leader(prepare)

    def log(self, record: metrics.Record) -> None:
        if self._log is not None:
            self._log.write(record)

    def save(
        self, model: nnx.Module, optimizer: nnx.Optimizer, step: int, metadata: Mapping[str, Any]
    ) -> None:
        """Returns once the arrays are copied off their devices, and writes them meanwhile."""
        self.wait()
        folder = storage.folder_of(self.path, step)
        finish = checkpoints.start_save(folder, model, optimizer, step, metadata)

        def finish_and_prune() -> None:
            if self._log is not None:
                self._log.sync()
            finish()
            if processes.is_leader():
                with storage.writing(self.path):
                    storage.prune(self.path, self._config.keep_checkpoints)

        self._saving = self._writer.submit(finish_and_prune)

    @property
    def failed(self) -> bool:
        """Whether `wait` would raise."""
        return bool(self._saving and self._saving.done() and self._saving.exception())

    def wait(self) -> None:
        if self._saving is not None:
            processes.together(self._saving.result)
            self._saving = None
