"""Checkpoints as folders: naming, committing, checking, choosing and pruning them.

A checkpoint is written under a temporary name and renamed once it is whole, so a crash at any
moment leaves every `checkpoints/step-N` complete. Saving, restoring and the run's folder all build
on this module, which never decodes an array. docs/checkpoints.md describes the format.
"""

import concurrent.futures
import contextlib
import itertools
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

from nnx_fp8 import buckets
from nnx_fp8.errors import UserError
from nnx_fp8.processes import warn
from nnx_fp8.training.checkpoint.copies import ARRAYS as ARRAYS
from nnx_fp8.training.checkpoint.copies import MANIFEST as MANIFEST
from nnx_fp8.training.checkpoint.copies import RunCopy

# Version 2 adds the base. Version 3 recodes 8-bit moments, and adds remainders to any optimizer.
# Version 4 adds further state. A checkpoint is written as the lowest version that holds it.
VERSION = 4
METADATA = "metadata.json"

PathLike = str | os.PathLike[str]
Step = int | Literal["latest", "best"]


def folder_of(run: Path, step: int) -> Path:
    """Returns the path that a step's checkpoint has in the run, whether or not it exists."""
    return run / "checkpoints" / f"step-{step:08d}"


def run_of(checkpoint: Path) -> Path:
    """Returns the run folder of a checkpoint, or the checkpoint itself if it was copied out."""
    return checkpoint.parents[1] if checkpoint.parent.name == "checkpoints" else checkpoint


def base_of(checkpoint: Path) -> Path | None:
    """Returns the base folder with a checkpoint's frozen weights, or None if it has no base."""
    name = json.loads((checkpoint / MANIFEST).read_bytes()).get("base")
    if not name:
        return None
    # Reached as "." or by a link, a checkpoint has its base beside the folder that it really is.
    places = [folder.with_name(name) for folder in (checkpoint.absolute(), checkpoint.resolve())]
    return next(filter(Path.exists, places), places[-1])


def base_damage(base: Path, verify: str) -> str | None:
    """Says what is wrong with a base's files, or returns None. `verify` is as for `damage`.

    A base stores its own name, so that another one cannot be put in its place.
    """
    if problem := damage(base, verify):
        return problem
    name = json.loads((base / METADATA).read_bytes()).get("name", base.name)
    return None if name == base.name else f"the weights are those of {name}"


def unfinished(folder: Path) -> Path:
    """Returns the temporary path that a checkpoint has while it is being written or deleted."""
    return folder.with_name(folder.name + ".partial")


def saved_steps(run: Path) -> list[int]:
    """Returns the steps that have a checkpoint folder, damaged or not, oldest first."""
    names = (folder.name for folder in run.glob("checkpoints/step-*"))
    return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-\d{8,}", name))


def read_metadata(path: PathLike, step: Step | None = None) -> dict[str, Any]:
    """Returns a checkpoint's metadata, without reading its arrays.

    Args:
        path: A run's folder or its place in a bucket, which may end in `@best` or `@1200`, or one
            checkpoint's own folder.
        step: `"latest"` (the default), `"best"` by validation, or a number.

    Returns:
        The `metadata` that was given to `save` or `train`, beside the checkpoint's own keys. Among
            those are `"step"`, `"layer_recipes"` with each FP8 layer's recipe by path, `"model"`
            with a zoo model's config, and from `train`, `"training"` with what a resume needs.

    Raises:
        UserError: If there is no such checkpoint, or it is damaged.

    Examples:
        >>> from nnx_fp8.training import read_metadata, save
        >>> model = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
        >>> folder = save("run", model, step=100, metadata={"note": "baseline"})
        >>> metadata = read_metadata("run@100")
        >>> metadata["step"], metadata["note"]
        (100, 'baseline')
    """
    return json.loads((find(path, step) / METADATA).read_bytes())


def find(
    path: PathLike, step: Step | None = None, *, verify: str = METADATA, quiet: bool = False
) -> Path:
    """Returns the chosen checkpoint's folder, checked for damage. "latest" skips damaged ones.

    Every file's size is checked, and the checksums of those whose names start with `verify`.
    With `quiet`, no warning names the checkpoints that were skipped. A checkpoint in a bucket is
    copied to the cache, and that copy is returned.
    """
    run, step = parse(path, step)
    if not buckets.is_url(run):
        return _first_whole(_candidates(run, step, str(run)), lambda x: damage(x, verify), quiet)
    copy = RunCopy(str(run))

    def damage_once_fetched(folder: Path) -> str | None:
        """Downloads a checkpoint and its base if the copy fails its check, and checks again."""
        if damage(folder, verify) is None:
            return None
        copy.fetch(folder)
        with contextlib.suppress(json.JSONDecodeError, UnicodeError):  # `damage` names that.
            if (base := base_of(folder)) and base_damage(base, verify):
                copy.fetch(base)
        return damage(folder, verify)

    with copy.copying:
        copy.refresh()
        candidates = _candidates(copy.path, step, copy.bucket.url)
        return _first_whole(candidates, damage_once_fetched, quiet)


def local_run(path: PathLike, *names: str) -> Path:
    """Returns a local folder from which a run's small files can be read.

    For a run in a bucket that is a copy, with the checkpoints' metadata and the files in `names`.
    """
    if not buckets.is_url(path):
        return Path(path).expanduser()
    copy = RunCopy(str(path))
    with copy.copying:
        copy.refresh(["checkpoints", *names])
    return copy.path


def is_run(path: PathLike) -> bool:
    """Whether this folder, or this place in a bucket, holds checkpoints."""
    return bool(saved_steps(local_run(path)))


def _first_whole(candidates: list[Path], check: Callable[[Path], str | None], quiet: bool) -> Path:
    """Returns the first folder in which `check` finds no damage, and warns of those before it."""
    reports: list[str] = []
    for folder in candidates:
        if (problem := check(folder)) is None:
            for report in [] if quiet else reports:
                warn(f"{report} Using {folder.name}.")
            return folder
        reports.append(f"The checkpoint {folder} is damaged: {problem}.")
    raise UserError(" ".join(reports) + " Put back a copy, or choose another step or folder.")


def parse(path: PathLike, step: Step | None) -> tuple[Path, Step]:
    """Splits a name such as `RUN@best` into run and step, unless a folder has that very name."""
    run = Path(path).expanduser()
    named = re.fullmatch(r"(.+)@(latest|best|\d+)", str(run))
    if buckets.is_url(run):  # In a bucket, a checkpoint is opened by its run, for its base.
        named = named or re.fullmatch(r"(.+)/checkpoints/step-(\d+)", str(run))
    if named and not run.exists():
        chosen: Any = int(named[2]) if named[2].isdecimal() else named[2]
        if step not in (None, "latest", chosen):
            raise UserError(f"{path} names one step, and step={step!r} another. Give only one.")
        return Path(named[1]), chosen
    return run, "latest" if step is None else step


def _candidates(run: Path, step: Step, name: str) -> list[Path]:
    """Returns the checkpoint folders to try for `step`, in order. Errors call the run `name`."""
    if (run / MANIFEST).is_file() and (run / ARRAYS).is_dir():
        return [run]
    if not (steps := saved_steps(run)):
        raise UserError(f"There is no checkpoint in {name}. Name the folder that a run wrote to.")
    if step == "latest":
        steps.reverse()
    elif step == "best":
        steps = [_best_step(run, name)]
    elif step in steps:
        steps = [step]
    else:
        raise UserError(f"{name} has no step {step!r}. Choose latest, best, or one of {steps}.")
    return [folder_of(run, number) for number in steps]


def _best_step(run: Path, name: str) -> int:
    """Returns the step with the best validation score. Raises if it is lost, or none has a score.

    Each checkpoint stores the best score so far, which is how a lost best one is noticed.
    """
    states, scores = _training_states(run), read_scores(run)
    best = min(scores, key=scores.__getitem__, default=None)
    newest = max((step for step, state in states.items() if state), default=-1)
    best_ever = (states.get(newest) or {}).get("best_score")
    unreadable = [step for step, state in states.items() if state is None]
    is_lost = best_ever is not None and (best is None or scores[best] > best_ever)
    if is_lost or any(step > newest for step in unreadable):
        cause = "it was deleted or set aside"
        if unreadable:
            cause = f"the {METADATA} of step {', '.join(map(str, unreadable))} is damaged"
        other = "" if best is None else f" The best of the others is {name}@{best}."
        raise UserError(
            f"Cannot find the best checkpoint of {name}: {cause}. Put back a copy, or name a "
            f"step.{other}"
        )
    if best is None:
        raise UserError(
            f"No checkpoint in {name} has a score, so none is the best. A run scores them if "
            '`evaluate` gives a "loss" or an "accuracy", or what `best_metric` names.'
        )
    return best


def read_scores(run: Path) -> dict[int, float]:
    """Returns the validation score of each checkpoint that has one, by step. Lower is better.

    Scores from before the held-out data changed count only until there is a later one.
    """
    states = {step: state for step, state in _training_states(run).items() if state}
    since = max((state.get("scored_since", 0) for state in states.values()), default=0)
    scores = {step: x["score"] for step, x in states.items() if x.get("score") is not None}
    return {step: score for step, score in scores.items() if step > since} or scores


def _training_states(run: Path) -> dict[int, dict[str, Any] | None]:
    """Returns the `_training_state` of each of a run's checkpoints, by step."""
    return {step: _training_state(folder_of(run, step)) for step in saved_steps(run)}


def _training_state(folder: Path) -> dict[str, Any] | None:
    """Returns the "training" entry of a checkpoint's metadata, which `train` writes.

    It is empty for a checkpoint from `save`, and None if the metadata is damaged.
    """
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        content = (folder / METADATA).read_bytes()
        entry = json.loads((folder / MANIFEST).read_bytes())["files"][METADATA]
        if zlib.crc32(content) == entry["crc32"]:
            return dict(json.loads(content).get("training", {}))
    return None


def was_trained(run: Path) -> bool:
    """Whether the folder holds checkpoints other than those from `save`."""
    return any(state != {} for state in _training_states(run).values())


def damage(folder: Path, verify: str) -> str | None:
    """Says what is wrong with a checkpoint's files or its base's, or returns None if nothing is.

    Every file's size is compared with the manifest. So are the checksums of the metadata, and of
    the files whose names start with `verify`.
    """
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["version"] > VERSION:
            raise UserError(
                f"{folder} has format version {manifest['version']}, and this nnx-fp8 reads up "
                f"to {VERSION}. Upgrade nnx-fp8."
            )
        files = manifest["files"]
        for name, entry in files.items():
            if (size := (folder / name).stat().st_size) != entry["bytes"]:
                return f"{name} has {size} bytes in place of {entry['bytes']}"
        names = [name for name in files if name == METADATA or name.startswith(verify)]
        for name, checksum in zip(names, _checksums(folder, names), strict=True):
            if checksum != files[name]["crc32"]:
                return f"{name} has changed"
        base = base_of(folder)
        if base and (problem := base_damage(base, verify)):
            return f"in {base}, which holds its frozen weights, {problem}"
    except FileNotFoundError as error:
        return f"{Path(error.filename).relative_to(folder)} is missing"
    except OSError as error:  # A missing permission, say, is no sign of damage.
        raise UserError(f"Cannot read the checkpoint {folder}: {error}.") from error
    except UserError:
        raise
    except (ValueError, KeyError, TypeError):
        return f"{MANIFEST} cannot be read"
    return None


def _checksums(folder: Path, names: list[str]) -> list[int]:
    """Returns the CRC-32 of each named file in `folder`, read on several threads."""

    def crc32(name: str) -> int:
        checksum = 0
        with (folder / name).open("rb") as file:
            while block := file.read(1 << 22):
                checksum = zlib.crc32(block, checksum)
        return checksum

    with concurrent.futures.ThreadPoolExecutor() as pool:
        return list(pool.map(crc32, names))


def commit(folder: Path, metadata: str, base: Path | None = None, version: int = 1) -> None:
    """Completes the checkpoint whose arrays are in `unfinished(folder)`.

    It writes the metadata and a manifest of sizes and checksums, and then renames it to `folder`.
    """
    partial = unfinished(folder)
    write_atomically(partial / METADATA, metadata)
    names = sorted(p.relative_to(partial).as_posix() for p in partial.rglob("*") if p.is_file())
    files = {
        name: {"bytes": (partial / name).stat().st_size, "crc32": checksum}
        for name, checksum in zip(names, _checksums(partial, names), strict=True)
    }
    head = {"version": max(version, 2), "base": base.name} if base else {"version": version}
    write_atomically(partial / MANIFEST, json.dumps(head | {"files": files}, indent=1))
    partial.rename(folder)


def prune(run: Path, keep: int, best: int | None) -> None:
    """Deletes the checkpoints that `train` wrote, but for the newest `keep` and the step `best`.

    One whose metadata is damaged stays too, since it may be the best or come from `save`.
    """
    for step in saved_steps(run)[:-keep]:
        folder = folder_of(run, step)
        if step != best and _training_state(folder):
            shutil.rmtree(folder.rename(unfinished(folder)))


def set_aside(folder: Path) -> Path:
    """Renames a damaged checkpoint, so it is neither used nor deleted. Returns the new path."""
    names = (folder.with_name(f"{folder.name}.damaged-{n}") for n in itertools.count(1))
    return folder.rename(next(name for name in names if not name.exists()))


def remove_unfinished(run: Path) -> None:
    """Deletes the `.partial` folders that a killed save or deletion left behind."""
    for folder in run.glob("checkpoints/*.partial"):
        if re.fullmatch(r"(step-\d{8,}|base-\w+)\.partial", folder.name):
            shutil.rmtree(folder)


def write_atomically(path: Path, text: str) -> None:
    """Writes a text file by renaming a temporary one, so that a crash leaves the old or the new."""
    temporary = path.with_name(f".{path.name}.partial")
    with temporary.open("w", encoding="utf-8") as file:
        if path.exists():  # A file that the user made private stays so.
            shutil.copymode(path, temporary)
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns the system's errors in its body, such as a full disk, into a UserError about `path`."""
    try:
        yield
    except (OSError, ValueError) as error:
        # TensorStore, under Orbax, reports the system's errors in the text of a ValueError.
        code = re.search(r"os_error_code='(\d+)'", str(error))
        if not (code or isinstance(error, OSError)):
            raise
        cause = os.strerror(int(code[1])) if code else getattr(error, "strerror", None) or error
        raise UserError(
            f"Cannot write to {path}: {cause}. No earlier checkpoint was harmed. "
            "Mend that and run again, or use another folder."
        ) from error
