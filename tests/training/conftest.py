import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def _quick_compiles():
    """These tests spend their time compiling. test_processes.py starts runs that optimize fully."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
