"""Labelled images: reading, resizing and augmenting them.

Start at `loading.py`. It has `labelled.py` choose a reader (class folders, shards or arrays) and
`pixels.py` decode each picture. `distortion.py`, `augmentation.py` and `blending.py` are the
augmentations, in the order in which they apply.
"""
