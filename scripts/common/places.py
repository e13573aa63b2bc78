"""Opens a training script's data at the position that its run, or that of --init-from, has reached.

The scripts call `open_data` to get their `Task`. The position is a `Reading`
(`nnx_fp8/data/reading.py`), which checkpoints store.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from nnx_fp8 import processes
from nnx_fp8.buckets import Bucket, is_url
from nnx_fp8.data import remote, versions
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.options import DataOptions, TextOptions
from nnx_fp8.data.reading import Reading
from nnx_fp8.data.roster import Past
from nnx_fp8.data.task import Task
from nnx_fp8.models.io.loading import RunSource
from nnx_fp8.models.io.sources import Source
from nnx_fp8.scripts.common.flags import Flags, RunOptions
from nnx_fp8.scripts.common.steering import stored_run
from nnx_fp8.training.checkpoint import storage
from nnx_fp8.training.config import TrainConfig
from nnx_fp8.training.settings import StoredRun

AnyTask = TypeVar("AnyTask", bound=Task)


def open_data(
    flags: Flags,
    open: Callable[..., AnyTask],
    options: DataOptions,
    source: Source | None,
    **keywords: Any,
) -> AnyTask:
    """Opens the data as `open(options, **keywords)`, and returns the Task with its position set.

    `task.reading` is where training goes on, and `task.earlier` where the resumed run or the
    `source` run stopped, if there is one. A resumed run's data is split by the rules that it began
    with. The run's own folder is never read as data.
    """
    run, out = flags.build(RunOptions), flags.build(TrainConfig).out
    own = out and (remote.place_of(Bucket(out), "files") if is_url(out) else out)
    open = functools.partial(open, ignore=[own] if own else [], **keywords)
    resumed = _resumed(flags)
    stored = resumed or _run_of(source)
    if stored is None or not isinstance(stored.metadata.get("data"), dict):
        task, earlier = open(options), None
    else:
        task, earlier = _open_after(stored, open, options, same_run=resumed is not None)
    task.reading = task.fresh_reading(run.batch_size, run.seed, flags.microbatch_size)
    if earlier:
        task.reading = task.reading.after(earlier, same_run=resumed is not None)
    task.earlier = earlier
    return task


def describe_start(task: Task, source: Source, seed: int) -> Iterator[str]:
    """Yields a note on where a new run begins in each data set that its source has read too."""
    if task.reading is None or task.earlier is None:
        return
    continued, own = task.reading.continued(task.earlier), {x.fingerprint for x in task.members}
    for member in task.earlier.members:
        what = member.name if task.members[1:] else "The data"
        if member.name in continued:
            order = ", in that run's order whatever the --seed" * (seed != source.seed)
            yield f"{what} goes on after the {member.read:,} rows that {source.name} read{order}."
        elif member.fingerprint in own:
            remedy = "name that run's other corpora in --mix, with a weight of 0"
            if task.earlier.context != task.reading.context:
                remedy = f"give --context {task.earlier.context}"
            yield (
                f"{what} is cut into other rows than in {source.name}, so it is read from the "
                f"start again. To go on where that run stopped, {remedy}."
            )


def _resumed(flags: Flags) -> StoredRun | None:
    """Returns the run in --out as of the checkpoint that `train` will resume, or else None.

    That is the newest checkpoint that is not damaged.
    """
    stored = stored_run(flags)
    if stored is None or not (flags.build(TrainConfig).amend or stored.state.get("amendments")):
        # Without amendments all checkpoints imply the same positions, so none need be verified.
        return stored
    find = functools.partial(storage.find, stored.name, verify=storage.ARRAYS, quiet=True)
    return StoredRun.read(stored.name, Path(processes.on_leader(lambda: str(find()))))


def _run_of(source: Source | None) -> StoredRun | None:
    """Returns the stored run behind --init-from, or None unless a training script wrote it."""
    if not (isinstance(source, RunSource) and source.folder and source.data_fingerprint):
        return None
    return None if source.seed is None else StoredRun(str(source.folder), source.metadata)


def _open_after(
    stored: StoredRun, open: Callable[..., AnyTask], options: DataOptions, same_run: bool
) -> tuple[AnyTask, Reading | None]:
    """Opens the Task that follows `stored`, and returns it with the position that run reached.

    The position is None where it cannot be told. `same_run` is True for a resume, and False for a
    new run that starts from `stored`.
    """
    origin, fingerprint = stored.metadata["data"], stored.state["settings"].get("data")

    def reopen(options: DataOptions, **more: Any) -> AnyTask:
        own = functools.partial(open, options, **more)
        return versions.reopen(own, origin, fingerprint) if same_run else own()

    if stored.metadata.get("reading"):
        earlier = Reading.from_dict(stored.metadata["reading"]).at(stored.step)
    else:
        # The checkpoint stores no position, so that is worked out from the data as the run had it.
        task = had = reopen(options)
        if task.fingerprint != fingerprint and isinstance(options, TextOptions):
            named = {name: origin.get(name) for name in ("data", "val_data")}
            old = dataclasses.replace(options, **named, mix=origin.get("mix", ()))
            if same_run or {path for path, _ in old.corpora()} & {x.path for x in task.members}:
                with contextlib.suppress(DataError):  # If that data is gone, so is the position.
                    had = reopen(old)
        if had.fingerprint != fingerprint:
            return task, None
        earlier, origin = _unamended(stored, had), had.metadata["data"]
        if had is task:
            return task, earlier
    past = {"past": Past(earlier.members, same_run)} if isinstance(options, TextOptions) else {}
    return reopen(options, **past), earlier


def _unamended(stored: StoredRun, task: Task) -> Reading:
    """Works out the data position of a run whose checkpoint does not store one.

    Such a run has read this task's data from its start, in batches of one size.
    """
    had = stored.state["settings"]
    size, eval_batches = had["batch_size"], had.get("eval_batches")
    first = Reading.fresh(
        task.members,
        batch_size=size,
        context=had.get("context", 1),
        seed=had["seed"],
        eval_batches=eval_batches,
        eval_batch_size=size // had.get("microbatches", 1),
    )
    return first.at(stored.step)
