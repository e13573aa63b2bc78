"""Writes a model as a Hugging Face folder: in float32, in bfloat16, in FP8, or as PEFT adapters.

`export` takes a live model, and the `export` command calls `write` with a stored one's weights.
`hf/` supplies the config, the tensors' names and the other files, and `adapters.py` writes PEFT's.
"""

import dataclasses
import functools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from nnx_fp8 import buckets, processes
from nnx_fp8.errors import UserError
from nnx_fp8.models.card import Card
from nnx_fp8.models.config import ExportFormat, TransformerConfig, ViTConfig, dtype_name
from nnx_fp8.models.fp8_weights import Fp8Weight
from nnx_fp8.models.hf import configs, io, preprocessing, quantized, servers, tokenizing, wrappers
from nnx_fp8.models.hf.checkpoint import Checkpoint
from nnx_fp8.models.hf.families.vit import class_names
from nnx_fp8.models.hf.image_size import processed_size
from nnx_fp8.models.hf.quantized import Fp8Format
from nnx_fp8.models.hf.tensors import TensorTable
from nnx_fp8.models.io.adapters import reopen, write_adapters
from nnx_fp8.models.io.sources import COMMIT, WRAPPER, said_in
from nnx_fp8.models.merging import AdapterLoss, squared
from nnx_fp8.models.weights import (
    Model,
    Weights,
    at_image_size,
    get_weights,
    refuse_unknown_weights,
)

if TYPE_CHECKING:
    from nnx_fp8.data import Tokenizer

Scales = Literal["auto", "block", "channel"]


@dataclasses.dataclass(frozen=True)
class Exported:
    """The report that `export` returns: where the folder is, and what it holds.

    Printing it gives a summary, which for a language model says whether vLLM and SGLang read it.
    """

    folder: Path
    """The folder that was written."""
    size: int
    """The bytes of all its tensors."""
    fp8_layers: list[str]
    """The Hugging Face names of the layers that are stored in FP8."""
    weights: Weights = dataclasses.field(repr=False)
    """Reads a weight by our name for it, rounded as a reader of the folder will see it."""
    fp8_format: Fp8Format | None
    """The `quant_method` and scale blocks of an FP8 export. None for the other formats."""
    notes: Sequence[str] = ()
    """Sentences on what else the folder holds, and where it will load."""

    def __str__(self) -> str:
        text = f"Wrote {self.folder} ({self.size / 2**20:,.1f} MiB of weights)."
        if self.fp8_format:
            unit = "128x128 block" if self.fp8_format.block else "channel"
            text += (
                f" {len(self.fp8_layers)} linear layers are FP8, with a scale for each {unit} "
                f"(quant_method {self.fp8_format.method})."
            )
        return "\n".join([text, *self.notes])


def export(
    model: Model,
    folder: str | os.PathLike,
    *,
    format: ExportFormat | DTypeLike = "float32",
    tokenizer: "Tokenizer | None" = None,
    images: Any = None,
    optimizer: nnx.Optimizer | None = None,
    base: str | os.PathLike | None = None,
    scales: Scales = "auto",
) -> Exported:
    """Writes a GPT or ViT as a folder that Hugging Face's transformers, or PEFT, loads.

    It needs the `hf` extra. The folder appears whole or not at all. Except in the format `"peft"`,
    adapters are merged into the weights. A model that came from Hugging Face gets back what its
    source had: its family, its other config fields, its stop ids, its `generation_config.json` and
    any vision tower.

    Args:
        model: A `GPT` or `ViT` in any recipe. One of the supported Hugging Face families must have
            its architecture.
        folder: A local folder that does not exist yet, or is empty.
        format: `"float32"` or `"bfloat16"` writes all weights in that dtype. `"fp8"` writes the
            blocks' kernels in E4M3, and the rest in bfloat16. Kernels that are FP8 already keep
            their values and scales where the format has room for them. `"peft"` writes only the
            adapters, and the layers that trained whole. The last two are for language models.
        tokenizer: A GPT's tokenizer, to write that and its chat template too.
        images: An object with a ViT's `class_names`, `mean` and `std`, such as its `ImageData` or
            `open_source(name).images`, to write its labels and its image processor too.
        optimizer: The `fp8.optim.adamw` optimizer that trained bfloat16 parameters. Its remainders
            restore their low bits.
        base: For `"peft"`, the Hugging Face model to load the adapters onto. For the other formats,
            the one that has the vision tower. By default, the model's own source.
        scales: For `"fp8"`, which values share a scale. `"block"` is 128x128 of them, as
            `quant_method: "fp8"`. It needs 128 to divide both sides of every kernel, and GPT-2 has
            no such form. `"channel"` is one channel, as `compressed-tensors`. `"auto"` takes scale
            blocks where they fit, unless the weights have scales for channels or tensors already.

    Returns:
        An `Exported`, with the `folder`, the tensors' `size` in bytes and the `fp8_layers`. Print
            it to see which servers should load the folder.

    Raises:
        UserError: If no family computes the model, if it has parameters that its architecture has
            no place for, if a weight is not finite, or if the format would round its merged
            adapters away.

    Examples:
        >>> from nnx_fp8.models import GPT, GPTConfig, export
        >>> model = GPT(GPTConfig(layers=1, heads=2, width=16), None, rngs=nnx.Rngs(0))
        >>> exported = export(model, "tiny-gpt2", format="fp8")
        >>> sorted(path.name for path in exported.folder.iterdir())
        ['config.json', 'model.safetensors']
        >>> exported.fp8_layers[0]
        'transformer.h.0.attn.c_proj'
    """
    refuse_unknown_weights(model)
    weights = get_weights(model, optimizer)
    return write(Card.of(model), weights, folder, format, tokenizer, images, base, scales)


def write(
    card: Card,
    weights: Weights,
    folder: str | os.PathLike,
    format: ExportFormat | DTypeLike,
    tokenizer: "Tokenizer | None",
    images: Any,
    base: str | os.PathLike | None = None,
    scales: Scales = "auto",
) -> Exported:
    """Writes a Hugging Face or PEFT folder from a model's card and a reader of its weights.

    This is `export` without a built model, and takes the same further arguments.
    """
    folder, format = Path(folder).expanduser(), dtype_name(format)
    config, base = card.config, os.fspath(base) if base else None
    check_export(config, folder, format, base, scales, card.origin)
    files = json.loads(card.origin or "{}")
    said = {field: v for field, v in said_in(card.origin).items() if field not in (COMMIT, WRAPPER)}
    theirs = configs.to_hf(config, said)
    if not isinstance(config, ViTConfig):
        settings, own_files = preprocessing.tokenizer_files(tokenizer)
        if tokenizer:
            theirs.pop(preprocessing.OWN_TOKENIZER, None)
        theirs = settings | theirs  # The token ids are the source's, where it gave any.
        if own_files:
            own_files = tokenizing.as_trained(own_files, tokenizer, theirs["model_type"])
            theirs = tokenizing.with_token_ids(theirs, tokenizer)
            # PEFT's folder has no config.json to list the stop tokens.
            if tokenizing.GENERATION in files or format == "peft":
                ids = {name: theirs[name] for name in ("bos_token_id", "eos_token_id")}
                own = ids | files.get(tokenizing.GENERATION, {})
                own_files[tokenizing.GENERATION] = tokenizing.with_token_ids(own, tokenizer)
    else:
        weights, own_files = at_image_size(weights, config), {}
        theirs |= {k: said[k] for k in ("id2label",) if k in said}
        processor = files.get(preprocessing.PROCESSOR, {})
        if not images and processed_size(processor) not in (None, config.image_size):
            images = preprocessing.read_images(processor, class_names(theirs), config.channels)
        if images:
            settings, own_files = preprocessing.image_files(images, config)
            theirs |= settings if config.classes else {}

    if format == "peft":
        size, onto = write_adapters(card, weights, folder, own_files, base)
        notes = [f"Load it onto a {onto.wrapper.model_class}."] if onto.wrapper else []
        return Exported(folder, size, [], weights, None, notes)
    table = TensorTable(configs.all_families()[theirs["model_type"]], config)
    around = _surroundings(card, theirs, base)
    return _write_model(folder, table, weights, theirs, files | own_files, format, scales, around)


def _write_model(
    folder: Path,
    table: TensorTable,
    weights: Weights,
    theirs: dict[str, Any],
    files: dict[str, Any],
    format: str,
    scales: Scales,
    around: wrappers.Surroundings | None,
) -> Exported:
    """Writes a whole model to `folder`: its tensors, `theirs` as config.json, and other `files`.

    `around` is the vision tower and outer config to put back around a text model, if there are any.
    """
    fp8 = _fp8_format(table, weights, scales) if format == "fp8" else None
    theirs["torch_dtype"] = dtype = "float32" if format == "float32" else "bfloat16"
    tensors, linear = _tensors(table, weights, dtype, fp8), table.linear_kernels()
    fp8_layers, notes = _layers(table, linear if fp8 else []), []
    if fp8:
        others = {name for name in table if name.endswith(".kernel")} - set(linear)
        plain = ["lm_head", *_layers(table, [name for name in table if name in others])]
        plain = around.plain_layers(plain, as_patterns=not fp8.block) if around else plain
        theirs["quantization_config"] = fp8.settings(table.family.linear_class, plain)
    if around:
        tensors, theirs = around.tensors_around(tensors), around.config_around(theirs)
        fp8_layers = [wrappers.wrapped_name(name, around.prefix) for name in fp8_layers]
        files = {**around.files, **files}
        # Drop the processor's own template, which it would prefer to the one that training used.
        if "chat_template.jinja" in files:
            files.pop(wrappers.TEMPLATE, None)
        notes.append(f"It is a {theirs['model_type']} again, with its source's vision tower.")
    if isinstance(table.config, ViTConfig) and not table.config.classes:
        # A bare backbone's tensors have no prefix such as `dinov2.`.
        tensors = {name.partition(".")[2]: t for name, t in tensors.items()}
    io.write_folder(folder, tensors, files | {"config.json": theirs})

    if not isinstance(table.config, ViTConfig):
        notes.append(servers.describe(table, theirs, fp8))
    written = Checkpoint(folder, table, fp8, wrapper=wrappers.wrapper_of(theirs))
    size = sum(tensor.nbytes for tensor in tensors.values())
    return Exported(folder, size, fp8_layers, lambda n: np.asarray(written(n)), fp8, notes)


def _surroundings(
    card: Card, theirs: dict[str, Any], base: str | None
) -> wrappers.Surroundings | None:
    """Fetches the vision tower and outer config of the multimodal model that held this one.

    Returns None if there was no such model, and also, with a warning, if it cannot be read. A
    `base` that cannot be read is an error.
    """
    if not (model_type := said_in(card.origin).get(WRAPPER)):
        return None
    try:
        source = reopen(card, base)
        if not (source and source.wrapper and source.wrapper == wrappers.WRAPPERS.get(model_type)):
            raise UserError(f"{source.name if source else base} is no {model_type} checkpoint.")
        old, new = source.config, card.config
        same_size = (old.width, old.layers) == (new.width, new.layers)
        if not same_size or source.family.model_type != theirs["model_type"]:
            raise UserError(f"{source.name} holds another text model than this one.")
        return source.surroundings()
    except UserError as error:
        if base:
            raise UserError(f"Cannot take the vision tower from `base`. {error}") from None
        processes.warn(
            f"Only the text model is written, as a {theirs['model_type']}, since the vision tower "
            f"is not at hand: {error} To put it back, name the original model with --base."
        )
        return None


def check_export(
    config: TransformerConfig,
    folder: Path,
    format: str,
    base: object = None,
    scales: str = "auto",
    origin: str = "",
) -> None:
    """Raises `UserError` if `export` would refuse these arguments or this architecture.

    It needs no weights, so a command can call it before the wait for those.
    """
    buckets.refuse_url(folder, "What `export` writes from Python")
    if format not in (formats := get_args(ExportFormat)):
        raise UserError(f"The format must be one of {', '.join(formats)}, not {format!r}.")
    if scales not in (choices := get_args(Scales)):
        raise UserError(f"`scales` must be one of {', '.join(choices)}, not {scales!r}.")
    if scales != "auto" and format != "fp8":
        raise UserError("Only FP8 weights have `scales`: set `format` to fp8.")
    if base and format != "peft" and WRAPPER not in said_in(origin):
        raise UserError("--base names the model beneath an adapter: add --format peft.")
    family = configs.all_families()[configs.to_hf(config)["model_type"]]
    if scales == "block" and not _takes_blocks(TensorTable(family, config)):
        raise UserError(
            f"Scales for blocks need kernels whose sides are multiples of {quantized.BLOCK}, and "
            "GPT-2 has no such form. Set `scales` to channel."
        )
    if format == "fp8" and isinstance(config, ViTConfig):
        raise UserError("Only language models have an FP8 form. Use bfloat16.")
    if format == "peft" and isinstance(config, ViTConfig):
        raise UserError(
            "PEFT finds layers by name, and a ViT's differ between versions of transformers. "
            "Export in float32, which merges the adapters."
        )
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists and is not an empty folder. Choose another.")


def _layers(table: TensorTable, names: list[str]) -> list[str]:
    """Returns the names of the Hugging Face layers that hold our kernels called `names`."""
    return [their.removesuffix(".weight") for name in names for their in table.shapes(name)]


def _takes_blocks(table: TensorTable) -> bool:
    """Whether the model can be exported in FP8 with a scale for each 128x128 scale block.

    128 must divide every kernel's sides, since transformers infers the size of a scale block from
    the number of scales. GPT-2 is out too, since transformers has no FP8 `Conv1D`.
    """
    shapes = (shape for name in table.linear_kernels() for shape in table.shapes(name).values())
    fits = not any(side % quantized.BLOCK for shape in shapes for side in shape)
    return fits and table.family.linear_class == "Linear"


def _fp8_format(table: TensorTable, read: Weights, scales: Scales) -> Fp8Format:
    """Chooses whether an FP8 export has a scale for each scale block or for each channel.

    "auto" takes scale blocks where they fit, unless the weights are FP8 already, with scales for
    whole channels or tensors.
    """
    if scales == "channel" or not _takes_blocks(table):
        return quantized.PER_CHANNEL
    if scales == "block":
        return quantized.PER_BLOCK
    names = table.linear_kernels()
    first = read(names[0])
    if isinstance(first, Fp8Weight) and not _as_stored(table, names[0], first, quantized.PER_BLOCK):
        return quantized.PER_CHANNEL if first.scale.shape[-2] == 1 else quantized.PER_BLOCK
    return quantized.PER_BLOCK


def _tensors(
    table: TensorTable, read: Weights, dtype: str, fp8: Fp8Format | None
) -> dict[str, np.ndarray]:
    """Converts all our weights to Hugging Face tensors by name, in `dtype` or for kernels in `fp8`.

    Raises if a weight is not finite, or if the rounding would lose the merged adapters.
    """
    tensors: dict[str, np.ndarray] = {}
    linear, loss = set(table.linear_kernels()), AdapterLoss()

    def rounding_error(name: str, kernel: np.ndarray) -> float:
        if fp8 is None or name not in linear:
            return squared(kernel.astype(jnp.dtype(dtype)).astype(np.float32) - kernel)
        parts = table.split(name, kernel).values()
        return sum(squared(fp8.dequantize(*fp8.quantize(part)) - part) for part in parts)

    for name in table:
        weight = read(name)
        real = np.asarray(weight)
        if not np.isfinite(real).all():
            raise UserError(f"{name} is not finite. Export a step from before the run diverged.")
        loss.add(weight, functools.partial(rounding_error, name))
        if fp8 is None or name not in linear:
            parts = table.split(name, real).items()
            tensors |= {their: np.ascontiguousarray(t, jnp.dtype(dtype)) for their, t in parts}
            continue
        pairs = _as_stored(table, name, weight, fp8)
        pairs = pairs or {their: fp8.quantize(t) for their, t in table.split(name, real).items()}
        for their, (data, scale) in pairs.items():
            tensors[their], tensors[fp8.scale_name(their)] = map(
                np.ascontiguousarray, (data, scale)
            )
    loss.refuse(
        "FP8" if fp8 else dtype,
        "Export in float32, and serve that. To accept the loss, export that folder once more.",
    )
    return tensors


def _as_stored(
    table: TensorTable, name: str, weight: Any, fp8: Fp8Format
) -> dict[str, tuple[np.ndarray, np.ndarray]] | None:
    """Splits a weight that is FP8 already into Hugging Face's tensors, without rounding it again.

    Returns `(values, scales)` by tensor name, or None if the weight is not E4M3 or the format `fp8`
    cannot hold its scales exactly.
    """
    if not (isinstance(weight, Fp8Weight) and weight.data.dtype == quantized.E4M3):
        return None
    across, along = fp8.block or (1, weight.data.shape[-2])
    if table.family.linear_class != "Linear" or min(weight.rows, weight.data.shape[-2]) != along:
        return None
    data, scales = table.split(name, weight.data), table.split(name, weight.scale)
    if any((s[::across].repeat(across, axis=0) != s).any() for s in scales.values()):
        return None
    return {their: (data[their], scale[::across]) for their, scale in scales.items()}
