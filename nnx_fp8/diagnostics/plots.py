"""Plots, which need the `plot` extra. Each returns its Matplotlib figure."""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from nnx_fp8.errors import UserError, require
from nnx_fp8.layers.site import sites_in
from nnx_fp8.numerics import hardware
from nnx_fp8.numerics.quantization import quantize
from nnx_fp8.recipes import ROLES, RecipeLike, Role, resolve

__all__ = ["amax_history", "histogram", "losses"]

_MAX_LABELS = 10


def amax_history(model: Any) -> Any:
    """Each delayed layer's recorded amaxes, and the scales that the running maximum gave.

    It reaches back `history_len` steps, so raise that to see more. The last scale is exact. Earlier
    ones are lower bounds, since the older amaxes that they also covered are gone.
    """
    layers = {path or "layer": x.metas() for path, x in sites_in(model) if x.metas()}
    if not any(meta.amax_history.any() for metas in layers.values() for meta in metas.values()):
        raise UserError("No amax is recorded yet. Train with recipe='delayed' and fp8.grad first.")
    figure = _figure(11, 5)
    axes = figure.subplots(2, 3, sharex=True)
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
            top.semilogy(steps, rows.T, color=f"C{i}")[0].set_label(path)
            scales = np.fmax.accumulate(rows, axis=1) / limit
            bottom.semilogy(steps, scales.T, color=f"C{i}", drawstyle="steps-post")
        top.set_title(operand)
        bottom.set_xlabel("steps before now")
    axes[0, 0].set_ylabel("amax")
    axes[1, 0].set_ylabel("scale, from the amaxes above")
    if len(layers) <= _MAX_LABELS:
        figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside right upper")
    return figure


def histogram(
    x: ArrayLike, recipe: RecipeLike = "current", axis: int = -1, operand: Role = "input"
) -> Any:
    """The magnitudes of `x` after scaling, against the range of the FP8 format."""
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


def losses(*runs: str | os.PathLike | Mapping[str, str | os.PathLike]) -> Any:
    """Training and validation losses, overlaid. A run is a folder, or `{label: folder}`."""
    folders: dict[str, Any] = {}
    for run in runs:
        folders |= run if isinstance(run, Mapping) else {os.fspath(run): run}
    if not folders:
        raise UserError("Name at least one run folder.")
    figure = _figure(10, 3.8)
    plots = dict(zip(("loss", "val_loss"), figure.subplots(1, 2), strict=True))
    for i, (label, folder) in enumerate(folders.items()):
        records = _read_metrics(Path(folder).expanduser() / "metrics.jsonl")
        for key, plot in plots.items():
            points = [(r["step"], r[key]) for r in records if r.get(key) is not None]
            style = {"linewidth": 0.9} if key == "loss" else {"marker": "ox+s"[i % 4]}
            plot.plot(*np.reshape(points, (-1, 2)).T, label=label, alpha=0.8, **style)
    for plot, title in zip(plots.values(), ("Training loss", "Validation loss"), strict=True):
        plot.set(title=title, xlabel="step")
        plot.grid(alpha=0.3)
        plot.legend()
    return figure


def _read_metrics(path: Path) -> list[dict[str, Any]]:
    try:
        # A run that is under way may have written only part of its last line.
        return [json.loads(line) for line in path.read_text("utf-8").split("\n")[:-1] if line]
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}. Name a run's --out folder.") from None


def _figure(width: float, height: float) -> Any:
    pyplot = require("matplotlib.pyplot", "plot")
    figure = pyplot.figure(figsize=(width, height), layout="constrained")
    pyplot.close(figure)  # or a notebook would show it twice, and a script would leak it
    return figure
