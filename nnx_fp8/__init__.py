"""FP8 training for Flax NNX. Import it as `import nnx_fp8 as fp8`.

`__init__.pyi` lists the public names, and the module that defines each. To learn how the library
works, start reading at `ops/matmul.py`.
"""

import pathlib

import lazy_loader

# Names load on first use, so that a script's `--help` does not wait for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# In a checkout, `nnx_fp8.models` and `nnx_fp8.scripts` lie beside this folder, not inside it.
_here = pathlib.Path(__file__).parent
if not (_here / "models" / "__init__.py").exists():
    __path__.append(str(_here.parent))
