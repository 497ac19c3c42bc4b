"""The results table on the terminal."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from qjax.cli.shared import stdout

_SHARES = ("accuracy", "top-5", "agreement")


def print_results(rows: Sequence[Mapping[str, Any]]) -> None:
    """Columns that would say nothing are left out."""
    metric = rows[0]["metric"]
    score = "{:.2%}".format if metric in _SHARES else "{:.4g}".format
    columns: dict[str, Callable[[Any], str]] = {
        "seed": str,
        "float": score,
        "simulated": score,
        "integer": score,
        "spread": score,
        "mismatches": "{:,}".format,
        "bytes": "{:,}".format,
        "agreement": "{:.2%}".format,
        "sqnr": "{:.1f} dB".format,
        "export_mismatches": "{:,}".format,
    }
    shown = [key for key in columns if key != metric and any(row.get(key) is not None for row in rows)]
    if len({row["seed"] for row in rows}) == 1:
        shown.remove("seed")
    table = Table("recipe", title=Text(metric), box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1))
    for key in shown:
        table.add_column(key.replace("_", " "), justify="right")
    for row in rows:
        cells = ("" if row.get(key) is None else columns[key](row[key]) for key in shown)
        table.add_row(Text(row["recipe"] + " (failed)" * bool(row["error"])), *cells)
    # A narrow terminal may wrap the lines, but must not cut figures short.
    table.width = stdout.measure(table, options=stdout.options.update_width(10_000)).maximum
    stdout.print(table, crop=False)
