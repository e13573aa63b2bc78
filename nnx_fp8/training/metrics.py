"""`metrics.jsonl`, the log of a run."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nnx_fp8.diagnostics.logs import METRICS as FILE
from nnx_fp8.diagnostics.logs import read_metrics as read_metrics
from nnx_fp8.training.checkpoint import storage

Record = dict[str, Any]


class MetricsLog:
    """Appends records after step `start`. Any that the file has beyond it are removed first.

    Each record is then given to `forward`.
    """

    def __init__(self, run: Path, start: int, forward: Callable[[Record], None]) -> None:
        self._path, self._forward = run / FILE, forward
        with storage.writing(self._path):
            self._path.touch()
            os.truncate(self._path, _bytes_through(self._path, start))

    def write(self, record: Record) -> None:
        # JSON has no NaN.
        finite = json.loads(json.dumps(record), parse_constant=lambda _: None)
        with storage.writing(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite) + "\n")
        self._forward(finite)

    def sync(self) -> None:
        """Puts the lines on disk, so that no checkpoint is ever ahead of them."""
        with storage.writing(self._path), self._path.open("ab") as file:
            os.fsync(file.fileno())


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
