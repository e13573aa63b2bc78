"""What may not change when a run is resumed."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import grain
import jax
import numpy as np
from flax import nnx

from nnx_fp8.errors import UserError
from nnx_fp8.recipes import Recipe
from nnx_fp8.training.batches import Dataset
from nnx_fp8.training.config import TrainConfig


def check_settings(run: Path, metadata: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    """Refuses to continue a run under settings other than those in its checkpoint's metadata."""
    if "training" not in metadata:
        raise UserError(
            f"The checkpoints in {run} come from `save`, not from a training run. `restore` the "
            "model from there, and train into a new folder."
        )
    saved = metadata["training"]["settings"]
    differences = [
        f"\n  {name}: was {saved[name]!r}, is now {value!r}"
        for name, value in json.loads(json.dumps(settings)).items()
        if saved.get(name, value) != value
    ]
    if differences:
        config = run / "config.yaml"
        shortcut = f" (--config {config} has the run's own)" if config.exists() else ""
        raise UserError(
            f"{run} holds a run with other settings, and cannot be resumed:{''.join(differences)}\n"
            f"Change them back{shortcut}, or choose a new --out. To carry the weights over to a "
            f"model of the same shape, add --init-from {run}, and --init-optimizer for the "
            "optimizer's state. (In Python: `restore`, then `train` with a new `out`.)"
        )


def with_own_settings(
    given: Mapping[str, Any], model: nnx.Module, dataset: Dataset, config: TrainConfig
) -> dict[str, Any]:
    """Adds what the loop can see for itself, unless the caller has described it."""
    found = (getattr(module, "recipe", None) for _, module in nnx.iter_modules(model, graph=True))
    recipes = dict.fromkeys(recipe for recipe in found if isinstance(recipe, Recipe))
    own: dict[str, Any] = {
        "microbatches": config.microbatches,
        "recipe": ", ".join(recipe.name for recipe in recipes) or "none",
    }
    # Field by field, so that a release that adds one refuses no old run.
    for index, recipe in enumerate(recipes, 1):
        suffix = f" of recipe {index}" if index > 1 else ""
        own |= {name + suffix: value for name, value in vars(recipe).items()}
    if "data" not in given and (first_batch := _fingerprint(dataset)):
        own["first batch"] = first_batch
    return {**own, **given}


def _fingerprint(dataset: Dataset) -> str | None:
    """A hash of the first batch, which changes with the data, its order and the batch size.

    None where a second look is costly or differs, or where the batch depends on the process count.
    """

    def digest() -> str:
        leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(dataset[0])]
        content = hashlib.sha256(b"".join(leaf.tobytes() for leaf in leaves)).hexdigest()
        return f"{[leaf.shape for leaf in leaves]} {content[:12]}"

    if not isinstance(dataset, grain.MapDataset) or jax.process_count() > 1:
        return None
    return first if (first := digest()) == digest() else None
