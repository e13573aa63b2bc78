"""Keeps copies, in `<out>/earlier/`, of the files that a command is about to write over.

A launch uses it for a run's log and config.yaml, and the benchmark for its results.
"""

import itertools
import shutil
from collections.abc import Iterable
from pathlib import Path

from nnx_fp8.processes import say


def keep(out: Path, names: Iterable[str]) -> None:
    """Copies each named file that exists in `out` to a new `out/earlier/N/`, with its mode."""
    present = [name for name in names if (out / name).is_file()]
    if not present:
        return
    numbered = (out / "earlier" / str(number) for number in itertools.count(1))
    folder = next(path for path in numbered if not path.exists())
    for name in present:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(out / name, folder / name)
    say(f"Kept the earlier {' and '.join(present)} in {folder}.")
