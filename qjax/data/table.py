"""The texts and labels of a TSV, CSV or JSON Lines file."""

import csv
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from qjax.data.classes import as_number, by_name, folded, matches
from qjax.data.dataset import csv_delimiter, csv_rows, read_text
from qjax.errors import QjaxError, unknown, warn
from qjax.importers.hub.labels import ClassNames

Columns = Mapping[Literal["text", "pair", "label"], str]
Records = dict[int, dict[str, Any]]  # by line number

# GLUE's TSV files have quotes that open and never close, so there a quote is text.
_DIALECTS: dict[str, dict[str, Any]] = {
    ".tsv": {"delimiter": "\t", "quoting": csv.QUOTE_NONE},
    ".csv": {"skipinitialspace": True, "strict": True},
}
SUFFIXES = (*_DIALECTS, ".jsonl", ".ndjson")

_TEXT_COLUMNS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("text1", "text2"),
    ("sentence",),
    ("text",),
)
_LABEL_COLUMNS = ("label", "labels", "gold_label", "is_duplicate")
_TOTALS = ("total", "totals", "grand total", "sum")
_DECIMAL_COMMA = re.compile(r"^\s*([-+]?\d+),(\d+)\s*$")


def read_table(
    path: Path, columns: Columns, own: ClassNames | None, known: Sequence[ClassNames]
) -> tuple[list[tuple[str, ...]], np.ndarray | None]:
    """Each row's text or pair, and the labels. Those are named by `own` or by one of the `known` lists."""
    text, suffix = read_text(path, "data"), path.suffix.lower()
    dialect = _DIALECTS.get(suffix, {}) | ({"delimiter": csv_delimiter(text)} if suffix == ".csv" else {})
    records = _delimited(path, text, dialect) if dialect else _json_lines(path, text)
    if not records:
        raise QjaxError(f"The data {path} holds no examples.")
    header = list(dict.fromkeys(name for record in records.values() for name in record))
    text_columns, label_column = _choose_columns(path, header, columns)
    texts = list(zip(*(_cells(path, records, name).values() for name in text_columns), strict=True))
    if suffix == ".tsv" and (quoted := sum(cell[0] == cell[-1] == '"' for row in texts for cell in row)):
        warn(
            f"{quoted:,} texts of {path} are in quotes, which in a TSV file are part of the text. "
            "If a spreadsheet added them, save the table as CSV."
        )
    if label_column is None:
        return texts, None
    cells = _cells(path, records, label_column)
    if dialect.get("delimiter") == ";":  # Spreadsheets write it where the comma is the decimal mark.
        cells = {line: _DECIMAL_COMMA.sub(r"\1.\2", cell) for line, cell in cells.items()}
    return texts, _labels(path, cells, own, known)


def _delimited(path: Path, text: str, dialect: Mapping[str, Any]) -> Records:
    rows = csv_rows(path, text, _form(path), **dialect)
    header = [folded(name) for name in rows.pop(min(rows, default=0), [])]
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise QjaxError(f"{path} has two columns called {repeated[0]!r}. Rename one.")
    last = next((cell for cell in rows.get(max(rows, default=0), ()) if cell.strip()), "")
    if folded(last).rstrip(": ") in _TOTALS:  # Its sum would pass for a label.
        raise QjaxError(
            f"{path}, line {max(rows)}: the last row starts with {last!r}, as a spreadsheet's row of totals "
            "does. Delete it or, if it is an example, move it up."
        )
    for line, row in rows.items():
        if len(row) < len(header) - header.count("") or "".join(row[len(header) :]).strip():
            raise QjaxError(
                f"{path}, line {line}: there are {len(row)} cells, but the header {header!r:.120} has "
                f"{len(header)}. {_form(path)}"
            )
    return {line: dict(zip(header, row, strict=False)) for line, row in rows.items()}


def _json_lines(path: Path, text: str) -> Records:
    records = {}
    for line, content in enumerate(text.split("\n"), start=1):
        if not content.strip():
            continue
        try:
            record = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise QjaxError(f"{path}, line {line} is not JSON ({error}). {_form(path)}") from None
        if not isinstance(record, dict):
            raise QjaxError(f"{path}, line {line} holds {content:.40}. {_form(path)}")
        records[line] = {folded(name): value for name, value in record.items()}
    return records


def _form(path: Path) -> str:
    return {
        ".tsv": "A TSV file has a header on its first line, tabs between cells, and one example a line. "
        "If its cells are in quotes, rename it to .csv.",
        ".csv": "A CSV file has a header on its first line, commas or semicolons between cells, and double "
        "quotes around a cell that holds that separator or a quote.",
    }.get(path.suffix.lower(), "A JSON Lines file has one object on each line.")


def _choose_columns(path: Path, header: Sequence[str], columns: Columns) -> tuple[Sequence[str], str | None]:
    given = {use: folded(name) for use, name in columns.items()}
    for name in given.values():
        if name not in header:
            raise unknown(f"column of {path}:", name, header)
    usual = next((names for names in _TEXT_COLUMNS if set(names) <= set(header)), ())
    texts = [given["text"]] if "text" in given else list(usual)
    if not texts:
        raise QjaxError(
            f"{path} has no column called 'text' or 'sentence', only {list(header)!r:.200}. Name one with "
            f"columns: {{text: NAME, label: NAME}}. {_form(path)}"
        )
    if "pair" in given:
        texts[1:] = [given["pair"]]
    return texts, given.get("label", next((name for name in _LABEL_COLUMNS if name in header), None))


def _cells(path: Path, records: Records, column: str) -> dict[int, str]:
    """A column's values as text, by line."""
    cells = {}
    for line, record in records.items():
        value = record.get(column)
        if not isinstance(value, str | int | float) or not str(value).strip():
            found = "nothing" if value is None or isinstance(value, str) else f"{value!r:.40}"
            raise QjaxError(f"{path}, line {line}: {column!r} holds {found}. It must be a text or a number.")
        cells[line] = str(value)
    return cells


def _labels(
    path: Path, cells: Mapping[int, str], own: ClassNames | None, known: Sequence[ClassNames]
) -> np.ndarray:
    """Class indices, from names or whole numbers; or float32, if some number has a fraction."""
    lists, labels = known if own is None else [own], dict.fromkeys(cells.values())
    if (index := by_name(labels, own, known, path)) is not None:
        return np.array([index[cell] for cell in cells.values()], np.int32)
    numbers = np.array([as_number(cell) for cell in cells.values()])
    is_number = np.abs(numbers) < 2**31 if own is None else np.isin(numbers, list(own))
    if is_number.all():
        return numbers.astype(np.float32 if (numbers % 1).any() else np.int32)
    names = lists[0] if lists else {}
    named = matches(labels, names)
    words = [line for line, number in zip(cells, is_number, strict=True) if not number]
    line = next((line for line in words if not named[cells[line]]), None)
    if line is None:
        raise QjaxError(f"{path} mixes numbers with label names, such as on line {words[0]}. Use one kind.")
    wanted = f"neither an index nor one of {list(names.values())!r:.200}" if names else "no number"
    raise QjaxError(
        f"{path}, line {line}: the label {cells[line]!r:.40} is {wanted}. If it names a class, give all of "
        "the model's classes in order as `classes`."
    )
