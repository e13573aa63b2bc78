"""`nnx-fp8 compare`: sets runs side by side, with their metrics and the settings that differ.

It reads each run's metrics.jsonl, launches.jsonl and config.yaml, and no checkpoint.
"""

import contextlib
import datetime
from collections.abc import Mapping
from typing import Annotated, Any

import tyro

from nnx_fp8.diagnostics.logs import metrics_in, read_metrics, require_metrics, series
from nnx_fp8.diagnostics.tables import as_text
from nnx_fp8.errors import UserError, one_line, show
from nnx_fp8.scripts.common import arguments, config_file
from nnx_fp8.scripts.common.flags import recipe_defaults
from nnx_fp8.scripts.common.help_pages import Help

Logs = Mapping[str, list[dict[str, Any]]]

_ABSENT = "-"


def compare(
    runs: Annotated[tyro.conf.Positional[tuple[str, ...]], tyro.conf.arg(metavar="RUN [RUN ...]")],
    metrics: Annotated[tuple[str, ...], tyro.conf.arg(aliases=["--metric"])] = (),
    plot: str | None = None,
) -> None:
    """Prints the runs' metrics, each one's gap to the first, and the settings that differ.

    Args:
        runs: The folders that training wrote to. The runs may still be under way.
        metrics: The keys of metrics.jsonl to compare, at the last step that all runs logged. By
            default, loss and every key that begins with val_.
        plot: Also draw the metrics and the gaps to this file, such as runs.png or runs.svg. Needs
            the `plot` extra.
    """
    if not runs:
        raise UserError("Name the runs to compare: nnx-fp8 compare RUN RUN...")
    logs = {run: read_metrics(run) for run in runs}
    evaluated = [name for name in metrics_in(logs.values()) if name.startswith("val_")]
    metrics = metrics or ("loss", *evaluated)
    require_metrics(metrics, logs.values())
    tables = [*(_metric_rows(logs, name) for name in metrics), _setting_rows(logs)]
    show("\n\n".join(map(as_text, tables)))
    if plot is not None:
        from nnx_fp8.diagnostics import plots

        plots.save(plots.compare(*runs, metrics=metrics), plot)
        show(f"\nWrote {one_line(plot)}.")


def _metric_rows(logs: Logs, metric: str) -> list[list[str]]:
    """Returns the table of one metric: each run's value, and its gap to the first run's.

    The values are of the last step that all runs logged. Without such a step, each is of its run's
    last.
    """
    curves = {run: series(log, metric) for run, log in logs.items()}
    shared = set.intersection(*(set(curve) for curve in curves.values() if curve))
    first = next(iter(curves.values()))
    rows = [["Run", "Step", metric, "Gap", "Relative"]]
    for run, curve in curves.items():
        if not curve:
            rows.append([run, _ABSENT, _ABSENT, "", ""])
            continue
        step, gap, relative = max(shared or curve), "", ""
        if curve is not first and step in first:
            change = curve[step] - first[step]
            gap = f"{change:+.4g}"
            relative = f"{change / abs(first[step]):+.2%}" if first[step] else ""
        rows.append([run, str(step), f"{curve[step]:.6g}", gap, relative])
    return rows


def _setting_rows(logs: Logs) -> list[list[str]]:
    """Returns the table of each run's last step and time, and of the settings that differ."""
    elapsed = (series(log, "elapsed_seconds").values() for log in logs.values())
    rows = [
        ["", *logs],
        ["last step", *(str(log[-1]["step"]) if log else _ABSENT for log in logs.values())],
        ["elapsed", *(_duration(max(seconds)) if seconds else _ABSENT for seconds in elapsed)],
    ]
    settings = [_settings(run) for run in logs]
    for name in dict.fromkeys(name for own in settings for name in own):
        cells = [own.get(name, _ABSENT) for own in settings]
        if len(set(cells)) > 1 and not all(_follows_from_recipe(name, own) for own in settings):
            rows.append([name, *cells])
    return rows


def _duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


def _follows_from_recipe(name: str, settings: Mapping[str, str]) -> bool:
    """Returns whether a run lacks a setting, or has just the default of its recipe for it."""
    defaults = recipe_defaults(settings.get("recipe", "none"))
    return name not in settings or (name in defaults and settings[name] == str(defaults[name]))


def _settings(name: str) -> dict[str, str]:
    """Returns the settings, devices and versions of the run in the folder `name`, as text.

    A setting that a resume changed has all its values, as in "100, then 200".
    """
    from nnx_fp8.training import launches  # This imports JAX.
    from nnx_fp8.training.checkpoint import storage

    run = storage.local_run(name, launches.FILE, "config.yaml")
    values: dict[str, list[str]] = {}
    for launch in launches.read(run):
        machine = {key: launch[key] for key in ("devices", "processes", "mesh") if key in launch}
        recorded = launch.get("settings", {}) | machine | launch.get("versions", {})
        for name, value in recorded.items():
            if values.setdefault(name, [])[-1:] != [str(value)]:
                values[name].append(str(value))
    # A script's flags add what a resume does not check, such as --attention.
    with contextlib.suppress(UserError):  # A run from Python has no such file, or one of its own.
        for name, value in config_file.read(run / "config.yaml").items():
            values.setdefault("data path" if name == "data" else name, [str(value)])
    return {name: ", then ".join(own) for name, own in values.items() if name != "out"}


HELP = Help(
    examples="""
    # Print a run's latest losses, and draw their curves
    nnx-fp8 compare runs/gpt --plot runs.png
    # Set two runs side by side
    nnx-fp8 compare runs/gpt runs/vit --metrics loss grad_norm
    """,
)
main = arguments.command(compare, HELP)

if __name__ == "__main__":
    main()
