"""`Report`: the rows of a comparison, and the files that hold them."""

import base64
import json
import math
import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import jinja2
import pandas as pd
from pydantic import Field, TypeAdapter, ValidationError

from qjax.batching.batches import Batches
from qjax.diagnosis.result import Diagnosis, diagnose
from qjax.display import Number, first_few, html_list, number
from qjax.errors import QjaxError
from qjax.experiment.curves import curves
from qjax.experiment.tradeoff import COSTS, fidelity, tradeoff, varied_costs
from qjax.files import atomic_write, checked_file, write_text
from qjax.metrics.definitions import SHARES
from qjax.readings.integer import IntegerModel
from qjax.readings.model import Model
from qjax.readings.simulated import SimulatedModel
from qjax.views.figure import Plot, png
from qjax.views.tables import Columns, as_html, as_text, styled

FORMAT = 1

Row = dict[str, Any]

# Every row has these keys, with None for what was not measured. docs/configs.md says what each means.
COLUMNS = (
    *("recipe", "seed", "metric", "float", "simulated", "integer", "mismatches", "bytes"),
    *("agreement", "sqnr", "ci_low", "ci_high", "spread", "examples"),
    *("float_bytes", "bops", "float_ops", "seconds", "warnings", "error", "settings"),
    *("from_scratch", "validation_examples", "curve", "float_curve"),
    *("file_bytes", "file_format", "activation_bytes", "macs"),
)
_COUNTS = (
    *("seed", "mismatches", "bytes", "examples", "float_bytes", "bops", "export_mismatches"),
    *("validation_examples", "file_bytes", "activation_bytes", "macs"),
)
_MEASURES = ("float", "simulated", "integer", "agreement", "sqnr", "ci_low", "ci_high", "spread", "seconds")
_CURVE = dict[Literal["step", "loss", "score"], list[float | None]]
# What a results file may hold in the columns that are shown, beside null.
_TYPES = {
    **dict.fromkeys(("run", "metric", "error", "file_format"), str),
    **dict.fromkeys(("settings", "from_scratch"), dict),
    **dict.fromkeys(("curve", "float_curve"), Annotated[_CURVE, Field(min_length=3)]),
    **dict.fromkeys(_MEASURES, float),
    **dict.fromkeys(_COUNTS, Annotated[int, Field(ge=0, lt=2**63)]),
    "warnings": list[str],
}

# Sensitivity takes a float pass for each layer, which a page should not wait for in a very deep model.
_MAX_NODES_FOR_SENSITIVITY = 100


def _style(row: Row) -> str:
    """The format of a score: shares are written in per cent."""
    return ".2%" if row["metric"] in SHARES else ".4g"


def _score(key: str) -> Callable[[Row], Number]:
    return lambda row: number(row[key], _style(row))


def _change(row: Row) -> Number:
    if row["integer"] is None or row["float"] is None:
        return Number("")
    return number(row["integer"] - row["float"], f"+{_style(row)}")


def _interval(row: Row) -> Number:
    low, high = (number(row[end], f"+{_style(row)}") for end in ("ci_low", "ci_high"))
    return Number(f"{low} to {high}" if low and high else "")


def _shrinkage(row: Row) -> Number:
    return Number(f"{row['float_bytes'] / row['bytes']:.1f}×" if row["float_bytes"] and row["bytes"] else "")


_RESULTS: Columns = {
    "run": lambda row: row.get("run"),
    "recipe": lambda row: row["recipe"] + " (failed)" * bool(row["error"]),
    "seed": styled("seed", ""),
    "metric": lambda row: row["metric"],
    "float": _score("float"),
    "simulated": _score("simulated"),
    "integer": _score("integer"),
    "change": _change,
    "95% interval": _interval,
    "spread": _score("spread"),
    "agreement": styled("agreement", ".2%"),
    "SQNR dB": styled("sqnr", ".1f"),
    "mismatches": styled("mismatches", ","),
    "export mismatches": styled("export_mismatches", ","),
    "bytes": styled("bytes", ","),
    "smaller": _shrinkage,
    "file bytes": styled("file_bytes", ","),
    "file": lambda row: row["file_format"],
    "activation bytes": styled("activation_bytes", ","),
    "multiply-adds": styled("macs", ","),
    "bit operations": styled("bops", ".2e"),
}
_TOO_WIDE_FOR_TEXT = ("change", "95% interval", "smaller", "bit operations")
# Text has these only where they tell rows apart.
_OFTEN_ALIKE = ("file", "activation bytes", "multiply-adds")


class Report:
    """What each recipe cost, as `compare` returns it. A report that was read from a file has rows only.

    Attributes:
        rows: A dict for each recipe and seed, with the columns of results.json.
        model: The float model.
        simulated: Each recipe's `SimulatedModel` for its first seed, by the recipe's name.
        integer: Each recipe's `IntegerModel`, likewise.
    """

    def __init__(
        self,
        rows: Iterable[Mapping[str, Any]],
        *,
        model: Model | None = None,
        simulated: Mapping[str, SimulatedModel] | None = None,
        integer: Mapping[str, IntegerModel] | None = None,
        data: Batches | None = None,
    ) -> None:
        self.rows: list[Row] = [dict.fromkeys(COLUMNS) | dict(row) for row in rows]
        self.model = model
        self.simulated = dict(simulated or {})
        self.integer = dict(integer or {})
        self.data = data  # the calibration data or, without any, the evaluation data
        _add_spread(self.rows)

    @property
    def frame(self) -> pd.DataFrame:
        """The rows as a pandas frame. Lists and mappings stay objects."""
        frame = pd.DataFrame(self.rows, columns=None if self.rows else COLUMNS)
        counts = {column: "Int64" for column in _COUNTS if column in frame}
        return frame.astype(counts | dict.fromkeys(_MEASURES, float))

    @property
    def warnings(self) -> list[str]:
        """Each distinct warning once, led by the recipes that gave it."""
        recipes: dict[str, dict[str, None]] = defaultdict(dict)
        for row in self.rows:
            for message in row["warnings"] or ():
                recipes[message][row["recipe"]] = None
        return [f"{first_few(list(names), 4)}: {message}" for message, names in recipes.items()]

    def __repr__(self) -> str:
        caption, columns = self._layout()
        alike = [h for h in _OFTEN_ALIKE if len(self.rows) > len({*map(columns[h], self.rows)}) == 1]
        columns = {h: cell for h, cell in columns.items() if h not in (*_TOO_WIDE_FOR_TEXT, *alike)}
        return f"{caption}\n{as_text(columns, self.rows)}"

    def _repr_html_(self) -> str:
        """The results, then what failed and what was warned of."""
        return as_html(*self._layout(), self.rows) + html_list([*failures(self.rows), *self.warnings])

    def _layout(self) -> tuple[str, Columns]:
        """What all rows have in common is said in the caption, or not at all."""
        metrics = list(dict.fromkeys(str(row["metric"]) for row in self.rows if row["metric"]))
        hidden = {"metric": len(metrics) < 2, "seed": len({row["seed"] for row in self.rows}) < 2}
        examples = {row["examples"] for row in self.rows} - {None}
        caption = ", ".join(metrics) + (f" on {examples.pop():,} examples" if len(examples) == 1 else "")
        caption += ", each trained from scratch" * (
            bool(self.rows) and all(r["from_scratch"] for r in self.rows)
        )
        return caption, {heading: cell for heading, cell in _RESULTS.items() if not hidden.get(heading)}

    def plot(self, cost: str = "bytes") -> Plot:
        """Draws each recipe's integer score against a cost, with the Pareto front.

        Args:
            cost: One of the columns "bytes", "file_bytes", "activation_bytes", "macs" and "bops".

        Returns:
            A matplotlib figure.
        """
        return tradeoff(self.frame, cost)

    def write_html(self, path: str | os.PathLike[str], title: str = "qjax report") -> None:
        """Writes one page that needs no network. It diagnoses the noisiest recipe whose model is here.

        Args:
            path: The file to write.
            title: The page's heading.
        """
        loader = jinja2.PackageLoader("qjax.experiment", "")
        templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
        settings = (
            (row["recipe"], json.dumps(_settings(row), default=repr, ensure_ascii=False))
            for row in self.rows
            if row["settings"] is not None
        )
        page = templates.get_template("report.html").render(
            title=title,
            report=self,
            costs={cost: COSTS[cost].title for cost in varied_costs(self.frame)},
            fidelity=fidelity(self.frame),
            curves=curves(self.rows),
            noisiest=self._diagnose_noisiest(),
            recipes=dict.fromkeys(settings),
            encoded=lambda figure: base64.b64encode(png(figure, dpi=150)).decode(),
        )
        write_text(path, page)

    def _diagnose_noisiest(self) -> tuple[str, Diagnosis] | None:
        noise: dict[str, float] = {}
        for row in self.rows:
            if row["recipe"] in self.simulated and row["sqnr"] is not None and row["sqnr"] < math.inf:
                noise.setdefault(row["recipe"], row["sqnr"])
        if not noise or self.data is None:
            return None
        recipe, batch = min(noise, key=noise.__getitem__), next(iter(self.data))
        if batch.graph.state:  # the first step of a sequence has seen nothing yet
            batch = self.data.sample(self.data.batch_size)
        is_shallow = len(self.simulated[recipe].nodes) <= _MAX_NODES_FOR_SENSITIVITY
        return recipe, diagnose(self.simulated[recipe], [batch.rows], sensitivity=is_shallow)

    def write_results(self, folder: str | os.PathLike[str]) -> None:
        """Writes results.json and results.csv. Each replaces an older file only once it is complete.

        Args:
            folder: The folder that is to hold them.
        """
        write_json(Path(folder, "results.json"), {"format": FORMAT, "rows": self.rows})
        cells = self.frame.astype(object).map(_cell)
        with atomic_write(Path(folder, "results.csv")) as file:
            # Excel takes the byte-order mark as the sign of UTF-8.
            cells.to_csv(file, index=False, encoding="utf-8-sig", lineterminator="\r\n")

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Report":
        """Reads the results that a run or `write_results` stored.

        Args:
            path: A results.json, or the folder that holds one.

        Returns:
            A report with rows and no models.
        """
        path = Path(path).expanduser()
        file = checked_file(path / "results.json" if path.is_dir() else path, "results file")
        try:
            content = json.loads(file.read_bytes())
            if content["format"] != FORMAT:
                raise ValueError(
                    f"it has format {content['format']!r}, and this version reads {FORMAT}. "
                    "If a newer qjax wrote it, upgrade qjax-quant"
                )
            _check_types(content["rows"])
            report = cls(content["rows"])
            if not report.frame["recipe"].map(lambda name: isinstance(name, str)).all():
                raise ValueError("a row has no recipe name")
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise QjaxError(
                f"{file} is not a results file of qjax: {error}. If it is damaged, delete it and repeat the "
                "command that wrote it."
            ) from error
        return report


def _check_types(rows: list[Row]) -> None:
    for column, kind in _TYPES.items():
        values = [row[column] for row in rows if column in row and row[column] is not None]
        try:
            TypeAdapter(list[kind]).validate_python(values, strict=True)  # type: ignore[valid-type]
        except ValidationError as error:
            raise ValueError(f"the column {column} holds {error.errors()[0]['input']!r:.40}") from None


def _settings(row: Row) -> Any:
    return row["settings"] | {"from_scratch": row["from_scratch"]} if row["from_scratch"] else row["settings"]


def failures(rows: Iterable[Row]) -> list[str]:
    return [f"{row['recipe']} failed: {row['error']}" for row in rows if row["error"]]


def write_merged(runs: Sequence[Path], out: Path) -> Report:
    """Writes the results and the page of several runs together. It never replaces the results of a run.

    Each row gains `run`, the folder that it came from. A run counts once, even if a merge has it too.
    """
    paths, out = [run.expanduser().resolve() for run in runs], out.expanduser()
    reports = {path.parent if path.name == "results.json" else path: Report.read(path) for path in paths}
    root = os.path.commonpath([path.parent for path in reports])
    named = {path.relative_to(root).as_posix(): report for path, report in reports.items()}
    direct = {name for name, report in named.items() if not _is_merged(report)}
    rows = ((name, row) for name, report in named.items() for row in report.rows)
    merged = Report(row | {"run": row.get("run") or run} for run, row in rows if row.get("run") not in direct)
    if (out / "results.json").exists() and not _is_merged(Report.read(out)):
        raise QjaxError(f"{out} holds the results of a run, which would be lost. Give another --out.")
    merged.write_results(out)
    merged.write_html(out / "report.html")
    return merged


def _is_merged(report: Report) -> bool:
    return all("run" in row for row in report.rows)


def write_json(path: Path, content: Any) -> None:
    """Writes strict JSON, in which NaN and infinity are null."""
    write_text(path, json.dumps(jsonable(content), indent=1, allow_nan=False) + "\n")


def jsonable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else getattr(value, "__name__", repr(value))


def _cell(value: Any) -> Any:
    """A spreadsheet takes text that starts like a formula for one, unless an apostrophe leads it."""
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        value = "; ".join(value)
    elif isinstance(value, Mapping | list | tuple):
        value = json.dumps(jsonable(value))
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def _add_spread(rows: list[Row]) -> None:
    """The standard deviation of the integer metric over a recipe's seeds, for rows that have none yet."""
    scores = defaultdict(list)
    for row in rows:
        if row["integer"] is not None and math.isfinite(row["integer"]):
            scores[row["recipe"], row.get("run")].append(row["integer"])
    for row in rows:
        if row["spread"] is None and len(own := scores[row["recipe"], row.get("run")]) > 1:
            row["spread"] = statistics.stdev(own)
