"""Shows the benchmark's rows as text tables, as a verdict on when FP8 pays, and as a plot.

`scripts/benchmark.py` calls these on what `suites.py` yields.
"""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nnx_fp8.diagnostics.tables import as_text
from nnx_fp8.errors import require
from nnx_fp8.scripts.benchmarking.measuring import Row

_FORMATS = {"ratio": ".2f", "spread": ".0%", "utilization": ".0%", "ms": ",.2f", "db": ".1f"}
_FORMATS |= {"gb": ",.1f", "share": ".0%", "speedup": ".2f"}

_TITLES = {
    "other_mib": "MiB outside matmuls",
    "other_kernels": "other launches",
    "temp_mib": "temporary MiB",
    "peak_mib": "peak MiB",
}


def table(rows: Sequence[Row]) -> str:
    """Formats rows as a text table. The last word of a column's key chooses its number format."""

    def cell(key: str, value: Any) -> str:
        if value is None or isinstance(value, str):
            return value or "-"
        if isinstance(value, bool):
            return "yes" if value else "no"
        return format(value, _FORMATS.get(key.split("_")[-1], ",.0f"))

    keys = [key for key in rows[0] if key != "basis"]
    body = [[cell(key, row[key]) for key in keys] for row in rows]
    return as_text([[_TITLES.get(key, key.replace("_", " ")) for key in keys], *body])


def break_even(rows: Sequence[Row]) -> list[str]:
    """Returns a sentence for each contender: from which size on it always beats the baseline.

    `rows` are those of the `linear` suite, from the smallest shape to the largest.
    """
    lines = []
    for label in list(dict.fromkeys(map(_label, rows))):
        own = [row for row in rows if _label(row) == label]
        wins = list(itertools.takewhile(lambda row: row["ratio"] < 1, reversed(own)))
        if own[0]["contender"] != rows[0]["contender"]:
            verdict = f"pays from {wins[-1]['workload']}" if wins else "pays at none of these sizes"
            lines.append(f"{label}: {verdict} ({own[0]['basis']})")
    return lines


def plot(rows: Sequence[Row], title: str, path: Path) -> None:
    """Saves a figure to `path`: each contender's time over the baseline's, for each workload."""
    names = list(dict.fromkeys(row["workload"] for row in rows))
    labels = list(dict.fromkeys(_label(row) for row in rows if row["contender"] != "baseline"))
    figure = require("matplotlib.figure", "plot").Figure(
        figsize=(9, 1.5 + 0.08 * len(names) * max(len(labels), 6)), layout="constrained"
    )
    axes = figure.subplots()
    for i, label in enumerate(labels):
        own = [row for row in rows if _label(row) == label]
        places = [
            names.index(row["workload"]) + 0.6 * ((i + 0.5) / len(labels) - 0.5) for row in own
        ]
        axes.plot([row["ratio"] for row in own], places, "osD^v"[i % 5], label=label)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="time over the baseline's (lower is faster)", title=title)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(axis="x", alpha=0.3)
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=120)


def _label(row: Row) -> str:
    """Returns a row's contender, followed by its matmul path if it has one."""
    return row["contender"] + (f" ({row['path']})" if "path" in row else "")
