"""Writes a model as a Hugging Face folder: in float32, in bf16, or as block-scaled FP8."""

import dataclasses
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import nnx_fp8 as fp8
from nnx_fp8.errors import UserError, require
from nnx_fp8.models import hf_config, hf_preprocessing
from nnx_fp8.models.config import ExportFormat, TransformerConfig, dtype_name
from nnx_fp8.models.hf_reading import WEIGHTS
from nnx_fp8.models.hf_tensors import TensorTable
from nnx_fp8.models.weights import Model, Weights, get_weights

if TYPE_CHECKING:
    from nnx_fp8.data import Tokenizer

BLOCK = 128
# In spite of its name, this is the factor that a block's FP8 values are multiplied by.
_SCALE = "_scale_inv"


@dataclasses.dataclass(frozen=True)
class Exported:
    """What `export` wrote. Layers have their Hugging Face names."""

    folder: Path
    size: int
    """Bytes of all tensors."""
    fp8_layers: list[str]
    bf16_layers: list[str]
    """The layers that an FP8 export had to leave in bf16."""
    weights: Weights = dataclasses.field(repr=False)
    """Our parameters as a reader of the folder will see them."""

    def __str__(self) -> str:
        text = f"Wrote {self.folder} ({self.size / 2**20:,.1f} MiB of weights)."
        if self.fp8_layers:
            text += f" {len(self.fp8_layers)} linear layers are FP8."
        elif self.bf16_layers:
            text += " No layer could be FP8, so this is a plain bf16 model."
        if self.bf16_layers:
            kinds = dict.fromkeys(layer.rpartition(".")[2] for layer in self.bf16_layers)
            text += (
                f" {len(self.bf16_layers)} stay bf16 ({', '.join(kinds)}): a side of theirs, or of "
                f"a layer that vLLM fuses with them, is no multiple of {BLOCK}, and transformers "
                "misreads such a layer."
            )
        return text


def export(
    model: Model,
    folder: str | os.PathLike,
    *,
    format: ExportFormat | DTypeLike = "float32",
    tokenizer: "Tokenizer | None" = None,
    images: Any = None,
) -> Exported:
    """Writes a folder that transformers loads. It appears whole or not at all.

    Args:
        model: A GPT or ViT with the architecture of GPT-2, Llama or ViT, in any recipe.
        folder: It must not exist yet, or be empty.
        format: "fp8" is for Llama models: E4M3 weights with a float32 scale per 128x128 block,
            and bf16 for the rest.
        tokenizer: A GPT's tokenizer, to write that too.
        images: A ViT's `class_names`, `mean` and `std`, as its source or data has them.
    """
    folder, format = Path(folder).expanduser(), dtype_name(format)
    check_export(model.config, folder, format)
    config = hf_config.to_hf(model.config)
    table = TensorTable(config["model_type"], model.config)
    fp8_layers, bf16_layers = _choose_layers(table) if format == "fp8" else ([], [])
    dtype = "float32" if format == "float32" else "bfloat16"
    tensors = _tensors(table, get_weights(model), dtype, {f"{n}.weight" for n in fp8_layers})

    config["torch_dtype"] = dtype
    if fp8_layers:
        config["quantization_config"] = _quantization_config(bf16_layers)
    if config["model_type"] == "vit":
        settings, files = hf_preprocessing.image_files(images, model.config)
    else:
        settings, files = hf_preprocessing.tokenizer_files(tokenizer)
    _write(folder, tensors, {"config.json": config | settings, **files})

    size = sum(tensor.nbytes for tensor in tensors.values())
    weights = table.weights(lambda name: _dequantize(tensors[name], tensors.get(name + _SCALE)))
    return Exported(folder, size, fp8_layers, bf16_layers, weights)


def check_export(config: TransformerConfig, folder: Path, format: str) -> None:
    """Refuses what `export` would refuse, without the wait for a model's weights."""
    if format not in (formats := get_args(ExportFormat)):
        raise UserError(f"The format must be one of {', '.join(formats)}, not {format!r}.")
    model_type = hf_config.to_hf(config)["model_type"]
    if format == "fp8" and model_type != "llama":
        raise UserError(f"Only Llama models have an FP8 form, not {model_type}. Use bfloat16.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists and is not an empty folder. Choose another.")


def _choose_layers(table: TensorTable) -> tuple[list[str], list[str]]:
    """The linear layers that can be FP8, and those that cannot.

    vLLM fuses q, k and v, and gate and up, as we do, and wants the parts in one precision.
    """
    fp8_layers: list[str] = []
    bf16_layers: list[str] = []
    for name in table:
        if name.endswith(".kernel"):
            shapes = table.shapes(name)
            whole_blocks = all(side % BLOCK == 0 for shape in shapes.values() for side in shape)
            layers = fp8_layers if whole_blocks else bf16_layers
            layers += [their.removesuffix(".weight") for their in shapes]
    return fp8_layers, bf16_layers


def _quantization_config(bf16_layers: list[str]) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "modules_to_not_convert": ["lm_head", *bf16_layers],  # As transformers names the list.
        "ignored_layers": ["lm_head", *bf16_layers],  # As vLLM does.
    }


def _tensors(
    table: TensorTable, read: Weights, dtype: str, quantized: set[str]
) -> dict[str, np.ndarray]:
    tensors = {}
    for name in table:
        if not np.isfinite(weight := read(name)).all():
            raise UserError(f"{name} is not finite. Export a step from before the run diverged.")
        for their, tensor in table.split(name, weight).items():
            if their in quantized:
                tensors[their], tensors[their + _SCALE] = _quantize(tensor)
            else:
                tensors[their] = np.ascontiguousarray(tensor, jnp.dtype(dtype))
    return tensors


def _quantize(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # The format is the file's, so it must not follow this machine's accelerator.
    with fp8.hardware.target("cpu"):
        quantized = fp8.quantize(weight, "block", operand="kernel")
    return np.asarray(quantized.data), np.asarray(quantized.scale)


def _dequantize(data: np.ndarray, scale: np.ndarray | None) -> np.ndarray:
    if scale is None:
        return data
    return data.astype(np.float32) * scale.repeat(BLOCK, axis=0).repeat(BLOCK, axis=1)


def _write(folder: Path, tensors: dict[str, np.ndarray], files: Mapping[str, Any]) -> None:
    safetensors, writer = require("safetensors", "hf"), require("safetensors.numpy", "hf")
    folder = folder.resolve()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder.parent) as scratch:
            (partial := Path(scratch, "model")).mkdir()
            for name, content in files.items():
                text = json.dumps(content, indent=2, ensure_ascii=False)
                (partial / name).write_text(text + "\n", "utf-8")
            writer.save_file(tensors, partial / WEIGHTS, metadata={"format": "pt"})
            # safetensors makes its file private, which a server under another user cannot read.
            (partial / WEIGHTS).chmod((partial / "config.json").stat().st_mode)
            partial.replace(folder)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot write {folder}: {error}") from error
