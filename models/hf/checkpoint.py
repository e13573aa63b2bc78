"""Reads a Hugging Face model's tensors as our weights, after checking them against its config.

`HuggingFaceSource.weights` returns a `Checkpoint`. It builds on `io.py` for the files, on
`tensors.py` for names and layouts, and on `quantized.py` for FP8 scales.
"""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from nnx_fp8.data.messages import some
from nnx_fp8.errors import UserError
from nnx_fp8.models.config import TransformerConfig
from nnx_fp8.models.fp8_weights import Fp8Weight
from nnx_fp8.models.hf import io
from nnx_fp8.models.hf.family import Family
from nnx_fp8.models.hf.quantized import ACTIVATION_SCALE, E4M3, Fp8Format
from nnx_fp8.models.hf.tensors import TensorTable
from nnx_fp8.models.hf.wrappers import Wrapper, text_part
from nnx_fp8.recipes import WHOLE_AXIS, Cast

_HEAD = "lm_head.weight"
# The tensors that loading ignores. Causal masks and rotary frequencies follow from the config, a
# classifier has no pooler, and our recipes find their own scales for activations.
_UNUSED = re.compile(
    r".*\.attn\.(masked_)?bias|.*\.rotary_emb\.inv_freq|((vit|deit)\.)?pooler\..*|"
    + ACTIVATION_SCALE.pattern
)


def check_count(folder: Path, family: Family, config: TransformerConfig) -> None:
    """Raises if the config claims more blocks or experts than the folder has tensors for.

    This cheap check comes first, since even listing the weights of a huge config takes long.
    """
    count = len(family.respell(io.open_tensors(folder)))
    sparse = config.layers - len(config.dense_layers)
    if 4 * config.layers + sparse * config.experts > count:  # A block has at least four kernels.
        experts = f" of {config.experts:,} experts" if config.experts else ""
        raise UserError(
            f"The folder {folder} does not fit its config.json. It has {count:,} tensors, which "
            f"is too few for {config.layers:,} layers{experts}."
        )


class Checkpoint:
    """A reader of a Hugging Face folder's tensors: call it with our name of a weight.

    Building it checks every tensor's name, shape and dtype against `table`. Our weights in `skip`
    may be absent, and the vision tower of a `wrapper` is ignored.
    """

    def __init__(
        self,
        folder: Path,
        table: TensorTable,
        fp8: Fp8Format | None = None,
        skip: Collection[str] = (),
        wrapper: Wrapper | None = None,
    ):
        self._folder, self._table, self._fp8 = folder, table, fp8
        found = table.family.respell(text_part(io.open_tensors(folder), wrapper))
        shapes = {their: shape for ours in table for their, shape in table.shapes(ours).items()}
        optional = {their for ours in table if ours in skip for their in table.shapes(ours)}
        # A model that was saved without its head lacks the first part of every name.
        keys = {their: their if their in found else their.partition(".")[2] for their in shapes}
        tied = None
        if _HEAD in found and _HEAD not in shapes and "tokens.embedding" in table:
            # A file may hold a tied table under the embedding's name, the head's, or both.
            (tied,) = table.shapes("tokens.embedding")
            keys[tied] = keys[tied] if keys[tied] in found else _HEAD
        self._refuse("lacks", (t for t in shapes if keys[t] not in found and t not in optional))

        self._tensors = {their: found.pop(key) for their, key in keys.items() if key in found}
        self._scales = {
            their: found.pop(fp8.scale_name(keys[their], found))
            for their, tensor in self._tensors.items()
            if fp8 and tensor.dtype == E4M3 and fp8.scale_name(keys[their], found) in found
        }
        problems = (self._problem(their, keys[their], shapes[their]) for their in self._tensors)
        self._refuse("has misshapen", sorted(filter(None, problems)))
        if tied and _HEAD in found and np.array_equal(found[_HEAD], self._tensors[tied]):
            del found[_HEAD]
        self._refuse("has unexpected", sorted(key for key in found if not _UNUSED.fullmatch(key)))

    def __call__(self, name: str) -> Any:
        """Reads our weight `name`: as an `Fp8Weight` if it is stored in FP8, else in float32."""
        cast, fp8 = self.stored_cast(name), self._fp8
        if cast is None or fp8 is None:
            return self._table.join(name, self._real)

        def row_scales(their: str) -> np.ndarray:
            return fp8.row_scales(self._tensors[their].shape, self._scales[their])

        *experts, inputs, outputs = self._table.shape(name)
        rows = inputs if cast.block[1] == WHOLE_AXIS else cast.block[1]
        scale = self._table.join(name, row_scales, shape=(*experts, -(-inputs // rows), outputs))
        return Fp8Weight(self._table.join(name, self._tensors.__getitem__, E4M3), scale, rows)

    def stored_cast(self, name: str) -> Cast | None:
        """Returns the `Cast` with the largest scale blocks that keeps a kernel's stored FP8 exact.

        Returns None if our weight `name` is not stored in FP8, or no one cast fits all its tensors.
        """
        shapes = self._table.shapes(name)
        is_linear = self._table.family.linear_class == "Linear" and name.endswith(".kernel")
        if not (self._fp8 and is_linear and shapes.keys() <= self._scales.keys()):
            return None
        blocks = {
            self._fp8.block_of(shape, self._scales[t]) or (0, 0) for t, shape in shapes.items()
        }
        if len({along for _, along in blocks}) > 1:
            return None
        across, along = min(blocks)
        if along == WHOLE_AXIS:
            return Cast("e4m3", (1, WHOLE_AXIS))
        # Our kernel may join several tensors, and interleave their heads. If a scale block would
        # straddle two of those pieces, each column gets scales of its own.
        pieces = [shape[0] for shape in shapes.values()] if len(shapes) > 1 else []
        pieces += [self._table.config.head_size] * name.endswith(".qkv.kernel")
        return Cast("e4m3", (1 if any(size % across for size in pieces) else across, along))

    def _real(self, their: str) -> np.ndarray:
        """Returns the Hugging Face tensor called `their`, dequantized if it has scales."""
        if self._fp8 is None or their not in self._scales:
            return self._tensors[their]
        return self._fp8.dequantize(self._tensors[their], self._scales[their])

    def _problem(self, their: str, key: str, shape: tuple[int, ...]) -> str | None:
        """Says what is wrong with a tensor's shape, dtype or scales. None if nothing is.

        The tensor is looked up by the name `their`, and the message calls it `key`.
        """
        tensor, scale = self._tensors[their], self._scales.get(their)
        is_real = tensor.dtype.name in ("float64", "float32", "float16", "bfloat16")
        if tensor.shape != shape or not (is_real or scale is not None):
            lone = " with no scale" * (tensor.dtype == E4M3 and scale is None)
            return f"{key} ({tensor.dtype} {list(tensor.shape)}{lone}, not floats of {list(shape)})"
        if self._fp8 and scale is not None and not self._fp8.block_of(shape, scale):
            return f"the scales of {key} ({scale.dtype} {list(scale.shape)}, for {list(shape)})"
        return None

    def _refuse(self, problem: str, tensors: Iterable[str]) -> None:
        """Raises an error that names `tensors` and their `problem`, unless there are none."""
        if names := list(tensors):
            raise UserError(
                f"The folder {self._folder} does not fit its config.json. It {problem} tensors: "
                f"{some(names, 5)}."
            )
