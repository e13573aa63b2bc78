import jax
import jax.numpy as jnp
import numpy as np
import optax

from nnx_fp8.models import losses


def test_the_chunked_loss_and_its_gradients_equal_the_whole(monkeypatch):
    rng = np.random.default_rng(0)
    features, table = (rng.normal(size=s).astype(np.float32) for s in ((3, 11, 8), (64, 8)))
    targets, mask = rng.integers(50, size=(3, 11)), rng.integers(2, size=(3, 11)).astype("f4")
    monkeypatch.setattr(losses, "MAX_LOGITS", 3 * 3 * 64)  # 4 chunks, the last one padded

    def chunked(features, table):
        return 0.3 * losses.token_loss(features, table, targets, mask, 50)

    def whole(features, table):
        each = optax.softmax_cross_entropy_with_integer_labels(features @ table[:50].T, targets)
        return 0.3 * jnp.sum(each * mask)

    got, expected = (
        jax.jit(jax.value_and_grad(f, (0, 1)))(features, table) for f in (chunked, whole)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-5), got, expected)
    np.testing.assert_allclose(jax.jit(chunked)(features, table), expected[0], rtol=1e-5)
    assert not got[1][1][50:].any()


def test_a_large_vocabulary_takes_less_memory_than_its_logits():
    tokens, vocab = 65536, 128256
    shapes = [
        ((1, tokens, 64), "f4"),
        ((vocab, 64), "f4"),
        ((1, tokens), "i4"),
        ((1, tokens), "f4"),
    ]
    grad = jax.jit(jax.grad(lambda *args: losses.token_loss(*args, vocab), (0, 1)))
    compiled = grad.lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.25 * 4 * tokens * vocab


def test_a_batch_that_is_all_masked_has_no_loss():
    total = losses.cross_entropy(jnp.zeros((2, 3)), jnp.array([0, -100]), jnp.zeros(2))
    assert losses.mean_loss(total, jnp.float32(0)) == 0


def test_bfloat16_logits_are_float32_but_no_matmul_takes_float32():
    features, table = jnp.full((1, 2, 8), 12.5, jnp.bfloat16), jnp.full((4, 8), 1 + 2**-7)
    assert losses.token_logits(features, table, 4)[0, 0, 0] == 100 * (1 + 2**-7)
    grad = jax.grad(lambda *args: losses.token_logits(*args, 4).var(), (0, 1))
    lines = jax.jit(grad).lower(features, table).as_text().splitlines()
    operands = [line.split(" : ")[-1].split("->")[0] for line in lines if "dot_general" in line]
    assert len(operands) == 3 and not any("f32" in types for types in operands)
