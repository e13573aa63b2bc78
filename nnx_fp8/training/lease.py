"""A lease that keeps a second run out of a run's place in a bucket, which has no locks.

`mirror.py` holds it for a launch. Each launch creates the next numbered object, which only one can
do, and rewrites it every few seconds. The highest number holds the lease. A newcomer watches that
object: if it changes, its run is alive. No clocks are compared, since machines disagree on time.
"""

import contextlib
import secrets
import threading
import time
from typing import Self

from nnx_fp8.buckets import Bucket, BucketError
from nnx_fp8.errors import UserError
from nnx_fp8.processes import say

FOLDER = "checkpoints/.leases"
BEAT_SECONDS = 5.0
_MISSED_BEATS = 4  # After so many, a holder is taken for dead.
_RELEASED = b"released"


class Lease:
    """The sole right to write to a run in a bucket. Entering raises if a live run holds it."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket, self._number = bucket, 0
        self._ended = threading.Event()
        self._beating = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        earlier = self._numbers()
        if earlier and self._is_alive(max(earlier)):
            raise self._in_use()
        self._number = max(earlier, default=0) + 1
        try:
            self._bucket.write(_name(self._number), secrets.token_hex().encode(), only_new=True)
        except BucketError:
            # Servers have no common error for a lost race, and the winner may still be writing.
            time.sleep(BEAT_SECONDS)
            if self._number in self._numbers():
                raise self._in_use() from None
            raise
        self.check()
        self._bucket.delete(map(_name, earlier))
        self._beating.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._beating.join()
        with contextlib.suppress(BucketError):  # The next launch then waits a little longer.
            self._bucket.write(_name(self._number), _RELEASED)

    def check(self) -> None:
        """Raises a UserError if this launch no longer holds the lease.

        Call it before each change to the bucket, since a run that stalls for long can lose it.
        """
        if max(self._numbers(), default=0) != self._number:
            raise UserError(
                f"Another run has taken over {self._bucket.url}, or it was emptied, so this one "
                "writes nothing more there. Let the other go on, or choose another `out`."
            )

    def _numbers(self) -> list[int]:
        """Returns the numbers of the lease objects that the bucket has."""
        names = (name.removeprefix(f"{FOLDER}/") for name in self._bucket.list(FOLDER))
        return [int(name) for name in names if name.isdecimal()]

    def _is_alive(self, number: int) -> bool:
        """Watches a lease object for a few beats, and returns whether its holder renews it."""
        first = latest = self._bucket.read(_name(number))
        if first != _RELEASED:
            patience = _MISSED_BEATS * BEAT_SECONDS
            say(f"Waiting up to {patience:g} s to see whether a run is using {self._bucket.url}.")
            deadline = time.monotonic() + patience
            while latest == first and time.monotonic() < deadline:
                time.sleep(BEAT_SECONDS / 5)
                latest = self._bucket.read(_name(number))
        return latest not in (first, _RELEASED)

    def _beat(self) -> None:
        """Rewrites the lease object every few seconds until the launch ends. Runs on a thread."""
        while not self._ended.wait(BEAT_SECONDS):
            with contextlib.suppress(BucketError):  # The next upload reports a lasting failure.
                self._bucket.write(_name(self._number), secrets.token_hex().encode())

    def _in_use(self) -> UserError:
        """Returns the error for a lease that another run holds."""
        url = self._bucket.url
        return UserError(f"Another run is using {url}. Stop it, or choose another `out`.")


def _name(number: int) -> str:
    """Returns the name of the lease object with this number, within the run."""
    return f"{FOLDER}/{number}"
