"""Kernels of our own for Hopper GPUs, in Pallas Mosaic GPU. See docs/kernels.md."""

from nnx_fp8.backends.hopper.first_use import checked

__all__ = ["checked"]
