"""A model from outside the zoo, and ways to read a run's folder, for the training tests."""

import json
import shlex
import sys
from pathlib import Path

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint.experimental.v1 as ocp
from flax import nnx

import nnx_fp8 as fp8
from nnx_fp8.sharding import annotate
from nnx_fp8.training import TrainConfig, train
from nnx_fp8.training.checkpoint import storage

SCRIPTS = Path(__file__).parents[1] / "scripts"
SMALL_GPT = shlex.split(
    "--layers 1 --heads 2 --width 16 --context 8 --batch-size 4 --eval-batches 2 --sample-tokens 0"
)


def compile_quickly():
    """For a module's fixture, which runs before conftest.py sets this for the module's first test.

    Optimized machine code rounds otherwise, so the fixture's run would differ from the tests'.
    """
    jax.config.update("jax_disable_most_optimizations", True)


def fixed(scale):
    """An initializer that compiles nothing."""
    return lambda key, shape, dtype: jnp.asarray(
        np.random.default_rng(shape).normal(0, scale, shape), dtype
    )


class Net(nnx.Module):
    """Has what people's models have: statistics, dropout, a shared Variable and a bare array."""

    def __init__(self, recipe="delayed", *, width=8, scale=0.3):
        rngs = nnx.Rngs(0)
        self.hidden = fp8.Fp8Linear(4, width, recipe=recipe, kernel_init=fixed(scale), rngs=rngs)
        annotate(self.hidden.kernel, "embed", "mlp")
        self.norm = nnx.BatchNorm(width, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.tied = self.hidden.kernel
        self.offset = jnp.arange(4.0) / 8

    def __call__(self, x):
        return self.dropout(self.norm(self.hidden(x))) @ self.tied[...].T + self.offset


class Line(nnx.Module):
    """The cheapest model to compile, for tests of what happens around the steps."""

    def __init__(self, shape=(4,)):
        self.weight = nnx.Param(jnp.asarray(np.random.default_rng(0).normal(size=shape), "float32"))

    def __call__(self, x):
        return x * self.weight[...].reshape(-1, 4).mean(0)


def loss_fn(model, batch):
    return jnp.mean((model(batch["x"]) - batch["y"]) ** 2)


def batch_at(index, rows=8):
    x = np.random.default_rng(index).normal(size=(rows, 4)).astype(np.float32)
    return {"x": x, "y": 2 * x}


def dataset(make=batch_at):
    return grain.MapDataset.range(10**7).map(make)


def fit(model, out=None, *, data=None, loss=loss_fn, chain=None, steps=6, log_every=1, **options):
    """`train` with small defaults. `options` are TrainConfig's fields and `train`'s keywords."""
    fields = {k: options.pop(k) for k in list(options) if k in TrainConfig.__dataclass_fields__}
    config = TrainConfig(steps=steps, out=out, log_every=log_every, **fields)
    data = dataset() if data is None else data
    return train(model, chain or optax.adam(0.05), loss, data, config, **options)


def arrays_of(node):
    """A snapshot of a model's or an optimizer's state."""
    leaves, _ = jax.tree.flatten_with_path(nnx.as_pure(nnx.state(node)))
    return {jax.tree_util.keystr(path, simple=True, separator="/"): _numpy(x) for path, x in leaves}


def _numpy(x):
    is_key = jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    return np.array(jax.random.key_data(x) if is_key else x)


def saved_arrays(run, step=None):
    """A checkpoint's arrays, read by plain Orbax and not by `restore`."""
    path = (storage.find(run, step) / "arrays").absolute()
    shapes = ocp.checkpointables_metadata(path).metadata
    like = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), shapes)
    arrays = ocp.load_checkpointables(path, like)
    return {f"{item}/{k}": np.array(v) for item, named in arrays.items() for k, v in named.items()}


def assert_same_bits(ours, theirs):
    assert ours and ours.keys() == theirs.keys()
    for name in ours:
        assert ours[name].dtype == theirs[name].dtype, name
        assert ours[name].tobytes() == theirs[name].tobytes(), name


def records(run):
    """The lines of metrics.jsonl, without their timings and their memory."""
    varying = {"step_seconds", "tokens_per_second", "images_per_second", "peak_memory_mib"}
    varying.add("elapsed_seconds")
    lines = (Path(run) / "metrics.jsonl").read_text().splitlines()
    return [{k: v for k, v in json.loads(line).items() if k not in varying} for line in lines]


def train_gpt_command(*flags):
    return [sys.executable, str(SCRIPTS / "train_gpt.py"), *SMALL_GPT, *map(str, flags)]


def rewrite_metadata(run, edit):
    """Lets `edit` change the metadata of the newest checkpoint, which stays whole."""
    folder = storage.find(run)
    metadata = storage.read_metadata(folder)
    edit(metadata)
    folder.rename(storage.unfinished(folder)).joinpath("manifest.json").unlink()
    storage.commit(folder, json.dumps(metadata))
