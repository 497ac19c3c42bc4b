"""HTML tables for notebooks and reports. Every cell is escaped, so that users' names stay text."""

import math
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

# Styles are inline and name no text colour, since notebooks strip style sheets and may be dark.
_CELL = "padding:3px 10px;border-bottom:1px solid #8884;text-align:"
_LONGEST_NAME = 36


class Number(str):
    """A number that is already formatted, and is still aligned as one."""


class Name(str):
    """A tensor's name, which in a TFLite file can fill a line. A cell shows it in full only on hover."""


def shortened(name: str) -> str:
    """The name, without its middle if it is long."""
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"


def first_few(names: Sequence[str], count: int) -> str:
    return ", ".join(names[:count]) + (f" and {len(names) - count} more" if len(names) > count else "")


def number(value: Any, style: str) -> Number:
    """`format(value, style)`, or an empty cell for what was not measured."""
    return Number("" if value is None or math.isnan(value) else format(value, style))


def html_table(caption: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """A table that scrolls once it is long."""
    rows = list(rows)
    numeric = [any(isinstance(row[index], Number) for row in rows) for index in range(len(header))]

    def line(tag: str, cells: Sequence[Any]) -> str:
        styles = (_CELL + ("right;white-space:nowrap" if right else "left") for right in numeric)
        texts = map(_cell_html, cells)
        parts = (f'<{tag} style="{style}">{text}</{tag}>' for style, text in zip(styles, texts, strict=True))
        return f"<tr>{''.join(parts)}</tr>"

    return (
        f"<p><b>{escape(caption)}</b></p>"
        '<div style="max-height:42em;overflow:auto"><table style="border-collapse:collapse">'
        f"<thead>{line('th', header)}</thead><tbody>{''.join(line('td', row) for row in rows)}</tbody>"
        "</table></div>"
    )


def _cell_html(cell: Any) -> str:
    if isinstance(cell, Name) and shortened(cell) != cell:
        return f'<span title="{escape(cell)}">{escape(shortened(cell))}</span>'
    return escape("" if cell is None else str(cell))


def html_list(items: Iterable[str]) -> str:
    """Bullet points, or nothing."""
    points = "".join(f"<li>{escape(item)}</li>" for item in items)
    return f"<ul>{points}</ul>" if points else ""
