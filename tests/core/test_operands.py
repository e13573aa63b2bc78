"""Operands that are cast before the matmul, products that stay out of FP8, and new recipes."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import nnx
from fp8_helpers import every_recipe, histories, linear, products
from oracle import E4M3, assert_same, normal

import nnx_fp8 as fp8
from nnx_fp8 import backends
from nnx_fp8.ops.matmul import Matmul, Request
from nnx_fp8.recipes import resolve

X, W, DY = normal(0, 24, 160), normal(1, 160, 48), normal(2, 24, 48)
SWITCHES = ("quantize_forward", "quantize_input_grad", "quantize_kernel_grad")


def matmul_of(recipe, device="cpu"):
    row = fp8.hardware.lookup(device)
    return Matmul(row.table(resolve(recipe)), backends.choose(row), jnp.float32)


@every_recipe
@pytest.mark.parametrize("device", ["cpu", "b200"])
@pytest.mark.slow
def test_a_quantized_kernel_or_input_is_multiplied_as_it_is(recipe, device):
    matmul, db = matmul_of(recipe, device), 48 if (recipe, device) == ("block", "b200") else 110
    qx, qw = fp8.quantize(X, recipe), fp8.quantize(W, recipe, axis=0, operand="kernel")
    stored_x, stored_w = np.asarray(qx.dequantize()), np.asarray(qw.dequantize())
    y = oracle.linear(X, W, DY, recipe)[0]

    @jax.jit
    def run(qx, qw):
        y_of_x, pull_x = jax.vjp(lambda x: matmul(x, qw, Request()), X)
        y_of_w, pull_w = jax.vjp(lambda w: matmul(qx, w, Request()), W)
        return y_of_x, y_of_w, matmul(qx, qw, Request()), *pull_x(DY), *pull_w(DY)

    # A gradient sums along the other axis, for which the stored values may be cast again.
    dx, dw = oracle.linear(X, stored_w, DY, recipe)[1], oracle.linear(stored_x, W, DY, recipe)[2]
    assert_same(run(qx, qw), (y, y, y, dx, dw), db)


def test_a_kernel_may_be_stored_in_another_recipe_than_its_inputs():
    qw = fp8.quantize(W, "block", axis=0, operand="kernel")
    expected = oracle.round_trip(X, E4M3) @ oracle.quantized(W, "block", "kernel", 0)
    assert_same(matmul_of("current")(X, qw, Request()), expected)


def test_scales_along_the_wrong_axis_are_refused():
    with pytest.raises(fp8.UserError, match=r"axis=-2, operand='kernel'"):
        matmul_of("rowwise")(X, fp8.quantize(W, "rowwise", axis=-1), Request())


@pytest.mark.parametrize("recipe", ["current", "mxfp8"])
def test_one_cast_serves_several_matmuls_and_its_gradient_reaches_the_array(recipe):
    matmul = matmul_of(recipe, "b200")

    def twice(x):
        operand = matmul.cast(x, "input")
        return ((matmul(operand, W, Request()) + matmul(operand, 2 * W, Request())) * DY).sum()

    assert_same(jax.jit(jax.grad(twice))(X), 3 * oracle.linear(X, W, DY, recipe)[1])
    casts = jax.jit(twice).lower(X).as_text().count("optimization_barrier")
    assert casts == 3  # the input once, and each kernel


@pytest.mark.parametrize("recipe", ["delayed", "block"])
@pytest.mark.parametrize("on", list(itertools.product([True, False], repeat=3))[1:], ids=str)
def test_a_product_that_is_switched_off_is_the_plain_layers(recipe, on):
    x, dy = X.astype(jnp.bfloat16), DY.astype(jnp.bfloat16)
    partial = type(resolve(recipe))(**dict(zip(SWITCHES, on, strict=True)))
    layer = linear(W, partial, dtype=jnp.bfloat16)
    ours = products(layer, x, dy)
    plain, whole = (products(linear(W, r, dtype=jnp.bfloat16), x, dy) for r in (None, recipe))
    for quantized, actual, without, with_fp8 in zip(on, ours, plain, whole, strict=True):
        np.testing.assert_array_equal(actual, with_fp8 if quantized else without)
    # An operand that is never cast has no history to stay empty.
    assert len(histories(layer)) == (min(3, 2 * sum(on)) if recipe == "delayed" else 0)
    assert fp8.is_warm(layer)


def test_experts_can_leave_a_product_out_too():
    def run(recipe):
        layer = fp8.Fp8GroupedLinear(2, 160, 48, recipe=recipe, rngs=nnx.Rngs(0))
        return products(layer, X, DY, np.array([10, 14]))

    ours = run(fp8.RowwiseScaling(quantize_kernel_grad=False))
    assert_same(ours, (*run("rowwise")[:2], run(None)[2]))


def test_a_recipe_with_a_new_block_size_is_one_class():
    class Block40(fp8.BlockScaling):
        name = "block40"
        block = 40

    def blocks(a, height, width):
        out = np.zeros(a.shape)
        for i, j in itertools.product(range(0, len(a), height), range(0, a.shape[1], width)):
            out[i : i + height, j : j + width] = oracle.round_trip(
                a[i : i + height, j : j + width], E4M3
            )
        return out

    w = blocks(W, 40, 40)
    expected = blocks(X, 1, 40) @ w, blocks(DY, 1, 40) @ w.T, blocks(X, 40, 1).T @ blocks(DY, 40, 1)
    assert_same(products(linear(W, Block40()), X, DY), expected)
    assert fp8.quantize(X, Block40()).scale.shape == (24, 4)
    experts = fp8.Fp8GroupedLinear(1, 160, 48, recipe=Block40(), rngs=nnx.Rngs(0))
    with pytest.raises(fp8.UserError, match="multiple of 40, not 128"):
        experts(X, [24])
