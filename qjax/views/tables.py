"""A table is described once, by its columns, and is shown as HTML or as text."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table

from qjax.display import Number, html_table, number

# A heading, and how to get the cell from a row. A column with nothing in it is left out.
Columns = Mapping[str, Callable[[Any], str | None]]


def styled(key: str, style: str) -> Callable[[Any], Number]:
    return lambda row: number(row.get(key), style)


def as_html(caption: str, columns: Columns, rows: Sequence[Any]) -> str:
    cells = _cells(columns, rows)
    return html_table(caption, list(cells), zip(*cells.values(), strict=True))


def as_text(columns: Columns, rows: Sequence[Any]) -> str:
    """At its natural width, so that no name or number is cut short."""
    cells, table = _cells(columns, rows), Table(box=None, pad_edge=False)
    for heading, column in cells.items():
        table.add_column(heading, justify="right" if isinstance(column[0], Number) else "left")
    for row in zip(*cells.values(), strict=True):
        table.add_row(*(_printable(cell or "") for cell in row))
    lines = Console(width=sys.maxsize, markup=False, emoji=False).render_lines(table, pad=False)
    return "\n".join("".join(part.text for part in line).rstrip() for line in lines)


def _cells(columns: Columns, rows: Sequence[Any]) -> dict[str, list[str | None]]:
    cells = {heading: [cell(row) for row in rows] for heading, cell in columns.items()}
    return {heading: column for heading, column in cells.items() if any(column)}


def _printable(text: str) -> str:
    """A name in a file may hold control characters, which a terminal would act on."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
