"""Reads a Hugging Face model's files, from a folder or the hub, without PyTorch."""

import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from nnx_fp8.errors import UserError, require
from nnx_fp8.models.hf_tensors import TensorTable
from nnx_fp8.models.weights import Weights

WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
WEIGHT_FILES = (WEIGHTS, _INDEX, "model-*.safetensors")
_HEAD = "lm_head.weight"  # Some files hold it although it is tied.
_FLOATS = ("F64", "F32", "F16", "BF16")
# Causal masks and rotary frequencies follow from the config, and a classifier has no pooler.
_UNUSED = re.compile(r".*\.attn\.(masked_)?bias|.*\.rotary_emb\.inv_freq|(vit\.)?pooler\..*")


def fetch(name: str, *patterns: str) -> Path:
    """The folder `name`, or else a copy of those files from the hub's model of that name."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):  # No model on the hub has such a name.
        raise UserError(f"There is no folder '{name}'. Name a run's folder, or a model's.")
    if len(folder.parts) > 1 and (runs := sorted(folder.parent.glob("*/checkpoints"))):
        names = ", ".join(str(run.parent) for run in runs)
        raise UserError(f"There is no folder '{name}'. The runs beside it are: {names}.")
    hub = require("huggingface_hub", "hf")
    try:
        return Path(hub.snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # The hub's errors change with its HTTP client.
        raise UserError(
            f"There is no folder '{name}', and fetching a model of that name from Hugging Face "
            f"failed: {str(error).strip().splitlines()[0]}"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"Cannot read {path}: it holds no JSON object.")
    return content


def read_normalization(folder: Path, channels: int) -> tuple[list[float], list[float]]:
    """The mean and standard deviation of each channel, for pixels from 0 to 1."""
    path = folder / "preprocessor_config.json"
    settings = read_json(path) if path.is_file() else {}
    mean, std = settings.get("image_mean", 0.5), settings.get("image_std", 0.5)
    if not settings.get("do_normalize", True):
        mean, std = 0.0, 1.0
    # They may bring pixels to another range than 0 to 1 first.
    top = 255 * (settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1)
    return (np.resize(mean, channels) / top).tolist(), (np.resize(std, channels) / top).tolist()


def read_weights(folder: Path, table: TensorTable, skip: Collection[str] = ()) -> Weights:
    """Checks every tensor's name and shape first. Our parameters in `skip` may be absent."""
    files = _open_tensors(folder)
    shapes = {their: shape for ours in table for their, shape in table.shapes(ours).items()}
    optional = {their for ours in skip for their in table.shapes(ours)}
    # A model that was saved without its head lacks the first part of every name.
    stored = {their: their if their in files else their.partition(".")[2] for their in shapes}

    def tensor(their: str) -> np.ndarray:
        key = stored.get(their, their)
        return files[key].get_tensor(key)

    missing = [their for their in shapes if stored[their] not in files and their not in optional]
    _refuse(folder, "lacks", missing)
    _refuse(folder, "has misshapen", _misshapen(files, {stored[t]: shapes[t] for t in shapes}))
    weights = table.weights(tensor)
    extra = {key for key in files.keys() - stored.values() if not _UNUSED.fullmatch(key)}
    repeats_head = _HEAD in extra and "tokens.embedding" in table
    if repeats_head and np.array_equal(tensor(_HEAD), weights("tokens.embedding")):
        extra.remove(_HEAD)
    _refuse(folder, "has unexpected", sorted(extra))
    return weights


def _open_tensors(folder: Path) -> dict[str, Any]:
    """Each tensor's name, and the open file that holds it."""
    if (folder / WEIGHTS).is_file():
        paths = [folder / WEIGHTS]
    elif (folder / _INDEX).is_file():
        shards = read_json(folder / _INDEX).get("weight_map", {}).values()
        paths = sorted({folder / Path(shard).name for shard in shards})
    else:
        raise UserError(
            f"{folder} has no {WEIGHTS}. PyTorch's .bin files are pickles, and are never read: "
            "load the model in transformers, and write it again with save_pretrained."
        )
    safetensors = require("safetensors", "hf")
    files: dict[str, Any] = {}
    for path in paths:
        try:
            file = safetensors.safe_open(path, framework="numpy")
        except (OSError, safetensors.SafetensorError) as error:
            raise UserError(f"Cannot read {path}: {error}. Copy or download it again.") from error
        files |= dict.fromkeys(file.keys(), file)
    return files


def _misshapen(files: dict[str, Any], shapes: dict[str, tuple[int, ...]]) -> Iterable[str]:
    for key in sorted(shapes.keys() & files.keys()):
        found = files[key].get_slice(key)
        if tuple(found.get_shape()) != shapes[key] or found.get_dtype() not in _FLOATS:
            yield (
                f"{key} ({found.get_dtype()} {found.get_shape()}, not floats of "
                f"{list(shapes[key])})"
            )


def _refuse(folder: Path, problem: str, tensors: Iterable[str]) -> None:
    if tensors := list(tensors):
        more = f" and {len(tensors) - 5} more" if len(tensors) > 5 else ""
        raise UserError(
            f"The folder {folder} does not fit its config.json. It {problem} tensors: "
            f"{', '.join(tensors[:5])}{more}."
        )
