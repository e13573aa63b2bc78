"""`convert(trace=...)`: matmuls that a module applies to its Params by hand."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from fp8_helpers import RECIPES, eager_and_jitted, entries, histories, named
from jax import lax
from oracle import E4M3, assert_same, normal, round_trip

import nnx_fp8 as fp8

X, W = normal(0, 8, 16, amax=3), normal(1, 16, 16) / 4
ROWS = (((1,), (0,)), ((), ()))


class Own(nnx.Module):
    def __init__(self, function, w=W):
        self.function, self.w = function, nnx.Param(jnp.asarray(w))

    def __call__(self, x):
        return self.function(x, self.w[...])


class Hooked(Own):
    """The same with an `Fp8DotGeneral`, which its function takes as a third argument."""

    def __init__(self, function, w, recipe):
        super().__init__(function, w)
        self.dot = fp8.Fp8DotGeneral(recipe)

    def __call__(self, x):
        return self.function(x, self.w[...], self.dot)


def converted(model, recipe="delayed", x=X, **options):
    fp8.convert(model, recipe, trace=lambda model: model(x), **options)
    return model


def rounded(x, w):
    return round_trip(x, E4M3) @ round_trip(w, E4M3)


def two_steps(model, jit):
    def loss(model, x):
        y = model(x)
        return jnp.sum(jnp.sin(y.astype(jnp.float32))), y

    step = jit(fp8.grad(loss, argnums=(0, 1), has_aux=True))
    return jax.tree.leaves([(step(model, x), list(histories(model).values())) for x in (X, X / 2)])


def bf16(x):
    return x.astype(jnp.bfloat16)


FORMS = {
    "@": (lambda x, w: x @ w, lambda x, w, dot: dot(x, w, ROWS)),
    "jnp.dot of a transpose": (lambda x, w: jnp.dot(x, w.T), lambda x, w, dot: dot(x, w.T, ROWS)),
    "kernel first": (
        lambda x, w: w @ x.T,
        lambda x, w, dot: dot(x.T, w, (((0,), (1,)), ((), ()))).T,
    ),
    "einsum in bfloat16": (
        lambda x, w: jnp.einsum("bd,dnh->bnh", bf16(x), bf16(w).reshape(16, 2, 8)),
        lambda x, w, dot: dot(bf16(x), bf16(w).reshape(16, 2, 8), ROWS),
    ),
    "kernel first, with a batch axis": (
        lambda x, w: lax.dot_general(
            w.reshape(2, 16, 8), x.reshape(2, 4, 16), (((1,), (2,)), ((0,), (0,)))
        ),
        lambda x, w, dot: (
            dot(x.reshape(2, 4, 16), w.reshape(2, 16, 8), (((2,), (1,)), ((0,), (0,)))).mT
        ),
    ),
    "slices, scaled": (
        lambda x, w: x @ w[:, :4] + x @ (0.5 * w[:, 4:8]),
        lambda x, w, dot: dot(x, w[:, :4], ROWS) + dot(x, 0.5 * w[:, 4:8], ROWS),
    ),
}


@pytest.mark.parametrize(
    ("form", "recipe", "jitted"),
    [(form, "delayed", jitted) for form in FORMS for jitted in (False, True)]
    + [("kernel first", recipe, i % 2 == 0) for i, recipe in enumerate(RECIPES[1:])],
    ids=named,
)
def test_it_gives_the_bits_of_a_hook_written_by_hand(form, recipe, jitted):
    (plain, by_hand), jit = FORMS[form], nnx.jit if jitted else lambda f: f
    ours, theirs = converted(Own(plain), recipe), Hooked(by_hand, W, recipe)
    for a, b in zip(two_steps(ours, jit), two_steps(theirs, jit), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


@pytest.mark.parametrize("recipe", ["delayed", "block"])
def test_a_ragged_dot_gives_the_grouped_layers_bits(recipe):
    sizes, w = jnp.array([3, 0, 5]), normal(2, 3, 16, 4)
    ours = converted(Own(lambda x, w: lax.ragged_dot(x, w, sizes), w), recipe)
    experts = fp8.Fp8GroupedLinear(3, 16, 4, recipe=recipe, use_bias=False, rngs=nnx.Rngs(0))
    experts.kernel[...] = w

    class Routed(nnx.Module):
        def __init__(self):
            self.experts = experts

        def __call__(self, x):
            return self.experts(x, sizes)

    for a, b in zip(two_steps(ours, nnx.jit), two_steps(Routed(), nnx.jit), strict=True):
        np.testing.assert_array_equal(a, b)


INSIDE = {
    "jit": lambda x, w: jax.jit(lambda x, w: x @ w)(x, w),
    "jit that closes over it": lambda x, w: jax.jit(lambda x: x @ w)(x),
    "remat": lambda x, w: jax.checkpoint(lambda x: x @ w)(x),
    "scan over rows": lambda x, w: lax.map(lambda x: x @ w, x[None])[0],
    "scan over kernels": lambda x, w: lax.scan(lambda x, w: (x @ w, None), x, w[None])[0],
    "cond": lambda x, w: lax.cond(x.max() < 100, lambda: x @ w, lambda: 1000 * x @ w),
    "vmap": lambda x, w: jax.vmap(lambda row: row @ w)(x),
    "remat in a scan": lambda x, w: lax.map(jax.checkpoint(lambda x: x @ w), x[None])[0],
}


@eager_and_jitted
@pytest.mark.parametrize("transform", INSIDE)
def test_transforms_inside_the_method(transform, jit):
    model = converted(Own(INSIDE[transform]))
    assert_same(jit(lambda model: model(X))(model), rounded(X, W))
    grads = jit(fp8.grad(lambda model: model(X).sum() + model(X / 2).sum()))(model)
    assert entries(model.fp8_sites["w"].input_meta) == [3]
    assert_same(grads["w"][...], 1.5 * round_trip(X, E4M3).T @ np.ones((8, 16)))


class Language(nnx.Module):
    """Reads its children's Params, from several methods, and changes its state meanwhile."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(16, 16, rngs=rngs)
        self.layer = nnx.Linear(16, 16, rngs=rngs)
        self.mixers = nnx.List([nnx.Param(jnp.asarray(W)), nnx.Param(jnp.asarray(W.T))])
        self.dropout, self.calls = nnx.Dropout(0.5, rngs=rngs), nnx.Variable(jnp.int32(0))

    def __call__(self, x):
        self.calls[...] += 1
        return self.decode(self.dropout(self.mix(self.layer(x)))) + self.embed.attend(x)

    @nnx.jit
    def mix(self, x):
        return x @ self.mixers[0][...] @ self.mixers[1][...]

    def decode(self, x):
        return x @ self.embed.embedding[...].T

    def never_traced(self, x):
        return x @ self.mixers[0][...]


def test_any_method_any_childs_param_and_state_that_changes():
    model, other = Language(), Language()
    report = fp8.convert(model, "current", trace=lambda model: model(X))
    sites = ["embed.embedding", "embed.embedding@2", "layer", "mixers.0", "mixers.1"]
    assert (sorted(report.converted), report.skipped) == (sites, {})
    assert model.calls[...] == model.dropout.rngs.count[...] == 0

    table = model.embed.embedding[...]
    for _ in range(2):  # The second call could come from JAX's cache of `@`.
        assert_same(other.decode(X), X @ table.T)
        assert_same(model.decode(X), rounded(X, table.T))
        assert_same(model.embed.attend(X), rounded(X, table.T))
        assert_same(model.never_traced(X), rounded(X, W))
        assert_same(model.mix(X), rounded(rounded(X, W), W.T))
    assert (model(X) != nnx.jit(lambda model: model(X))(model)).any()
    assert model.calls[...] == model.dropout.rngs.count[...] == 2
    assert type(other) is Language and "fp8_sites" not in vars(other)
    np.testing.assert_array_equal(model.embed(jnp.array([3])), table[3:4])


def test_tracing_computes_nothing():
    model = nnx.eval_shape(lambda: Own(lambda x, w: x @ w, jnp.zeros((2**20, 2**20))))
    report = fp8.convert(model, trace=lambda model: model(jnp.zeros((2**20, 2**20))))
    assert (report.converted, report.flop_share) == (["w"], 1)


def test_paths_copies_checkpoints_and_converting_back(tmp_path):
    from nnx_fp8.training import restore, save

    model, original = Language(), Language()
    model.eval()
    original.eval()
    optimizer = nnx.Optimizer(model, optax.sgd(0.0), wrt=nnx.Param)
    converted(model)
    assert isinstance(model, Language) and type(model).__name__ == "Language"
    params = (nnx.to_flat_state(nnx.state(m, nnx.Param)).paths for m in (model, original))
    assert next(params) == next(params)
    optimizer.update(model, fp8.grad(lambda m: m(X).sum())(model))
    assert fp8.is_warm(model)

    for twin in (nnx.clone(model), copy.deepcopy(model), nnx.merge(*nnx.split(model))):
        np.testing.assert_array_equal(twin(X), model(X))
    fresh = converted(Language())
    restore(save(tmp_path, model), fresh)
    assert histories(fresh) == histories(model)
    assert len(restore(tmp_path, Language()).dropped) == 3 * 5

    fp8.convert(model, "rowwise", include="mixers")  # Their sites are known without a trace now.
    assert model.fp8_sites["mixers.1"].recipe == fp8.RowwiseScaling()
    fp8.convert(model, None)
    assert jax.tree.structure(model) == jax.tree.structure(original)
    np.testing.assert_array_equal(model(X), original(X))


def test_a_pickle_comes_back_in_fp8():
    # One of NNX's own modules, since pickle cannot import this file's classes.
    lora = nnx.LoRA(16, 4, 16, b_initializer=jax.nn.initializers.ones, rngs=nnx.Rngs(0))
    twin = pickle.loads(pickle.dumps(converted(lora)))
    assert_same(twin(X), rounded(rounded(X, lora.lora_a[...]), lora.lora_b[...]))


def test_stacked_modules_get_a_history_each():
    stack = nnx.vmap(lambda w: Own(jnp.matmul, w))(np.stack([W, 2 * W]))

    def through(stack):
        return nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(
            X, stack
        ).sum()

    assert fp8.convert(stack, trace=through).flop_share == 1
    nnx.jit(fp8.grad(through))(stack)
    site = stack.fp8_sites["w"]
    np.testing.assert_array_equal(site.kernel_meta[:, 0], np.abs([W, 2 * W]).max((1, 2)))
    np.testing.assert_allclose(site.input_meta[:, 0], [3, np.abs(rounded(X, W)).max()], rtol=1e-6)


def test_weights_that_were_loaded_as_numpy_arrays_stay_in_fp8():
    model = converted(Own(jnp.matmul))
    model.w.set_value(2 * W)
    assert_same(model(X), rounded(X, 2 * W))


def test_the_jitted_program_is_that_of_a_hook_written_by_hand():
    def program(model):
        step = jax.jit(lambda model: (fp8.grad(lambda m: (m(X) ** 2).sum())(model), model))
        return step.lower(model).compile().cost_analysis()

    plain, by_hand = FORMS["@"]
    assert program(converted(Own(plain))) == program(Hooked(by_hand, W, "delayed"))


def test_diagnose_freeze_and_verify_know_such_a_matmul():
    model = converted(Own(jnp.matmul))
    fp8.grad(lambda m: m(X).sum())(model)
    (layer,) = fp8.diagnose(lambda m: (m(X) ** 2).sum(), model, candidates=[]).layers
    assert layer.path == "w" and 0.99 < layer.cosine < 1
    assert fp8.verify(model, X).fallbacks == ["w"]
    fp8.freeze(model)
    assert_same(model(2 * X), round_trip(2 * X, E4M3, 3) @ round_trip(W, E4M3))
