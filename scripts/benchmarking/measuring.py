"""Times a workload's contenders on this device, or compiles and models them for an absent GPU.

`suites.py` calls `timed`, or `compile_for` and then `modelled`. `diagnostics/compiled/` reads and
prices the compiled programs.
"""

import collections
import concurrent.futures
import gc
import itertools
import os
import time
import timeit
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from nnx_fp8.diagnostics.compiled import cost, gpus, hlo, offline, ptx
from nnx_fp8.scripts.benchmarking.workloads import KERNELS, Start, Workload, setting_of

Row = dict[str, Any]
"""One line of a results table, by column."""
T = TypeVar("T")


def interleaved(
    contenders: Mapping[str, Callable[[], Any]], seconds: float, min_rounds: int = 7
) -> dict[str, Row]:
    """Times functions in turn for about `seconds`, so that a noisy machine slows them all alike.

    Returns for each its median "ms", its "spread" (the interquartile range over the median) and its
    "ratio": the median, over rounds, of its time over that of the first function.
    """

    def once(run: Callable[[], Any], calls: int = 1) -> float:
        """Returns the mean seconds of so many calls, and waits only for the last one's result."""
        start = time.perf_counter()
        for _ in range(calls):
            result = run()
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / calls

    runs = list(contenders.values())
    # A sample is several calls, so that a device works through a queue as it does in training.
    calls = max(1, round(0.02 / min([once(run) for run in runs + runs])))
    rounds: list[np.ndarray] = []
    order, end = np.random.default_rng(0), time.perf_counter() + seconds
    while len(rounds) < min_rounds or time.perf_counter() < end:
        rounds.append(np.empty(len(runs)))
        for i in order.permutation(len(runs)):
            rounds[-1][i] = once(runs[i], calls)
    times = np.array(rounds)
    low, median, high = np.percentile(times, [25, 50, 75], axis=0)
    ratios = np.median(times / times[:, :1], axis=0)
    return {
        name: {"ms": 1e3 * median[i], "spread": (high - low)[i] / median[i], "ratio": ratios[i]}
        for i, name in enumerate(contenders)
    }


def timed(
    workload: Workload,
    contenders: Sequence[str],
    seconds: float,
    extra: Mapping[str, Callable[[], Any]],
) -> list[Row]:
    """Times a workload's step for each contender on this device, and returns a row for each.

    The first contender is the baseline. `extra` has further functions to time, by name. If memory
    is too short for all at once, each contender is timed alone with the baseline, without `extra`.
    """
    rows = _timed_if_it_fits(workload, contenders, seconds, extra)
    if rows:
        return rows
    baseline, *others = contenders
    for name in others:
        pair = _timed_if_it_fits(workload, [baseline, name], seconds / len(others), {})
        if not pair:
            print(f"\n{workload.name}: {name} and the baseline do not fit in memory together.")
        rows += pair[1:] if rows else pair
    return rows


def _timed_if_it_fits(*args: Any) -> list[Row]:
    """Returns the rows of `_timed_together(*args)`, or no rows if the device runs out of memory."""
    try:
        return _timed_together(*args)
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
    gc.collect()  # The next attempt needs the memory that this one's arrays still hold.
    return []


def _timed_together(
    workload: Workload,
    contenders: Sequence[str],
    seconds: float,
    extra: Mapping[str, Callable[[], Any]],
) -> list[Row]:
    """Compiles every contender's step, and times them in turn with all their state in memory."""
    gpu, tokens = gpus.gpu_named(jax.devices()[0].device_kind), workload.tokens
    with ptx.without_persistent_cache():  # Once for all threads, since the setting is global.
        steps = _for_each(contenders, lambda name: ptx.compile_with_ptx(workload.lower(name), {}))
    starts = _for_each(contenders, workload.start)
    runs = {name: _repeatable(steps[name][0], starts.pop(name)) for name in contenders}
    programs = {name: hlo.inspect(*step) for name, step in steps.items()}
    flops = programs[contenders[0]].flops
    # The rate is measured before and after, since one slow moment would flatter the utilization.
    rate = _matmul_rate()
    results = interleaved({**runs, **extra}, seconds)
    rate = max(rate, _matmul_rate())
    return [
        {
            "workload": workload.name,
            "contender": name,
            **times,
            "tokens_per_s": 1e3 * tokens / times["ms"],
            "utilization": 1e3 * flops / times["ms"] / rate,
            "peak_mib": program and program.total_mib,
            "modelled_ms": program and gpu and cost.price(gpu, program.schedule).ms,
        }
        for name, times in results.items()
        for program in [programs.get(name)]
    ]


def _for_each(contenders: Sequence[str], build: Callable[[str], T]) -> dict[str, T]:
    """Returns `build(contender)` for each contender, on threads, since compiling takes long.

    Contenders with our GPU kernels and those without take turns, since that setting is global.
    """
    built: dict[str, T] = {}
    for _, group in itertools.groupby(contenders, lambda name: name.endswith(KERNELS)):
        names = list(group)
        with setting_of(names[0]), concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            built |= zip(names, pool.map(build, names), strict=True)
    return built


def _repeatable(step: Callable, start: Start) -> Callable[[], Any]:
    """Returns a function that takes one step at each call, and keeps the state for the next."""
    state, inputs = start

    def run() -> Any:
        nonlocal state
        state, results = step(state, *inputs)
        return results

    return run


def _matmul_rate() -> float:
    """Measures the best FLOP/s of a large matmul in the baseline's dtype: 100% utilization."""
    size, dtype = (2048, "float32") if jax.default_backend() == "cpu" else (8192, "bfloat16")
    a, b = jax.random.normal(jax.random.key(0), (2, size, size), dtype)
    seconds = timeit.repeat(lambda: jnp.matmul(a, b).block_until_ready(), number=1, repeat=10)
    return 2 * size**3 / min(seconds)


def compile_for(
    target: str, workload: Workload, contender: str, paths: Sequence[str] = tuple(offline.PATHS)
) -> dict[str, hlo.Program]:
    """Compiles a contender's step for the GPU `target`, and returns the program for each path.

    A path is one of XLA's two kinds of matmul, "triton" or "cublas".
    """
    with setting_of(contender), offline.with_cudnn(target):
        lowered = workload.lower(contender, target)
        return {path: ptx.compile_and_inspect(lowered, offline.PATHS[path]) for path in paths}


def modelled(target: str, name: str, programs: Mapping[str, dict[str, hlo.Program]]) -> list[Row]:
    """Returns a row of compiled counts and modelled time for each contender and path.

    `programs` has `compile_for`'s result by contender, the baseline first. `name` is the
    workload's.
    """
    baseline = next(iter(programs.values()))

    def ms(program: hlo.Program) -> float:
        return cost.price(target, program.schedule).ms

    return [
        {
            "workload": name,
            "contender": contender,
            "path": path,
            "fp8_matmuls": program.fp8_matmuls,
            "at_fp8_rate": sum(matmul.runs_in_fp8 for matmul in program.matmuls),
            "matmuls": len(program.matmuls),
            "other_kernels": program.other_kernels,
            "other_mib": program.other_mib,
            "temp_mib": program.temp_mib,
            "peak_mib": program.total_mib,
            "modelled_ms": ms(program),
            "ratio": ms(program) / ms(baseline[path]),
        }
        for path in baseline
        for contender, by_path in programs.items()
        for program in [by_path[path]]
    ]


def heaviest(program: hlo.Program, count: int) -> list[Row]:
    """Returns rows for the `count` GPU kernels, other than matmuls, that move the most bytes.

    GPU kernels whose operands and results have the same types are added up as one.
    """
    groups = collections.defaultdict(list)
    for launch in program.launches:
        groups[launch.arrays].append(launch)
    rows: list[Row] = [
        {
            "mib": sum(launch.mib for launch in launches),
            "launches": sum(launch.runs for launch in launches),
            "arrays": arrays,
            "last_operation": launches[0].scope.rpartition("/")[2],
        }
        for arrays, launches in groups.items()
    ]
    return sorted(rows, key=lambda row: -row["mib"])[:count]
