"""Text, chats and labelled images as Grain datasets of batches.

Each kind has a loader (`load_text`, `load_chats`, `load_images`), which reads the files and holds
out a part, and two functions that make training and evaluation batches of the result. The public
names are listed in `__init__.pyi`. The modules here are what the kinds share, and `text/`, `chat/`
and `images/` have the rest. Start reading at `text/loading.py`, then `order.py` and `task.py`.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
