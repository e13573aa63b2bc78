"""One layer, shared over inputs of amax 20, 50, 30 and 40, under each of JAX's transforms."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import nnx
from fp8_helpers import eager_and_jitted, entries, histories
from fp8_helpers import linear as built
from jax import P, lax
from jax.sharding import AxisType
from oracle import E4M3, E5M2, assert_same, normal

import nnx_fp8 as fp8
from nnx_fp8.sharding import make_mesh

XS = np.stack([normal(i, 8, 16, amax=amax) for i, amax in enumerate([20, 50, 30, 40])])
DYS = np.stack([normal(i + 4, 8, 4, amax=amax) for i, amax in enumerate([6, 5, 9, 4])])
W = normal(8, 16, 4)
# The layer starts with records that fit them all, so every way of batching has the same scales.
EXPECTED = oracle.round_trip(XS, E4M3, 64).reshape(32, 16).T @ oracle.round_trip(
    DYS, E5M2, 16
).reshape(32, 4)


class ByHand(nnx.Module):
    """Has the names of an `Fp8Linear`, once it is converted."""

    def __init__(self, kernel):
        self.kernel = nnx.Param(jnp.asarray(kernel))

    def __call__(self, x, out_sharding=None):
        return jnp.einsum("io,...i->...o", self.kernel[...], x, out_sharding=out_sharding)

    input_meta = property(lambda self: self.fp8_sites["kernel"].input_meta)
    kernel_meta = property(lambda self: self.fp8_sites["kernel"].kernel_meta)
    grad_meta = property(lambda self: self.fp8_sites["kernel"].grad_meta)


def by_hand(kernel, recipe="delayed"):
    layer = ByHand(kernel)
    fp8.convert(layer, recipe, trace=lambda layer: layer(XS[0]))
    return layer


@pytest.fixture(params=[built, pytest.param(by_hand, marks=pytest.mark.slow)])
def linear(request):
    return request.param


def warm_layer(linear):
    layer = linear(W)
    for meta, amax in [(layer.input_meta, 64), (layer.grad_meta, 16), (layer.kernel_meta, 8)]:
        meta[...] = meta[...].at[0].set(amax)
    return layer


def check(layer, kernel_grad, expected=EXPECTED):
    assert entries(layer.input_meta) == [50, 64]
    assert entries(layer.grad_meta) == [9, 16]
    assert entries(layer.kernel_meta) == [np.abs(W).max(), 8]
    assert_same(kernel_grad, expected)


def mesh_of(kind, shape=(4,), names=("data",)):
    return jax.make_mesh(shape, names, (kind,) * len(shape), devices=jax.devices("cpu")[:4])


def one(layer, x, dy):
    return (layer(x) * dy).sum()


def each(f):
    return lambda layer, xs, dys: sum(f(layer, x, dy) for x, dy in zip(xs, dys, strict=True))


def lax_scan(layer, xs, dys):
    return lax.scan(lambda total, pair: (total + one(layer, *pair), None), 0.0, (xs, dys))[0]


def nnx_scan(layer, xs, dys):
    return nnx.scan(one, in_axes=(None, 0, 0), out_axes=0)(layer, xs, dys).sum()


def nnx_scan_carried(layer, xs, dys):
    def body(layer, x, dy):
        return layer, one(layer, x, dy)

    return nnx.scan(body, in_axes=(nnx.Carry, 0, 0))(layer, xs, dys)[1].sum()


def cond(layer, x, dy):
    untaken = lambda layer, x, dy: one(layer, 1000 * x, dy)  # noqa: E731
    return nnx.cond(jnp.abs(x).max() < 100, one, untaken, layer, x, dy)


def vmap(layer, xs, dys):
    return jax.vmap(lambda x, dy: one(layer, x, dy))(xs, dys).sum()


def nested_vmap(layer, xs, dys):
    halves = (a.reshape(2, 2, *a.shape[1:]) for a in (xs, dys))
    return nnx.vmap(vmap, in_axes=(None, 0, 0))(layer, *halves).sum()


def vmap_of_scan(layer, xs, dys):
    halves = (a.reshape(2, 2, *a.shape[1:]) for a in (xs, dys))
    return jax.vmap(lambda x, dy: lax_scan(layer, x, dy))(*halves).sum()


def shard_map(layer, xs, dys, check_vma=True):
    return jax.shard_map(
        lambda *args: lax.psum(one(*args), "data"),
        mesh=mesh_of(AxisType.Auto),
        in_specs=(P(), P("data"), P("data")),
        out_specs=P(),
        check_vma=check_vma,
    )(layer, xs, dys)


LOSSES = {
    "reuse": each(one),
    "lax.scan": lax_scan,
    "nnx.scan": nnx_scan,
    "nnx.scan carried": nnx_scan_carried,
    "remat": each(nnx.remat(one)),
    "remat saving FP8": each(jax.checkpoint(one, policy=fp8.SAVE_FP8)),
    "inner jit": each(nnx.jit(one)),
    "cond": each(cond),
    "vmap": vmap,
    "nested vmap": nested_vmap,
    "vmap of scan": vmap_of_scan,
    "shard_map": shard_map,
}


@eager_and_jitted
@pytest.mark.parametrize("name", LOSSES)
def test_one_entry_and_right_gradients(linear, jit, name):
    layer = warm_layer(linear)
    check(layer, jit(fp8.grad(LOSSES[name]))(layer, XS, DYS)["kernel"][...])


@pytest.mark.parametrize("rows", [("data", "fsdp"), "fsdp"])
def test_a_shard_map_with_an_axis_that_the_rows_do_not_vary_over(linear, rows):
    def loss(layer, xs, dys):
        summed = lambda *args: lax.psum(each(one)(*args), rows)  # noqa: E731
        specs = {"in_specs": (P(), P(rows), P(rows)), "out_specs": P()}
        return jax.shard_map(summed, mesh=make_mesh("fsdp=2"), **specs)(layer, xs, dys)

    layer = warm_layer(linear)
    check(layer, nnx.jit(fp8.grad(loss))(layer, XS, DYS)["kernel"][...])


@eager_and_jitted
def test_microbatches(linear, jit):
    layer = warm_layer(linear)
    grads = jit(fp8.grad(lambda *args: 4 * one(*args), microbatches=4))(layer, XS, DYS)
    check(layer, grads["kernel"][...])


@eager_and_jitted
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("microbatches", [1, 2])
def test_meshes(linear, jit, kind, microbatches):
    with jax.set_mesh(mesh_of(kind, (2, 2), ("data", "model"))):
        layer = warm_layer(linear)
        layer.kernel.set_value(jax.device_put(W, P(None, "model")))
        xs, dys = jax.device_put(XS, P("data")), jax.device_put(DYS, P("data", None, "model"))
        step = fp8.grad(lambda *args: microbatches * one(*args), microbatches=microbatches)
        grad = jit(step)(layer, xs, dys)["kernel"][...]
    check(layer, grad)
    if kind == AxisType.Explicit:
        assert grad.sharding.spec == P(None, "model")


@eager_and_jitted
def test_per_example_gradients(linear, jit):
    layer = warm_layer(linear)
    grads = jit(nnx.vmap(fp8.grad(one), in_axes=(None, 0, 0)))(layer, XS, DYS)
    assert grads["kernel"].shape == (4, 16, 4)
    check(layer, grads["kernel"][...].sum(0))


@eager_and_jitted
@pytest.mark.parametrize(("check_vma", "microbatches"), [(True, 1), (False, 1), (True, 2)])
def test_grad_inside_shard_map(linear, jit, check_vma, microbatches):
    def step(layer, x, dy):
        loss = lambda *args: microbatches * one(*args)  # noqa: E731
        grad = fp8.grad(loss, microbatches=microbatches)(layer, x[0], dy[0])["kernel"][...]
        return grad if check_vma else lax.psum(grad, "data"), layer.input_meta[...][None, 0]

    layer = warm_layer(linear)
    grad, newest = jit(
        nnx.shard_map(
            step,
            mesh=mesh_of(AxisType.Auto),
            in_specs=(P(), P("data"), P("data")),
            out_specs=(P(), P("data")),
            check_vma=check_vma,
        )
    )(layer, XS, DYS)
    check(layer, grad)
    assert newest.tolist() == [50] * 4


def stacked(linear, count, inputs, outputs):
    return nnx.vmap(lambda kernel: linear(kernel))(normal(9, count, inputs, outputs) / 4)


@eager_and_jitted
@pytest.mark.parametrize("grad_inside", [True, False])
def test_an_ensemble_keeps_a_history_per_member(linear, jit, grad_inside):
    ensemble = stacked(linear, 4, 16, 4)
    step = nnx.vmap(fp8.grad(one)) if grad_inside else fp8.grad(lambda *a: nnx.vmap(one)(*a).sum())
    jit(step)(ensemble, XS, DYS)
    assert ensemble.input_meta.amax_history[:, :2].tolist() == [[20, 0], [50, 0], [30, 0], [40, 0]]
    assert ensemble.grad_meta.amax_history[:, 0].tolist() == [6, 5, 9, 4]


@eager_and_jitted
def test_scanned_layers_equal_unrolled_ones(linear, jit):
    stack = stacked(linear, 3, 16, 16)
    unrolled = nnx.Sequential(*(jax.tree.map(lambda a, i=i: a[i], stack) for i in range(3)))
    scan = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    step = jit(fp8.grad(lambda m, x: (scan(x, m) ** 2).sum()))
    for x in XS[:2]:
        actual = step(stack, x)
        expected = fp8.grad(lambda m, x: (m(x) ** 2).sum())(unrolled, x)
    for i, layer in enumerate(unrolled.layers):
        assert_same(actual["kernel"][i], expected["layers"][i]["kernel"][...])
        for path, history in histories(layer).items():
            np.testing.assert_allclose(histories(stack)[path][i], history, rtol=1e-6)


@eager_and_jitted
def test_vmap_of_a_batched_cond_is_refused(linear, jit):
    def loss(layer, xs, dys):
        branch = lambda x, dy: lax.cond(x.max() > 30, lambda: one(layer, x, dy), lambda: 0.0)  # noqa: E731
        return jax.vmap(branch)(xs, dys).sum()

    layer = warm_layer(linear)
    with pytest.raises(fp8.UserError, match="vmap of a cond"):
        jit(fp8.grad(loss))(layer, XS, DYS)
    assert entries(layer.input_meta) == [64]


@eager_and_jitted
def test_a_gradient_outside_unchecked_shard_map_is_refused(linear, jit):
    with pytest.raises(fp8.UserError, match=r"outside shard_map\(check_vma=False\)"):
        jit(fp8.grad(lambda *a: shard_map(*a, check_vma=False)))(warm_layer(linear), XS, DYS)


def test_a_use_under_stop_gradient_is_not_observed(linear):
    layer = linear(W)
    fp8.grad(lambda m: (m(XS[0]) * lax.stop_gradient(m(XS[1]))).sum())(layer)
    assert entries(layer.input_meta) == [20]


@pytest.mark.parametrize("recipe", ["delayed", "mxfp8"])
def test_an_explicitly_sharded_contraction_takes_out_sharding(linear, recipe):
    def step(layer, x, **options):
        return fp8.value_and_grad(lambda m, x: (m(x, **options) ** 2).sum(), argnums=(0, 1))(
            layer, x
        )

    expected = step(linear(W, recipe), XS)
    with jax.set_mesh(mesh_of(AxisType.Explicit, (2, 2), ("data", "model"))):
        layer = linear(W, recipe)
        layer.kernel.set_value(jax.device_put(W, P("model")))
        x = jax.device_put(XS, P(None, "data", "model"))
        actual = nnx.jit(lambda m, x: step(m, x, out_sharding=P(None, "data")))(layer, x)
    assert_same(tuple(jax.tree.leaves(actual)), tuple(jax.tree.leaves(expected)))
    assert actual[1][1].sharding == x.sharding
