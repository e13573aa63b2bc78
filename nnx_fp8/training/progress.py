"""Shows a run's progress on the screen: a bar on a terminal, and plain lines anywhere else.

The loop calls `Progress.show` after every step. Only the leading process prints.
"""

import contextlib
import datetime
import time

import rich.console
import rich.progress

from nnx_fp8 import processes
from nnx_fp8.training.metrics import LogLine


class Progress:
    """The progress display for the steps after `start` up to `last`, as a context manager."""

    def __init__(self, start: int, last: int, throughput: tuple[str, int] | None) -> None:
        self._last = last
        self._unit, self._units_per_step = throughput or ("steps", 1)
        self._first: tuple[int, float] | None = None
        console = rich.console.Console()
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=20),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
            refresh_per_second=2,
            transient=True,
            disable=not (console.is_interactive and processes.is_leader()) or console.is_jupyter,
        )
        self._task = self._bar.add_task("", total=last, completed=start)

    def __enter__(self) -> "Progress":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            with contextlib.suppress(OSError):  # The terminal may have hung up.
                self._bar.stop()

    def show(self, line: LogLine, *, logged: bool) -> None:
        """Updates the bar with a step, or without a bar prints a line if the step is `logged`.

        `line` is the step's log line, with at least "step", "loss" and "step_seconds".
        """
        step = line["step"]
        # The first step includes compiling, so the pace is measured from its end.
        self._first = self._first or (step, time.monotonic())
        if self._bar.disable and not logged:
            return
        status = f"step {step}/{self._last}  loss {line['loss']:.4f}"
        scores = "".join(f"  {k} {v:.4f}" for k, v in line.items() if k.startswith("val_"))
        if self._bar.disable:
            processes.say(status + scores + self._pace(line))
            return
        self._bar.update(self._task, completed=step, description=status + self._pace(line))
        if scores:
            processes.say(status + scores)

    def _pace(self, line: LogLine) -> str:
        """Returns the throughput and the time left as text, which is empty for the first step."""
        assert self._first is not None
        step, (first_step, first_time) = line["step"], self._first
        if step == first_step:
            return ""
        seconds_left = (time.monotonic() - first_time) / (step - first_step) * (self._last - step)
        rate = self._units_per_step / line["step_seconds"]
        left = datetime.timedelta(seconds=round(seconds_left))
        return f"  {rate:,.{0 if rate >= 100 else 1}f} {self._unit}/s  {left} left"
