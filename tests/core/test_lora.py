"""Kernels stored in FP8, and adapters, on every kind of layer."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from flax import nnx
from fp8_helpers import eager_and_jitted, linear
from oracle import assert_same, normal

import nnx_fp8 as fp8
from nnx_fp8.conversion import jaxprs, lora
from nnx_fp8.errors import warn_once
from nnx_fp8.layers import weights


class ByHand(nnx.Module):
    def __init__(self):
        self.w, self.flipped = nnx.Param(normal(5, 2, 8, 4) / 3), nnx.Param(normal(6, 8, 8) / 3)

    def __call__(self, x):
        return jnp.einsum("bd,hdk->bhk", x, self.w[...]).reshape(x.shape) @ self.flipped[...].T


class Everything(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.norm = nnx.LayerNorm(8, rngs=rngs)
        self.general = nnx.LinearGeneral(8, (2, 4), rngs=rngs)
        self.einsum = nnx.Einsum("...hk,khd->...d", (4, 2, 8), rngs=rngs)
        self.experts = fp8.Fp8GroupedLinear(2, 8, 8, recipe=None, rngs=rngs)
        self.stack = nnx.vmap(lambda key: nnx.Linear(8, 8, rngs=nnx.Rngs(key)))(
            jax.random.split(rngs(), 2)
        )
        self.mlp = fp8.Fp8NormMLP(
            8, 16, activation="silu", gated=True, use_bias=False, recipe=None, rngs=rngs
        )

    def __call__(self, x):
        x = self.experts(self.einsum(self.general(self.norm(x))), np.array([4, 2]))
        return self.mlp(jax.lax.scan(lambda x, layer: (layer(x), None), x, self.stack)[0])


X = normal(0, 6, 8)
call = nnx.jit(lambda model: model(X))


def nudge_adapters(model):
    for i, (_, param) in enumerate(nnx.to_flat_state(nnx.state(model, nnx.LoRAParam))):
        param[...] += 0.1 * normal(i, *param.shape)


@pytest.mark.parametrize("recipe", oracle.RECIPES)
def test_a_compressed_layer_multiplies_by_its_stored_values(recipe):
    x, w, dy = normal(0, 5, 256), normal(1, 256, 136), normal(2, 5, 136)
    layer = nnx.Linear(256, 136, use_bias=False, rngs=nnx.Rngs(0))
    layer.kernel[...] = w
    fp8.compress(layer, recipe)
    assert sum(a.nbytes for a in jax.tree.leaves(layer.kernel)) <= 0.52 * 2 * w.size
    assert not nnx.state(layer, nnx.Param)
    stored = oracle.quantized(w, recipe, "kernel", 0)
    assert_same(layer.kernel[...], stored)

    step = fp8.grad(lambda m, x: ((y := m(x)).ravel() @ dy.ravel(), y), argnums=1, has_aux=True)
    dx, y = nnx.jit(step)(layer, x)
    assert_same(y, oracle.linear(x, w, dy, recipe)[0])
    assert_same(dx, oracle.linear(x, stored, dy, recipe)[1])
    assert fp8.is_warm(layer)
    fp8.convert(layer, None)
    assert_same(layer(x), x.astype("f8") @ stored)


def with_odd_scales(kernel):
    """Returns the new values. Their scales are no powers of two, so a cast would change them."""
    stored = kernel.get_value()
    scales = stored.scale * 1.3
    kernel.set_value(jax.tree.unflatten(jax.tree.structure(stored), [stored.data, scales]))
    return np.asarray(stored.data, "f8") * np.asarray(scales)


def test_stored_scales_are_never_chosen_again():
    layer = linear(normal(0, 8, 8), "rowwise")
    fp8.compress(layer, "rowwise")
    values = with_odd_scales(layer.kernel)
    assert_same(layer(X), oracle.quantized(X, "rowwise", "input", 1) @ values)
    with pytest.raises(fp8.UserError, match="already compressed"):
        fp8.compress(layer, "block")


@pytest.mark.slow
def test_compressing_every_kind_of_layer_equals_converting_it_and_exports():
    converted, compressed = Everything(), Everything()
    fp8.convert(converted, "current")
    assert len(fp8.compress(compressed, "current")) == 6
    expected = call(converted)
    assert_same(call(compressed), expected, db=90)
    arrays, structure = jax.tree.flatten(compressed)
    exported = jax.export.export(jax.jit(lambda a: jax.tree.unflatten(structure, a)(X)))(arrays)
    assert_same(exported.call(arrays), expected, db=90)


@pytest.mark.parametrize("kind", ["plain", "delayed", "compressed"])
def test_adapters_start_neutral_train_alone_and_merge(kind):
    model = Everything()
    if kind != "plain":
        (fp8.compress if kind == "compressed" else fp8.convert)(model, "delayed")
    before = call(model)
    assert len(fp8.add_lora(model, 2, alpha=6, rngs=nnx.Rngs(1))) == 6
    assert_same(call(model), before, db=120)

    optimizer = nnx.Optimizer(model, optax.adamw(0.1, weight_decay=0.5), wrt=nnx.Param)
    others = nnx.Not((nnx.LoRAParam, fp8.Fp8Meta))
    frozen = jax.tree.leaves(nnx.state(model, others))
    nnx.jit(lambda m, o: o.update(m, fp8.grad(lambda m: (m(X) ** 2).sum())(m)))(model, optimizer)
    assert all(map(np.array_equal, frozen, jax.tree.leaves(nnx.state(model, others))))
    assert all(a.any() for a in jax.tree.leaves(nnx.state(model, nnx.LoRAParam)))

    fp8.convert(model, None)
    adapted = call(model)
    assert oracle.decibels(adapted, before) < 10
    fp8.merge_lora(model)
    assert_same(call(model), adapted, db=100)
    assert jax.tree.structure(nnx.state(model)) == jax.tree.structure(nnx.state(Everything()))


def test_an_adapter_is_alpha_over_rank_times_a_b_and_its_kernel_gets_no_product():
    w = normal(1, 8, 12)
    layer = linear(w, "current")
    fp8.add_lora(layer, 2, alpha=6, rngs=nnx.Rngs(0))
    nudge_adapters(layer)
    a, b = (np.asarray(p[...], "f8") for p in (layer.adapter.lora_a, layer.adapter.lora_b))
    assert_same(layer(X), oracle.linear(X, w, normal(2, 6, 12), "current")[0] + 3 * X @ a @ b)
    traced = jax.make_jaxpr(fp8.grad(lambda m, x: m(x).sum(), argnums=(0, 1)))(layer, X)
    scopes = " ".join(dot.scope for dot in jaxprs.dots_in(traced.jaxpr))
    assert "fp8_input_grad" in scopes and "fp8_kernel_grad" not in scopes


@pytest.mark.parametrize("compressed", [False, True])
def test_a_modules_own_param_takes_an_adapter_where_it_is_read_as_it_is(compressed):
    model = ByHand()
    fp8.convert(model, "current", trace=lambda model: model(X))
    before = call(model)
    if compressed:
        fp8.compress(model, "current", include="w")
    with pytest.warns(fp8.Fp8Warning, match="flipped"):
        warn_once.cache_clear()
        assert fp8.add_lora(model, 2, rngs=nnx.Rngs(0)) == ["w"]
    assert_same(call(model), before)
    nudge_adapters(model)
    fp8.convert(model, None)
    adapted = call(model)
    fp8.merge_lora(model)
    assert type(model) is ByHand and oracle.decibels(adapted, before) < 20
    assert_same(call(model), adapted)


class ReadsItsHead(nnx.Module):
    def __init__(self):
        self.body, self.head = (nnx.Linear(8, 8, rngs=nnx.Rngs(i)) for i in range(2))

    def __call__(self, x):
        x = x[:, : self.body.kernel.shape[0]]
        return self.head(self.body(self.head.kernel[...].T[x.argmax(-1)]))


def test_a_kernel_that_is_also_read_as_the_embedding_keeps_its_adapter():
    model = ReadsItsHead()
    fp8.add_lora(model, 2, rngs=nnx.Rngs(0))
    nudge_adapters(model)
    adapted = call(model)
    with pytest.warns(fp8.Fp8Warning, match=r"outputs: head .ReadsItsHead reads its kernel.\.$"):
        fp8.merge_lora(model)
    assert_same(call(model), adapted, db=110)
    assert list(lora.adapters_in(model)) == ["head"]


def test_mistakes_are_refused_before_anything_changes():
    model = nnx.Sequential(*(nnx.Linear(8, 8, rngs=nnx.Rngs(i)) for i in range(2)))
    with pytest.raises(fp8.UserError, match="no adapter"):
        fp8.merge_lora(model)
    with pytest.raises(fp8.UserError, match="rank must be"):
        fp8.add_lora(model, 0, rngs=nnx.Rngs(0))
    with pytest.raises(fp8.UserError, match="matches no Param"):
        fp8.add_lora(model, 2, trainable="head", rngs=nnx.Rngs(0))
    with pytest.raises(fp8.UserError, match="8-bit recipe"):
        fp8.compress(model, None)
    model.layers[1].kernel = model.layers[0].kernel
    with pytest.raises(fp8.UserError, match="tied"):
        fp8.add_lora(model, 2, rngs=nnx.Rngs(0))
    assert len(nnx.to_flat_state(nnx.state(model, nnx.Param))) == 3


@pytest.mark.parametrize("share", [1e-2, 1e-3])
def test_a_small_adapter_on_a_bfloat16_kernel_is_merged_whole(share):
    layer = nnx.Linear(64, 64, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    before = np.asarray(layer.kernel[...], "f8")
    fp8.add_lora(layer, 4, rngs=nnx.Rngs(1))
    adapter = layer.dot_general.adapter
    adapter.lora_b[...] = share / 3 * normal(0, 4, 64)
    change = np.asarray(adapter.lora_a[...], "f8") @ np.asarray(adapter.lora_b[...])
    narrow = nnx.clone(layer)
    fp8.merge_lora(layer)
    assert_same(np.asarray(layer.kernel[...]) - before, change, db=85)
    fp8.merge_lora(narrow, jnp.bfloat16)
    assert narrow.kernel.dtype == jnp.bfloat16


def test_a_trainable_layer_trains_whole_and_takes_no_adapter():
    model = nnx.Dict({name: nnx.Linear(8, 8, rngs=nnx.Rngs(0)) for name in ("body", "head")})
    with pytest.raises(fp8.UserError, match="names every kernel"):
        fp8.add_lora(model, 2, trainable=["*"], rngs=nnx.Rngs(0))
    assert fp8.add_lora(model, 2, trainable=["head"], rngs=nnx.Rngs(0)) == ["body"]
    grads = fp8.grad(lambda m: m.head(m.body(X)).sum())(model)
    assert_same(grads["head"]["kernel"][...], model.body(X).T @ np.ones((6, 8), "f4"))
    assert list(grads["body"]) == ["dot_general"]


@pytest.mark.parametrize("wrapper", [nnx.SpectralNorm, nnx.WeightNorm])
def test_a_normalized_kernel_is_neither_compressed_nor_frozen(wrapper):
    def build():
        rngs = nnx.Rngs(0)
        inner = linear(5 * normal(1, 8, 8), None)
        return nnx.Sequential(wrapper(inner, rngs=rngs), nnx.Linear(8, 8, rngs=rngs))

    model, left = build(), f"layers.0.layer_instance .{wrapper.__name__} rewrites"
    warn_once.cache_clear()
    with pytest.warns(fp8.Fp8Warning, match=left):
        assert fp8.compress(model, "current") == ["layers.1"]
    with pytest.raises(fp8.UserError, match=r"Add \['layers.0.layer_instance.kernel'\] to train"):
        fp8.add_lora(model, 2, include="layers.1", rngs=nnx.Rngs(0))
    fp8.add_lora(model, 2, include="layers.1", trainable="layers.0", rngs=nnx.Rngs(0))
    np.testing.assert_array_equal(model.layers[0](X), build().layers[0](X))


def bf16(w):
    return w.astype(jnp.bfloat16).astype(jnp.float32)


class Narrowing(nnx.Linear):
    def __call__(self, x):
        return self.dot_general(x, bf16(self.kernel[...]), (((1,), (0,)), ((), ())))


class Reading(nnx.Module):
    def __init__(self, function):
        self.function, self.kernel = function, nnx.Param(jnp.asarray(normal(1, 8, 8)))

    def __call__(self, x):
        return self.function(x, self)

    def transposed(self, x):
        return x @ self.kernel[...].T


READERS = {
    "a subclass": lambda: Narrowing(8, 8, rngs=nnx.Rngs(0)),
    "by hand": lambda: Reading(lambda x, m: x @ bf16(m.kernel[...])),
    "in a checkpoint": lambda: Reading(
        lambda x, m: jax.checkpoint(lambda x: x @ bf16(m.kernel[...]))(x)
    ),
}


@eager_and_jitted
@pytest.mark.parametrize("reader", READERS)
def test_a_compressed_kernel_is_not_cast_again_after_astype(reader, jit):
    model = READERS[reader]()
    own_class = type(model)
    fp8.convert(model, "rowwise", trace=lambda model: model(X))
    fp8.compress(model, "rowwise")
    values, x = with_odd_scales(model.kernel), oracle.quantized(X, "rowwise", "input", 1)
    assert_same(jit(lambda model: model(X))(model), x @ values)
    if reader == "by hand":  # A transpose has other axes than the scales, so it is cast anew.
        assert_same(model.transposed(X), x @ oracle.quantized(values.T, "rowwise", "kernel", 0))
        with jax.disable_jit():
            assert_same(model(X), x @ values)
    fp8.convert(model, None)
    assert type(model) is own_class


def test_a_read_of_a_compressed_kernel_is_known_only_while_it_lives():
    layer = linear(normal(0, 8, 8))
    fp8.compress(layer, "current")
    values = layer.kernel[...]
    assert weights.source_of(values) is layer.kernel.get_raw_value()
    assert weights.source_of(values + 0) is None
    key = id(values)
    del values
    assert key not in weights._sources
