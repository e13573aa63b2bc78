"""Compiling so that the GPU's instructions show. FP8 operands in the HLO prove nothing."""

import contextlib
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from nnx_fp8.diagnostics.compiled import hlo

_TENSOR_CORE = re.compile(r"\b(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)[\w.:]*")


def compile_and_inspect(lowered: jax.stages.Lowered, options: Mapping[str, object]) -> hlo.Program:
    """As `hlo.inspect`, and gives each matmul the tensor-core instructions of its kernel."""
    return hlo.inspect(*compile_with_ptx(lowered, options))


def compile_with_ptx(
    lowered: jax.stages.Lowered, options: Mapping[str, object]
) -> tuple[jax.stages.Compiled, dict[str, frozenset[str]]]:
    """The compiled program, and the tensor-core instructions of each of its kernels."""
    with tempfile.TemporaryDirectory() as folder, without_persistent_cache():
        dump = {"xla_dump_to": folder, "xla_dump_emitter_re": "ptx"}
        compiled = lowered.compile({**options, **dump})  # type: ignore[dict-item]
        ptx = "".join(file.read_text() for file in Path(folder).glob("*.ptx"))
    instructions = {
        code.split("(")[0]: frozenset(_TENSOR_CORE.findall(code))
        for code in ptx.split(".entry ")[1:]
    }
    return compiled, instructions


@contextlib.contextmanager
def without_persistent_cache() -> Iterator[None]:
    """A program that comes from the cache is not compiled, and so writes no PTX."""

    def enable(enabled: bool) -> None:
        jax.config.update("jax_enable_compilation_cache", enabled)
        compilation_cache.reset_cache()  # JAX reads that setting only once otherwise.

    before = jax.config.jax_enable_compilation_cache
    enable(False)
    try:
        yield
    finally:
        enable(before)
