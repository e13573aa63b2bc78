"""Stored models: loading, scoring and exporting runs, Hugging Face models and PEFT adapters.

Start reading at `sources.py`, whose `Source` is the interface to any stored model. `loading.py`
picks the source for a name, and `exporting.py` goes the other way. The file formats are in `hf/`.
"""
