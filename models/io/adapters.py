"""Loads LoRA adapters from a PEFT folder, and writes a model's adapters as one.

PEFT adapts the layers of transformers, so our fused kernels, such as `qkv`, are split or joined on
the way. `open_source` and `export` call this module, and `hf/peft.py` handles the files themselves.
"""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from nnx_fp8.conversion import compression
from nnx_fp8.data import Tokenizer, load_tokenizer, remote
from nnx_fp8.data.messages import some
from nnx_fp8.errors import UserError
from nnx_fp8.models.card import Card
from nnx_fp8.models.config import GPTConfig
from nnx_fp8.models.hf import io, peft, tokenizing, wrappers
from nnx_fp8.models.hf.tensors import TensorTable
from nnx_fp8.models.io.sources import (
    COMMIT,
    NAME,
    HuggingFaceSource,
    Source,
    lasting_name,
    said_in,
    with_ends,
)
from nnx_fp8.models.merging import Merged, squared
from nnx_fp8.models.weights import Weights, unrolled
from nnx_fp8.numerics.stored import KernelAxes
from nnx_fp8.recipes import Cast

_TOKENS, _HEAD, _THEIR_HEAD = "tokens.embedding", "head.embedding", "lm_head.weight"


class PeftSource(Source):
    """A PEFT folder as a stored model: the base that it names, with its adapters merged in."""

    def __init__(self, name: str):
        self.name, self._folder = name, Path(remote.local(name)).expanduser()
        adapters = peft.read(self._folder)
        beside, revision = self._folder / adapters.base, self._revision()
        base = str(beside) if beside.is_dir() else adapters.base
        if revision and not Path(base).expanduser().is_dir():
            base += f"@{revision}"
        try:
            self.base = HuggingFaceSource(base)
        except UserError as error:
            raise UserError(f"{name} adapts its base_model_name_or_path. {error}") from None
        self.family, self.images, self.config = self.base.family, self.base.images, self.base.config
        self.wrapper, self.notes = self.base.wrapper, self.base.notes
        self.of_tower, adapters = _parted(adapters, self.wrapper)
        self.adapters = adapters
        self._whole = dict(adapters.whole)
        if isinstance(self.config, GPTConfig):
            self.config = self._with_own_tables(self.config)
        self._table = TensorTable(self.family, self.config)
        self._check_tensors()
        files = json.loads(self.base.origin)
        files["config.json"][NAME] = lasting_name(name)  # Its COMMIT stays the base's.
        if (path := self._folder / tokenizing.GENERATION).is_file():
            files[path.name] = io.read_json(path)
        self.origin = json.dumps(files)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        if not (self._folder / "tokenizer.json").is_file():
            return self.base.tokenizer
        # PEFT saves no generation_config.json, so the base's lists the further stop tokens.
        return with_ends(load_tokenizer(self._folder), json.loads(self.origin).values())

    def weights(self, skip: Sequence[str] = ()) -> Weights:
        """Returns a reader of the base's weights, with the folder's tensors and adapters put in."""
        table, of_base = self._table, self.base.weights(skip)

        def read(name: str) -> Any:
            shapes = table.shapes(name)
            is_untied = name == _HEAD and self.base.config.tie_head
            weight = of_base(_TOKENS if is_untied else name)
            if shapes.keys() & self._whole.keys():
                kept = {} if name in (_TOKENS, _HEAD) else table.split(name, np.asarray(weight))
                weight = table.join(name, (kept | self._whole).__getitem__)
            changes = {their: self._change(their) for their in shapes if self._factors(their)}
            if not changes:
                return weight
            zeros = {their: np.zeros(shape, np.float32) for their, shape in shapes.items()}
            return Merged.of(weight, table.join(name, (zeros | changes).__getitem__))

        return read

    def check_weights(self, skip: Sequence[str] = ()) -> None:
        self.base.check_weights(skip)

    def surroundings(self) -> wrappers.Surroundings:
        """Returns the base's vision tower and outer config, with the tower's adapters merged in."""
        around, own = self.base.surroundings(), self.of_tower
        tower = dict(around.tower)
        keys = {wrappers.tower_name(key): key for key in tower}
        changes = {f"{layer}.weight": factors.change() for layer, factors in own.factors.items()}
        for name, value in [*own.whole.items(), *changes.items()]:
            if name not in keys or (old := tower[keys[name]]).shape != value.shape:
                raise UserError(f"{self.name} has {name}, which {self.base.name} has no place for.")
            if name not in changes:
                tower[keys[name]] = value
            elif value.any():  # An adapter that saw only text is still zero.
                tower[keys[name]] = old.astype(np.float32) + value
        return dataclasses.replace(around, tower=tower)

    def _revision(self) -> str | None:
        return io.read_json(self._folder / peft.CONFIG).get("revision")

    def _factors(self, tensor: str) -> peft.Factors | None:
        """Returns the adapter on the Hugging Face weight called `tensor`, or None."""
        return self.adapters.factors.get(tensor.removesuffix(".weight"))

    def _is_transposed(self, tensor: str) -> bool:
        """Whether `tensor` is stored as `(inputs, outputs)`, as in GPT-2's `Conv1D` layers."""
        return self.family.linear_class == "Conv1D" and tensor != _THEIR_HEAD

    def _change(self, tensor: str) -> np.ndarray:
        """Returns what an adapter adds to the weight called `tensor`, in that weight's layout."""
        change = self.adapters.factors[tensor.removesuffix(".weight")].change()
        return change.T if self._is_transposed(tensor) else change

    def _with_own_tables(self, config: GPTConfig) -> GPTConfig:
        """Adjusts the base's config to the embedding and head that the PEFT folder stores, if any.

        They may have more rows than the base's, and may untie the head from the embedding. A stored
        head that stays tied is dropped from `self._whole`.
        """
        (their_tokens,) = TensorTable(self.family, config).shapes(_TOKENS)
        tokens, head = self._whole.get(their_tokens), self._whole.get(_THEIR_HEAD)
        if tokens is None and head is None:
            is_tied = True
        elif tokens is None or head is None:
            is_tied = head is None and self.adapters.keeps_ties
        else:
            is_tied = np.array_equal(tokens, head)
        if is_tied := is_tied and config.tie_head and not self._factors(_THEIR_HEAD):
            self._whole.pop(_THEIR_HEAD, None)
        has_both = tokens is not None and (is_tied or head is not None)
        rows = len(self._whole[their_tokens]) if has_both else config.vocab_size
        return dataclasses.replace(config, tie_head=is_tied, vocab_size=rows)

    def _check_tensors(self) -> None:
        """Raises unless every tensor and adapter of the folder fits a layer of the base."""
        shapes = {their: s for name in self._table for their, s in self._table.shapes(name).items()}
        found = {name: tensor.shape for name, tensor in self._whole.items()}
        unfit = [name for name, shape in found.items() if shapes.get(name) != shape]
        for layer, (a, b, _) in self.adapters.factors.items():
            tensor, shape = f"{layer}.weight", (len(b), a.shape[1])
            if shapes.get(tensor) != (shape[::-1] if self._is_transposed(tensor) else shape):
                unfit.append(f"{layer}.lora_A.weight")
        if unfit:
            raise UserError(
                f"{self.name} has tensors that {self.base.name} has no place for: {some(unfit, 5)}."
                " Check its base_model_name_or_path, or merge it in PEFT and load that model."
            )


def _parted(
    adapters: peft.Adapters, wrapper: wrappers.Wrapper | None
) -> tuple[peft.Adapters, peft.Adapters]:
    """Splits a PEFT folder's content into the vision tower's part and the text model's."""

    def of_tower(named: Mapping[str, Any]) -> dict[str, Any]:
        names = filter(wrapper.in_tower, named) if wrapper else ()
        return {wrappers.tower_name(name): named[name] for name in names}

    def of_text(named: Mapping[str, Any]) -> dict[str, Any]:
        return wrappers.text_part(named, wrapper)

    tower, text = (
        dataclasses.replace(adapters, factors=part(adapters.factors), whole=part(adapters.whole))
        for part in (of_tower, of_text)
    )
    return tower, text


def write_adapters(
    card: Card, read: Weights, folder: Path, files: Mapping[str, Any], base_name: str | None
) -> tuple[int, HuggingFaceSource]:
    """Writes a PEFT folder with all that a model adds to its Hugging Face base.

    Every weight is compared with the base's, and a changed layer with no adapter is saved whole.
    Returns the tensors' size in bytes, and the model that PEFT is to load them onto.
    """
    base = _open_base(card, base_name)
    table, of_base = TensorTable(base.family, card.config), base.weights()
    casts = {n: cast for path, cast in card.compressed.items() for n in unrolled(card.config, path)}
    is_conv = base.family.linear_class == "Conv1D"
    factors, changed = {}, set()
    for name in table:
        weight, layer = read(name), name.rpartition(".")[0]
        if not np.isfinite(np.asarray(weight)).all():
            raise UserError(f"{name} is not finite. Export a step from before the run diverged.")
        frozen = np.asarray(weight)
        if isinstance(weight, Merged) and weight.factors:
            a, b, scale = weight.factors
            if a.ndim > 2:
                raise UserError(
                    f"PEFT has no such adapter as that of the experts in {layer}. Export in "
                    "float32, which merges it, or train with --lora-targets attention."
                )
            frozen = frozen - weight.change
            for their, part in table.split(name, b).items():
                own = peft.Factors(a.T, part.T if is_conv else part, scale)
                factors[their.removesuffix(".weight")] = own
        if not _is_held_as(np.asarray(of_base(name)), frozen, casts.get(layer)):
            changed |= {their.rpartition(".")[0] for their in table.shapes(name)}
    if clashes := sorted(changed & factors.keys()):
        raise UserError(
            f"Beneath its adapter, {clashes[0]} is not that of {base.name}, so PEFT would compute "
            "another model. Name the right one with --base, or export in float32, which merges."
        )
    # The parts of a fused layer that were not targets have stayed zero.
    factors = {layer: own for layer, own in factors.items() if own.b.any()} or factors
    tower = base.of_tower if isinstance(base, PeftSource) else peft.Adapters("", {}, {})
    if isinstance(base, PeftSource):  # Its adapters were merged, and lie beneath ours.
        changed |= {their.rpartition(".")[0] for their in base.adapters.whole}
        for layer, earlier in base.adapters.factors.items():
            if layer not in changed:
                factors[layer] = factors[layer].plus(earlier) if layer in factors else earlier
        base = base.base
    whole = {
        their: tensor
        for name in table
        if any(their.rpartition(".")[0] in changed for their in table.shapes(name))
        for their, tensor in table.split(name, np.asarray(read(name))).items()
        if their.rpartition(".")[0] in changed
    }
    if clashes := sorted(changed & factors.keys()):
        raise UserError(f"{clashes[0]} has both new weights and an adapter. Export in float32.")
    if getattr(card.config, "tie_head", False) and table.shapes(_TOKENS).keys() <= whole.keys():
        whole[_THEIR_HEAD] = np.asarray(read(_TOKENS))  # PEFT's copy of a table has no ties.
    if base.wrapper:
        factors = {wrappers.wrapped_name(k): v for k, v in factors.items()} | dict(tower.factors)
        whole = {wrappers.wrapped_name(k): v for k, v in whole.items()} | dict(tower.whole)
    repo = base.snapshot.repo
    settings = {"task_type": "CAUSAL_LM", "fan_in_fan_out": is_conv}
    if repo:
        settings["revision"] = base.snapshot.commit
    adapters = peft.Adapters(repo or lasting_name(base.name), factors, whole)
    return peft.write(folder, adapters, files, **settings), base


def reopen(card: Card, name: str | None) -> HuggingFaceSource | PeftSource | None:
    """Opens the model `name`, or else the source of the card's weights, at its original commit.

    Returns None if there is neither, or if the name is that of one of our runs.
    """
    commit = None if name else said_in(card.origin).get(COMMIT)
    name = name or said_in(card.origin).get(NAME)
    folder = Path(name or "").expanduser()
    if not name or (folder / "checkpoints").is_dir():
        return None
    if (folder / peft.CONFIG).is_file():
        return PeftSource(name)
    is_on_hub = commit and not folder.is_absolute()
    return HuggingFaceSource(f"{name.partition('@')[0]}@{commit}" if is_on_hub else name)


def _open_base(card: Card, name: str | None) -> HuggingFaceSource | PeftSource:
    """Opens the base that a model's adapters are exported for, and checks its architecture."""
    if not card.adapters:
        raise UserError("This model has no adapters. Train with --lora-rank, or export in float32.")
    if (base := reopen(card, name)) is None:
        raise UserError(
            "PEFT loads adapters onto a Hugging Face model. Name the one that these were trained "
            "on with --base. If that was a run, export the run first."
        )
    old, new = base.config.computation(), card.config.computation()
    free = ("context", "vocab_size")
    if differences := [k for k in old if old[k] != new.get(k) and k not in free]:
        raise UserError(
            f"This model and {base.name} differ in {', '.join(differences)}, which an adapter "
            "cannot change. Name the right one with --base, or export in float32, which merges."
        )
    return base


def _is_held_as(theirs: np.ndarray, ours: np.ndarray, cast: Cast | None) -> bool:
    """Whether our frozen weight `ours` is the base's weight `theirs`, exactly or after rounding.

    The roundings that count are to bfloat16, and to FP8 by `cast` for a compressed kernel.
    """

    def equals(x: Any) -> bool:
        return squared(np.asarray(x, np.float32) - ours) <= 1e-12 * squared(ours)

    if theirs.shape != ours.shape:
        return False
    if equals(theirs) or equals(theirs.astype(jnp.bfloat16)):
        return True
    if cast is None:
        return False
    forms = theirs, theirs.astype(jnp.bfloat16)
    stored = (compression.quantize_kernel(form, cast, KernelAxes()) for form in forms)
    return any(equals(kernel.astype(np.float32)) for kernel in stored)
