"""Turning the matmuls of an existing model to FP8, and back."""

from nnx_fp8.conversion.converting import convert
from nnx_fp8.conversion.layers import fp8_part, matmul_layers, stack_shape
from nnx_fp8.conversion.report import ConversionReport

__all__ = ["ConversionReport", "convert", "fp8_part", "matmul_layers", "stack_shape"]
