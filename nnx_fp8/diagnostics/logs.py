"""Reading the JSON Lines files that a run writes, also while it is writing them."""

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
    """The lines of a run's metrics.jsonl, oldest first. A value that was not finite is NaN.

    Every line has "step". Other keys, such as "val_loss", are only in some:

        scores = {x["step"]: x["val_loss"] for x in read_metrics(run) if "val_loss" in x}

    Args:
        run: The folder that `train` wrote to, or its place in a bucket. It may be under way.
    """
    lines = read_lines(Path(run).expanduser() / METRICS)
    return [{k: math.nan if v is None else v for k, v in line.items()} for line in lines]


def series(lines: list[dict[str, Any]], metric: str) -> dict[int, float]:
    """One metric by step, from the lines in which it is a number."""
    return {x["step"]: x[metric] for x in lines if isinstance(x.get(metric), int | float)}


def metrics_in(logs: Iterable[list[dict[str, Any]]]) -> list[str]:
    """The metrics that any of these runs has logged as a number."""
    items = (item for log in logs for line in log for item in line.items())
    return sorted({name for name, value in items if isinstance(value, int | float)} - {"step"})


def require_metrics(metrics: Sequence[str], logs: Iterable[list[dict[str, Any]]]) -> None:
    known = metrics_in(logs)
    if not known:
        raise UserError("None of these runs has logged a step yet.")
    if unknown := [name for name in metrics if name not in known]:
        raise UserError(f"No run has logged {unknown[0]!r}. Choose from: {', '.join(known)}.")


def read_lines(path: Path) -> list[dict[str, Any]]:
    """A file with one object on each line, and a "step" in each object."""
    try:
        content = buckets.Bucket(path).read("") if buckets.is_url(path) else path.read_bytes()
        text = content.decode(json.detect_encoding(content))
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        raise UserError(f"Cannot read {path}: {cause}. Name a run's --out folder.") from None
    records = []
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            record = json.loads(line)
        except ValueError:
            if line.isspace() or not line.endswith("\n"):  # A run may be in mid-write.
                continue
            record = None
        step = record.get("step") if isinstance(record, dict) else None
        if not (isinstance(step, int | float) and step % 1 == 0):
            raise UserError(
                f'Line {number} of {path} is not a JSON object with a whole number as its "step". '
                "Mend that line, or delete it."
            )
        records.append(record | {"step": int(step)})
    return records
