"""Restoring a checkpoint, or one part of it, into another layout or recipe."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from flax import nnx

from nnx_fp8 import processes
from nnx_fp8.data.messages import some
from nnx_fp8.errors import UserError
from nnx_fp8.optim import adam
from nnx_fp8.optim.arrays import STARTS_AT_ZERO
from nnx_fp8.scaling.meta import Fp8Meta
from nnx_fp8.training.checkpoint import arrays, layer_recipes, parts, storage
from nnx_fp8.training.checkpoint.entries import Entry, entries_of, map_entries
from nnx_fp8.training.checkpoint.storage import PathLike, Step


@dataclasses.dataclass(frozen=True)
class Restored:
    """What `restore` did, by the names of the arrays. Further state's start with its name."""

    step: int
    created: tuple[str, ...]
    """In the model only. Such histories are now empty; such random streams are as they were."""
    dropped: tuple[str, ...]
    """In the checkpoint only."""
    resized: tuple[str, ...]
    """Histories of another length, whose newest entries were kept."""
    other_recipes: Mapping[str, tuple[str, str]]
    """The layers that were saved in another recipe than they have: that one, and their own."""

    def __str__(self) -> str:
        changes = {"created": self.created, "dropped": self.dropped, "resized": self.resized}
        said = [f"{what} {some(names, 3)}" for what, names in changes.items() if names]
        lines = ["; ".join([f"Restored step {self.step}", *said]) + "."]
        for there, here in dict.fromkeys(self.other_recipes.values()):
            paths = [p or "the layer" for p, x in self.other_recipes.items() if x == (there, here)]
            lines.append(f"The recipe of {some(paths, 3)} was {there}, and is {here} here.")
        if self.other_recipes:
            lines.append("For the saved recipes, use restore(..., convert=True).")
        return "\n".join(lines)


def restore(
    path: PathLike,
    model: Any,
    optimizer: nnx.Optimizer | None = None,
    *,
    step: Step | None = None,
    state: parts.State | None = None,
    part: str = "model",
    convert: bool = False,
) -> Restored:
    """Fills a model, and whatever else is given, from a checkpoint. On an error, nothing changes.

    Each array keeps the sharding that it has in `model`, whatever mesh it was saved from. The
    model may have another recipe or history length, or none, and it may be abstract. The layers
    that differ are printed, with what that creates or drops. A parameter that is missing, extra, or
    of another shape or dtype is an error. With several processes, all must call this.

        average = Denoiser(nnx.Rngs(0))  # with no FP8 yet
        restore("runs/mine@best", average, part="average", convert=True)

    Args:
        path: A run's folder, which may end in `@best` or `@1200`, or one checkpoint's folder.
        model: The model to fill.
        optimizer: The optimizer to fill.
        step: "latest" (the default), "best" or a number.
        state: Further state to fill, by the names that it was saved under.
        part: The part that `model` is filled from: "model", "optimizer" or a name of further state.
        convert: Gives each layer the recipe that it was saved in, in place of its own.
    """
    nodes = parts.by_name(model, optimizer, state)
    if part != "model":
        if part in nodes:
            raise UserError(f"Two objects would be filled from the part {part!r}. Give only one.")
        nodes[part] = nodes.pop("model")
    verify = storage.ARRAYS + (f"/{parts.item_of(part)}/" if len(nodes) == 1 else "/")
    folder = processes.on_leader(lambda: str(storage.find(path, step, verify=verify)))
    return load(Path(folder), nodes, convert)


def load(
    folder: Path, nodes: Mapping[str, Any], convert: bool = False, quiet: bool = False
) -> Restored:
    """`restore` from a folder that has been checked. `nodes` has what each part is to fill.

    With `quiet`, the layers that differ are not printed.
    """
    metadata, stored = storage.read_metadata(folder), arrays.describe(folder)
    _require_parts(folder, nodes, metadata, stored)
    plans = [
        _Plan(folder, part, node, parts.description_in(metadata, part), stored, convert)
        for part, node in nodes.items()
    ]
    loaded = arrays.read(folder, {plan.item: plan.targets() for plan in plans})
    for plan in plans:
        plan.fill(loaded.get(plan.item, {}))
    restored = Restored(
        step=metadata["step"],
        created=tuple(plan.prefix + name for plan in plans for name in plan.created()),
        dropped=tuple(plan.prefix + name for plan in plans for name in plan.dropped()),
        resized=tuple(plan.prefix + name for plan in plans for name in plan.resized()),
        other_recipes={
            plan.prefix + path: pair
            for plan in plans
            for path, pair in plan.other_recipes().items()
        },
    )
    differs = restored.created or restored.dropped or restored.resized or restored.other_recipes
    if differs and not quiet:
        processes.warn(str(restored))
    return restored


def _require_parts(
    folder: Path, nodes: Mapping[str, Any], metadata: Mapping[str, Any], stored: arrays.Items
) -> None:
    if "optimizer" in nodes and "optimizer" not in stored:
        raise UserError(f"{folder} was saved without an optimizer. Restore the model alone.")
    present = [*(part for part in parts.MAIN if part in stored), *metadata.get(parts.FURTHER, ())]
    if absent := [part for part in nodes if part not in present]:
        raise UserError(f"{folder} has no part {absent[0]!r}. Choose from: {', '.join(present)}.")


class _Plan:
    """How one part will fill its object. Making a plan checks the fit, and changes nothing."""

    def __init__(
        self,
        folder: Path,
        part: str,
        node: Any,
        description: Mapping[str, Any],
        stored: arrays.Items,
        convert: bool,
    ) -> None:
        self.item, self.prefix = parts.item_of(part), "" if part in parts.MAIN else f"{part}/"
        self._folder, self._node, self._theirs = folder, node, stored.get(self.item, {})
        self._is_optimizer = part == "optimizer"
        self._recipes = None if self._is_optimizer else description.get("layer_recipes")
        self._converts = convert and not self._is_optimizer
        if self._converts:
            node = nnx.clone(node, graph=True)
            layer_recipes.apply(node, self._recipes, folder)
        entries = entries_of(node)
        renamed = _stored_meta_names(entries, description["optional"]["meta"])
        self._ours = {renamed.get(name, name): entry for name, entry in entries.items()}
        droppable = {name for names in description["optional"].values() for name in names}
        if self._is_optimizer:
            # `train` adds these remainders, so a newly built optimizer has no place for them.
            droppable = {name for name in self._theirs if name.startswith("last_state/")}
        what = part if part in parts.MAIN else f"state {part!r}"
        _check_fit(folder, what, self._ours, self._theirs, droppable)
        _check_alphas(folder, parts.alphas_of(node), description.get("lora_alphas", {}))

    def targets(self) -> dict[str, Any]:
        ours = self._ours
        return {name: ours[name].target(x) for name, x in self._theirs.items() if name in ours}

    def fill(self, loaded: Mapping[str, Any]) -> None:
        if self._converts:
            layer_recipes.apply(self._node, self._recipes, self._folder)
        _fill(self._node, self._ours, loaded)
        if self._is_optimizer and not any("/nu_octaves/" in name for name in self._theirs):
            adam.migrate(self._node)

    def created(self) -> list[str]:
        return [] if self._is_optimizer else [n for n in self._ours if n not in self._theirs]

    def dropped(self) -> list[str]:
        return [name for name in self._theirs if name not in self._ours]

    def resized(self) -> list[str]:
        both = [name for name in self._ours if name in self._theirs]
        return [n for n in both if self._ours[n].stored_type.shape != self._theirs[n].shape]

    def other_recipes(self) -> dict[str, tuple[str, str]]:
        return {} if self._recipes is None else layer_recipes.differences(self._node, self._recipes)


def _stored_meta_names(ours: dict[str, Entry], stored: Sequence[str]) -> dict[str, str]:
    """The stored names of the metas that a built layer and a converted one keep in other places.

    The first has `layer/input_meta`, and the second `layer/dot_general/input_meta`.
    """

    def without_hook(name: str) -> str:
        return re.sub(r"(^|/)dot_general/(?=\w+$)", r"\1", name)

    unclaimed = {without_hook(name): name for name in stored if name not in ours}
    return {
        name: unclaimed[without_hook(name)]
        for name, entry in ours.items()
        if isinstance(entry.owner, Fp8Meta)
        and name not in stored
        and without_hook(name) in unclaimed
    }


def _check_fit(
    folder: Path, item: str, ours: dict[str, Entry], theirs: Mapping[str, Any], droppable: set[str]
) -> None:
    def describe(x: Any) -> str:
        return f"{x.dtype}{list(x.shape)}"

    missing, different = [], []
    for name, entry in ours.items():
        if name not in theirs:
            if not (
                isinstance(entry.owner, tuple(parts.OPTIONAL.values()))
                or STARTS_AT_ZERO & {*entry.keys}
            ):
                missing.append(name)
        elif not entry.fits(theirs[name]):
            there, here = describe(theirs[name]), describe(entry.stored_type)
            different.append(f"{name} is {there} there and {here} here")
    problems = {
        "Missing from the checkpoint": missing,
        f"Missing from the {item}": [n for n in theirs if n not in ours and n not in droppable],
        "Different": different,
    }
    if lines := [f"\n  {what}: {some(names, 3)}" for what, names in problems.items() if names]:
        raise UserError(
            f"{folder} does not fit this {item}.{''.join(lines)}\n"
            f"Build the {item} as it was when it was saved."
        )


def _check_alphas(folder: Path, ours: Mapping[str, float], theirs: Mapping[str, float]) -> None:
    for path, alpha in ours.items():
        if theirs.get(path, alpha) != alpha:
            raise UserError(
                f"{folder} does not fit this model: {path} has an alpha of {theirs[path]:g} there "
                f"and {alpha:g} here. Give add_lora alpha={theirs[path]:g}."
            )


def _fill(node: Any, entries: Mapping[str, Entry], loaded: Mapping[str, Any]) -> None:
    by_keys = {entry.keys: loaded.get(name) for name, entry in entries.items()}
    with jax.set_mesh(None):
        nnx.update(node, map_entries(lambda entry: entry.restored(by_keys[entry.keys]), node))
