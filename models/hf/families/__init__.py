"""The Hugging Face architectures that the zoo loads and exports, one in each file.

Each file defines `FAMILY`, a `Family` of `hf/family.py`, and `configs.all_families` imports every
file here. Start reading at `llama.py` or `vit.py`: most others say how they differ from those.
"""
