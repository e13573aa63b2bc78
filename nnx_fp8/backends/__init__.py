"""Back ends: how each kind of device casts a matrix, and multiplies what was cast."""

from nnx_fp8.backends.emulated import Cpu, Emulated
from nnx_fp8.backends.xla import Xla
from nnx_fp8.numerics.hardware import Hardware


def choose(device: Hardware, has_bias: bool = True) -> Emulated:
    """The best back end for a device. Each leaves what it cannot serve to the emulation."""
    if device.kernels:
        from nnx_fp8.backends import hopper  # Pallas is slow to import, and old JAX lacks parts.

        return hopper.checked(device)
    if device.fp8:
        return Xla(device, sums_grad=has_bias)
    return Cpu() if device.platform == "cpu" else Emulated()
