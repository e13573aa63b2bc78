"""NVFP4, against Transformer Engine's arithmetic and a NumPy oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import nnx
from fp8_helpers import NEAREST, eager_and_jitted, linear, products
from oracle import assert_same, decibels, normal, rotated

import nnx_fp8 as fp8
from nnx_fp8.backends.rotated_cast import quantize_rotated
from nnx_fp8.numerics.quantization import amax_of, quantize_along


@eager_and_jitted
@pytest.mark.optimized
@pytest.mark.parametrize(("operand", "block"), [("input", "1x16"), ("kernel", "16x16")])
def test_values_and_scales_are_transformer_engines_bit_for_bit(jit, operand, block):
    reference = np.load(oracle.REFERENCE / "nvfp4.npz")
    q = jit(lambda x: fp8.quantize(x, "nvfp4", operand=operand))(reference["x"])
    assert (q.data.dtype, q.scale.dtype) == (jnp.float4_e2m1fn, jnp.float8_e4m3fn)
    assert np.asarray(q.data, np.float32).tobytes() == reference[f"{block}_values"].tobytes()
    np.testing.assert_array_equal(np.asarray(q.scale).view(np.uint8), reference[f"{block}_scale"])
    assert q.tensor_scale == reference["tensor_scale"]
    np.testing.assert_array_equal(q.dequantize(), reference[f"{block}_dequantized"])


@pytest.mark.parametrize("shape", [(32, 48, 32), (21, 35, 7), (1, 1, 1)])
@pytest.mark.parametrize("switches", [True, False])
def test_the_three_products(shape, switches):
    rows, inputs, outputs = shape
    x, w, dy = normal(0, rows, inputs), normal(1, inputs, outputs), normal(2, rows, outputs)
    recipe = fp8.NVFP4Scaling(stochastic_rounding=False, hadamard=switches, square_blocks=switches)
    height, turn = (16, rotated) if switches else (1, lambda a: a)
    expected = (
        oracle.nvfp4(x) @ oracle.nvfp4(w.T, height).T,
        oracle.nvfp4(dy) @ oracle.nvfp4(w, height).T,
        oracle.nvfp4(turn(x).T) @ oracle.nvfp4(turn(dy).T).T,
    )
    assert_same(products(linear(w, recipe), x, dy), expected)


@pytest.mark.parametrize(("shape", "stochastic"), [((48, 24), False), ((2, 21, 5), True)])
@pytest.mark.rare_formats
def test_the_gpus_form_of_the_rotated_cast_equals_the_plain_one_bit_for_bit(shape, stochastic):
    # The two add in different orders, so these values have exact sums.
    x, seed = np.round(64 * normal(0, *shape) * np.exp(normal(1, *shape))), jnp.uint32(7)
    cast = fp8.NVFP4Scaling(stochastic_rounding=stochastic).table().kernel_grad.rhs
    plain = jax.jit(lambda x: quantize_along(x, cast, -2, seed=seed))(x)
    fused = jax.jit(lambda x: quantize_rotated(x, stochastic, amax_of, seed))

    def bits(q):
        return q.block, [(a.dtype, a.shape, np.float32(a).tobytes()) for a in jax.tree.leaves(q)]

    assert bits(fused(x)) == bits(plain)
    x[..., 3, 4] = np.nan
    assert np.isnan(fused(x).dequantize()[..., 3, 4]).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_shows_and_zeros_stay(bad):
    x = normal(0, 300, 200)
    x[7, 9] = bad
    assert np.isnan(fp8.quantize(x, "nvfp4").dequantize()[7, 9])
    layer, zeros = linear(normal(1, 200, 200), "nvfp4"), np.zeros_like(x)
    assert np.isnan(products(layer, x, zeros)[0][7]).all()
    assert all(np.isnan(grad).any() for grad in products(layer, zeros, x)[1:])
    assert not any(result.any() for result in products(layer, zeros, zeros))


def rounded_gradient(layer, dy, **options):
    """The kernel is the identity, so the input's gradient is the rounded `dy`."""
    return fp8.grad(lambda m, x, dy: (m(x) * dy).sum(), argnums=1, **options)(layer, 0 * dy, dy)


def identity(recipe="nvfp4"):
    return linear(np.eye(32, dtype="f4"), recipe)


@pytest.mark.parametrize(("recipe", "unbiased"), [("nvfp4", True), (NEAREST, False)])
def test_only_stochastic_rounding_is_right_on_average(recipe, unbiased):
    dy, steps = normal(0, 16, 32), 2000

    @nnx.scan(in_axes=nnx.Carry, out_axes=(nnx.Carry, 0), length=steps)
    def draw(layer):
        return layer, rounded_gradient(layer, dy)

    draws = np.asarray(draw(identity(recipe))[1], np.float64)
    # A value lies between neighbours that are at most 2/6 of its block's amax apart.
    sigma = np.abs(dy).reshape(-1, 16).max(1).repeat(16).reshape(dy.shape) / 6 / steps**0.5
    assert (np.abs(draws.mean(0) - dy) < 4 * sigma).all() == unbiased


def test_the_hadamard_transform_tames_a_token_that_is_an_outlier_in_both_operands():
    x, w, dy = normal(0, 64, 64), normal(1, 64, 64), normal(2, 64, 64)
    x[3], dy[3] = 10 * x[3], 10 * dy[3]

    def quality(hadamard):
        return decibels(
            products(linear(w, fp8.NVFP4Scaling(hadamard=hadamard)), x, dy)[2], x.T @ dy
        )

    assert quality(True) > quality(False) + 3


@pytest.mark.slow
def test_random_bits_differ_by_step_layer_microbatch_and_shard_but_not_under_remat():
    dy = normal(0, 16, 32)

    def all_differ(*draws):
        return len({np.asarray(draw).tobytes() for draw in draws}) == len(draws)

    layer = identity()
    first = rounded_gradient(layer, dy)
    assert all_differ(first, rounded_gradient(layer, dy))

    def loss(layer, x):
        return (jax.checkpoint(lambda layer, x: layer(x))(layer, x) * dy).sum()

    np.testing.assert_array_equal(fp8.grad(loss, argnums=1)(identity(), 0 * dy), first)

    def side_by_side(layers, xs):
        stack, single = layers
        return (jax.vmap(lambda m, x: m(x))(stack, xs[:2]) * dy).sum() + (single(xs[2]) * dy).sum()

    layers = nnx.vmap(lambda: identity(), axis_size=2)(), identity()
    assert all_differ(*fp8.grad(side_by_side, argnums=1)(layers, jnp.zeros((3, *dy.shape))))

    def by_microbatch(layer, xs, which):
        return (layer(xs[which[0]]) * dy).sum()

    step = fp8.grad(by_microbatch, argnums=1, microbatches=2)
    assert all_differ(*step(identity(), jnp.zeros((2, *dy.shape)), jnp.arange(2)))

    twice, mesh = np.concatenate([dy, dy]), jax.make_mesh((2,), ("x",))
    assert all_differ(*np.split(rounded_gradient(identity(), twice), 2))
    per_shard = jax.shard_map(
        lambda dy: rounded_gradient(identity(), dy), in_specs=jax.P("x"), out_specs=jax.P("x")
    )
    with jax.set_mesh(mesh):
        both = jax.jit(per_shard)(jax.device_put(twice, jax.P("x")))
    assert all_differ(*np.split(np.asarray(both), 2))


@pytest.mark.slow
def test_experts_einsums_and_convert():
    x, dy, sizes = normal(0, 40, 32), normal(2, 40, 16), np.array([16, 0, 24])
    experts = fp8.Fp8GroupedLinear(3, 32, 16, recipe=NEAREST, use_bias=False, rngs=nnx.Rngs(0))
    w, groups = np.asarray(experts.kernel[...]), np.repeat(np.arange(3), sizes)
    y, dx, dw = products(experts, x, dy, sizes)
    kernels = np.stack([oracle.nvfp4(kernel, 16) for kernel in w])[groups]
    assert_same(y, np.einsum("ri,rio->ro", oracle.nvfp4(x), kernels))
    assert_same(dx, np.einsum("ro,rio->ri", oracle.nvfp4(dy), kernels))
    assert 14 < decibels(dw, [x[groups == g].T @ dy[groups == g] for g in range(3)]) < 22

    layer = nnx.Einsum("bd,dhk->bhk", (32, 2, 8), rngs=nnx.Rngs(0))
    fp8.convert(layer, "nvfp4")
    kernel = np.asarray(layer.kernel[...]).reshape(32, 16)
    assert_same(layer(x).reshape(40, 16), oracle.nvfp4(x) @ oracle.nvfp4(kernel, 16))
    report = fp8.diagnose(lambda m, x: (m(x) ** 2).mean(), layer, x, candidates=[])
    assert 0.1 < report.layers[0].error < 0.3 and "damages" not in repr(report)


def test_e2m1_belongs_to_nvfp4_alone():
    with pytest.raises(fp8.UserError, match="only e2m1"):
        fp8.NVFP4Scaling(grad_format="e5m2")
    with pytest.raises(fp8.UserError, match="only e2m1"):
        fp8.CurrentScaling(forward_format="e2m1")
