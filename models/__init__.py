"""The model zoo: a GPT and a ViT whose blocks multiply in FP8, with sampling, loading and export.

Start reading at `gpt.py` or `vit.py`, then `transformer.py` and `blocks.py`. `config.py` has the
options, `io/` loads and exports stored models, and `hf/` knows Hugging Face's file formats. The
public names are listed in `__init__.pyi`, and are imported on first use.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
