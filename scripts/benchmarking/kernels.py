"""Times each of our Hopper GPU kernels alone, beside XLA, cuBLAS and PyTorch doing the same work.

This is the benchmark's `kernels` suite, which needs a real H100 or H200. Its cases are those of
`backends/hopper/first_use.py`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from nnx_fp8.backends.hopper import checked, first_use
from nnx_fp8.backends.xla import Xla
from nnx_fp8.diagnostics.compiled.offline import PATHS
from nnx_fp8.numerics import hardware
from nnx_fp8.scripts.benchmarking import peers
from nnx_fp8.scripts.benchmarking.measuring import Row, interleaved


def timed_alone(
    seconds: float, with_peers: bool, shape: tuple[int, int, int] = (8192, 4096, 4096)
) -> Iterator[Row]:
    """Yields timing rows for each cast and product, by XLA and by our GPU kernel.

    Products also get rows for plain matmuls of that size. Each ratio is over XLA's time. `shape` is
    `(rows, inputs, outputs)`, and `seconds` is shared among all cases.
    """
    device = dataclasses.replace(hardware.current(), kernels=True)
    backends = {"XLA": Xla(device), "our kernel": checked(device)}
    cases = list(first_use.cases(*shape, count=8))
    floors = _dense_products(shape, with_peers)
    for case in cases:
        operands = case.operands()
        runs: dict[str, Callable[[], Any]] = {
            name: functools.partial(jax.jit(functools.partial(case.run, backend)), *operands)
            for name, backend in backends.items()
        }
        results = interleaved(runs | floors if case.flops else runs, seconds / len(cases))
        for name, times in results.items():
            tflops = case.flops / times["ms"] / 1e9 if case.flops else None
            yield {"workload": case.name, "contender": name, **times, "tflops": tflops}


def _dense_products(shape: tuple[int, int, int], with_peers: bool) -> dict[str, Callable[[], Any]]:
    """Returns functions, by name, that each run one plain matmul of `shape` in BF16 or FP8.

    They have the FLOPs of our products, but no scale blocks or groups, and accumulate in full.
    """
    rows, inputs, outputs = shape
    options = PATHS["cublas"] if jax.default_backend() == "gpu" else None
    product = jax.jit(
        lambda a, b: jnp.dot(a, b.T, precision="highest", preferred_element_type=jnp.bfloat16),
        compiler_options=options,
    )
    runs: dict[str, Callable[[], Any]] = {}
    for name, dtype in {"BF16": jnp.bfloat16, "FP8 per tensor": jnp.float8_e4m3fn}.items():
        a, b = (jax.random.normal(jax.random.key(n), (n, inputs)) for n in (rows, outputs))
        runs[f"cuBLAS, {name}"] = functools.partial(product, a.astype(dtype), b.astype(dtype))
    torch = with_peers and peers.torch_matmuls(shape, products=slice(1, 2))
    return runs | {"torch, FP8 per tensor": torch} if torch else runs
