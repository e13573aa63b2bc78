"""A setting of the C allocator that speeds up training on a CPU.

It affects the whole process, so the training scripts and the benchmark apply it, and the library
never does.
"""

import ctypes
import platform

import jax

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def reuse_freed_memory() -> None:
    """Tells glibc to keep freed memory for reuse. Does nothing unless JAX runs on a CPU.

    XLA allocates a step's buffers anew each time, and glibc gives large ones back to the system.
    Faulting them in again takes about a quarter of a small model's step.
    """
    if jax.default_backend() == "cpu" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
