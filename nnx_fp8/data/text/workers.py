"""Tokenizes batches of text in several processes, for `preparing.py`.

Threads would not do, since half of the work is in Python and holds the GIL.
"""

import collections
import contextlib
import functools
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any

from nnx_fp8.data.text import prepared
from nnx_fp8.data.text.encoding import Batch
from nnx_fp8.data.text.id_files import Chunk

Encode = Callable[[Iterator[Batch]], Iterator[Chunk]]

_tokenizer_of: Any = functools.cache(prepared.tokenizer_of)


def cores() -> int:
    """Returns the number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@contextlib.contextmanager
def pool(folder: Path, count: int) -> Iterator[Encode]:
    """Starts `count` workers, and yields an `encode` for `encoding.write` that uses them.

    Each worker loads the tokenizer of the prepared `folder`.
    """
    # Workers are spawned, since a fork could inherit a lock held by a thread of Rich or of Arrow.
    executor = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _begin)

    def encode(batches: Iterator[Batch]) -> Iterator[Chunk]:
        waiting: collections.deque[Future[Chunk]] = collections.deque()
        for batch in batches:
            waiting.append(executor.submit(_encode, folder, batch))
            if len(waiting) > 2 * count:  # Reading no further ahead bounds the memory.
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()

    try:
        yield encode
    finally:
        executor.shutdown(cancel_futures=True)


def _begin() -> None:
    """Sets up a worker process."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Each core has a process already.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """Exits this worker when its parent ends, since a killed parent cannot stop it."""
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os._exit(1)


def _encode(folder: Path, batch: Batch) -> Chunk:
    return batch.encode(_tokenizer_of(folder))
