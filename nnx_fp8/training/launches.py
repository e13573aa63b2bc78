"""Writes and reads `launches.jsonl`: the settings, versions and devices of each launch of a run.

A launch is one call of `train`. `Run.start` describes it, `settings.py` looks here for amendments,
and `nnx-fp8 compare` shows what differs between runs.
"""

import datetime
import importlib.metadata
import json
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from nnx_fp8.diagnostics.logs import read_lines
from nnx_fp8.errors import UserError
from nnx_fp8.training.checkpoint import storage
from nnx_fp8.training.config import TrainConfig

FILE = "launches.jsonl"
VERSION = 1

_PACKAGES = ("nnx-fp8", "jax", "jaxlib", "flax", "optax", "grain")
# The fields of TrainConfig that a line lists: they bear on the result, yet a resume may alter them.
_FIELDS = ("steps", "one_pass", "skip_spikes")


def describe(
    step: int, settings: Mapping[str, Any], config: TrainConfig, mesh: Mesh | None, device: Any
) -> dict[str, Any]:
    """Returns the line for a launch that starts after `step`. `device` is any that it trains on."""
    axes = {} if mesh is None else mesh.shape
    versions = {name: _version(name) for name in _PACKAGES}
    return {
        "version": VERSION,
        "step": step,
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "versions": {"python": platform.python_version(), **versions},
        "devices": f"{mesh.size if mesh else 1} x {device.device_kind}",
        "processes": jax.process_count(),
        "mesh": ",".join(f"{axis}={size}" for axis, size in axes.items() if size > 1) or None,
        "settings": {**{name: getattr(config, name) for name in _FIELDS}, **settings},
    }


def _version(package: str) -> str | None:
    """Returns an installed package's version, or None if it is not installed."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # It is run from its source.
        return None


def append(run: Path, launch: Mapping[str, Any]) -> None:
    """Adds a line to the run's launches.jsonl, by replacing it, so a kill leaves no half line."""
    path = run / FILE
    earlier = read_lines(path) if path.exists() else []
    storage.write_atomically(path, "".join(json.dumps(x) + "\n" for x in [*earlier, launch]))


def read(run: Path) -> list[dict[str, Any]]:
    """Returns the launches whose steps still count, oldest first.

    A launch that ended before its first checkpoint is left out once a later one has replaced it. A
    run without the file gets one entry, with the settings of its checkpoint.
    """
    if (run / FILE).exists():
        launches: list[dict[str, Any]] = []
        for launch in read_lines(run / FILE):
            if launch.get("version") != VERSION:
                raise UserError(f"{run / FILE} is not in version {VERSION}. Upgrade nnx-fp8.")
            while launches and launches[-1]["step"] >= launch["step"]:
                launches.pop()  # It ended before its first checkpoint.
            launches.append(launch)
        return launches
    stored = storage.saved_steps(run) and storage.read_metadata(run).get("training")
    return [{"settings": {"steps": stored["steps"], **stored["settings"]}}] if stored else []
