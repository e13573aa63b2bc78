"""Plots of amax histories, scaled values, runs' metrics and a classifier's results.

This module is `fp8.plots`, and the scripts draw with it too. It needs the `plot` extra. Each plot
is returned as a Matplotlib figure, which a notebook shows and `save` writes to a file.
"""

import dataclasses
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from nnx_fp8 import buckets
from nnx_fp8.diagnostics.logs import metrics_in, read_metrics, require_metrics, series
from nnx_fp8.errors import UserError, one_line, require
from nnx_fp8.layers.site import sites_in
from nnx_fp8.numerics import hardware
from nnx_fp8.numerics.quantization import quantize
from nnx_fp8.recipes import ROLES, RecipeLike, Role, resolve

__all__ = ["amax_history", "compare", "confusion", "histogram", "images", "losses", "save"]

Runs = str | os.PathLike | Mapping[str, str | os.PathLike]

MOST_CLASSES = 100
_LONGEST_NAME = 24
_MAX_LABELS, _MAX_MARKERS = 10, 30
# Options that draw text as it is. Matplotlib would take what lies between dollar signs for math.
_LITERAL = {"parse_math": False, "usetex": False}


def amax_history(model: Any) -> Any:
    """Plots each delayed layer's recorded amaxes over recent steps, and the scales that they gave.

    It reaches back the recipe's `history_len` steps, so raise that to see more. The last scale is
    exact. Earlier ones are lower bounds, since the older amaxes that they also covered are gone.

    Args:
        model: An NNX model with delayed layers, after some steps of `fp8.grad`.

    Returns:
        A Matplotlib figure. It has a column each for the input, the kernel and the output's
        gradient, with the amaxes above and the scales below.

    Raises:
        UserError: If no amax is recorded yet.

    Examples:
        >>> layer = fp8.Fp8Linear(8, 8, rngs=nnx.Rngs(0))
        >>> grads = nnx.jit(fp8.grad(lambda layer: layer(jnp.ones((2, 8))).sum()))(layer)
        >>> figure = fp8.plots.amax_history(layer)
        >>> [plot.get_title() for plot in figure.axes[:3]]
        ['input', 'kernel', 'grad']
    """
    layers = {path or "layer": x.metas() for path, x in sites_in(model) if x.metas()}
    if not any(meta.amax_history.any() for metas in layers.values() for meta in metas.values()):
        raise UserError("No amax is recorded yet. Train with recipe='delayed' and fp8.grad first.")
    figure = _figure(11, 5)
    axes, lines = figure.subplots(2, 3, sharex=True), {}
    for (top, bottom), operand in zip(axes.T, ROLES, strict=True):
        for i, (path, metas) in enumerate(layers.items()):
            if operand not in metas:
                continue
            meta = metas[operand]
            rows = np.asarray(meta.amax_history).reshape(-1, meta.shape[-1])[:, ::-1]
            rows = np.where(rows > 0, rows, np.nan)
            steps = np.arange(1 - rows.shape[1], 1)
            margin = meta.recipe.cast(operand).margin
            limit = hardware.current().format(meta.recipe, operand).max / 2**margin
            lines[path] = top.semilogy(steps, rows.T, color=f"C{i}")[0]
            scales = np.fmax.accumulate(rows, axis=1) / limit
            bottom.semilogy(steps, scales.T, color=f"C{i}", drawstyle="steps-post")
        top.set_title(operand)
        bottom.set_xlabel("steps before now")
    axes[0, 0].set_ylabel("amax")
    axes[1, 0].set_ylabel("scale, from the amaxes above")
    if len(layers) <= _MAX_LABELS:
        legend = figure.legend([*lines.values()], [""] * len(lines), loc="outside right upper")
        _as_text(legend, lines)
    return figure


def histogram(
    x: ArrayLike, recipe: RecipeLike = "current", axis: int = -1, operand: Role = "input"
) -> Any:
    """Plots a histogram of a tensor's magnitudes after scaling, against the range of the format.

    Shaded bands show which values are flushed to zero, are subnormal, or are clipped.

    Args:
        x: The tensor, in real values.
        recipe: The recipe to scale it by, or that recipe's name.
        axis: The axis that a product would sum over, as for `fp8.quantize`.
        operand: "input", "kernel" or "grad": which of the recipe's casts to use.

    Returns:
        A Matplotlib figure, whose title gives the share of the values that are flushed to zero.

    Raises:
        UserError: If `x` has no finite value other than zero.

    Examples:
        >>> x = np.float32([[1e6, 1e3, 1e3, 1e-3]])
        >>> fp8.plots.histogram(x, "current").axes[0].get_title()
        'current scaling, E4M3: 25.0% flushed to zero'
    """
    q, resolved = quantize(x, recipe, axis, operand), resolve(recipe)
    assert resolved is not None
    scales = np.asarray(
        dataclasses.replace(q, data=jnp.ones(q.data.shape)).dequantize(), np.float64
    )
    values = np.abs(np.asarray(x).astype(np.float64))
    shown = (values > 0) & np.isfinite(values) & (scales > 0)
    if not shown.any():
        raise UserError("The tensor has no finite value other than zero to plot.")
    scaled = (values[shown] / scales[shown]).ravel()
    fmt = hardware.current().format(resolved, operand)
    info = jnp.finfo(fmt.dtype)
    flushed_below, normal_from = float(info.smallest_subnormal) / 2, float(info.smallest_normal)
    low, high = min(scaled.min(), flushed_below) / 4, 4 * max(scaled.max(), fmt.max)

    figure = _figure(8, 4)
    plot = figure.subplots()
    plot.axvspan(low, flushed_below, color="C3", alpha=0.15, label="flushed to zero")
    plot.axvspan(flushed_below, normal_from, color="C1", alpha=0.15, label="subnormal: fewer bits")
    plot.axvspan(fmt.max, high, color="C7", alpha=0.25, label="clipped")
    # An edge just above the maximum keeps the amax itself out of the clipped range.
    thirds = np.arange(*np.floor(3 * np.log2(np.array([low, high]) / fmt.max)))
    plot.hist(scaled, 1.0001 * fmt.max * 2 ** (thirds / 3), log=True)
    plot.set(xscale="log", xlim=(low, high), xlabel="|value| / scale", ylabel="values")
    flushed = np.sum(scaled <= flushed_below) / values.size
    plot.set_title(f"{resolved.name} scaling, {fmt.name.upper()}: {flushed:.1%} flushed to zero")
    figure.legend(loc="outside lower center", ncols=3)
    return figure


def losses(*runs: Runs) -> Any:
    """Plots the training and validation losses of one or more runs, overlaid.

    If a run had `shadow_every`, a third plot shows how near its gradients were to those without
    FP8.

    Args:
        *runs: The runs' folders, each with a `metrics.jsonl`. A dict `{label: folder}` gives runs
            their names in the legend.

    Returns:
        A Matplotlib figure.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("metrics.jsonl").write_text('{"step": 1, "loss": 4.0, "val_loss": 4.2}')
        >>> figure = fp8.plots.losses({"my run": "."})
        >>> [plot.get_title() for plot in figure.axes]
        ['Training loss', 'Validation loss']
    """
    logs, titles = _read_runs(runs), {"loss": "Training loss", "val_loss": "Validation loss"}
    if "shadow_grad_cosine" in metrics_in(logs.values()):
        titles["shadow_grad_cosine"] = "Cosine to the gradient without FP8"
    figure = _figure(5 * len(titles), 3.8)
    for (metric, title), plot in zip(titles.items(), figure.subplots(1, len(titles)), strict=True):
        lines = _overlay(plot, [series(log, metric) for log in logs.values()], title)
        _as_text(plot.legend(lines, [""] * len(logs)), logs)
    return figure


def compare(*runs: Runs, metrics: str | Sequence[str] = "loss") -> Any:
    """Plots metrics of several runs, overlaid, and below each metric the runs' gaps to the first.

    A gap is drawn at the steps that both runs logged.

    Args:
        *runs: The runs' folders, or dicts `{label: folder}`. The first run is the baseline.
        metrics: A key of `metrics.jsonl`, such as "grad_norm", or a list of keys.

    Returns:
        A Matplotlib figure, with a column for each metric.

    Raises:
        UserError: If no run has logged one of the metrics.

    Examples:
        >>> from pathlib import Path
        >>> for run, loss in [("baseline", 4.0), ("fp8", 4.25)]:
        ...     Path(run).mkdir()
        ...     _ = Path(run, "metrics.jsonl").write_text(f'{{"step": 1, "loss": {loss}}}')
        >>> curves, gaps = fp8.plots.compare("baseline", "fp8", metrics="loss").axes
        >>> [float(line.get_ydata()[0]) for line in gaps.lines]
        [0.0, 0.25]
    """
    logs, names = _read_runs(runs), [metrics] if isinstance(metrics, str) else metrics
    require_metrics(names, logs.values())
    figure = _figure(1 + 5 * len(names), 6.5)
    columns = figure.subplots(2, len(names), sharex="col", squeeze=False).T
    for metric, (top, bottom) in zip(names, columns, strict=True):
        curves = [series(log, metric) for log in logs.values()]
        first = curves[0]
        gaps = [{step: y - first[step] for step, y in c.items() if step in first} for c in curves]
        lines = _overlay(top, curves, metric)
        _overlay(bottom, gaps, "Gap to the first run")
    _as_text(figure.legend(lines, [""] * len(logs), loc="outside lower center"), logs)
    return figure


def images(pictures: ArrayLike, captions: Sequence[Sequence[str]], columns: int = 6) -> Any:
    """Draws a grid of images, each under its caption.

    Args:
        pictures: An array of shape `(images, height, width, channels)`, with pixels from 0 to 1.
            Values outside that range are clipped.
        captions: For each image, the lines of its caption. Lines are cut to 24 characters.
        columns: The number of images in a row of the grid.

    Returns:
        A Matplotlib figure.

    Examples:
        >>> captions = [["cat", "91%"], ["dog", "64%"]]
        >>> figure = fp8.plots.images(np.zeros((2, 8, 8, 3)), captions, columns=2)
        >>> figure.axes[1].get_title().splitlines()
        ['dog', '64%']
    """
    pixels, rows = np.clip(np.asarray(pictures), 0, 1), math.ceil(len(captions) / columns)
    figure = _figure(1.9 * columns, 2.2 * rows)
    plots = figure.subplots(rows, columns, squeeze=False).ravel()
    for plot in plots:
        plot.set_axis_off()
    for plot, picture, lines in zip(plots, pixels, captions, strict=False):
        plot.imshow(picture, cmap="gray", vmin=0, vmax=1)
        plot.set_title("\n".join(map(_short, lines)), fontsize=9, **_LITERAL)
    return figure


def confusion(
    labels: ArrayLike, predicted: ArrayLike, class_names: Sequence[str], *, most: int = 20
) -> Any:
    """Draws a classifier's confusion matrix, with true classes down and predicted ones across.

    A cell shows its number of images, and is shaded by its share of the row.

    Args:
        labels: The true class of each image, as integers of shape `(images,)`.
        predicted: The predicted class of each image, in the same shape.
        class_names: The name of each class, in the order of those integers.
        most: The most classes to draw. Of more, it draws those that take part in the most mistakes,
            and adds a column for all others.

    Returns:
        A Matplotlib figure, whose title gives the accuracy.

    Examples:
        >>> figure = fp8.plots.confusion([0, 0, 1, 1], [0, 1, 1, 1], ["cat", "dog"])
        >>> figure.axes[0].get_title()
        '75.00% of 4 images are right'
    """
    truth, guess, count = np.asarray(labels), np.asarray(predicted), len(class_names)
    wrong = np.concatenate([truth[truth != guess], guess[truth != guess]])
    shown = np.sort(np.argsort(-np.bincount(wrong, minlength=count), kind="stable")[:most])
    places = np.full(count, len(shown))  # The classes that are not shown share the last place.
    places[shown] = range(len(shown))
    matrix = np.zeros((len(shown) + 1,) * 2, int)
    np.add.at(matrix, (places[truth], places[guess]), 1)
    matrix = matrix[:-1, : len(shown) + (count > most)]
    shares = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)

    side = 3.5 + 0.38 * len(shown)
    figure = _figure(side + 1, side)
    plot = figure.subplots()
    shading = plot.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(shading, shrink=0.7, label="share of the row", format="{x:.0%}")
    for cell in zip(*np.nonzero(matrix), strict=True):
        color = "white" if shares[cell] > 0.5 else "black"
        plot.text(*cell[::-1], matrix[cell], ha="center", va="center", color=color, fontsize=8)
    names = [_short(class_names[i]) for i in shown.tolist()]
    across = names + ["(any other)"] * (count > most)
    slanted = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    plot.set_xticks(range(len(across)), across, **slanted, **_LITERAL)
    plot.set_yticks(range(len(names)), names, **_LITERAL)
    title = f"{np.mean(truth == guess):.2%} of {len(truth):,} images are right"
    title += f"\nThe {most} most confused of {count:,} classes" * (count > most)
    plot.set(xlabel="predicted", ylabel="true", title=title)
    return figure


def save(figure: Any, path: str | os.PathLike) -> None:
    """Writes a figure to a local file, and makes the file's folder if it is missing.

    Args:
        figure: A Matplotlib figure, such as the other functions of `fp8.plots` return.
        path: The file. Its suffix chooses the format, and without one it is PNG.

    Raises:
        UserError: If the file cannot be written, the format is unknown, or `path` is in a bucket.

    Examples:
        >>> import os
        >>> figure = fp8.plots.images(np.zeros((1, 8, 8, 3)), [["black"]], columns=1)
        >>> fp8.plots.save(figure, "plots/black.png")
        >>> os.listdir("plots")
        ['black.png']
    """
    buckets.refuse_url(path, "A plot")
    file = Path(path).expanduser()
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(file, format=file.suffix[1:] or "png")
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot write {path}: {error}") from error


def _short(name: str) -> str:
    """Returns a name on one line, cut to `_LONGEST_NAME` characters with an ellipsis."""
    name = one_line(name)
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"


def _read_runs(runs: Sequence[Runs]) -> dict[str, list[dict[str, Any]]]:
    """Returns each run's log lines by its label. A run without a label goes by its folder."""
    folders: dict[str, Any] = {}
    for run in runs:
        folders |= run if isinstance(run, Mapping) else {os.fspath(run): run}
    if not folders:
        raise UserError("Name at least one run folder.")
    return {label: read_metrics(folder) for label, folder in folders.items()}


def _overlay(plot: Any, curves: Sequence[Mapping[int, float]], title: str) -> list[Any]:
    """Draws a line for each curve, and returns the lines."""
    lines = []
    for i, curve in enumerate(curves):
        style = {"linewidth": 0.9} if len(curve) > _MAX_MARKERS else {"marker": "ox+s"[i % 4]}
        lines += plot.plot(list(curve), list(curve.values()), alpha=0.8, **style)
    plot.set_title(one_line(title), **_LITERAL)
    plot.set_xlabel("step")
    plot.grid(alpha=0.3)
    return lines


def _as_text(legend: Any, labels: Iterable[object]) -> None:
    """Labels a legend once it is made, since Matplotlib drops a label that starts with `_`."""
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=one_line(str(label)), **_LITERAL)


def _figure(width: float, height: float) -> Any:
    """Returns an empty figure of this size in inches, which pyplot does not keep open."""
    pyplot = require("matplotlib.pyplot", "plot")
    figure = pyplot.figure(figsize=(width, height), layout="constrained")
    pyplot.close(figure)  # Left open, a notebook would show it twice, and a script leak it.
    return figure
