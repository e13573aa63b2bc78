"""Sends a run's log lines to TensorBoard and to Weights & Biases.

`RunFolder` passes on each line that it has written to metrics.jsonl. That file is the log that
counts, so a tracker that fails is reported once, and training goes on.
"""

import contextlib
import json
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from nnx_fp8.processes import warn
from nnx_fp8.training.checkpoint import storage
from nnx_fp8.training.config import TrainConfig
from nnx_fp8.training.metrics import LogLine

WANDB_FILE = "wandb.json"
_WANDB_SECONDS = 60  # The longest that W&B's start, or its end, may hold up the run.


class _Tracker(Protocol):
    def write(self, line: LogLine) -> None: ...
    def close(self) -> None: ...


class Trackers:
    """Writes to the trackers that `config` asks for, in a launch that begins after step `start`."""

    def __init__(
        self, folder: Path, name: str, start: int, config: TrainConfig, launch: Mapping[str, Any]
    ) -> None:
        self._open: dict[str, _Tracker] = {}
        self._reported: set[str] = set()
        if config.tensorboard:
            with self._surviving("TensorBoard"):
                self._open["TensorBoard"] = _TensorBoard(folder, start)
        if config.wandb:
            with self._surviving("Weights & Biases"):
                self._open["Weights & Biases"] = _Wandb(folder, name, config.wandb, launch)

    def write(self, line: LogLine) -> None:
        for title, tracker in self._open.items():
            with self._surviving(title):
                tracker.write(line)

    def close(self) -> None:
        for title, tracker in self._open.items():
            with self._surviving(title):
                tracker.close()

    @contextlib.contextmanager
    def _surviving(self, title: str) -> Iterator[None]:
        """Swallows any exception of the tracker `title`, and warns about its first."""
        try:
            yield
        except Exception as error:
            if title not in self._reported:
                self._reported.add(title)
                warn(
                    f"Logging to {title} failed: {str(error).rstrip('.')} ({type(error).__name__})."
                    " Training goes on, and metrics.jsonl has every line."
                )


class _TensorBoard:
    """Writes each line's numbers to `tensorboard/`, and purges old events beyond step `start`."""

    def __init__(self, folder: Path, start: int) -> None:
        import tensorboardX

        # The path is absolute, since tensorboardX takes one that starts with "s3:" for a bucket.
        logs = str(folder.absolute() / "tensorboard")
        self._writer = tensorboardX.SummaryWriter(logs, purge_step=start + 1, flush_secs=10)

    def write(self, line: LogLine) -> None:
        for name, value in line.items():
            if name != "step" and isinstance(value, int | float):
                self._writer.add_scalar(name, value, line["step"])

    def close(self) -> None:
        self._writer.close()


class _Wandb:
    """Sends each line to one Weights & Biases run, whose id is kept in the folder for a resume."""

    def __init__(self, folder: Path, name: str, project: str, launch: Mapping[str, Any]) -> None:
        import wandb

        if not (path := folder / WANDB_FILE).exists():  # The id is what makes a resume one run.
            storage.write_atomically(path, json.dumps({"version": 1, "id": secrets.token_hex(8)}))
        entity, _, project = project.rpartition("/")
        machine = {key: launch[key] for key in ("devices", "processes", "mesh", "versions")}
        self._run = wandb.init(
            entity=entity or None,
            project=project,
            id=json.loads(path.read_bytes())["id"],
            name=Path(name).absolute().name,
            dir=folder.absolute(),
            resume="allow",
            reinit="create_new",  # A run of the user's own is left alone.
            config={**launch["settings"], **machine},
            allow_val_change=True,
            settings=wandb.Settings(
                console="off",
                login_timeout=_WANDB_SECONDS,
                init_timeout=_WANDB_SECONDS,
                finish_timeout=_WANDB_SECONDS,
            ),
        )
        # Plot against our step. W&B's own only rises, and would drop steps that a resume repeats.
        self._run.define_metric("*", step_metric="step")

    def write(self, line: LogLine) -> None:
        self._run.log(line)

    def close(self) -> None:
        self._run.finish()
