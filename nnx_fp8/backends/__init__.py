"""Back ends: how each kind of device casts a matrix, and multiplies what was cast.

`ops/matmul.py` calls one through the protocol in `base.py`. Read that, then `emulated.py`, which
works on any device. `xla.py` extends it with XLA's FP8 matmuls, and `hopper/` extends that with our
own GPU kernels. Each leaves what it cannot serve to the one before.
"""

from nnx_fp8.backends.emulated import Cpu, Emulated
from nnx_fp8.backends.xla import Xla
from nnx_fp8.numerics.hardware import Hardware


def choose(device: Hardware, has_bias: bool = True) -> Emulated:
    """Returns the best back end for a device: our Hopper kernels, XLA's FP8, or the emulation.

    `has_bias` says whether the layer may have a bias, which only affects how casts are fused.
    """
    if device.kernels:
        from nnx_fp8.backends import hopper  # Pallas is slow to import, and old JAX lacks parts.

        return hopper.checked(device)
    if device.fp8:
        return Xla(device, sums_grad=has_bias)
    return Cpu() if device.platform == "cpu" else Emulated()
