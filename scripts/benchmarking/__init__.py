"""The suites behind `nnx-fp8 benchmark`, which `scripts/benchmark.py` runs and prints.

Start at `suites.py`. A *workload* (`workloads.py`) is a step to measure, and a *contender* is one
way to do its matmuls: the baseline, a recipe, or another library (`peers.py`). `measuring.py` times
or models them, and every result is a *row*, a dict that `report.py` shows as a line of a table.
"""
