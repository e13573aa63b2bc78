"""Hugging Face's formats: configs, tensors and other files, read and written without PyTorch.

Start reading at `family.py` and `families/llama.py`, which describe an architecture as tables.
`configs.py` and `tensors.py` apply those in both directions, for `models/io/`. Throughout this
folder, "theirs" is Hugging Face's config, name or tensor, and "ours" is the zoo's.
"""
