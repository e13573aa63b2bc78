"""Reads the JSON Lines files that a run writes, also while it is writing them.

`plots.py` and the scripts read metrics through it, and `nnx_fp8.training` exports `read_metrics`.
"""

import io
import json
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from nnx_fp8 import buckets
from nnx_fp8.errors import UserError

METRICS = "metrics.jsonl"


def read_metrics(run: str | os.PathLike) -> list[dict[str, Any]]:
    """Reads the log lines of a run's `metrics.jsonl`.

    Args:
        run: The folder that `train` wrote to, or its place in a bucket. The run may be under way: a
            last line that is only half written is skipped.

    Returns:
        A dict for each line, oldest first. Every line has "step". Other keys, such as "val_loss",
        are only in some. A value that was not finite is NaN.

    Raises:
        UserError: If the file cannot be read, or a line is no JSON object with a whole "step".

    Examples:
        >>> from nnx_fp8.training import read_metrics
        >>> with open("metrics.jsonl", "w") as file:
        ...     print('{"step": 1, "loss": 4.0}', file=file)
        ...     print('{"step": 2, "loss": 3.0, "val_loss": 3.5}', file=file)
        >>> {x["step"]: x["val_loss"] for x in read_metrics(".") if "val_loss" in x}
        {2: 3.5}
    """
    lines = read_lines(Path(run).expanduser() / METRICS)
    return [{k: math.nan if v is None else v for k, v in line.items()} for line in lines]


def series(lines: list[dict[str, Any]], metric: str) -> dict[int, float]:
    """Returns one metric's values by step, from the log lines in which it is a number."""
    return {x["step"]: x[metric] for x in lines if isinstance(x.get(metric), int | float)}


def metrics_in(logs: Iterable[list[dict[str, Any]]]) -> list[str]:
    """Returns the sorted names of the metrics that any of these runs has logged as a number."""
    items = (item for log in logs for line in log for item in line.items())
    return sorted({name for name, value in items if isinstance(value, int | float)} - {"step"})


def require_metrics(metrics: Sequence[str], logs: Iterable[list[dict[str, Any]]]) -> None:
    """Raises `UserError`, with the choices, if any of `metrics` is in none of the runs' logs."""
    known = metrics_in(logs)
    if not known:
        raise UserError("None of these runs has logged a step yet.")
    if unknown := [name for name in metrics if name not in known]:
        raise UserError(f"No run has logged {unknown[0]!r}. Choose from: {', '.join(known)}.")


def read_lines(path: Path) -> list[dict[str, Any]]:
    """Reads a JSON Lines file, local or in a bucket, in which each object has a whole "step".

    Blank lines and a half-written last line are skipped. Any other bad line raises `UserError`.
    """
    try:
        content = buckets.Bucket(path).read("") if buckets.is_url(path) else path.read_bytes()
        text = content.decode(json.detect_encoding(content))
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        raise UserError(f"Cannot read {path}: {cause}. Name a run's --out folder.") from None
    logged = []
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            parsed = json.loads(line)
        except ValueError:
            if line.isspace() or not line.endswith("\n"):  # A run may be in mid-write.
                continue
            parsed = None
        step = parsed.get("step") if isinstance(parsed, dict) else None
        if not (isinstance(step, int | float) and step % 1 == 0):
            raise UserError(
                f'Line {number} of {path} is not a JSON object with a whole number as its "step". '
                "Mend that line, or delete it."
            )
        logged.append(parsed | {"step": int(step)})
    return logged
