"""Compiles a program for a GPU that need not be present, reads it, and models its running time.

`verify`, the dry run and the benchmark use it. Start with `hlo.py`, which sums up a program, and
`cost.py`, which estimates its time. `offline.py` does the compiling. In this folder, "kernel"
always means a GPU kernel.
"""
