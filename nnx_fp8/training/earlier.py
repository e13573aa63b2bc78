"""`<out>/earlier/`, which keeps the files that a command is about to write over."""

import itertools
import shutil
from collections.abc import Iterable
from pathlib import Path

from nnx_fp8.processes import say


def keep(out: Path, names: Iterable[str]) -> None:
    """Copies those of the files that exist to a new numbered folder, with their modes."""
    present = [name for name in names if (out / name).is_file()]
    if not present:
        return
    numbered = (out / "earlier" / str(number) for number in itertools.count(1))
    folder = next(path for path in numbered if not path.exists())
    for name in present:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(out / name, folder / name)
    say(f"Kept the earlier {' and '.join(present)} in {folder}.")
