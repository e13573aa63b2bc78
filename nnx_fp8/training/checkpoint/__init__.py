"""Checkpoints: saving a model to a folder, and restoring it into another layout or recipe.

Start at `saving.py` and `restoring.py`. Beneath them, `entries.py` names a model's arrays,
`arrays.py` passes those to Orbax, and `storage.py` commits, checks, chooses and prunes the folders.
"""
