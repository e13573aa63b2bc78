"""Turning the matmuls of an existing model to FP8, and back."""

from nnx_fp8.conversion.converting import convert as convert
