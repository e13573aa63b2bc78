import gc
import os
import re
import shutil

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

jax.config.update("jax_num_cpu_devices", 8)
OLD_GENERATOR = "--xla_cpu_use_fusion_emitters=false"


def gpu_tests_are_selected(config):
    return bool(re.search(r"\bgpu\b", config.option.markexpr.partition("not")[0]))


def quick_compiles():
    """XLA's flags for tests, which spend most of their time compiling. CI sets its own."""
    flags = "--xla_cpu_parallel_codegen_split_count=1"  # The workers fill the cores already.
    if jax.__version_info__ < (0, 11):  # Its newer code generator takes half as long again.
        flags += f" {OLD_GENERATOR}"
    return flags


def pytest_configure(config):
    """The tests are written for CPUs. Only `-m gpu` uses a GPU, with the CPU as its reference."""
    # Without a driver, the `compile` extra's plugin prints a traceback as it fails to start.
    if gpu_tests_are_selected(config) and (shutil.which("nvidia-smi") or shutil.which("rocm-smi")):
        from nnx_fp8.diagnostics.selfcheck import keep_the_cpu

        keep_the_cpu()
    else:
        os.environ["JAX_PLATFORMS"] = "cpu"  # for the processes that tests start
        jax.config.update("jax_platforms", "cpu")
        os.environ.setdefault("XLA_FLAGS", quick_compiles())
    # With work stealing, no worker of `-n` is left alone with the long tests at the end.
    if getattr(config.option, "dist", None) == "load":
        config.option.dist = "worksteal"


def pytest_runtest_setup(item):
    if item.get_closest_marker("rare_formats") and OLD_GENERATOR in os.environ.get("XLA_FLAGS", ""):
        pytest.skip("needs the code generator that users get: set XLA_FLAGS to the empty string")


def pytest_collection_finish():
    """Tracing makes many short-lived objects. Collecting them less often saves 5% of the time."""
    gc.freeze()
    gc.set_threshold(100_000)


def pytest_ignore_collect(collection_path, config):
    """Other files import Grain, which a GPU machine need not have."""
    if gpu_tests_are_selected(config) and collection_path.suffix == ".py":
        return collection_path.name != "test_on_gpu.py"
    return None


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    """Keeps downloads, prepared data and compiled programs out of the user's cache."""
    os.environ["NNX_FP8_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _needs_the_chat_model(request):
    """Skips a test of SmolLM2 where a mirror of the hub lacks it. Other models must download."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    if name in request.node.name:
        import huggingface_hub

        try:
            huggingface_hub.snapshot_download(name, allow_patterns=["config.json"])
        except OSError as error:
            pytest.skip(f"Hugging Face's own client cannot fetch {name}: {error}")


@pytest.fixture(autouse=True)
def _share_compiles(request, _private_cache):
    """Many tests compile a program that an earlier one has compiled, so they share a cache."""
    folder = None
    if not any(map(request.node.get_closest_marker, ("compiled", "release", "gpu", "own_cache"))):
        folder = os.environ["NNX_FP8_CACHE"] + "-compiles"
    if folder != jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
        compilation_cache.reset_cache()


@pytest.fixture(autouse=True)
def _compile_quickly(request):
    """Most tests run each program once, so optimizing its machine code would double their time."""
    wanted = any(
        map(
            request.node.get_closest_marker, ("optimized", "compiled", "release", "download", "gpu")
        )
    )
    jax.config.update("jax_disable_most_optimizations", not wanted)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(not wanted)  # for child processes
