"""Trains a small diffusion model in FP8, with an averaged copy, and samples from that copy.

The data is points in the plane, around 8 centres on a circle. It shows `train` on a model of your
own: `fit` converts and trains it, and `load_for_serving` restores the average and fixes its scales.
Stop or kill the script at any time, and the same command resumes it.

    python examples/diffusion.py --out runs/diffusion
"""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import nnx_fp8 as fp8
from nnx_fp8.training import TrainConfig, restore, train

WIDTH, BATCH_SIZE, SAMPLING_STEPS = 128, 256, 32
LEARNING_RATE, AVERAGE_DECAY = 3e-3, 0.99
ANGLES = np.arange(8) * np.pi / 4
CENTRES = np.float32(2 * np.stack([np.cos(ANGLES), np.sin(ANGLES)], axis=1))


class Denoiser(nnx.Module):
    """Predicts the velocity that carries a point from the data, at time 0, to noise, at time 1."""

    def __init__(self, rngs: nnx.Rngs):
        self.embed = nnx.Linear(3, WIDTH, rngs=rngs)
        self.blocks = nnx.List([nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(2)])
        self.head = nnx.Linear(WIDTH, 2, rngs=rngs)

    def __call__(self, points: jax.Array, times: jax.Array) -> jax.Array:
        """Returns velocities `(batch, 2)` for points `(batch, 2)` at times `(batch, 1)`."""
        h = self.embed(jnp.concatenate([points, 4 * times - 2], axis=1))
        for block in self.blocks:
            h += block(nnx.gelu(h))
        return self.head(nnx.gelu(h))


def batches(read: int) -> Iterator[np.ndarray]:
    """Yields the batches after the first `read`, so that a resumed run goes on where it was."""
    for index in itertools.count(read):
        rng = np.random.default_rng(index)
        yield np.float32(rng.choice(CENTRES, BATCH_SIZE) + rng.normal(0, 0.02, (BATCH_SIZE, 2)))


def loss_fn(model: Denoiser, points: jax.Array, key: jax.Array) -> jax.Array:
    """Returns the flow-matching loss. It names a `key`, so `train` gives it one each step."""
    noise_key, time_key = jax.random.split(key)
    noise = jax.random.normal(noise_key, points.shape)
    times = jax.random.uniform(time_key, (len(points), 1))
    velocity = model((1 - times) * points + times * noise, times)
    return jnp.mean((velocity - (noise - points)) ** 2)


def update_average(model: Denoiser, average: Denoiser, step: jax.Array) -> None:
    """Moves `average` towards the model's weights. `train` runs this inside each step."""
    decay = jnp.minimum(AVERAGE_DECAY, step / (step + 9))  # The first weights are soon forgotten.
    new, old = nnx.state(model, nnx.Param), nnx.state(average, nnx.Param)
    nnx.update(average, optax.incremental_update(new, old, 1 - decay))


@nnx.jit
def sample(model: Denoiser, seed: int) -> jax.Array:
    """Draws 512 points, by following the velocity back from noise with Euler's method."""

    def move(done: jax.Array, points: jax.Array) -> jax.Array:
        times = jnp.full((len(points), 1), 1 - done / SAMPLING_STEPS)
        return points - model(points, times) / SAMPLING_STEPS

    noise = jax.random.normal(jax.random.key(seed), (512, 2))
    return jax.lax.fori_loop(0, SAMPLING_STEPS, move, noise)


def distance(points: jax.Array) -> float:
    """Returns the points' mean distance to their nearest centre. For the data it is 0.025."""
    return float(np.linalg.norm(np.asarray(points)[:, None] - CENTRES, axis=2).min(axis=1).mean())


def evaluate(model: Denoiser, average: Denoiser) -> dict[str, float]:
    """Scores samples from the averaged copy and from the model itself. Lower is better."""
    return {"distance": distance(sample(average, 0)), "unaveraged": distance(sample(model, 0))}


def fit(out: Path, steps: int) -> None:
    """Trains a new model into the folder `out`, or resumes the run that is there."""
    model = Denoiser(nnx.Rngs(0))
    fp8.convert(model, "delayed", include="blocks")
    every = max(steps // 4, 1)
    config = TrainConfig(
        steps=steps,
        out=str(out),
        log_every=every,
        eval_every=every,
        checkpoint_every=every,
        best_metric="min:distance",
    )
    train(
        model,
        optax.adam(LEARNING_RATE),
        loss_fn,
        batches,
        config,
        state={"average": nnx.clone(model)},
        after_step=update_average,
        evaluate=evaluate,
        settings={"learning_rate": LEARNING_RATE, "average_decay": AVERAGE_DECAY},
    )


def load_for_serving(out: Path) -> Denoiser:
    """Restores the run's best averaged copy, with its recipes, and fixes its scales for sampling.

    No gradient has passed through the copy to record amaxes, so `calibrate` records them.
    """
    average = Denoiser(nnx.Rngs(0))
    restore(out, average, step="best", part="average", convert=True)
    average.eval()
    fp8.calibrate(average, lambda model: sample(model, 1))
    fp8.freeze(average)
    return average


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, default=Path("runs/diffusion"))
    parser.add_argument("--steps", type=int, default=2000)
    flags = parser.parse_args()
    out = flags.out.expanduser()
    fit(out, flags.steps)
    points = sample(load_for_serving(out), 2)
    np.save(out / "samples.npy", points)
    print(f"With fixed scales, samples lie {distance(points):.3f} from a centre on average.")


if __name__ == "__main__":
    main()
