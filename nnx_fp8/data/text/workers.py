"""Encodes batches in several processes. Threads would not do: half of the work is Python's."""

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
from nnx_fp8.data.text.id_files import Block

Encode = Callable[[Iterator[Batch]], Iterator[Block]]

_tokenizer_of: Any = functools.cache(prepared.tokenizer_of)


def cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@contextlib.contextmanager
def pool(folder: Path, count: int) -> Iterator[Encode]:
    """Gives an `encode` for `encoding.write`, which uses the tokenizer of this prepared folder."""
    # A fork could inherit a lock that a thread of the progress bar or of Arrow holds.
    executor = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _begin)

    def encode(batches: Iterator[Batch]) -> Iterator[Block]:
        waiting: collections.deque[Future[Block]] = collections.deque()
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
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Each core has a process already.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A parent that is killed cannot end its workers, which would wait for ever."""
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os._exit(1)


def _encode(folder: Path, batch: Batch) -> Block:
    return batch.encode(_tokenizer_of(folder))
