"""`metrics.jsonl`, and its copy for TensorBoard."""

import json
import os
from pathlib import Path
from typing import Any

from nnx_fp8.diagnostics.logs import METRICS as FILE
from nnx_fp8.diagnostics.logs import read_metrics as read_metrics
from nnx_fp8.errors import require
from nnx_fp8.training.checkpoint import storage

Record = dict[str, Any]


class MetricsLog:
    """Appends records after step `start`. Any that the file has beyond it are removed first."""

    def __init__(self, run: Path, start: int, tensorboard: bool) -> None:
        self._path = run / FILE
        self._board = None
        with storage.writing(self._path):
            if tensorboard:
                writer = require("tensorboardX", "tensorboard").SummaryWriter
                # Absolute, since tensorboardX takes a name that starts with "s3:" for a bucket.
                folder = str(run.absolute() / "tensorboard")
                self._board = writer(folder, purge_step=start + 1, flush_secs=10)
            self._path.touch()
            os.truncate(self._path, _bytes_through(self._path, start))

    def write(self, record: Record) -> None:
        # JSON has no NaN.
        finite = json.loads(json.dumps(record), parse_constant=lambda _: None)
        with storage.writing(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite) + "\n")
        if self._board is not None:
            for name, value in finite.items():
                if name != "step" and isinstance(value, int | float):
                    self._board.add_scalar(name, value, record["step"])

    def sync(self) -> None:
        """Puts the lines on disk, so that no checkpoint is ever ahead of them."""
        with storage.writing(self._path), self._path.open("ab") as file:
            os.fsync(file.fileno())

    def close(self) -> None:
        if self._board is not None:
            self._board.close()


def goes_beyond(run: Path, step: int) -> bool:
    """Whether a log that starts after `step` would remove anything from the run's file."""
    path = run / FILE
    return path.is_file() and _bytes_through(path, step) < path.stat().st_size


def _bytes_through(path: Path, step: int) -> int:
    """The length of the file up to the last whole record at or before `step`."""
    position = end = 0
    with path.open("rb") as file:
        for line in file:
            position += len(line)
            try:
                if line.endswith(b"\n") and json.loads(line)["step"] <= step:
                    end = position
            except (ValueError, KeyError, TypeError):
                continue
    return end
