"""Reports and diagnoses as HTML, the same in a notebook and in report.html."""

from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd

from qjax.display import Name, Number, html_list, html_table, number
from qjax.views.scores import score_style

# A heading, and how to get the cell from a row.
Columns = Mapping[str, Callable[[Any], Any]]


def _styled(key: str, style: str) -> Callable[[Any], Number]:
    return lambda row: number(row.get(key), style)


def _score(key: str) -> Callable[[Any], Number]:
    return lambda row: number(row[key], score_style(row["metric"]))


def _change(row: Any) -> Number:
    if row["integer"] is None or row["float"] is None:
        return Number("")
    return number(row["integer"] - row["float"], f"+{score_style(row['metric'])}")


def _interval(row: Any) -> Number:
    low, high = (number(row[end], f"+{score_style(row['metric'])}") for end in ("ci_low", "ci_high"))
    return Number(f"{low} to {high}" if low and high else "")


def _shrinkage(row: Any) -> Number:
    return Number(f"{row['float_bytes'] / row['bytes']:.1f}×" if row["float_bytes"] and row["bytes"] else "")


_RESULTS: Columns = {
    "run": lambda row: row.get("run"),
    "recipe": lambda row: row["recipe"],
    "seed": _styled("seed", ""),
    "metric": lambda row: row["metric"],
    "float": _score("float"),
    "simulated": _score("simulated"),
    "integer": _score("integer"),
    "change": _change,
    "95% interval": _interval,
    "spread": _score("spread"),
    "agreement": _styled("agreement", ".2%"),
    "SQNR dB": _styled("sqnr", ".1f"),
    "mismatches": _styled("mismatches", ","),
    "export mismatches": _styled("export_mismatches", ","),
    "bytes": _styled("bytes", ","),
    "smaller": _shrinkage,
    "bit operations": _styled("bops", ".2e"),
}

_LAYERS: Columns = {
    "layer": lambda row: row["layer"],
    "output SQNR dB": _styled("sqnr", ".1f"),
    "agreement": _styled("agreement", ".1%"),
}


def _span(lo: str, hi: str) -> Callable[[Any], Number]:
    return lambda row: Number("" if row[lo] is None else f"{row[lo]:.3g} to {row[hi]:.3g}")


_TENSORS: Columns = {
    "layer": lambda row: row["layer"],
    "tensor": lambda row: Name(row["tensor"]),
    "scheme": lambda row: row["scheme"],
    "range": _span("lo", "hi"),
    "float values": _span("float_lo", "float_hi"),
    "local SQNR dB": _styled("local_sqnr", ".1f"),
    "accumulated dB": _styled("sqnr", ".1f"),
    "clipped": _styled("clipped", ".2%"),
    "codes used": lambda row: Number(f"{row['codes_used']:,} of {row['codes']:,}" if row["codes"] else ""),
    "headroom bits": _styled("headroom", ""),
}


def report_html(report: Any) -> str:
    """The results, then what failed and what was warned of."""
    metrics = list(dict.fromkeys(str(row["metric"]) for row in report.rows if row["metric"]))
    hidden = {"metric": len(metrics) < 2, "seed": len({row["seed"] for row in report.rows}) < 2}
    columns = {heading: cell for heading, cell in _RESULTS.items() if not hidden.get(heading)}
    examples = {row["examples"] for row in report.rows} - {None}
    caption = ", ".join(metrics) + (f" on {examples.pop():,} examples" if len(examples) == 1 else "")
    failures = [f"{row['recipe']} failed: {row['error']}" for row in report.rows if row["error"]]
    return _table(caption, columns, report.rows) + html_list([*failures, *report.warnings])


def diagnosis_html(diagnosis: Any) -> str:
    """The warnings, the most harmful layers, and every tensor."""
    layers, tensors = (_records(frame) for frame in (diagnosis.layers.head(10), diagnosis.tensors))
    return (
        html_list(diagnosis.warnings)
        + (_table("The layers that hurt most when quantized alone", _LAYERS, layers) if layers else "")
        + _table(f"Tensors, on {diagnosis.examples:,} examples", _TENSORS, tensors)
    )


def _records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    records = frame.reset_index().to_dict("records")
    return [{key: None if pd.isna(value) else value for key, value in row.items()} for row in records]


def _table(caption: str, columns: Columns, rows: list[Any]) -> str:
    """Columns with nothing in them are left out."""
    cells = {heading: [cell(row) for row in rows] for heading, cell in columns.items()}
    cells = {heading: column for heading, column in cells.items() if any(column)}
    return html_table(caption, list(cells), zip(*cells.values(), strict=True))
