"""DINOv2 with registers: further tokens that have no position, and that no head reads."""

from nnx_fp8.models.hf.families import dinov2

FAMILY = dinov2.family(
    "dinov2_with_registers", "Dinov2WithRegisters", {"num_register_tokens": ("registers", 4)}
)
