"""What can be set about a training run. Imports no JAX, so that `--help` is quick."""

import dataclasses
import math
import os

from nnx_fp8.errors import UserError

MESH_AXES = ("data", "fsdp", "tensor")


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    """How long to train, where, and what to write."""

    steps: int = 1000
    """The number of the last step. A larger number continues a finished run."""
    out: str | None = None
    """The run's folder. A run found there is resumed. None writes nothing."""
    stop_at: int | None = None
    """Save and pause after this step, without changing the schedule."""
    microbatches: int = 1
    """Split each batch into this many parts, run one after another, to save memory."""
    mesh: str | None = None
    """Devices per axis, as in data=2,fsdp=2,tensor=2. One size may be -1: all that are left."""
    log_every: int = 10
    """Steps between the lines of metrics.jsonl."""
    eval_every: int = 500
    """Steps between evaluations. The last step is always evaluated."""
    checkpoint_every: int = 500
    """Steps between checkpoints. The last step and the best so far are always saved."""
    keep_checkpoints: int = 3
    """How many of the newest checkpoints to keep, beside the best."""
    max_skipped_steps: int = 20
    """Give up after this many steps in a row whose loss or gradient is not finite."""
    tensorboard: bool = False
    """Also log to <out>/tensorboard. Needs the `tensorboard` extra."""

    def __post_init__(self) -> None:
        for name in (
            "steps",
            "stop_at",
            "microbatches",
            "log_every",
            "eval_every",
            "checkpoint_every",
            "keep_checkpoints",
            "max_skipped_steps",
        ):
            if (value := getattr(self, name)) is not None and value < 1:
                raise UserError(f"{name} must be at least 1, not {value}.")
        if self.out is not None:
            object.__setattr__(self, "out", os.fspath(self.out))
        elif self.tensorboard:
            raise UserError("TensorBoard needs a folder to write to: set `out`.")


def parse_mesh(spec: str, devices: int, *, use_all: bool = False) -> dict[str, int]:
    """The size of every mesh axis, from a text such as "data=2,fsdp=-1"."""
    given: dict[str, int] = {}
    for part in spec.split(","):
        axis, _, size = (text.strip() for text in part.partition("="))
        valid = size == "-1" or (size.isdecimal() and int(size) > 0)
        if axis not in MESH_AXES or axis in given or not valid:
            raise UserError(
                f"Cannot read {part!r} in the mesh {spec!r}. Give each of {', '.join(MESH_AXES)} "
                "at most once, with a size, as in data=2,fsdp=4."
            )
        given[axis] = int(size)
    if list(given.values()).count(-1) > 1:
        raise UserError(f"Only one size may be -1 in the mesh {spec!r}.")
    rest = max(devices // abs(math.prod(given.values())), 1)
    sizes = {axis: rest if given.get(axis) == -1 else given.get(axis, 1) for axis in MESH_AXES}
    needed = math.prod(sizes.values())
    if needed > devices or (use_all and needed != devices):
        raise UserError(
            f"The mesh {spec!r} is for {needed} devices, and there are {devices}. "
            f"Choose sizes whose product is {devices}."
        )
    return sizes
