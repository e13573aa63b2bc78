"""The compact optimizer, against `optax.adamw` on float32 parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from oracle import normal

import nnx_fp8 as fp8
from nnx_fp8.optim import remainder


def trained(chain, params, grads):
    """The final weights in float32, with their remainders, after a step for each of `grads`."""

    def step(carry, grad):
        params, state = carry
        updates, state = chain.update(grad.astype(params.dtype), state, params)
        return (optax.apply_updates(params, updates), state), None

    params, state = jax.lax.scan(step, (params, chain.init(params)), grads)[0]
    if params.dtype == jnp.bfloat16:
        params = remainder.join(params, optax.tree.get(state, "remainder"))
    return np.asarray(params)


def movement_error(grads, **options):
    grads = jnp.asarray(grads, jnp.bfloat16)
    start = jnp.asarray(0.02 * normal(0, *grads.shape[1:]), jnp.bfloat16)
    wide = np.asarray(start, np.float32)
    ours = trained(fp8.optim.adamw(1e-3, **options), start, grads)
    theirs = trained(optax.adamw(1e-3, **options), wide, grads)
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs - wide)


@pytest.mark.parametrize("b2", [0.95, 0.999])
@pytest.mark.parametrize("size", [1e-3, 1e-7])
def test_the_weights_move_as_with_float32_adamw(size, b2):
    noise, trend = normal(1, 300, 32, 128), normal(2, 32, 128)
    for grads in (noise, noise + 0.3 * trend):
        assert movement_error(size * grads, b2=b2, weight_decay=0.1) < 0.02


COLUMN = np.arange(64) % 32 == 0
UNEVEN = {
    "a large column": (np.where(COLUMN, 1e3, 1), 0.025, 0.045),
    "a huge column": (np.where(COLUMN, 1e6, 1), 0.045, 0.075),
    "scattered large ones": (np.where(normal(2, 64, 64) > 1.86, 1e3, 1), 0.025, 0.045),
    "a column that grows": (np.where(COLUMN & (np.c_[:300] > 100)[:, None], 1e3, 1), 0.025, 0.045),
    "log-normal": (np.exp(normal(2, 64, 64)), 0.02, 0.035),
}


@pytest.mark.parametrize(("sizes", "short", "long"), UNEVEN.values(), ids=UNEVEN)
def test_and_so_they_do_where_neighbours_gradients_differ_in_size(sizes, short, long):
    grads = 1e-3 * sizes * normal(1, 300, 64, 64)
    assert movement_error(grads, b2=0.95) < short
    assert movement_error(grads, b2=0.999) < long


@pytest.mark.optimized
def test_a_column_whose_gradient_has_stopped_costs_its_neighbours_nothing_in_the_end():
    grads = 1e-3 * normal(1, 2000, 64, 64)
    grads[20:, :, COLUMN] = 0
    assert movement_error(grads, b2=0.95) < 0.02


@pytest.mark.parametrize("shape", [(4099,), (67, 69), (1500, 3), (5, 7), ()])
def test_odd_sizes(shape):
    assert movement_error(normal(1, 100, *shape) + 0.3) < 0.02


def test_rare_rows_and_zeros():
    grads = normal(1, 300, 64, 64)
    grads[:, :8] = 0
    grads[np.arange(300) % 70 > 0, 8:] = 0
    assert movement_error(grads) < 0.025  # Five roundings have little chance to cancel out.
    start = jnp.asarray(normal(0, 64, 64), jnp.bfloat16).at[0].set(0)
    end = trained(fp8.optim.adamw(1e-3, weight_decay=0), start, grads)
    np.testing.assert_array_equal(end[:8], np.asarray(start[:8], np.float32))


def test_a_weight_whose_gradient_stops_comes_to_rest_among_busy_ones():
    grads = normal(1, 600, 64, 64)
    grads[20:, :, ::2] = 0
    ends = [trained(fp8.optim.adamw(1e-3), np.zeros((64, 64), "f4"), grads[:n]) for n in (300, 600)]
    assert np.abs(ends[1] - ends[0])[:, ::2].max() < 1e-6


@pytest.mark.parametrize("share", [1e-2, 1e-3])
def test_updates_far_below_the_spacing_of_bfloat16_add_up(share):
    rate, steps = share * 2.0**-7, round(3 / share)
    chain = fp8.optim.adamw(rate, weight_decay=0)
    end = trained(chain, jnp.ones(4096, jnp.bfloat16), -jnp.ones((steps, 4096)))
    np.testing.assert_allclose(end - 1, rate * steps, rtol=0.01)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_gradient_that_is_not_finite_shows(bad):
    grads = normal(1, 2, 64, 64)
    grads[0, 3, 5] = bad
    end = trained(fp8.optim.adamw(1e-3), jnp.ones((64, 64), jnp.bfloat16), grads)
    assert np.isnan(end[3, 5]) and np.isfinite(end[4:]).all()


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_stock_optimizer_chains_masks_and_shards_it_in_under_7_5_bytes(axis_type):
    def run(spec):
        init = nnx.with_partitioning(nnx.initializers.ones, spec) if spec else nnx.initializers.ones
        layer = nnx.Linear(64, 256, kernel_init=init, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        adamw = fp8.optim.adamw(
            optax.linear_schedule(0.1, 0, 4),
            weight_decay=0.5,
            mask=lambda params: jax.tree.map(lambda x: x.ndim > 1, params),
        )
        chain = optax.chain(optax.clip_by_global_norm(1.0), adamw)
        optimizer = nnx.Optimizer(layer, chain, wrt=nnx.Param)
        grads = jax.tree.map(jnp.ones_like, nnx.state(layer, nnx.Param))
        nnx.jit(lambda layer, optimizer: optimizer.update(layer, grads))(layer, optimizer)
        return layer, optimizer, grads

    layer, optimizer, grads = run(None)
    np.testing.assert_allclose(layer.kernel[...].astype("f4"), 0.85, rtol=4e-3)
    np.testing.assert_allclose(layer.bias[...].astype("f4"), -0.1, rtol=4e-3)
    arrays = jax.tree.leaves((nnx.state((layer, optimizer)), grads))
    assert sum(x.nbytes for x in arrays) <= 7.5 * 65 * 256

    with jax.set_mesh(jax.make_mesh((2, 4), ("x", "y"), (axis_type,) * 2)):
        sharded, optimizer, _ = run(("x", "y"))
    np.testing.assert_array_equal(sharded.kernel[...], layer.kernel[...])
    state = [x for x in jax.tree.leaves(nnx.state(optimizer)) if x.ndim == 2 and x.size]
    assert [x.addressable_shards[0].data.size * 8 == x.size for x in state] == [True] * 6


def test_hyperparameters_in_bfloat16_are_refused():
    with pytest.raises(fp8.UserError, match="hyperparam_dtype"):
        optax.inject_hyperparams(fp8.optim.adamw)(1e-3).init(jnp.ones(4, jnp.bfloat16))
