"""Stateless operations on arrays, which layers and models are built from.

Start reading at `matmul.py`, the FP8 matmul. `dots.py` brings general contractions into its shape,
and `derivatives.py` serves higher derivatives. `routing.py`, `rounds.py` and `ragged.py` run a
mixture of experts, and `attention/` has attention, which stays out of FP8.
"""
