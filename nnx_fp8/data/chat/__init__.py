"""Chat data: conversations, rendered by a model's chat template and packed into rows.

Start at `loading.py`, then `rows.py`, which takes one row of a file through three steps: `forms.py`
parses it, `lessons.py` renders it and finds the text to train on, and `masks.py` tokenizes that.
`prepared.py` caches the result, and `packing.py` makes batches of it.
"""
