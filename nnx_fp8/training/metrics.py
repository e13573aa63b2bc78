"""Writes `metrics.jsonl`, the log of a run, with one JSON object for each logged step.

`RunFolder` opens it for each launch. The reader, `read_metrics`, is in `diagnostics/logs.py`.
"""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nnx_fp8.diagnostics.logs import METRICS as FILE
from nnx_fp8.diagnostics.logs import read_metrics as read_metrics
from nnx_fp8.training.checkpoint import storage

LogLine = dict[str, Any]
"""One log line: "step", and that step's metrics by name."""


class MetricsLog:
    """Appends log lines to a run's metrics.jsonl, and passes each on to `forward`.

    Opening it removes any lines beyond step `start`, so that a resumed run logs no step twice.
    """

    def __init__(self, run: Path, start: int, forward: Callable[[LogLine], None]) -> None:
        self._path, self._forward = run / FILE, forward
        with storage.writing(self._path):
            self._path.touch()
            os.truncate(self._path, _bytes_through(self._path, start))

    def write(self, line: LogLine) -> None:
        """Appends one line. A value that is not finite is written as null."""
        # JSON has no NaN or infinity, so the round trip turns them into None.
        finite = json.loads(json.dumps(line), parse_constant=lambda _: None)
        with storage.writing(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite) + "\n")
        self._forward(finite)

    def sync(self) -> None:
        """Forces the lines onto the disk, so that no checkpoint is ever ahead of the log."""
        with storage.writing(self._path), self._path.open("ab") as file:
            os.fsync(file.fileno())


def goes_beyond(run: Path, step: int) -> bool:
    """Whether the run's log has anything after `step`, which a resume from there would remove."""
    path = run / FILE
    return path.is_file() and _bytes_through(path, step) < path.stat().st_size


def _bytes_through(path: Path, step: int) -> int:
    """Returns the file's length in bytes up to the last whole line at or before `step`."""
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
