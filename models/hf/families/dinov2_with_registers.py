"""DINOv2 with registers: further tokens that have no position, and that no head reads.

Its `FAMILY` maps Hugging Face's config and tensors to ours, as changes to `dinov2.py`.
"""

from nnx_fp8.models.hf.families import dinov2

FAMILY = dinov2.family(
    "dinov2_with_registers", "Dinov2WithRegisters", {"num_register_tokens": ("registers", 4)}
)
