"""The suites that compare no libraries: overheads, memory kept, attention and accuracy.

Each function without an underscore is the suite of that name, and yields its rows to `suites.py`.
"""

import functools
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import nnx_fp8 as fp8
from nnx_fp8 import sharding
from nnx_fp8.diagnostics.compiled import cost, hlo, offline, ptx
from nnx_fp8.numerics.comparing import decibels
from nnx_fp8.ops.attention import Call, Mask, choose
from nnx_fp8.ops.attention import attention as attend_by
from nnx_fp8.scripts.benchmarking import workloads
from nnx_fp8.scripts.benchmarking.measuring import Row, interleaved
from nnx_fp8.scripts.common.job import job_of
from nnx_fp8.scripts.common.prediction import Prediction
from nnx_fp8.training.shadow import Shadow
from nnx_fp8.training.step import state_arrays


class _ByHand(nnx.Module):
    """A linear layer that computes `x @ kernel + bias` on its own Params, copied from `like`."""

    def __init__(self, like: Any):
        self.kernel, self.bias = nnx.clone((like.kernel, like.bias))

    def __call__(self, x: jax.Array) -> jax.Array:
        return x @ self.kernel[...] + self.bias[...]


def eager(recipes: Sequence[str], seconds: float) -> Iterator[Row]:
    """Times a layer's call and its gradient without jit, for each recipe, beside `nnx.Linear`'s."""
    x = jax.random.normal(jax.random.key(0), (64, 256))
    layers: dict[str, Any] = {"nnx.Linear": nnx.Linear(256, 256, rngs=nnx.Rngs(0))}
    layers |= {r: fp8.Fp8Linear(256, 256, recipe=r, rngs=nnx.Rngs(0)) for r in recipes}

    by_hand = _ByHand(layers["nnx.Linear"])
    fp8.convert(by_hand, recipes[0], trace=lambda layer: layer(x))
    layers[f"{recipes[0]}, own Param"] = by_hand

    def call(layer: Any) -> Any:
        return lambda: layer(x)

    def gradient(layer: Any) -> Any:
        grad = nnx.grad if type(layer) is nnx.Linear else fp8.grad
        return lambda: grad(lambda layer: layer(x).sum())(layer)

    for make in (call, gradient):
        for name, times in interleaved({n: make(m) for n, m in layers.items()}, seconds).items():
            yield {"workload": f"eager {make.__name__} 64x256x256", "contender": name, **times}


def loop(steps: int = 10, turns: int = 120) -> Iterator[Row]:
    """Times the overhead of `train`: its steps on the tiny GPT, in turn with as many bare steps.

    The bare steps run in a callback, so each turn of `train` includes handing the model over once.
    This needs Grain.
    """
    from nnx_fp8 import data, training

    text = data.load_text()
    workload = workloads.gpt("tiny", 12, vocab_size=text.tokenizer.vocab_size)
    dataset = data.text_batches(text.train, context=64, batch_size=12, seed=0)
    job = workload.job("delayed", real=True)
    bare, batch = job.programs().usual, dataset[0]
    state = jax.tree.map(jnp.copy, state_arrays(job.model, job.optimizer))
    marks = []

    def run_bare(_: Any) -> None:
        nonlocal state
        start = time.perf_counter()
        for _ in range(steps):
            state, _ = bare(state, batch)
        jax.block_until_ready(state)
        marks.append((start, time.perf_counter()))

    config = training.TrainConfig(steps=turns * steps, log_every=steps)
    training.train(job.model, job.optimizer, job.loss, dataset, config, callback=run_bare)
    starts, ends = np.array(marks).T
    times = {"bare step": (ends - starts)[1:], "train": starts[1:] - ends[:-1]}
    for name, seconds in times.items():
        yield {
            "workload": "gpt tiny",
            "contender": name,
            "ms": 1e3 * np.median(seconds) / steps,
            "ratio": np.median(seconds / times["bare step"]),
        }


def shadow(target: str | None, seconds: float) -> Iterator[Row]:
    """Measures the time of one `--shadow-every` comparison, beside that of a training step.

    With a `target` it is modelled, on the `step` suite's Llama. Without, it is run on the tiny GPT.
    """
    workload = workloads.llama() if target else workloads.gpt("tiny", 12, vocab_size=65)
    job = workload.job(workloads.ONE_PASS if target else "delayed", target, real=not target)
    batch = job.example()
    own = Shadow(job.loss, job.model, nnx.Param, {}, (), one_pass=bool(target))
    if not target:
        step, start = job.programs().usual, workload.start("delayed")
        state = start.state

        def take_step() -> Any:
            nonlocal state
            state, _ = step(state, batch)
            return state

        timed = interleaved({"step": take_step, "shadow": lambda: own.measure(batch)[1]}, seconds)
        yield from ({"workload": workload.name, "contender": k, **x} for k, x in timed.items())
        return
    with offline.with_cudnn(target), sharding.using(job.mesh):
        lowered = {"step": [job.lower()], "shadow": own.lower(batch)}
        programs = {
            name: [ptx.compile_and_inspect(each, offline.PATHS["cublas"]) for each in parts]
            for name, parts in lowered.items()
        }
    ms = {k: sum(cost.price(target, x.schedule).ms for x in xs) for k, xs in programs.items()}
    for name, parts in programs.items():
        row = {"workload": workload.name, "contender": name, "modelled_ms": ms[name]}
        yield row | {"temp_mib": max(x.temp_mib for x in parts), "ratio": ms[name] / ms["step"]}


def depth() -> Iterator[Row]:
    """Times the tracing and compiling of a GPT's step with 4 and with 48 scanned layers."""

    def compile_step(layers: int) -> Any:
        workload = workloads.gpt("tiny", 12, layers=layers, scan_layers=True)

        def run() -> None:
            jax.clear_caches()
            workload.lower("delayed").compile()

        return run

    runs = {f"{layers} layers": compile_step(layers) for layers in (4, 48)}
    for name, times in interleaved(runs, 0, min_rounds=3).items():
        yield {"workload": "compile gpt tiny, scanned", "contender": name, **times}


def kept(target: str, recipes: Sequence[str], tokens: int = 8192) -> Iterator[Row]:
    """Yields, for each recipe, the MiB that a layer keeps of its input for the backward pass.

    The input is `(tokens, 4096)` in bfloat16, and the forward pass is compiled for `target`.
    """

    def size(recipe: str) -> float:
        layer = nnx.eval_shape(
            lambda: fp8.Fp8Linear(4096, 4096, recipe=recipe, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        )

        def residuals(layer: Any, x: jax.Array) -> Any:
            return jax.tree.leaves(jax.vjp(lambda m, x: fp8.track(m)(2 * x), layer, x)[1])

        def output_bytes(rows: int) -> int:
            x = jax.ShapeDtypeStruct((rows, 4096), jnp.bfloat16)
            memory: Any = offline.lower_for(target, residuals, layer, x).compile().memory_analysis()
            return memory.output_size_in_bytes

        # The difference between two sizes leaves out what is kept of the kernel.
        return 2 * (output_bytes(tokens) - output_bytes(tokens // 2)) / 2**20

    sizes = {recipe: size(recipe) for recipe in ("none", *recipes)}
    for recipe, mib in sizes.items():
        row = {"workload": f"input {tokens}x4096", "contender": recipe}
        yield {**row, "kept_mib": mib, "ratio": mib / sizes["none"]}


def llama(target: str, recipes: Sequence[str]) -> Iterator[Row]:
    """Yields each recipe's compiled memory per GPU, for a Llama-3-8B step under 8-way FSDP."""
    for recipe in ("none", *recipes):
        job = job_of("gpt", "llama3-8b", {"target": target, "recipe": recipe})
        program = Prediction.of(job).program
        yield {
            "workload": "gpt llama3-8b, fsdp=8",
            "contender": recipe,
            "fp8_matmuls": program.fp8_matmuls,
            "fp8_all_gathers": sum(dtype.startswith("f8") for dtype, _ in program.all_gathers),
            "temp_mib": program.temp_mib,
            "peak_mib": program.total_mib,
        }


def attention(seconds: float) -> Iterator[Row]:
    """Times each attention on this device, forward and backward, on short, long and packed rows."""
    device = fp8.hardware.current()
    on_cpu = device.platform == "cpu"
    heads, size, dtype = (4, 32, "float32") if on_cpu else (16, 128, "bfloat16")
    short, long = (256, 2048) if on_cpu else (1024, 8192)
    for tokens, document in ((short, None), (long, None), (long, long // 8)):
        q, dy = jax.random.normal(jax.random.key(0), (2, 1, tokens, heads, size), dtype)
        k, v = jax.random.normal(jax.random.key(1), (2, 1, tokens, heads // 2, size), dtype)
        mask = Mask(reach=jnp.arange(tokens)[None] % document + 1 if document else None)
        call = Call(1, tokens, heads, heads // 2, size, dtype, packed=bool(document))

        def both_passes(name: str, mask: Mask, dy: jax.Array, *qkv: jax.Array) -> Any:
            attend = functools.partial(attend_by, mask=mask, scale=size**-0.5, implementation=name)
            return jax.vjp(attend, *qkv)[1](dy)

        names = dict.fromkeys(["plain", "blockwise", choose("auto", call, device).name])
        jitted, inputs = jax.jit(both_passes, static_argnums=0), (mask, dy, q, k, v)
        steps = {name: jitted.lower(name, *inputs).compile() for name in names}
        runs = {name: functools.partial(step, *inputs) for name, step in steps.items()}
        workload = f"attention {tokens}" + f", documents of {document}" * bool(document)
        for name, times in interleaved(runs, seconds / 3).items():
            scratch = hlo.inspect(steps[name]).temp_mib
            yield {"workload": workload, "contender": name, **times, "temp_mib": scratch}


def accuracy(recipes: Sequence[str]) -> Iterator[Row]:
    """Yields the signal-to-noise ratios, in dB, of a layer's three products against float64.

    There is a row for each recipe on each kind of input: Gaussian, heavy-tailed and with outliers.
    """
    rng = np.random.default_rng(0)
    x, w, dy = (rng.standard_normal(s) for s in [(512, 1024), (1024, 256), (512, 256)])
    row, column = np.ones((512, 1)), np.ones(1024)
    row[7], column[7] = 1e5, 1e5
    # What multiplies an outlier is as small as the outlier is large, as after a norm, so that the
    # other values still count in the product.
    cases = {
        "Gaussian": (x, w, dy),
        "heavy tails": (x * np.exp(2 * rng.standard_normal(x.shape)), w, dy),
        "one token 1e5 times larger": (x * row, w, dy / row),
        "one channel 1e5 times larger": (x * column, w / column[:, None], dy),
    }
    for case, (x, w, dy) in cases.items():
        for recipe in recipes:
            layer = fp8.Fp8Linear(1024, 256, recipe=recipe, use_bias=False, rngs=nnx.Rngs(0))
            layer.kernel[...] = w.astype(np.float32)
            y, pull_back = jax.vjp(lambda m, x: fp8.track(m)(x), layer, x.astype(np.float32))
            grads, dx = pull_back(dy.astype(np.float32))
            pairs = {"output": (y, x @ w), "input_grad": (dx, dy @ w.T)}
            pairs["kernel_grad"] = (grads.kernel[...], x.T @ dy)
            scores = {f"{name}_db": _median_row_db(*pair) for name, pair in pairs.items()}
            yield {"workload": case, "contender": recipe, **scores}


def _median_row_db(actual: jax.Array, expected: np.ndarray) -> float:
    """Returns the median over a matrix's rows of their signal-to-noise ratios, in dB.

    In one ratio for the whole matrix, a huge row would hide the errors of all others.
    """
    return float(np.median(list(map(decibels, np.asarray(actual), expected))))
