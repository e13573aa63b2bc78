"""Changing an existing model in place: `convert` to FP8 and back, `compress`, and `add_lora`.

Start with `converting.py`. All three find a model's layers through `layers/kinds.py`, and
`survey.py` traces a call to find the matmuls that no layer owns.
"""

from nnx_fp8.conversion.converting import convert as convert
