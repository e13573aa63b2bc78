"""`Fp8DotGeneral`, `Fp8Einsum` and `fast_dot_general`."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import nnx
from fp8_helpers import NEAREST, eager_and_jitted, entries, every_recipe, products
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import E4M3, E5M2, assert_same, normal

import nnx_fp8 as fp8


@st.composite
def contractions(draw):
    """Axis names for both operands, in any order, and a size for each name."""
    batch, contracted, left, right = (
        n[: draw(st.integers(0, 2))] for n in ("ab", "kl", "mn", "pq")
    )
    sizes = {n: draw(st.sampled_from([2, 1, 3])) for n in "ablnq"}
    sizes |= {n: draw(st.sampled_from([5, 33, 1, 50])) for n in "kmp"}
    lhs = "".join(draw(st.permutations(batch + contracted + left)))
    rhs = "".join(draw(st.permutations(batch + contracted + right)))
    return lhs, rhs, batch, contracted, sizes


@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(case=contractions(), dtype=st.sampled_from([jnp.float32, jnp.bfloat16, jnp.float16]))
@every_recipe
@pytest.mark.slow
def test_any_contraction_matches_the_oracle(recipe, case, dtype):
    lhs, rhs, batch, contracted, sizes = case
    left, right = ("".join(n for n in side if n not in batch + contracted) for side in (lhs, rhs))
    names = (lhs, rhs, batch + left + right)
    x, w, dy = (
        np.asarray(normal(i, *(sizes[n] for n in side))).astype(dtype)
        for i, side in enumerate(names)
    )
    dims = [[[side.index(n) for n in axes] for side in (lhs, rhs)] for axes in (contracted, batch)]

    def loss(dot, x, w):
        y = dot(x, w, dims)
        return (y * dy).sum(), y

    step = nnx.jit(fp8.grad(loss, argnums=(1, 2), has_aux=True))
    (dx, dw), y = step(fp8.Fp8DotGeneral(recipe), x, w)
    assert y.dtype == dx.dtype == dw.dtype == dtype

    def matrices(a, side, rows, columns):
        a = np.einsum(f"{side}->{batch}{rows}{columns}", np.asarray(a).astype(np.float32))
        return a.reshape([int(np.prod([sizes[n] for n in g])) for g in (batch, rows, columns)])

    layouts = [(lhs, left, contracted), (rhs, contracted, right), (names[2], left, right)]
    x, w, dy = (matrices(a, *layout) for a, layout in zip((x, w, dy), layouts, strict=True))
    if recipe in ("delayed", "current"):
        x, w, dy = map(oracle.round_trip, (x, w, dy), (E4M3, E4M3, E5M2))
        expected = x @ w, dy @ w.swapaxes(1, 2), x.swapaxes(1, 2) @ dy
    elif recipe == NEAREST:  # Its outer scale is one for the whole batch.
        expected = oracle.linear(x, w, dy, recipe)
    else:
        each = [oracle.linear(*operands, recipe) for operands in zip(x, w, dy, strict=True)]
        expected = tuple(map(np.stack, zip(*each, strict=True)))
    actual = matrices(y, *layouts[2]), matrices(dx, *layouts[0]), matrices(dw, *layouts[1])
    assert_same(actual, expected, db={jnp.float32: 110, jnp.float16: 65, jnp.bfloat16: 47}[dtype])


@pytest.mark.parametrize(
    ("equation", "x_shape", "w_shape"),
    [
        ("btd,dhk->bthk", (2, 3, 8), (8, 2, 4)),
        ("btd,hdk->hbkt", (2, 3, 8), (2, 8, 4)),
        ("...hk,hkd->...d", (2, 3, 2, 4), (2, 4, 8)),
        ("ebd,edf->ebf", (1, 3, 8), (2, 8, 4)),
        ("bd,df->fb", (3, 8), (8, 4)),
    ],
)
def test_einsum_matches_numpy_and_files_each_amax_rightly(equation, x_shape, w_shape):
    x = normal(0, *x_shape, amax=7)
    layer = fp8.Fp8Einsum(equation, w_shape, rngs=nnx.Rngs(0))
    stock = nnx.Einsum(equation, w_shape, rngs=nnx.Rngs(0))
    plain = fp8.Fp8Einsum(equation, w_shape, recipe=None, rngs=nnx.Rngs(0))
    np.testing.assert_array_equal(plain(x), stock(x))
    dy = normal(1, *stock(x).shape)

    qx, qw, qdy = map(oracle.round_trip, (x, stock.kernel[...], dy), (E4M3, E4M3, E5M2))
    y, pull_back = jax.vjp(lambda x, w: jnp.einsum(equation, x, w), qx, qw)
    assert_same(products(layer, x, dy), (y, *pull_back(qdy.astype(np.float32))))
    assert entries(layer.einsum_op.input_meta) == [7]


@eager_and_jitted
def test_dot_general_in_jnp_einsum_never_uses_a_stale_trace(jit):
    x, w = normal(0, 8, 8, amax=3), normal(1, 8, 8, amax=3)
    dot = fp8.Fp8DotGeneral()
    call = jit(lambda dot, x, w: jnp.einsum("ab,bc->ac", x, w, _dot_general=dot))
    assert_same(call(dot, x, w), oracle.round_trip(x, E4M3) @ oracle.round_trip(w, E4M3))
    for factor in (3, 5):
        fp8.grad(lambda *args: call(*args).sum())(dot, factor * x, factor * w)
        fp8.freeze(dot)
        qx, qw = (oracle.round_trip(a, E4M3, 3 * factor) for a in (x, w))
        assert_same(call(dot, x, w), qx @ qw)
    fp8.reset(dot)
    assert_same(call(dot, x, w), oracle.round_trip(x, E4M3) @ oracle.round_trip(w, E4M3))
    fp8.convert(dot, None)
    assert_same(call(dot, x, w), x @ w)


def test_mismatched_axes_are_refused_although_their_product_fits():
    with pytest.raises(TypeError, match="contracting dimensions"):
        fp8.Fp8DotGeneral()(jnp.ones((2, 3)), jnp.ones((3, 2)), (((0, 1), (0, 1)), ((), ())))


def test_fast_dot_general_is_fast_in_the_primal_only():
    x, w = normal(0, 3, 4), normal(1, 4, 5)

    def dot(x, w):
        return fp8.fast_dot_general(x, w, (((1,), (0,)), ((), ())))

    def by_jvp(x, w):
        return jax.jvp(dot, (x, w), (2 * x, w))

    def by_grad(x, w):
        return jax.value_and_grad(lambda x, w: dot(x, w).sum(), (0, 1))(x, w)

    ones = np.ones((3, 5))
    assert_same(by_jvp(x, w), (x @ w, 3 * x @ w))
    assert_same(by_grad(x, w)[1], (ones @ w.T, x.T @ ones))
    for transformed in (by_jvp, by_grad):
        dots = [
            line
            for line in jax.jit(transformed).lower(x, w).as_text().splitlines()
            if "dot_g" in line
        ]
        assert ["HIGHEST" in line for line in dots] == [False, True, True]
