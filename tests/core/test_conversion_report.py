"""What `convert` says about a model in the style of published ones, and what it refuses."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from oracle import assert_same, normal

import nnx_fp8 as fp8

IDS = np.arange(24).reshape(2, 12)
WIDTH, HIDDEN, EXPERTS, VOCABULARY = 16, 24, 4, 40


class Einsum(nnx.Module):
    def __init__(self, equation, *shape):
        self.equation, self.w = equation, nnx.Param(jnp.asarray(normal(len(equation), *shape)) / 4)

    def __call__(self, x):
        return jnp.einsum(self.equation, x, self.w[...])


class Block(nnx.Module):
    def __init__(self, rngs):
        self.qkv = Einsum("btd,sndh->sbtnh", 3, 2, WIDTH, 8)
        self.out = Einsum("btnh,nhd->btd", 2, 8, WIDTH)
        self.router = nnx.Linear(WIDTH, EXPERTS, rngs=rngs)
        self.up = nnx.Param(rngs.normal((EXPERTS, WIDTH, HIDDEN)) / 4)
        self.down = nnx.Param(rngs.normal((HIDDEN, WIDTH)) / 4)

    def __call__(self, x):
        x += self.out(jax.nn.dot_product_attention(*self.qkv(x), is_causal=True))
        gates = jax.nn.softmax(self.router(x))
        return (
            x + jax.nn.silu(jnp.einsum("bte,btd,edf->btf", gates, x, self.up[...])) @ self.down[...]
        )


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.table = nnx.Param(rngs.normal((VOCABULARY, WIDTH)) / 4)
        self.blocks = nnx.List(Block(rngs) for _ in range(3))
        self.lm_head = Einsum("btd,dv->btv", WIDTH, VOCABULARY)

    def __call__(self, ids):
        x = self.table[...][ids]
        for block in self.blocks:
            x = nnx.remat(lambda block, x: block(x))(block, x)
        return self.lm_head(x)


def call(model):
    return model(IDS)


def flops_in(jaxpr, wanted):
    """Of the matmuls whose operands' dtypes are `wanted`, counted from their results' sizes."""
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            lhs, (summed, _) = equation.invars[0].aval, equation.params["dimension_numbers"][0]
            depth = math.prod(lhs.shape[axis] for axis in summed)
            total += 2 * depth * equation.outvars[0].aval.size * wanted(lhs.dtype)
        total += sum(flops_in(j, wanted) for j in jax.extend.core.jaxprs_in_params(equation.params))
    return total


@pytest.mark.parametrize("exclude", [None, ["lm_head", "*.router", "blocks.1.up"]])
def test_the_shares_equal_a_count_of_the_fp8_matmuls_in_the_jaxpr(exclude):
    model = Model()
    report = fp8.convert(model, "current", trace=call, exclude=exclude)
    with fp8.hardware.target("h100"):
        jaxpr = jax.make_jaxpr(call)(model).jaxpr
    in_fp8, everything = flops_in(jaxpr, lambda d: d.itemsize == 1), flops_in(jaxpr, lambda _: True)
    assert 0.5 < report.flop_share == in_fp8 / everything < 1

    state = nnx.to_flat_state(nnx.state(model, nnx.Param))
    sizes = {
        ".".join(map(str, path)).removesuffix(".kernel"): p.size for path, p in state if p.ndim > 1
    }
    assert sorted([*report.converted, *report.skipped]) == sorted(sizes)
    assert report.weight_share == sum(sizes[path] for path in report.converted) / sum(
        sizes.values()
    )
    assert len(report.skipped) == (6 if exclude else 1) and "no matmul" in report.skipped["table"]


@pytest.mark.slow
def test_it_trains_like_the_plain_model():
    def final_loss(recipe):
        model = Model()
        fp8.convert(model, recipe, trace=call, exclude="*.router")
        optimizer = nnx.Optimizer(model, optax.adam(2e-3), wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer):
            value, grads = fp8.value_and_grad(loss)(model)
            optimizer.update(model, grads)
            return value

        losses = [step(model, optimizer) for _ in range(10)]
        assert losses[-1] < 0.9 * losses[0] and fp8.is_warm(model)
        return losses[-1]

    def loss(model):
        return optax.softmax_cross_entropy_with_integer_labels(call(model), IDS + 1).mean()

    assert 0 < abs(final_loss("delayed") / final_loss(None) - 1) < 0.03


def test_without_a_trace_it_lists_what_it_could_not_see_and_the_remedy():
    report = fp8.convert(Model())
    assert report.flop_share is None and report.weight_share < 0.02
    assert len(report.skipped) == 2 + 3 * 4
    assert all("pass trace=" in reason for reason in report.skipped.values())
    assert "blocks.*.qkv.w (3)" in str(report) and len(str(report).splitlines()) < 16


def test_it_points_out_a_head_a_router_and_narrow_layers():
    doubtful = fp8.convert(Model(), trace=call).doubtful
    assert "head" in doubtful["lm_head.w"] and "router" in doubtful["blocks.2.router"]
    assert "too narrow" in doubtful["blocks.0.down"]
    wide = nnx.eval_shape(lambda: nnx.Dict(gate=nnx.Linear(512, 2048, rngs=nnx.Rngs(0))))
    assert not fp8.convert(wide).doubtful
    small = fp8.convert(Model(), trace=call, min_size=20).skipped
    assert small["blocks.0.down"] == "24 x 16 is below min_size=20"


@jax.custom_vjp
def custom(x, w):
    return x @ w


custom.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, dy: (dy @ saved[1].T, saved[0].T @ dy))
OUT_OF_REACH = {
    "changed first": lambda x, m: x @ (m.w[...] * (m.w[...] > 0)),
    "a custom gradient": lambda x, m: custom(x, m.w[...]),
    "a while loop": lambda x, m: lax.while_loop(lambda x: x.sum() > 1e9, lambda x: x @ m.w[...], x),
    "two Params": lambda x, m: x + (m.w[...] @ m.w[...]).sum(),
    "a vector": lambda x, m: x @ m.v[...],
}


@pytest.mark.parametrize("case", OUT_OF_REACH)
@pytest.mark.parametrize("also_plainly", [False, True])
def test_a_matmul_that_cannot_be_converted_is_listed(case, also_plainly):
    class Odd(nnx.Module):
        def __init__(self):
            self.w, self.v = nnx.Param(jnp.asarray(normal(0, 4, 4))), nnx.Param(jnp.ones(4))

        def __call__(self, x):
            return OUT_OF_REACH[case](x, self), x @ self.w[...] if also_plainly else None

    model, x = Odd(), jnp.asarray(normal(1, 2, 4))
    report = fp8.convert(model, trace=lambda model: model(x))
    name = "v" if case == "a vector" else "w (another matmul)" if also_plainly else "w"
    assert report.converted == ["w"] * also_plainly and "Fp8DotGeneral" in report.skipped[name]
    assert_same(model(x)[0], Odd()(x)[0])


def test_a_subclass_that_multiplies_by_hand_and_a_hook_of_ones_own_are_seen_by_a_trace():
    class ByHand(nnx.Linear):
        def __call__(self, x):
            return x @ self.kernel[...]

    class Hooked(nnx.Module):
        def __init__(self):
            self.w, self.dot = nnx.Param(jnp.ones((4, 4))), fp8.Fp8DotGeneral("current")

        def __call__(self, x):
            return self.dot(x, self.w[...], (((1,), (0,)), ((), ())))

    model = nnx.Sequential(ByHand(4, 4, rngs=nnx.Rngs(0)), Hooked())
    report = fp8.convert(model, "current", trace=lambda model: model(jnp.ones((2, 4))))
    assert (report.converted, report.skipped) == (["layers.1.dot", "layers.0.kernel"], {})
    assert report.weight_share == report.flop_share == 1


def test_a_trace_that_cannot_work_is_named_and_changes_nothing():
    model = Model()
    for trace in (model, IDS, lambda _: Model()(IDS)):
        with pytest.raises(fp8.UserError, match=r"trace=lambda model: model\(x\)"):
            fp8.convert(model, trace=trace)
    with pytest.raises(fp8.UserError, match="matches no layer"):
        fp8.convert(model, trace=call, exclude="haed")
    assert jax.tree.structure(model) == jax.tree.structure(Model())


def test_qwix_is_refused_by_name_before_and_after():
    def wrap(model):  # Qwix marks every module so, before it calls the model.
        for path, module in nnx.iter_modules(model):
            module.qwix_path = path

    before, after = Model(), Model()
    wrap(before)
    with pytest.raises(fp8.UserError, match="Qwix's LoRA"):
        fp8.convert(before)
    fp8.convert(after, trace=call)
    with pytest.raises(fp8.UserError, match="Qwix's LoRA"):
        wrap(after)


def test_an_export_for_a_gpu_has_fp8_matmuls_or_is_refused():
    layer, x = fp8.Fp8Linear(16, 16, rngs=nnx.Rngs(0)), normal(0, 4, 16)

    def exported(*platforms):
        return jax.export.export(jax.jit(lambda x: layer(x)), platforms=platforms)(x)

    assert_same(exported("cpu").call(x), layer(x))
    for platforms in (["cuda"], ["cpu", "tpu"]):
        with pytest.raises(fp8.UserError, match=r'hardware\.target\("h100"\)'):
            exported(*platforms)
    with fp8.hardware.target("h100"):
        dots = [
            line for line in exported("cuda").mlir_module().splitlines() if "dot_general %" in line
        ]
    assert len(dots) == 1 and dots[0].count("f8E4M3FN") == 2


def test_a_layers_name_cannot_act_on_the_terminal():
    model = nnx.Dict({"a\x1b[2J\nb": nnx.Linear(32, 32, rngs=nnx.Rngs(0))})
    assert r"  a\x1b[2J\nb" in repr(fp8.convert(model, "current")).splitlines()
