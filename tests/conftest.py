import os
import shutil

import pytest

# Without a driver, the `compile` extra's plugin prints a traceback as it fails to start.
if not (shutil.which("nvidia-smi") or shutil.which("rocm-smi")):
    os.environ.setdefault("JAX_PLATFORMS", "cpu")

import jax

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    """Keeps downloads, prepared data and compiled programs out of the user's cache."""
    os.environ["NNX_FP8_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _compile_quickly(request):
    """Most tests run each program once, so optimizing its machine code would double their time."""
    wanted = any(map(request.node.get_closest_marker, ("optimized", "compiled", "download", "gpu")))
    jax.config.update("jax_disable_most_optimizations", not wanted)
