"""Convolutions that are matmuls, and reports that count the others."""

import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import nnx
from fp8_helpers import products
from jax import lax
from oracle import E4M3, E5M2, assert_same, normal

import nnx_fp8 as fp8


@pytest.mark.parametrize(
    ("sizes", "window", "options"),
    [
        ((5, 6), (1, 1), {"strides": 2, "padding": 1}),
        ((9, 8), (4, 2), {"strides": (4, 2), "padding": "VALID"}),
        ((7,), (3,), {"strides": 3}),
    ],
)
def test_it_equals_a_plain_convolution_of_the_rounded_operands(sizes, window, options):
    plain = nnx.Conv(4, 8, window, use_bias=False, **options, rngs=nnx.Rngs(0))
    layer, x = nnx.clone(plain), normal(0, 2, *sizes, 4).clip(-1.3, 1.3)  # Any crop has this amax.
    assert fp8.convert(layer, "delayed").converted == [""] and layer.recipe.name == "delayed"
    dy = normal(1, *plain(x).shape)
    plain.kernel[...] = jnp.float32(oracle.round_trip(plain.kernel[...], E4M3))
    rounded = np.float32(oracle.round_trip(x, E4M3)), np.float32(oracle.round_trip(dy, E5M2))
    assert_same(products(layer, x, dy), products(plain, *rounded))
    fp8.convert(layer, None)
    assert layer.conv_general_dilated is lax.conv_general_dilated


def test_the_others_are_left_and_count_among_the_flops():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Conv(8, 8, (3, 3), rngs=rngs),
        nnx.Conv(8, 8, (1, 1), rngs=rngs),
        nnx.Conv(8, 8, (1, 1), feature_group_count=2, rngs=rngs),
        nnx.ConvTranspose(8, 8, (2, 2), (2, 2), rngs=rngs),
    )

    def trace(model):
        return model(jnp.ones((1, 4, 4, 8)))

    report = fp8.convert(model, trace=trace)
    assert report.converted == ["layers.1"]
    assert list(report.skipped) == ["layers.0", "layers.2", "layers.3"]
    assert report.flop_share == pytest.approx(1 / (9 + 1 + 1 / 2 + 4))
    assert fp8.convert(model.layers[0], trace=trace).flop_share == 0

    again = fp8.convert(model, exclude="layers.1", trace=trace)
    assert again.skipped["layers.1"].startswith("excluded, and stays in FP8 (delayed)")
    assert (again.converted, again.flop_share) == ([], report.flop_share)


def test_a_call_that_is_no_matmul_any_more_is_refused():
    layer = nnx.Conv(4, 4, 2, 2, rngs=nnx.Rngs(0))
    fp8.convert(layer)
    layer.strides = 1
    with pytest.raises(fp8.UserError, match="no matmul of patches"):
        layer(jnp.ones((1, 4, 4)))
