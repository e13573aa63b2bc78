"""The commands of `nnx-fp8`, one in each file. Each also runs as `python scripts/NAME.py`.

Start reading at `train_gpt.py`. `cli.py` chooses the command, `common/` holds what several of them
share, and `benchmarking/` the benchmark's suites. The package installs as `nnx_fp8.scripts`.
"""
