"""Shows a report as a text table in a terminal, and as HTML in a notebook.

The reports of `diagnose` and `verify` subclass `Tabular`.
"""

import html
import re
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from nnx_fp8.errors import one_line, printable


class Tabular:
    """The base class of a report that prints as a verdict, a table and a few closing sentences."""

    def _verdict(self) -> Sequence[str]:
        """Returns the lines above the table."""
        raise NotImplementedError

    def _rows(self) -> Sequence[Sequence[str]]:
        """Returns the table's cells, row by row, with the header first."""
        raise NotImplementedError

    def _sentences(self) -> Sequence[str]:
        """Returns the lines below the table."""
        raise NotImplementedError

    def __repr__(self) -> str:
        lines = *self._verdict(), "", as_text(self._rows()), "", *self._sentences()
        return printable("\n".join(lines))  # Layers' names may hold any characters.

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            styled = (
                f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>'
                for cell, side in zip(cells, _sides(rows), strict=True)
            )
            return f"<tr>{''.join(styled)}</tr>"

        def paragraphs(sentences: Sequence[str]) -> str:
            return "".join(f"<p>{html.escape(sentence)}</p>" for sentence in sentences)

        rows = self._rows()
        body = "".join(line("td", row) for row in rows[1:])
        table = f"<table><thead>{line('th', rows[0])}</thead><tbody>{body}</tbody></table>"
        return paragraphs(self._verdict()) + table + paragraphs(self._sentences())


def as_text(rows: Sequence[Sequence[str]]) -> str:
    """Formats rows of cells as an aligned Markdown table. The first row is the header."""
    rows = [[one_line(cell) for cell in row] for row in rows]
    table = Table(box=box.MARKDOWN)
    for title, side in zip(rows[0], _sides(rows), strict=True):
        table.add_column(Text(title), justify="right" if side == "right" else "left")
    for row in rows[1:]:
        table.add_row(*map(Text, row))  # as Text, since "blocks[0]" would pass for markup
    console = Console(width=10_000, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        console.print(table)
    return captured.get().strip()


def _sides(rows: Sequence[Sequence[str]]) -> list[str]:
    """Returns each column's alignment: "right" for a column of numbers, and else "left"."""
    numeric = re.compile(r"[-+\d].*|inf|nan|")
    columns = zip(*rows, strict=True)
    return ["right" if all(map(numeric.fullmatch, cells[1:])) else "left" for cells in columns]
