"""FP8 training with stock NNX, optax and Orbax. Each launch resumes, and takes 100 more steps."""

from pathlib import Path

import jax
import optax
import orbax.checkpoint as ocp
from flax import nnx

import nnx_fp8 as fp8

rngs = nnx.Rngs(0)
model = nnx.Sequential(
    fp8.Fp8Linear(16, 64, recipe="delayed", rngs=rngs),
    nnx.gelu,
    fp8.Fp8Linear(64, 16, recipe="delayed", rngs=rngs),
)
optimizer = nnx.Optimizer(model, optax.adamw(1e-2), wrt=nnx.Param)


@nnx.jit
def train_step(model: nnx.Module, optimizer: nnx.Optimizer, x: jax.Array) -> jax.Array:
    # Like nnx.value_and_grad, and it also records the amaxes that set the next step's scales.
    loss, grads = fp8.value_and_grad(lambda model: ((model(x) - abs(x)) ** 2).mean())(model)
    optimizer.update(model, grads)
    return loss


with ocp.CheckpointManager(Path("runs/minimal").absolute()) as checkpoints:
    # The amax histories are part of the model's state, so they are saved with the weights.
    start = checkpoints.latest_step() or 0
    if start:
        wanted = ocp.args.StandardRestore(nnx.state((model, optimizer)))
        nnx.update((model, optimizer), checkpoints.restore(start, args=wanted))

    for step in range(start + 1, start + 101):
        x = jax.random.normal(jax.random.key(step), (128, 16))
        loss = train_step(model, optimizer, x)

    print(f"Steps {start + 1} to {step}: loss {loss:.4f}. Saving in {checkpoints.directory}")
    checkpoints.save(step, args=ocp.args.StandardSave(nnx.state((model, optimizer))))
