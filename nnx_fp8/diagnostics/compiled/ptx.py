"""Compiles a program with a dump of its PTX, to learn which tensor-core instructions it uses.

FP8 operands in the HLO prove nothing, since a GPU kernel may widen them before it multiplies.
`verify`, the dry run and the benchmark compile through this module for that reason.
"""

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
    """Compiles with these XLA options, and returns `hlo.inspect`'s summary, with the PTX read."""
    return hlo.inspect(*compile_with_ptx(lowered, options))


def compile_with_ptx(
    lowered: jax.stages.Lowered, options: Mapping[str, object]
) -> tuple[jax.stages.Compiled, dict[str, frozenset[str]]]:
    """Returns the compiled program, and each GPU kernel's tensor-core instructions by its name."""
    with tempfile.TemporaryDirectory() as folder, without_persistent_cache():
        dump = {"xla_dump_to": folder, "xla_dump_emitter_re": "ptx"}
        compiled = lowered.compile({**options, **dump})  # type: ignore[dict-item]
        ptx = "".join(file.read_text() for file in Path(folder).glob("*.ptx"))
    instructions = {
        code.split("(")[0]: frozenset(_TENSOR_CORE.findall(code))
        for code in ptx.split(".entry ")[1:]
    }
    return compiled, instructions


def without_persistent_cache() -> contextlib.AbstractContextManager:
    """Returns a context that turns JAX's persistent compilation cache off.

    A program that comes from the cache is not compiled, and so writes no PTX.
    """
    return cache_settings({"jax_enable_compilation_cache": False})


@contextlib.contextmanager
def cache_settings(options: Mapping[str, object]) -> Iterator[None]:
    """A context that sets `jax.config` options of the persistent cache, for all threads."""

    def apply(values: Mapping[str, object]) -> None:
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()  # JAX reads them only once otherwise.

    before = {name: getattr(jax.config, name) for name in options}
    apply(options)
    try:
        yield
    finally:
        apply(before)
