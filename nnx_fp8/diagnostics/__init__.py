"""Is FP8 really on, and is it hurting the model? The public names are exported by `nnx_fp8`."""

from nnx_fp8.diagnostics import plots as plots
