"""Reads and writes the files of a Hugging Face folder: JSON, safetensors and their index.

This is the lowest layer of `hf/`, and knows no architecture. Tensors are memory-mapped NumPy
arrays, so opening a model reads none of its weights.
"""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

import jax.numpy as jnp
import numpy as np

from nnx_fp8.errors import UserError, require

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_DTYPES: dict[str, Any] = {
    "F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn, "F8_E5M2": jnp.float8_e5m2, "F8_E8M0": jnp.float8_e8m0fnu,
    "I64": np.int64, "I32": np.int32, "I16": np.int16, "I8": np.int8, "U8": np.uint8, "BOOL": bool,
}  # fmt: skip


def read_json(path: Path) -> dict[str, Any]:
    """Reads a file that holds one JSON object. Any failure is a `UserError` that names the file."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"Cannot read {path}: it holds no JSON object.")
    return content


def weight_files(folder: Path) -> list[str]:
    """Lists a folder's weights: `model.safetensors`, else the index's shards, else nothing."""
    if (folder / WEIGHTS).is_file():
        return [WEIGHTS]
    return sorted(set(read_index(folder).values())) if (folder / INDEX).is_file() else []


def read_index(folder: Path) -> dict[str, str]:
    """Reads the safetensors index, and returns the name of each tensor's shard file.

    A shard outside the folder is an error.
    """
    shards = read_json(folder / INDEX).get("weight_map")
    if not (isinstance(shards, dict) and {type(shard) for shard in shards.values()} == {str}):
        raise UserError(f"{folder / INDEX} has no weight_map. Copy or download it again.")
    for shard in set(shards.values()):
        path = PureWindowsPath(shard)  # It knows both kinds of slash, and drives.
        if path.anchor or ".." in path.parts:
            raise UserError(
                f"{folder / INDEX} names {shard!r}, which is outside its folder. Put the shards "
                "beside it, and list them by their own names."
            )
    return shards


def open_tensors(folder: Path) -> dict[str, np.ndarray]:
    """Returns every tensor of a model's folder by its name, memory-mapped and not yet read."""
    if not (files := weight_files(folder)):
        raise UserError(
            f"{folder} has no {WEIGHTS}. PyTorch's .bin files are pickles, and are never read: "
            "load the model in transformers, and write it again with save_pretrained."
        )
    return {name: tensor for file in files for name, tensor in open_file(folder / file).items()}


def open_file(path: Path) -> dict[str, np.ndarray]:
    """Returns every tensor of one safetensors file by its name, memory-mapped and not yet read.

    The safetensors library only validates the file, since it cannot give FP8 tensors to NumPy.
    """
    safetensors = require("safetensors", "hf")
    try:
        safetensors.safe_open(path, framework="numpy")
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot read {path}: {error}. Copy or download it again.") from error
    content = np.asarray(np.memmap(path, np.uint8, "r"))
    start = 8 + int(content[:8].view("<u8")[0])
    header = json.loads(content[8:start].tobytes())
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise UserError(f"Cannot read {path}: {name} has the dtype {entry['dtype']}.")
        data = content[start:][slice(*entry["data_offsets"])]
        tensors[name] = data.view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
    return tensors


def write_folder(
    folder: Path,
    tensors: dict[str, np.ndarray],
    files: Mapping[str, Any],
    weights: str = WEIGHTS,
    config: str = "config.json",
) -> None:
    """Writes `tensors` as one safetensors file, and the other `files`, completely or not at all.

    Each of `files` is bytes, a text, or a value for JSON. `weights` names the tensors' file, and
    `config` the one of `files` that arrives last. An empty folder that exists is filled and not
    replaced. So it keeps its owner and its mode, and may be a mount point or the working directory.
    """
    safetensors, writer = require("safetensors", "hf"), require("safetensors.numpy", "hf")
    folder = folder.resolve()
    home = folder if folder.exists() else folder.parent
    try:
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=home) as scratch:
            (partial := Path(scratch, "model")).mkdir()
            for name, content in files.items():
                if not isinstance(content, str | bytes):
                    content = (
                        json.dumps(content, indent=2, ensure_ascii=False, sort_keys=True) + "\n"
                    )
                (partial / name).write_bytes(
                    content.encode() if isinstance(content, str) else content
                )
            writer.save_file(tensors, partial / weights, metadata={"format": "pt"})
            # safetensors makes its file private, which a server under another user cannot read.
            (partial / weights).chmod((partial / config).stat().st_mode)
            if home != folder:
                partial.rename(folder)
                return
            # No reader takes the folder for a model until its config arrives.
            for path in sorted(partial.iterdir(), key=lambda path: path.name == config):
                path.rename(folder / path.name)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot write {folder}: {error}") from error
