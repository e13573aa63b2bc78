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
