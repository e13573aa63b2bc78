"""Decides which constants of `optax.inject_hyperparams` a resumed run uses, for `training/run.py`.

They lie in the optimizer's state, so a checkpoint would bring back the old ones. That is right
where a callback changed them during the run, and wrong where the user has since given new ones. To
tell the two apart, a run stores the values that it was given.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import nnx

from nnx_fp8.errors import UserError
from nnx_fp8.processes import say
from nnx_fp8.training.checkpoint.entries import Entry, entries_of


def constants_of(optimizer: nnx.Optimizer) -> dict[str, Entry]:
    """Returns the injected hyperparameters that follow no schedule, by their stored names."""
    entries = entries_of(optimizer)
    scheduled = {
        (*entry.keys[:at], "hyperparams", entry.keys[at + 1])
        for entry in entries.values()
        for at, key in enumerate(entry.keys[:-1])
        if key == "hyperparams_states"
    }
    return {
        name: entry
        for name, entry in entries.items()
        if entry.keys[-2:-1] == ("hyperparams",) and entry.keys not in scheduled
    }


def as_json(constants: Mapping[str, Entry]) -> dict[str, Any]:
    """Returns the constants' values as Python numbers or lists, by name."""
    return {name: np.asarray(entry.value).tolist() for name, entry in constants.items()}


def take_new(
    optimizer: nnx.Optimizer, given: Mapping[str, Entry], stored: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Sets the constants that the user has changed since the last launch in a restored optimizer.

    `given` are this launch's constants, from before the restore. `stored` are those that the last
    launch was given, or None if the run did not store them. Returns the ones to store next.
    """
    restored, values = constants_of(optimizer), as_json(given)
    for name, old in as_json(restored).items():
        new, label = values[name], given[name].keys[-1]
        if new == old or (stored is not None and new == stored[name]):
            values[name] = (stored or values)[name]
            continue
        old_text, new_text = np.asarray(restored[name].value), np.asarray(given[name].value)
        if stored is None:
            raise UserError(
                f"The optimizer's {label} is {new_text!s}, and the checkpoint's is {old_text!s}. "
                "The run is too old to say whether a callback changed it. Resume it with the "
                "checkpoint's value. After its next checkpoint, it takes any new one."
            )
        restored[name].owner.set_value(given[name].value)
        say(f"The optimizer's {label} was {old_text!s}, and is now {new_text!s}.")
    return values
