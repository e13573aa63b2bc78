"""Is FP8 really on, and is it hurting the model? The public names are exported by `nnx_fp8`."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["plots"])
