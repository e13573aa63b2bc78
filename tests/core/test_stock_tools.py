"""Orbax's own checkpointer, `nnx.tabulate`, and JAX's experimental options."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import nnx_fp8 as fp8

X = np.ones((2, 4, 8), np.float32)


def test_orbax_saves_and_restores_the_compact_optimizer(tmp_path):
    def build():
        model = nnx.Linear(64, 64, rngs=nnx.Rngs(0))  # The bias keeps float32 moments.
        return model, nnx.Optimizer(model, fp8.optim.adamw(0.1), wrt=nnx.Param)

    update = nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.state(model)))
    trained, fresh = build(), build()
    update(*trained)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(trained))
        checkpointer.wait_until_finished()
        nnx.update(fresh, checkpointer.restore(tmp_path / "state", nnx.state(fresh)))
    for nodes in (trained, fresh):
        update(*nodes)
    jax.tree.map(np.testing.assert_array_equal, nnx.state(fresh), nnx.state(trained))


class Everything(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.mlp = fp8.Fp8NormMLP(8, 8, activation="silu", gated=True, use_bias=False, rngs=rngs)
        self.ours = fp8.Fp8Linear(8, 8, rngs=rngs)
        self.experts = fp8.Fp8GroupedLinear(2, 8, 8, rngs=rngs)
        self.linear = nnx.Linear(8, 8, rngs=rngs)
        self.einsum = nnx.Einsum("bti,io->bto", (8, 8), rngs=rngs)
        self.conv = nnx.Conv(8, 8, 1, rngs=rngs)
        self.by_hand = nnx.Param(jnp.eye(8))

    def __call__(self, x):
        x = self.conv(self.einsum(self.linear(self.ours(self.mlp(x))))) @ self.by_hand[...]
        return self.experts(x.reshape(8, 8), jnp.array([3, 5]))


def test_tabulate_lists_our_layers_and_converted_ones():
    model = Everything()
    fp8.convert(model, "delayed", trace=lambda model: model(X))
    fp8.add_lora(model, 2, include="linear", rngs=nnx.Rngs(0))
    table = nnx.tabulate(model, X, console_kwargs={"width": 999})
    for text in ("Fp8NormMLP", "Fp8Linear", "Fp8GroupedLinear", "ConvHook", "by_hand", "Fp8Meta"):
        assert text in table


@pytest.mark.parametrize("option", ["jax_remat3", "jax_scan3"])
def test_jaxs_next_checkpoint_and_scan_are_refused(option):
    model = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    calls = [
        lambda: fp8.Fp8Linear(8, 8, rngs=nnx.Rngs(0))(X),
        lambda: fp8.convert(model, trace=lambda model: X @ model.kernel[...]),
        lambda: fp8.grad(lambda model, x: model(x).sum(), microbatches=2)(model, X),
    ]
    jax.config.update(option, True)
    try:
        for call in calls:
            with pytest.raises(fp8.UserError, match=option):
                call()
    finally:
        jax.config.update(option, False)
