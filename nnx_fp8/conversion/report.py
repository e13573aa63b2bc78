"""`ConversionReport`, which `convert` returns, and the shortening of long lists of paths.

Error messages and the diagnostics' reports use `collapsed` too.
"""

import collections
import dataclasses
import re
from collections.abc import Iterable, Mapping

from nnx_fp8.errors import one_line
from nnx_fp8.recipes import Recipe


@dataclasses.dataclass(frozen=True)
class ConversionReport:
    """The result of `fp8.convert`: which layers got the recipe, and why the others did not.

    Printing it gives a summary. Layers go by their paths, such as "blocks.0.mlp.up".

    Examples:
        >>> fp8.convert(nnx.Sequential(nnx.Linear(32, 32, rngs=nnx.Rngs(0))), "rowwise")
        Converted to FP8 (rowwise): 1
          layers.0
        In FP8 now: 100.0% of the weights
        Converted, but consider exclude=: 1
          too narrow to gain speed. min_size=512 leaves these out:
            layers.0
    """

    recipe: Recipe | dict[str, Recipe | None] | None
    """The recipe that was asked for. If that was a map, each converted layer's recipe by path."""
    converted: list[str]
    """The paths of the layers that this call gave a recipe, or took out of FP8."""
    skipped: dict[str, str]
    """By path, the reason for each layer that this call left as it was, and for each other weight
    matrix that is not in FP8."""
    unchecked: list[str] = dataclasses.field(default_factory=list)
    """Converted subclasses whose own `__call__` could not be tried, and may bypass FP8."""
    doubtful: dict[str, str] = dataclasses.field(default_factory=dict)
    """By path, why a converted layer may be better left out: it looks like a head or a router, or
    is too narrow to gain speed."""
    weight_share: float = 0.0
    """The share, from 0 to 1, of the values in weight matrices that are multiplied in FP8. Biases
    and the scales of NNX's norms do not count."""
    flop_share: float | None = None
    """The share of the traced call's matmul FLOPs that are in FP8, or `None` without `trace`. The
    total includes attention and convolutions."""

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
    """Merges paths that differ only in their numbers into a counted glob: "blocks.*.up (12)"."""
    alike = collections.defaultdict(list)
    for path in paths:
        alike[without_numbers(path)].append(path or "(the model itself)")
    return [f"{glob} ({len(same)})" if same[1:] else same[0] for glob, same in alike.items()]


def without_numbers(path: str) -> str:
    """Replaces each number in a path by a star, so "blocks.3.up" becomes "blocks.*.up"."""
    return re.sub(r"\d+", "*", path)


def _section(title: str, reasons: Mapping[str, str]) -> list[str]:
    """Returns a titled section of the report, as lines, with the paths grouped by their reason."""
    lines = [f"{title}: {len(reasons)}"] if reasons else []
    for reason in dict.fromkeys(reasons.values()):
        paths = collapsed(path for path, own in reasons.items() if own == reason)
        lines += [f"  {reason}:", *(f"    {path}" for path in paths)]
    return lines
