"""The Hopper kernels' own source, run by JAX's interpreter on a CPU with its race detector on."""

import contextlib
import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import nnx
from fp8_helpers import entries, linear, products
from oracle import assert_same, normal

import nnx_fp8 as fp8
from nnx_fp8.backends import partitioning
from nnx_fp8.errors import warn_once

if jax.__version_info__ < (0, 11, 2):
    pytest.skip("the kernels need jax 0.11.2", allow_module_level=True)

from jax._src.pallas.mosaic_gpu.interpret import interpret_pallas_call as interpreter
from jax.experimental.pallas import mosaic_gpu as plgpu

from nnx_fp8.backends.hopper import cast_kernel, first_use, matmul_kernel, pipeline
from nnx_fp8.backends.hopper.casts import as_computed
from nnx_fp8.numerics.formats import FORMATS

pytestmark = pytest.mark.slow
H100 = dataclasses.replace(fp8.hardware.lookup("h100"), kernels=True)


class Race(AssertionError):
    pass


@pytest.fixture
def interpreted(monkeypatch, capsys):
    """A context in which layers run our kernels. It gives the names of those that were traced."""
    launched, kernel = [], plgpu.kernel

    def noting(*args, **options):
        launched.append(options["kernel_name"])
        return kernel(*args, **options)

    @contextlib.contextmanager
    def context():
        mode = plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True))
        with mode, fp8.hardware.use_kernels(), fp8.hardware.target("h100"):
            try:
                yield launched
                jax.effects_barrier()
            except Exception as error:
                if "race" not in str(error).lower():
                    raise
                raise Race from error
        # jax 0.11 only prints a race, and forgets it when the next kernel starts.
        printed = "RACE DETECTED" in capsys.readouterr().out
        if printed or (launched and interpreter.get_races().races_found):
            raise Race

    monkeypatch.setattr(plgpu, "kernel", noting)
    # So that small matrices have wide tiles, and a program has several.
    monkeypatch.setattr(pipeline, "multiprocessors", lambda: 2)
    # The interpreter cannot run inside `custom_partitioning`, which test_meshes.py covers.
    monkeypatch.setattr(partitioning, "partitioned", lambda kernel, _, *arrays: kernel(*arrays))
    jax.clear_caches()
    yield context
    jax.clear_caches()


def uneven(seed, *shape):
    """Rows and columns of very different sizes, so that a misplaced scale shows."""
    rows, columns = normal(seed + 10, *shape[:-1], 1), normal(seed + 20, shape[-1])
    return normal(seed, *shape) * np.exp(rows + columns)


def ready(results):
    return jax.tree.map(np.asarray, results)


def test_a_block_scaled_layer_equals_the_oracle(interpreted):
    # The 640 inputs are more steps than the pipeline has stages.
    x, w, dy = uneven(0, 256, 640), uneven(1, 640, 256), uneven(2, 256, 256)
    with interpreted() as launched:
        results = ready(products(linear(w, "block"), x, dy))
    assert set(launched) == {"fp8_cast_vector", "fp8_cast_square", "fp8_product"}
    assert_same(results, oracle.linear(x, w, dy, "block"))


@pytest.mark.parametrize("assume_warm", [False, True])
def test_a_per_tensor_layer_equals_the_oracle_and_records_its_amaxes(interpreted, assume_warm):
    x, w, dy = uneven(0, 128, 256), uneven(1, 256, 128), uneven(2, 128, 128)
    layer = linear(w)
    products(layer, x, dy)
    with interpreted() as launched:
        results = ready(products(layer, x, dy, assume_warm=assume_warm))
    assert set(launched) == {"fp8_cast_tensor"}
    assert_same(results, oracle.linear(x, w, dy, "delayed"))
    for meta, array in zip(layer.metas().values(), (x, w, dy), strict=True):
        assert entries(meta) == [np.abs(array).max()] * 2


@pytest.mark.parametrize("recipe", ["delayed", "rowwise", "block"])
def test_experts_equal_the_emulation(interpreted, recipe):
    sizes = jnp.array([530, 0, 70])  # more tiles than stages, none, and part of one
    x, w, dy = uneven(0, 600, 128), uneven(1, 3, 128, 128), uneven(2, 600, 128)

    def results():
        layer = fp8.Fp8GroupedLinear(3, 128, 128, recipe=recipe, use_bias=False, rngs=nnx.Rngs(0))
        layer.kernel[...] = w
        return ready(products(layer, x, dy, sizes))

    expected = results()
    with interpreted() as launched:
        assert_same(results(), expected)
    assert {"fp8_product_by_group", "fp8_product_summed_by_group"} <= set(launched)


def test_a_tile_in_no_group_is_skipped(interpreted):
    a, b = (jnp.asarray(normal(n, n, 128, 128), jnp.float8_e4m3fn) for n in (3, 2))
    groups, one = jnp.array([1, 2, 2]), jnp.ones(1)
    with interpreted():
        y = ready(matmul_kernel.times_kernels(a, one, b, one, groups, dtype=jnp.float32))
    assert_same(y[0], np.float32(a[0]) @ np.float32(b[1]).T)
    assert not y[1:].any()


@pytest.mark.parametrize(("recipe", "activation"), [("delayed", "silu"), ("block", "gelu_tanh")])
def test_a_gate_fused_with_its_casts_equals_the_emulation(interpreted, recipe, activation):
    x, dy = normal(0, 128, 128), normal(1, 128, 128)

    def results():
        options = {"activation": activation, "gated": True, "use_bias": False, "recipe": recipe}
        mlp = fp8.Fp8NormMLP(128, 256, rngs=nnx.Rngs(0), **options)
        step = fp8.value_and_grad(lambda mlp, x: (mlp(x) * dy).sum(), argnums=(0, 1))
        return tuple(ready(jax.tree.leaves((nnx.jit(step)(mlp, x), nnx.state(mlp, fp8.Fp8Meta)))))

    expected = results()
    with interpreted() as launched:
        # The last bit of an activation can flip an FP8 rounding. Dropping FP8 would give 25 dB.
        assert_same(results(), expected, db=60)
    assert any(name.startswith("fp8_cast") for name in launched)


@pytest.mark.parametrize("recipe", ["current", "block"])
def test_an_infinity_shows_as_nan(interpreted, recipe):
    x, dy = normal(0, 128, 128), normal(1, 128, 128)
    dy[3, 5] = np.inf
    with interpreted():
        _, dx, dw = ready(products(linear(normal(2, 128, 128), recipe), x, dy))
    assert np.isnan(dx[3]).all() and np.isnan(dw[:, 5]).all()


def test_a_shape_that_no_kernel_serves_falls_back_and_says_so(interpreted):
    x, w, dy = uneven(0, 100, 128), uneven(1, 128, 72), uneven(2, 100, 72)
    warn_once.cache_clear()  # An earlier test may have had this warning.
    with interpreted() as launched, pytest.warns(fp8.Fp8Warning, match="multiple of 128"):
        results = ready(products(linear(w, "block"), x, dy))
    assert "fp8_product" not in launched
    assert_same(results, oracle.linear(x, w, dy, "block"), db=45)  # multiplied in bfloat16


def test_a_planted_race_is_found(interpreted, monkeypatch):
    """Without its fence, the cast's copy to global memory may read what is still being written."""
    x = as_computed(jnp.asarray(normal(0, 1, 128, 128)))

    def cast():
        run = jax.jit(lambda x: cast_kernel.fused_cast(x, fmt=FORMATS["e4m3"], scaling="vector"))
        with interpreted():
            ready(run(x))

    cast()
    monkeypatch.setattr(plgpu, "commit_smem", lambda: None)
    with pytest.raises(Race):
        cast()


def test_the_first_use_passes_sound_kernels_and_names_a_wrong_one(interpreted, monkeypatch):
    with interpreted():
        scores = [first_use.agreement(case, H100) for case in first_use.cases(384, 128, 128)]
    assert min(scores) > first_use.MIN_AGREEMENT_DB + 6

    def two_cases():
        return itertools.islice(every_case(128, 128, 128), 5, 7)

    def in_the_interpreter(case, device):  # The check runs in a thread of its own.
        with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams()):
            return agreement(case, device)

    every_case, agreement = first_use.cases, first_use.agreement
    monkeypatch.setattr(first_use, "cases", two_cases)
    monkeypatch.setattr(first_use, "agreement", in_the_interpreter)
    monkeypatch.setattr(pipeline, "_scaled", lambda sums, _: 1e-4 * sums)
    with pytest.raises(fp8.UserError, match=r"disagree with XLA: block product \([^;]*use_kernels"):
        first_use.checked(dataclasses.replace(H100, attached=True))
