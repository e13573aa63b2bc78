"""Tools that tell whether FP8 hurts a model, and whether a compiled program really uses it.

Start with `health.py` for `diagnose`, and `verification.py` for `verify`. `plots.py` draws, and
`compiled/` reads programs built for a GPU. `nnx_fp8` itself exports the public names.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["plots"])
