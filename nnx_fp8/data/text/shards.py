"""Memory-maps .bin files of token ids where they lie, and joins them into one array.

`token_files.py` calls it for the files of nanoGPT, llm.c and Megatron. The first use reads every
id, to check and hash them. The cache keeps only those findings and where documents start.
"""

import functools
import hashlib
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nnx_fp8.data import cache, files, messages, spliced
from nnx_fp8.data.holding_out import Tokens
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.text import megatron, nanogpt

_CHUNK = 1 << 21
_MOST_OPEN = 128  # Each map holds a descriptor, of which a process may have only 256 or 1,024.


class _Shard(NamedTuple):
    """One .bin file: `length` ids of `dtype`, from byte `offset` on."""

    path: Path
    dtype: str
    offset: int
    length: int
    digest: str


def read(paths: Sequence[Path], indexed: bool) -> tuple[Tokens, dict[Path, int]]:
    """Returns the ids of the .bin files end to end, and the largest id of each file.

    If they are `indexed`, Megatron's .idx files say where documents start.
    """
    storages = list(map(megatron.storage if indexed else nanogpt.storage, paths))
    watched = [*paths, *(path.with_suffix(".idx") for path in paths if indexed)]

    def scan(folder: Path) -> cache.Info:
        with messages.progress("Checking token ids", files.total_size(paths)) as (bar, task):
            advance = functools.partial(bar.advance, task)
            found = [_scan(path, *own, advance) for path, own in zip(paths, storages, strict=True)]
        if not indexed:
            return {"shards": found}
        with (folder / "starts").open("wb") as file:
            firsts = itertools.accumulate((shard["count"] for shard in found), initial=0)
            for path, first in zip(paths, firsts, strict=False):
                file.writelines((part + first).astype("<i8").data for part in megatron.starts(path))
        return {"shards": found, "starts": cache.checksum(folder / "starts")}

    def checksums(info: cache.Info) -> dict[str, str]:
        return {"starts": info["starts"]} if indexed else {}

    key = [[path.resolve() for path in paths], indexed]
    folder, info = cache.cached("shards", key, files.signature(watched), scan, checksums)
    # Signed ids are read as unsigned, as the search for copies needs. The scan found none negative.
    shards = [
        _Shard(path.absolute(), dtype.replace("i", "u"), offset, found["count"], found["digest"])
        for path, (dtype, offset), found in zip(paths, storages, info["shards"], strict=True)
    ]
    edges = np.cumsum([0, *(shard.length for shard in shards)])
    if len(shards) == 1:
        ids = _mapped.__wrapped__(shards[0])
    else:
        ids = spliced.splice(_Joined(shards, edges), np.array([[0, edges[-1]]]))
    digests = [shard.digest for shard in shards] + list(checksums(info).values())
    digest = cache.digest(digests) if digests[1:] else digests[0]
    starts = np.memmap(folder / "starts", "<i8", mode="r") if indexed else np.zeros(1, np.int64)
    largest = {path: found["largest"] for path, found in zip(paths, info["shards"], strict=True)}
    return Tokens(ids, starts, 0, digest, list(map(str, paths)), edges), largest


def _scan(path: Path, dtype: str, offset: int, advance: Any) -> cache.Info:
    """Reads a file's ids, refuses negative ones, and returns their count, maximum and SHA-256."""
    count, largest, digest = 0, 0, hashlib.sha256()
    with files.reading(path), path.open("rb") as file:
        file.seek(offset)
        while len(ids := np.fromfile(file, dtype, _CHUNK)):
            if ids.min() < 0:
                raise DataError(
                    f"{path} has the id {ids.min()}, as token {count + ids.argmin() + 1:,}. No id "
                    "is negative, so it is damaged, or holds no tokens."
                )
            count, largest = count + len(ids), max(largest, int(ids.max()))
            digest.update(ids.data)
            advance(ids.nbytes)
    return {"count": count, "largest": largest, "digest": digest.hexdigest()}


@functools.lru_cache(_MOST_OPEN)
def _mapped(shard: _Shard) -> np.ndarray:
    """Memory-maps a shard's ids. The latest `_MOST_OPEN` maps stay open."""
    with files.reading(shard.path):
        if shard.path.stat().st_size < shard.offset + shard.length * np.dtype(shard.dtype).itemsize:
            raise DataError(f"{shard.path} was cut short while it was being read.")
        return np.memmap(shard.path, shard.dtype, "r", shard.offset, (shard.length,))


class _Joined:
    """Several shards as one array, for a `Spliced` to read. `edges` has where each begins.

    It takes a slice with both bounds, or an array of indices that are not negative.
    """

    def __init__(self, shards: Sequence[_Shard], edges: np.ndarray):
        self._shards, self._edges = shards, edges
        self.dtype = np.result_type(*{shard.dtype for shard in shards})

    def __getitem__(self, key: Any) -> np.ndarray:
        if isinstance(key, slice):
            ids = np.empty(key.stop - key.start, self.dtype)
            first, last = np.searchsorted(self._edges, [key.start, key.stop - 1], side="right") - 1
            for index in range(first, last + 1):
                edge = self._edges[index]
                part = _mapped(self._shards[index])[max(key.start - edge, 0) : key.stop - edge]
                ids[max(edge - key.start, 0) :][: len(part)] = part
            return ids
        places = np.ravel(key)
        owners = np.searchsorted(self._edges, places, side="right") - 1
        order, ids = np.argsort(owners, kind="stable"), np.empty(len(places), self.dtype)
        used, firsts = np.unique(owners[order], return_index=True)
        for index, own in zip(used, np.split(order, firsts[1:]), strict=False):
            ids[own] = _mapped(self._shards[index])[places[own] - self._edges[index]]
        return ids.reshape(np.shape(key))[()]
