import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from nnx_fp8.training.config import OptimizerConfig
from nnx_fp8.training.optimizer import make_chain, schedule


@pytest.mark.parametrize(
    ("decay", "falling"),
    [
        ("cosine", [0.868198, 0.55, 0.231802, 0.1]),
        ("linear", [0.775, 0.55, 0.325, 0.1]),
        ("constant", [1] * 4),
        ("wsd", [1, 1, 0.85, 0.1]),
    ],
)
def test_the_rate_rises_from_above_zero_and_ends_on_its_floor(decay, falling):
    rate = schedule(OptimizerConfig(learning_rate=1, warmup_steps=2, decay=decay), steps=6)
    np.testing.assert_allclose([rate(n) for n in range(6)], [0.5, 1, *falling], rtol=1e-5)


def test_it_is_clipped_adamw_that_spares_biases_even_when_they_are_stacked():
    config = OptimizerConfig(learning_rate=0.1, warmup_steps=0, decay="constant", beta2=0.9)
    decays = {"kernel": True, "embedding": True, "bias": False}
    reference = optax.chain(
        optax.clip_by_global_norm(1), optax.adamw(0.1, b2=0.9, weight_decay=0.1, mask=decays)
    )

    def updates(chain):
        params = dict.fromkeys(decays, jnp.ones((2, 2)))
        state = chain.init(params)
        for size in (100, -0.1):
            result, state = chain.update(
                dict.fromkeys(decays, jnp.full((2, 2), size, "float32")), state, params
            )
        return list(result.values())

    np.testing.assert_allclose(updates(make_chain(config, 10)), updates(reference), rtol=1e-6)


@pytest.mark.parametrize("optimizer", ["adamw", "adamw8", "muon"])
@pytest.mark.parametrize("clip", [0, 2])
def test_every_optimizer_heeds_each_of_adamws_settings(optimizer, clip):
    """Muon leaves a kernel outside the blocks to Adam, and a small one keeps float32 moments."""
    settings = {"beta1": 0.6, "beta2": 0.8, "adam_epsilon": 0.05, "weight_decay": 0.3}
    config = OptimizerConfig(0.1, 0, "constant", grad_clip=clip, optimizer=optimizer, **settings)
    chain, weights = make_chain(config, 10), np.array([[1, -2]], np.float32)
    params = {"kernel": weights}
    update, state, mean, square = jax.jit(chain.update), chain.init(params), 0, 0
    for step, grad in enumerate(np.array([[[30, 40]], [[-0.3, 0.1]], [[0, -3]]], np.float32), 1):
        updates, state = update({"kernel": grad}, state, params)
        clipped = grad * min(clip / np.linalg.norm(grad), 1) if clip else grad
        mean, square = 0.6 * mean + 0.4 * clipped, 0.8 * square + 0.2 * clipped**2
        direction = mean / (1 - 0.6**step) / (np.sqrt(square / (1 - 0.8**step)) + 0.05)
        np.testing.assert_allclose(updates["kernel"], -0.1 * (direction + 0.3 * weights), atol=1e-6)


def test_muon_orthogonalizes_each_matrix_of_the_blocks_and_leaves_the_rest_to_adam():
    shapes = {
        "up": {"kernel": (3, 8, 32)},
        "router": {"kernel": (3, 8, 4)},
        "norm": {"scale": (3, 8)},
    }
    shapes = {"blocks": shapes, "head": {"kernel": (8, 8)}}
    draw = np.random.default_rng(0).normal
    grads = jax.tree.map(
        lambda s: draw(size=s).astype("f4"), shapes, is_leaf=lambda x: type(x) is tuple
    )
    grads["blocks"]["up"]["kernel"][0] *= 100
    config = OptimizerConfig(
        learning_rate=1, warmup_steps=0, decay="constant", weight_decay=0, optimizer="muon"
    )
    chain = make_chain(config, 10)
    updates = chain.update(grads, chain.init(grads), grads)[0]

    u, _, v = np.linalg.svd(grads["blocks"].pop("up")["kernel"], full_matrices=False)
    in_its_bases = -u.mT @ updates["blocks"].pop("up")["kernel"] @ v.mT / (0.2 * 32**0.5)
    # Five Newton-Schulz steps bring the singular values near 1, and keep the singular vectors.
    np.testing.assert_allclose(in_its_bases, np.broadcast_to(np.eye(8), (3, 8, 8)), 0.35, 1e-3)
    for update, grad in zip(jax.tree.leaves(updates), jax.tree.leaves(grads), strict=True):
        np.testing.assert_allclose(update, -np.sign(grad), atol=1e-2)
