"""Resolves `--lora-targets` and `--trainable` to the layers and Params of a zoo model.

Both flags take parts of our own paths, or the names that PEFT's users know, such as `q_proj`. The
training scripts use the result to add adapters, and to freeze the other weights.
"""

import fnmatch
from collections.abc import Iterator, Sequence
from typing import Any

from flax import nnx

from nnx_fp8.conversion.report import collapsed
from nnx_fp8.errors import UserError
from nnx_fp8.layers.kinds import matmul_layers
from nnx_fp8.layers.linear import fused_widths
from nnx_fp8.layers.site import path_name
from nnx_fp8.models.weights import BLOCKS

# Maps a layer's name in PEFT to our layer, and to its indices among the matrices that our kernel
# holds side by side. An empty tuple stands for all of them.
_LAYERS: dict[str, tuple[str, tuple[int, ...]]] = {
    "q_proj": ("attention.qkv", (0,)),
    "k_proj": ("attention.qkv", (1,)),
    "v_proj": ("attention.qkv", (2,)),
    "o_proj": ("attention.out", ()),
    **dict.fromkeys(("gate_proj", "w1"), ("up", (-2,))),
    **dict.fromkeys(("up_proj", "w3"), ("up", (-1,))),
    **dict.fromkeys(("down_proj", "w2"), ("down", ())),
    **dict.fromkeys(("qkv_proj", "c_attn"), ("attention.qkv", ())),
    **dict.fromkeys(("gate_up_proj", "c_fc"), ("up", ())),
    "in_proj_qkv": ("delta_net.qkv", (0, 1, 2)),
    "in_proj_z": ("delta_net.qkv", (3,)),
    "out_proj": ("delta_net.out", ()),
    "all-linear": ("*", ()),
}
_TABLES = {"embed_tokens": "tokens", "wte": "tokens", "lm_head": "head", "classifier": "head"}


def adapted_parts(model: Any, targets: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """Finds the layers that the LoRA `targets` name. With no targets, all linear layers of blocks.

    Maps each layer's path to the indices of the targeted matrices in its fused kernel, such as
    `(0, 2)` for the queries and values of `qkv`. An empty tuple stands for the whole kernel.
    """
    layers = {path: x for path, x in matmul_layers(model).items() if path.startswith(BLOCKS)}
    counts = {path: len(fused_widths(layer.kernel)) for path, layer in layers.items()}
    chosen: dict[str, set[int]] = {}
    for target in _names(targets or ["all-linear"]):
        name, places = _LAYERS.get(target, (target, ()))
        paths = [p for p in layers if _matches(p, name) and min(places, default=0) >= -counts[p]]
        if not paths:
            raise UserError(
                f"--lora-targets {target} matches no layer. Choose among {', '.join(_LAYERS)}, or "
                f"parts of {', '.join(collapsed(layers))}. For the head, use --trainable."
            )
        for path in paths:
            parts = range(counts[path])
            chosen.setdefault(path, set()).update([parts[place] for place in places] or parts)
    return {p: () if len(own) == counts[p] else tuple(sorted(own)) for p, own in chosen.items()}


def whole_params(model: Any, names: Sequence[str]) -> list[str]:
    """Returns the paths of the Params that `names` match, which are to train without an adapter.

    A name is part of a path, or a Hugging Face name such as `lm_head`. For a model with a tied
    head, "head" matches the embedding.
    """
    params = [path_name(path) for path, _ in nnx.to_flat_state(nnx.state(model, nnx.Param))]
    chosen = set()
    for given in _names(names):
        name = _TABLES.get(given, given)
        name = "tokens" if name == "head" and model.head is None else name
        name = "*head" if name == "head" else name  # DeiT may have a distillation_head too.
        if not (found := {path for path in params if _matches(path, name)}):
            raise UserError(
                f"--trainable {given} matches no parameter. Choose head, or parts of "
                f"{', '.join(collapsed(params))}."
            )
        chosen |= found
    return [path for path in params if path in chosen]


def _names(given: Sequence[str]) -> Iterator[str]:
    """Yields each name in `given`, splitting entries at spaces, and at commas as other tools do."""
    return (name for entry in given for name in entry.replace(",", " ").split())


def _matches(path: str, glob: str) -> bool:
    """Whether `glob` matches one or more whole, consecutive parts of the dotted `path`."""
    return fnmatch.fnmatchcase(f".{path}.", f"*.{glob}.*")
