"""Keeps local copies of data and Hugging Face models that lie in a bucket, and uploads results.

The readers take only local paths, so each loader first passes its argument through `local`. The
copies lie under `buckets/` in the cache. `nnx_fp8/buckets.py` does the transfers.
"""

import contextlib
import glob
import itertools
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath

import filelock

from nnx_fp8 import buckets
from nnx_fp8.buckets import Bucket, Object
from nnx_fp8.data import cache, messages
from nnx_fp8.data.files import PathLike
from nnx_fp8.data.messages import DataError


def place_of(bucket: Bucket, kind: str) -> Path:
    """Returns the local path that mirrors a bucket's prefix, in a folder only its owner can open.

    `kind` names the sub-folder, such as "files" or "uploads".
    """
    top = cache.cache_dir() / "buckets"
    try:
        (top / "locks").mkdir(parents=True, exist_ok=True)
        top.chmod(0o700)
    except OSError as error:
        raise DataError(
            f"Cannot copy {bucket.url} to {top}: {error.strerror}. Set NNX_FP8_CACHE to a "
            "writable folder with enough room."
        ) from error
    return top / kind / bucket.scheme / bucket.root


def lock_of(place: Path, purpose: str = "copying") -> filelock.BaseFileLock:
    """Returns the file lock that guards one mirrored path for one `purpose`."""
    name = f"{cache.digest(place.parts[len(cache.cache_dir().parts) :])[:24]}.{purpose}"
    return filelock.FileLock(cache.cache_dir() / "buckets" / "locks" / name)


def local(path: PathLike, beside: Callable[[str], Iterable[str]] = lambda _: ()) -> PathLike:
    """Copies an object, a prefix or a glob from a bucket, and returns the local path for it.

    Only what has changed is copied, and a local path is returned as it is. Given the name at the
    end of `path`, `beside` names the files next to it that must be copied too.
    """
    if not buckets.is_url(path):
        return path
    named = Bucket(path)
    parts = named.root.split("/")
    top = [*itertools.takewhile(lambda part: glob.escape(part) == part, parts)] or parts
    bucket, pattern = Bucket(f"{named.scheme}://{'/'.join(top)}"), "/".join(parts[len(top) :])
    others = {*beside(top[-1])} - {top[-1]} if top[1:] and not pattern else ()
    found = [_copy(Bucket(f"{bucket.url.rpartition('/')[0]}/{name}"), "") for name in others]
    if not (_copy(bucket, pattern) or any(found)):
        raise DataError(f"There is nothing at {named.url}. Check the name.")
    return place_of(bucket, "files") / pattern


def _copy(bucket: Bucket, pattern: str) -> bool:
    """Updates the local copy of the objects that match `pattern`. Returns whether there are any."""
    folder = place_of(bucket, "files")
    with lock_of(folder):
        listed = _without_runs(bucket.list())
        wanted = {name: x for name, x in listed.items() if _matches(name, pattern)}
        buckets.remove_others(folder, "", listed)
        if missing := buckets.outdated(wanted, folder):
            size = sum(x.size for x in missing.values())
            if size > shutil.disk_usage(cache.cache_dir()).free:
                raise DataError(
                    f"{bucket.url} needs {size / 1e9:,.1f} GB in {cache.cache_dir()}. Make room, "
                    "or set NNX_FP8_CACHE to a folder on a larger disk."
                )
            messages.notify(f"Copying {size / 1e6:,.1f} MB from {bucket.url} to {folder}.")
            bucket.download(missing, folder)
    return bool(wanted)


def _matches(name: str, pattern: str) -> bool:
    """Whether a glob matches this object, or a folder that it lies in. "" matches everything."""
    from fsspec.utils import glob_translate

    places = name, *map(str, PurePosixPath(name).parents[:-1])
    return not pattern or any(re.match(glob_translate(pattern), place) for place in places)


def _without_runs(objects: dict[str, Object]) -> dict[str, Object]:
    """Drops the objects of any training run that lies among the data, as checkpoints are large."""
    found = (re.match(r"(.+/)checkpoints/(\.nnx-fp8|step-\d{8,}/)", name) for name in objects)
    runs = tuple({match[1] for match in found if match})
    return {name: x for name, x in objects.items() if not name.startswith(runs)}


@contextlib.contextmanager
def uploading(out: PathLike, last: str, *, resumes: bool = False) -> Iterator[Path]:
    """Yields a local folder to write `out` to. If `out` is in a bucket, uploads it at the end.

    The file `last` goes up after the others, so that the result counts only once it is whole. With
    `resumes`, the local folder keeps what an earlier attempt left in it.
    """
    if not buckets.is_url(out):
        if not str(out) or "://" in str(out):
            raise DataError(f"`out` must be a folder, s3://... or gs://..., not '{out}'.")
        yield Path(out).expanduser()
        return
    bucket = Bucket(out)
    folder = place_of(bucket, "uploads")
    with lock_of(folder):
        there = bucket.list()
        if there.keys() - set(buckets.files_in(folder)) or last in there:
            raise DataError(f"{bucket.url} is not empty. Empty it, or choose another `out`.")
        if not resumes:
            shutil.rmtree(folder, ignore_errors=True)
        yield folder
        messages.notify(f"Uploading to {bucket.url}.")
        names = [name for name in buckets.files_in(folder) if not name.startswith(".")]
        buckets.retried(lambda: bucket.delete(there.keys() - set(names)))
        buckets.retried(lambda: bucket.upload(folder, sorted(set(names) - {last})))
        buckets.retried(lambda: bucket.upload(folder, [last]))
        shutil.rmtree(folder)
