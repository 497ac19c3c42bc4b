"""`Report`: the rows of a comparison, and the files that hold them."""

import json
import math
import os
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from qjax.errors import QjaxError
from qjax.files import atomic_write, checked_file
from qjax.views.tables import report_html

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from qjax.batching.batches import Batches
    from qjax.readings.integer import IntegerModel
    from qjax.readings.model import Model
    from qjax.readings.simulated import SimulatedModel

FORMAT = 1

Row = dict[str, Any]

# Every row has these keys, with None for what was not measured. docs/configs.md says what each means.
COLUMNS = (
    *("recipe", "seed", "metric", "float", "simulated", "integer", "mismatches", "bytes"),
    *("agreement", "sqnr", "ci_low", "ci_high", "spread", "examples"),
    *("float_bytes", "bops", "float_ops", "seconds", "warnings", "error", "settings"),
)
_COUNTS = ("seed", "mismatches", "bytes", "examples", "float_bytes", "bops", "export_mismatches")
_MEASURES = ("float", "simulated", "integer", "agreement", "sqnr", "ci_low", "ci_high", "spread", "seconds")


class Report:
    """What each recipe cost. A report that was read from a file has rows only.

    Attributes:
        rows: a dict for each recipe and seed.
        model: the float model.
        simulated, integer: each recipe's models for its first seed, by its name.
        data: the calibration data or, without any, the evaluation data.
    """

    def __init__(
        self,
        rows: Iterable[Mapping[str, Any]],
        *,
        model: "Model | None" = None,
        simulated: "Mapping[str, SimulatedModel] | None" = None,
        integer: "Mapping[str, IntegerModel] | None" = None,
        data: "Batches | None" = None,
    ) -> None:
        self.rows: list[Row] = [dict.fromkeys(COLUMNS) | dict(row) for row in rows]
        self.model = model
        self.simulated = dict(simulated or {})
        self.integer = dict(integer or {})
        self.data = data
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
        return [f"{_some(list(names))}: {message}" for message, names in recipes.items()]

    def __repr__(self) -> str:
        frame = self.frame
        return frame[[name for name in ("run", *COLUMNS[:10]) if name in frame]].to_string(index=False)

    def _repr_html_(self) -> str:
        return report_html(self)

    def plot(self) -> "Figure":
        """Each recipe's integer score against its size, with the Pareto front."""
        from qjax.views.tradeoff import tradeoff  # matplotlib is slow to import

        return tradeoff(self.frame)

    def write_html(self, path: str | os.PathLike[str], title: str = "qjax report") -> None:
        """Writes one page that needs no network. It diagnoses the noisiest recipe whose model is here."""
        from qjax.experiment.page import write_page

        write_page(self, path, title)

    def write_results(self, folder: str | os.PathLike[str]) -> None:
        """Writes results.json and results.csv. Each replaces an older file only once it is complete."""
        write_json(Path(folder, "results.json"), {"format": FORMAT, "rows": self.rows})
        cells = self.frame.astype(object).map(_cell)
        with atomic_write(Path(folder, "results.csv")) as file:
            # Excel takes the byte-order mark as the sign of UTF-8.
            cells.to_csv(file, index=False, encoding="utf-8-sig", lineterminator="\r\n")

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Report":
        """The report in a results.json, or in the folder that holds one."""
        path = Path(path).expanduser()
        file = checked_file(path / "results.json" if path.is_dir() else path, "results file")
        try:
            content = json.loads(file.read_bytes())
            if content["format"] != FORMAT:
                raise ValueError(
                    f"it has format {content['format']!r}, and this version reads {FORMAT}. "
                    "If a newer qjax wrote it, upgrade qjax-quant"
                )
            report = cls(content["rows"])
            if not report.frame["recipe"].map(lambda name: isinstance(name, str)).all():
                raise ValueError("a row has no recipe name")
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise QjaxError(
                f"{file} is not a results file of qjax: {error}. If it is damaged, delete it and repeat the "
                "command that wrote it."
            ) from error
        return report


def write_json(path: Path, content: Any) -> None:
    """Writes strict JSON, in which NaN and infinity are null."""
    with atomic_write(path) as file:
        file.write_text(json.dumps(jsonable(content), indent=1, allow_nan=False) + "\n", encoding="utf-8")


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


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
