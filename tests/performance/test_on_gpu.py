"""A GPU's own FP8 against the emulation, which the other tests hold to the oracle."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from oracle import RECIPES

import nnx_fp8 as fp8
from nnx_fp8.diagnostics.selfcheck import MIN_AGREEMENT_DB, agreement
from nnx_fp8.formats import Format

pytestmark = pytest.mark.filterwarnings("ignore:.*only emulated")
needs_gpu = pytest.mark.skipif(not fp8.hardware.current().fp8, reason="needs an FP8 GPU")


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("shape", [(256, 512, 384), (197, 50, 10)])
def test_the_gpu_agrees_with_the_emulation(recipe, dtype, shape):
    assert agreement(recipe, shape, dtype, jax.devices()[0]) >= MIN_AGREEMENT_DB


@pytest.mark.gpu
@needs_gpu
def test_the_autotuned_program_has_fp8_instructions():
    layer = fp8.Fp8Linear(4096, 4096, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    step = fp8.grad(lambda m, x: (m(x) ** 2).sum(), argnums=(0, 1))
    report = fp8.verify(step, layer, jnp.ones((4096, 4096), jnp.bfloat16))
    assert report.ok, report


def test_the_check_passes_the_gpu_lowering_and_fails_a_broken_one(monkeypatch):
    device = jax.devices("cpu")[1]
    h100, real = fp8.hardware.lookup("h100"), fp8.hardware.current

    def second_cpu_is_an_h100(operand=None):
        return h100 if jax.config.jax_default_device == device else real(operand)

    monkeypatch.setattr(fp8.hardware, "current", second_cpu_is_an_h100)
    assert MIN_AGREEMENT_DB + 6 < agreement("delayed", (32, 64, 16), "bfloat16", device) < 90
    monkeypatch.setattr(Format, "cast", lambda self, x: x.astype(jnp.bfloat16))
    assert agreement("current", (31, 63, 15), "bfloat16", device) < MIN_AGREEMENT_DB - 6
