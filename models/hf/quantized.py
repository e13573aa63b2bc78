"""Hugging Face's FP8 checkpoints: E4M3 weights, each with a tensor of scales that multiply it.

`Fp8Format` reads and writes their `quantization_config`, and quantizes and dequantizes their
tensors in NumPy. `checkpoint.py` uses it to load, and `io/exporting.py` to export.
"""

import dataclasses
import re
from collections.abc import Container, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from nnx_fp8.errors import UserError
from nnx_fp8.models.hf.family import Fields, refusal
from nnx_fp8.recipes import WHOLE_AXIS

E4M3 = np.dtype(jnp.float8_e4m3fn)
BLOCK = 128
_E4M3_MAX = np.float32(448)
ACTIVATION_SCALE = re.compile(
    r".*\.(input_scale_ub|(input|act|activation|output|prob_output|q|k|v|kv|prob)_scale)"
)
"""The names of a server's scales for activations and its cache. Our recipes find their own."""


@dataclasses.dataclass(frozen=True)
class Fp8Format:
    """How a Hugging Face checkpoint stores FP8 weights: its `quant_method` and its scale blocks."""

    method: str
    """The config's `quant_method`: "fp8", "compressed-tensors" or "fbgemm_fp8"."""
    block: tuple[int, int] | None
    """The rows and columns of a stored weight that share a scale. None: a row, or all of it."""

    @classmethod
    def of(cls, settings: Any) -> "Fp8Format":
        """Reads the format from a config.json's `quantization_config`, and raises unless it is FP8.

        Its list of layers is not read, since the tensors themselves show which are FP8.
        """
        method = settings.get("quant_method") if isinstance(settings, Mapping) else None
        if method == "fp8" and settings.get("fmt", "e4m3") == "e4m3":
            return cls(method, tuple(settings.get("weight_block_size") or ()) or None)
        if method == "fbgemm_fp8":
            return cls(method, None)
        if method == "compressed-tensors" and not settings.get("transform_config"):
            groups = (settings.get("config_groups") or {}).values()
            schemes = [group.get("weights") or {} for group in groups]
            kinds = {(s.get("type"), s.get("num_bits"), s.get("symmetric", True)) for s in schemes}
            strategies = {s.get("strategy") for s in schemes}
            blocks = {tuple(s.get("block_structure") or ()) for s in schemes} - {()}
            known = strategies <= {"tensor", "channel", "block"} and len(blocks) < 2
            if kinds == {("float", 8, True)} and known:
                return cls(method, next(iter(blocks), None))
        supported = "8-bit float weights, in the methods fp8, compressed-tensors and fbgemm_fp8"
        raise refusal("quantization_config", settings, supported)

    def scale_name(self, weight: str, among: Container[str] = ()) -> str:
        """Returns the name of the tensor that holds the scales of the tensor called `weight`.

        When reading, pass the file's names as `among`, since writers differ in their spelling.
        """
        if f"{weight}_scale" in among:  # As vLLM and AutoFP8 name one scale for a whole tensor.
            return f"{weight}_scale"
        # In spite of its name, `weight_scale_inv` is the factor that values are multiplied by.
        return weight + ("_scale_inv" if self.method == "fp8" else "_scale")

    def block_of(self, shape: tuple[int, ...], scale: np.ndarray) -> tuple[int, int] | None:
        """Returns the rows and columns that share a scale, for a weight of `shape` and its `scale`.

        `WHOLE_AXIS` stands for all of an axis. Returns None if the scales do not fit the weight.
        """
        if not jnp.issubdtype(scale.dtype, jnp.floating):  # Integer scales might be exponents.
            return None
        if self.block and scale.shape == _grid(shape, self.block):
            return self.block
        if scale.size == 1:
            return WHOLE_AXIS, WHOLE_AXIS
        return (1, WHOLE_AXIS) if scale.shape in ((shape[0], 1), shape[:1]) else None

    def row_scales(self, shape: tuple[int, ...], scale: np.ndarray) -> np.ndarray:
        """Expands a weight's scales to float32 `(rows, scale blocks in a row)`, for its `shape`."""
        block = self.block_of(shape, scale)
        assert block is not None
        grid = scale.astype(np.float32).reshape(_grid(shape, block))
        return grid.repeat(_sides(shape, block)[0], axis=0)[: shape[0]]

    def dequantize(self, data: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """Multiplies an FP8 matrix by its stored scales, and returns it in float32."""
        block = self.block_of(data.shape, scale)
        assert block is not None
        scales = self.row_scales(data.shape, scale).repeat(_sides(data.shape, block)[1], axis=1)
        return data.astype(np.float32) * scales[:, : data.shape[1]]

    def without_fp8(self, tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns `tensors` with each FP8 weight dequantized to bfloat16.

        The scales of weights and of activations are dropped.
        """
        result = {k: t for k, t in tensors.items() if not ACTIVATION_SCALE.fullmatch(k)}
        for name in [name for name, tensor in result.items() if tensor.dtype == E4M3]:
            data, scale = result[name], result.pop(self.scale_name(name, result), None)
            if scale is None or data.ndim != 2 or not self.block_of(data.shape, scale):
                raise UserError(f"{name} is FP8, and has no scales that fit it.")
            result[name] = self.dequantize(data, scale).astype(jnp.bfloat16)
        return result

    def quantize(self, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Casts a matrix to E4M3 by each scale block's or row's amax. Returns values and scales.

        Quantizing the dequantized result again gives the same bytes.
        """
        rows, columns = _sides(weight.shape, self.block or (1, WHOLE_AXIS))
        blocks = weight.astype(np.float32).reshape(-1, rows, weight.shape[1] // columns, columns)
        scale = np.abs(blocks).max(axis=(1, 3), keepdims=True) / _E4M3_MAX
        scale = np.where(scale < np.finfo(np.float32).tiny, np.float32(1), scale)
        return (blocks / scale).astype(E4M3).reshape(weight.shape), scale[:, 0, :, 0]

    def settings(self, linear_class: str, plain_layers: list[str]) -> Fields:
        """Returns the `quantization_config` for an export's config.json.

        `linear_class` is the class of the FP8 layers, and `plain_layers` names those left out.
        """
        if self.block:
            return {
                "quant_method": "fp8",
                "activation_scheme": "dynamic",
                "weight_block_size": list(self.block),
                "modules_to_not_convert": plain_layers,  # As transformers names the list.
                "ignored_layers": plain_layers,  # As vLLM does.
            }
        scheme = {"num_bits": 8, "type": "float", "symmetric": True}
        group = {
            "targets": [linear_class],
            "weights": scheme | {"strategy": "channel", "dynamic": False},
            "input_activations": scheme | {"strategy": "token", "dynamic": True},
        }
        return {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": plain_layers,
            # Without this, transformers would take a Conv1D's FP8 values and ignore their scales.
            **({} if linear_class == "Linear" else {"dequantize": True}),
        }


PER_BLOCK = Fp8Format("fp8", (BLOCK, BLOCK))
PER_CHANNEL = Fp8Format("compressed-tensors", None)


def _sides(shape: tuple[int, ...], block: tuple[int, int]) -> list[int]:
    """Returns a scale block's rows and columns, with `WHOLE_AXIS` replaced by `shape`'s side."""
    return [side if size == WHOLE_AXIS else size for side, size in zip(shape, block, strict=True)]


def _grid(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    """Returns how many scale blocks cover a weight of `shape`, along each axis."""
    return tuple(-(-side // size) for side, size in zip(shape, _sides(shape, block), strict=True))
