"""One training loop and one checkpoint format for any NNX model.

Start at `loop.py`, which has `train`, then read `step.py` for what one step computes and `run.py`
for resuming. `checkpoint/` has `save` and `restore`. The public names are listed in `__init__.pyi`
and imported lazily.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
