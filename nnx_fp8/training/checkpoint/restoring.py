"""Restores a checkpoint, or one part of it, into a model that may have another layout or recipe.

Users call `restore`, and a resuming run calls `load`. A `_Plan` checks each part against its object
before anything is read or changed. `storage.py` chooses the folder, and `arrays.py` reads it.
"""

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
    """What `restore` returns: the step that it read, and where model and checkpoint differed.

    Arrays are named by their paths, joined by slashes. Those of further state start with that
    state's name. Printing this gives a short summary.
    """

    step: int
    """The number of the checkpoint that was read."""
    created: tuple[str, ...]
    """The arrays that only the model has. Histories are emptied, and random streams left alone."""
    dropped: tuple[str, ...]
    """The arrays that only the checkpoint has, which were not read."""
    resized: tuple[str, ...]
    """The histories that were saved with another length. Their newest entries were kept."""
    other_recipes: Mapping[str, tuple[str, str]]
    """For each layer whose recipe differs, by path: the saved recipe and its own, in words."""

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
    """Fills a model that you have built, in place, from a checkpoint of `save` or `train`.

    Only the parts that you ask for are read, and their checksums are verified. The model may differ
    from the saved one as follows, and what that creates, drops or resizes is printed. After an
    error, the model is as it was. With several processes, all must call this.

    | Difference | Result |
    |---|---|
    | The mesh, or the number of devices or processes | Each array takes its sharding in `model` |
    | A layer's recipe | The layer keeps its own, unless `convert=True` |
    | An amax history that only the model has | It is emptied |
    | An amax history that only the checkpoint has | It is dropped |
    | The length of a history | The newest entries are kept |
    | A random stream on one side only | It is left as it is, or dropped |
    | A constant of `optax.inject_hyperparams` | It is state, and takes the stored value |

    Histories are matched by path, and also travel between an `Fp8Linear` and a converted
    `nnx.Linear`. `fp8.compress`, `fp8.add_lora` and `fp8.freeze` are not repeated for you.

    Args:
        path: A run's folder or its place in a bucket, which may end in `@best` or `@1200`, or one
            checkpoint's own folder.
        model: The model to fill. It may be abstract, as from `nnx.eval_shape`.
        optimizer: The optimizer to fill, if its state is wanted too.
        step: `"latest"` (the default), `"best"` by validation, or a number. `"latest"` passes over
            a damaged checkpoint with a warning, where the other two raise.
        state: Further NNX objects to fill, by the names that they were saved under.
        part: The part of the checkpoint that fills `model`: `"model"`, `"optimizer"`, or a name of
            further state. So `part="average"` loads an averaged copy into a plain model.
        convert: Whether to give each layer the recipe that it was saved in first, so that a program
            that only loads a model need not name any. A model that multiplies by its own Params
            needs `fp8.convert(model, trace=...)` before, in any recipe.

    Returns:
        A `Restored`. It has the checkpoint's `step`, the names of the arrays that were `created`,
            `dropped` and `resized`, and in `other_recipes` the layers whose recipe differs.

    Raises:
        UserError: If the checkpoint is missing or damaged, if a parameter or any other state is on
            one side only, or if a shape, a dtype or a LoRA `alpha` differs. Nothing is cast.

    Examples:
        A plain layer takes the weights of an FP8 one, and has no use for its histories:

        >>> from nnx_fp8.training import restore, save
        >>> model = fp8.Fp8Linear(8, 8, rngs=nnx.Rngs(0))
        >>> folder = save("run", model, step=100)
        >>> plain = nnx.Linear(8, 8, rngs=nnx.Rngs(1))
        >>> restore("run", plain).dropped
        ('grad_meta', 'input_meta', 'kernel_meta')
        >>> np.array_equal(plain.kernel[...], model.kernel[...])
        True

        With `convert=True` it takes the recipe too:

        >>> restore("run@100", plain, convert=True).dropped
        ()
        >>> plain.recipe.name
        'delayed'
    """
    nodes = parts.by_name(model, optimizer, state)
    if part != "model":
        if part in nodes:
            raise UserError(f"Two objects would be filled from the part {part!r}. Give only one.")
        nodes[part] = nodes.pop("model")
    # For a single part, only that part's checksums are worth reading.
    verify = storage.ARRAYS + (f"/{parts.item_of(part)}/" if len(nodes) == 1 else "/")
    folder = processes.on_leader(lambda: str(storage.find(path, step, verify=verify)))
    return load(Path(folder), nodes, convert)


def load(
    folder: Path, nodes: Mapping[str, Any], convert: bool = False, quiet: bool = False
) -> Restored:
    """Does the work of `restore`, from a checkpoint folder that has already been verified.

    `nodes` maps each part's name to the object to fill. With `quiet`, differences are not printed.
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
    """Raises a UserError unless the checkpoint has every part that `nodes` names."""
    if "optimizer" in nodes and "optimizer" not in stored:
        raise UserError(f"{folder} was saved without an optimizer. Restore the model alone.")
    present = [*(part for part in parts.MAIN if part in stored), *metadata.get(parts.FURTHER, ())]
    if absent := [part for part in nodes if part not in present]:
        raise UserError(f"{folder} has no part {absent[0]!r}. Choose from: {', '.join(present)}.")


class _Plan:
    """How one part of a checkpoint will fill its object.

    Making a plan checks that the two fit, and changes nothing. Only `fill` changes the object.
    """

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
            # The fit is checked on a converted copy, so that an error leaves the model unchanged.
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
        """Returns what to ask Orbax for, for each array that both sides have."""
        ours = self._ours
        return {name: ours[name].target(x) for name, x in self._theirs.items() if name in ours}

    def fill(self, loaded: Mapping[str, Any]) -> None:
        """Converts the object if that was asked for, and puts the loaded arrays into it."""
        if self._converts:
            layer_recipes.apply(self._node, self._recipes, self._folder)
        _fill(self._node, self._ours, loaded)
        # 8-bit moments without their octaves are in the first format, and must be recoded.
        if self._is_optimizer and not any("/nu_octaves/" in name for name in self._theirs):
            adam.migrate(self._node)

    def created(self) -> list[str]:
        """Returns the names of the arrays that the checkpoint lacks. An optimizer reports none."""
        return [] if self._is_optimizer else [n for n in self._ours if n not in self._theirs]

    def dropped(self) -> list[str]:
        """Returns the names of the stored arrays that the object has no place for."""
        return [name for name in self._theirs if name not in self._ours]

    def resized(self) -> list[str]:
        """Returns the names of the histories that were stored with another length."""
        both = [name for name in self._ours if name in self._theirs]
        return [n for n in both if self._ours[n].stored_type.shape != self._theirs[n].shape]

    def other_recipes(self) -> dict[str, tuple[str, str]]:
        """Returns the stored and the current recipe of each layer in which they differ."""
        return {} if self._recipes is None else layer_recipes.differences(self._node, self._recipes)


def _stored_meta_names(ours: dict[str, Entry], stored: Sequence[str]) -> dict[str, str]:
    """Maps our metas' names to their stored names, where the two differ only by a hook.

    An `Fp8Linear` has `layer/input_meta` where a converted layer has
    `layer/dot_general/input_meta`, and each should restore from the other.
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
    """Raises a UserError that lists the arrays which are missing, extra, or of another type.

    `ours` are the object's arrays, and `theirs` the checkpoint's. The object may lack those in
    `droppable`, and the checkpoint may lack optional state, such as metas.
    """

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
    """Raises a UserError if a LoRA adapter's alpha is not the one that it was saved with."""
    for path, alpha in ours.items():
        if theirs.get(path, alpha) != alpha:
            raise UserError(
                f"{folder} does not fit this model: {path} has an alpha of {theirs[path]:g} there "
                f"and {alpha:g} here. Give add_lora alpha={theirs[path]:g}."
            )


def _fill(node: Any, entries: Mapping[str, Entry], loaded: Mapping[str, Any]) -> None:
    """Sets every array of `node` from `loaded`. `entries` has them by their stored names."""
    by_keys = {entry.keys: loaded.get(name) for name, entry in entries.items()}
    with jax.set_mesh(None):
        nnx.update(node, map_entries(lambda entry: entry.restored(by_keys[entry.keys]), node))
