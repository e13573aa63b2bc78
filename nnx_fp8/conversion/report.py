"""What `convert` says that it did, and left."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Mapping

from nnx_fp8.errors import one_line
from nnx_fp8.recipes import Recipe


@dataclasses.dataclass(frozen=True)
class ConversionReport:
    """What `convert` did, by path: the layers that now have the recipe, and why others do not."""

    recipe: Recipe | dict[str, Recipe | None] | None
    """For a map, the recipe of each converted layer."""
    converted: list[str]
    skipped: dict[str, str]
    """The layers that this call left as they were, and other weights that are not in FP8."""
    unchecked: list[str] = dataclasses.field(default_factory=list)
    """Converted subclasses whose own `__call__` could not be tried, and may bypass FP8."""
    doubtful: dict[str, str] = dataclasses.field(default_factory=dict)
    """Converted layers that are usually better left out, and why."""
    weight_share: float = 0.0
    """Of the values in Params of rank 2 or more, the share that is now multiplied in FP8."""
    flop_share: float | None = None
    """Of the traced call's matmul FLOPs, with attention's and convolutions', the share in FP8."""

    def __repr__(self) -> str:
        given = self.recipe
        by_path = given if isinstance(given, dict) else dict.fromkeys(self.converted, given)
        flops = "" if self.flop_share is None else f", and {self.flop_share:.1%} of matmul FLOPs"
        lines = []
        for recipe in dict.fromkeys(given.values()) if isinstance(given, dict) else [given]:
            goal = f"FP8 ({recipe.name})" if recipe else "full precision"
            paths = [path for path, own in by_path.items() if own == recipe]
            lines += [f"Converted to {goal}: {len(paths)}", *(f"  {p}" for p in collapsed(paths))]
        lines.append(f"In FP8 now: {self.weight_share:.1%} of the weights{flops}")
        if self.unchecked:
            lines.append(
                f"Check with fp8.verify that these reach FP8, since their own __call__ could not "
                f"be tried: {', '.join(collapsed(self.unchecked))}"
            )
        lines += _section("Skipped", self.skipped)
        lines += _section("Converted, but consider exclude=", self.doubtful)
        return "\n".join(map(one_line, lines))


def collapsed(paths: Iterable[str]) -> list[str]:
    """Paths that differ only in their numbers become one glob, such as "blocks.*.up (12)"."""
    alike = collections.defaultdict(list)
    for path in paths:
        alike[without_numbers(path)].append(path or "(the model itself)")
    return [f"{glob} ({len(same)})" if same[1:] else same[0] for glob, same in alike.items()]


def without_numbers(path: str) -> str:
    return re.sub(r"\d+", "*", path)


def _section(title: str, reasons: Mapping[str, str]) -> list[str]:
    lines = [f"{title}: {len(reasons)}"] if reasons else []
    for reason in dict.fromkeys(reasons.values()):
        paths = collapsed(path for path, own in reasons.items() if own == reason)
        lines += [f"  {reason}:", *(f"    {path}" for path in paths)]
    return lines
