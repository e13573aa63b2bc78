import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import oracle
import pytest
from oracle import assert_same, normal

import nnx_fp8 as fp8
from nnx_fp8.numerics.formats import FORMATS

pytestmark = pytest.mark.optimized
TORCHAO = dict(np.load(oracle.REFERENCE / "torchao.npz"))


@pytest.mark.parametrize("fmt", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("how", ["cast", "round"])
@pytest.mark.rare_formats
def test_rounding_equals_ml_dtypes(fmt, how):
    every_bfloat16 = (np.arange(2**16, dtype=np.uint32) << 16).view(np.float32)
    x = every_bfloat16[np.isfinite(every_bfloat16)]
    # The neighbours of each tie would show a rounding done in two steps.
    x = np.concatenate([x, x * np.float32(1 + 2**-23), x * np.float32(1 - 2**-23)])
    expected = np.clip(x, -fmt.max, fmt.max).astype(fmt.dtype).astype(np.float32)
    actual = jax.jit(getattr(fmt, how))(x)
    np.testing.assert_array_equal(np.asarray(actual).astype(np.float32), expected)


@pytest.mark.parametrize("rule", ["up", "floor"])
@pytest.mark.parametrize("fmt", ["e4m3", "e5m2"])
def test_mxfp8_bytes_equal_torchao(fmt, rule):
    recipe = fp8.MXFP8Scaling(forward_format=fmt, scale_rounding=rule)
    q = fp8.quantize(TORCHAO["mx_input"], recipe)
    assert q.scale.dtype == jnp.float8_e8m0fnu
    for part in ("scale", "data"):
        expected = TORCHAO[f"mx_{fmt}_{rule}_{part}"]
        np.testing.assert_array_equal(np.asarray(getattr(q, part)).view(np.uint8), expected)


def test_up_rule_never_clips():
    x = np.zeros((4, 32), np.float32)
    x[:, 3] = [448, 449, 500, 630]
    scale = fp8.quantize(x, "mxfp8").scale
    assert np.asarray(scale).astype(np.float32).ravel().tolist() == [1, 2, 2, 2]


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("recipe", "operand", "scales"),
    [
        ("current", "grad", ()),
        ("rowwise", "input", (130, 1)),
        ("block", "input", (130, 6)),
        ("block", "kernel", (2, 6)),
        ("mxfp8", "input", (130, 23)),
    ],
)
def test_any_shape_matches_the_oracle_without_padding(recipe, operand, scales, axis):
    x = normal(0, 130, 712) * np.exp(2 * normal(1, 130, 712))
    x, scales = (x, scales) if axis else (x.T, scales[::-1])
    q = jax.jit(lambda x: fp8.quantize(x, recipe, axis, operand))(x)
    assert (q.data.shape, q.scale.shape, q.data.dtype.itemsize) == (x.shape, scales, 1)
    assert_same(q.dequantize(), oracle.quantized(x, recipe, operand, axis))


@pytest.mark.parametrize("recipe", ["rowwise", "block", "mxfp8"])
def test_zero_tiny_and_non_finite_rows_stay_apart(recipe):
    x = normal(0, 5, 32)
    x[0], x[1], x[2, 5], x[3, 5] = 0, np.sign(x[1]) * 1e-37, np.nan, np.inf
    y = np.asarray(jax.jit(lambda x: fp8.quantize(x, recipe).dequantize())(x))
    assert (y[0] == 0).all()
    assert_same(y[1], x[1], db=24)
    assert np.isnan(y[2:4, 5]).all()
    assert_same(y[4:], oracle.quantized(x[4:], recipe, "input", 1))


def test_gfx942_gets_the_fnuz_formats():
    x = normal(0, 4, 32)
    with fp8.hardware.target("gfx942"):
        forward, backward = (fp8.quantize(x, "current", operand=o) for o in ("input", "grad"))
        assert fp8.quantize(x, "mxfp8").data.dtype == jnp.float8_e4m3fn
    assert backward.data.dtype == jnp.float8_e5m2fnuz
    assert_same(forward.dequantize(), oracle.round_trip(x, ml_dtypes.float8_e4m3fnuz))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fp8.quantize(jnp.ones(3), "fp9"), "Unknown recipe 'fp9'.*delayed"),
        (lambda: fp8.quantize(jnp.ones(3), None), "needs a recipe"),
        (lambda: fp8.quantize(jnp.ones(3), "mxfp8", axis=1), "out of range"),
        (lambda: fp8.quantize(jnp.ones(3), "mxfp8", operand="weight"), "operand must be"),
        (lambda: fp8.quantize(jnp.ones(3, jnp.complex64), "current"), "complex"),
        (lambda: fp8.DelayedScaling(history_len=0), "history_len"),
        (lambda: fp8.DelayedScaling(margin=-1), "margin"),
        (lambda: fp8.CurrentScaling(grad_format="e3m4"), "grad_format must be"),
        (lambda: fp8.MXFP8Scaling(scale_rounding="nearest"), "scale_rounding"),
        (lambda: fp8.MXFP8Scaling(forward_format="e4m3fnuz"), "no FNUZ"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(fp8.UserError, match=message):
        make()


def test_formats_may_be_given_as_dtypes():
    recipe = fp8.CurrentScaling(forward_format=jnp.float8_e4m3fn, grad_format=np.dtype(oracle.E5M2))
    assert recipe == fp8.CurrentScaling()
