"""Makes image batches ahead of the training loop, on threads or in Grain's worker processes.

`ImageTask.batches` calls `ahead`, since decoding a batch may take longer than a step.
"""

import multiprocessing
import os
import signal
import threading
from typing import Any

import grain
import numpy as np

from nnx_fp8.data import order


def ahead(batches: grain.MapDataset, workers: int) -> grain.IterDataset:
    """Returns an iterable that prefetches `batches` in `workers` processes, or for 0 on threads.

    The batches and the iterator's saved state are the same for any number of workers.
    """
    if workers:
        return _InWorkers(batches, workers)
    return batches.to_iter_dataset(grain.ReadOptions(num_threads=2, prefetch_buffer_size=4))


class _InWorkers(grain.IterDataset):
    """A dataset whose batches are made in Grain's worker processes."""

    def __init__(self, batches: grain.MapDataset, workers: int) -> None:
        super().__init__()
        self._batches, self._workers = batches, workers

    def __iter__(self) -> "_Iterator":
        return _Iterator(self._batches, self._workers)


class _Iterator(grain.DatasetIterator):
    """An iterator over batches from worker processes, whose state is only the next batch's index.

    Grain's own state has a part for each worker, and would tie a run to their number.
    """

    def __init__(self, batches: grain.MapDataset, workers: int) -> None:
        super().__init__()
        self._batches, self._workers, self._index = batches, workers, 0
        self._running: Any = None

    def __next__(self) -> order.Batch:
        if self._running is None:
            batches, first = self._batches, self._index
            rest = order.dataset(lambda k: batches[first + k], 1 << 40)
            options = grain.MultiprocessingOptions(self._workers, per_worker_buffer_size=2)
            alone = rest.to_iter_dataset(grain.ReadOptions(0, 0))
            self._running = iter(alone.mp_prefetch(options, _start_worker))
        batch = next(self._running)
        self._index += 1
        # The batch is copied, since the device may read it after Grain frees its shared memory.
        return {name: np.array(array) for name, array in batch.items()}

    def get_state(self) -> dict[str, Any]:
        return {"next_index": self._index}

    def set_state(self, state: dict[str, Any]) -> None:
        self.close()
        self._index = state["next_index"]

    def close(self) -> None:
        if self._running is not None:
            self._running.close()
            self._running = None


def _start_worker(*_: int) -> None:
    """Makes a worker ignore stop signals, and exit when its parent does.

    Ctrl-C and a scheduler signal every process, but the run must end its step and save first.
    """
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    threading.Thread(target=_end_with_the_run, daemon=True).start()


def _end_with_the_run() -> None:
    """Waits for the parent process to end, and then exits this worker."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(0)
