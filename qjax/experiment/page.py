"""report.html: one file with every table and plot inside it."""

import base64
import itertools
import json
import math
import os
from importlib import resources
from typing import TYPE_CHECKING, Any

import jinja2
from markupsafe import Markup
from matplotlib.figure import Figure

from qjax.files import atomic_write
from qjax.views.figure import png
from qjax.views.tables import diagnosis_html, report_html
from qjax.views.tradeoff import plottable

if TYPE_CHECKING:
    from qjax.experiment.report import Report

# Sensitivity takes a float pass for each layer, which a page should not wait for in a very deep model.
_MAX_NODES_FOR_SENSITIVITY = 100
_DPI = 150


def write_page(report: "Report", path: str | os.PathLike[str], title: str) -> None:
    """Writes the page. If the report still has its models and data, the noisiest recipe is diagnosed."""
    source = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(source)
    page = template.render(
        title=title,
        results=Markup(report_html(report)),  # the tables escape their own cells
        tradeoff=_image(report.plot()) if len(plottable(report.frame)) else None,
        diagnosis=_diagnosis(report),
        recipes=_recipes(report),
    )
    with atomic_write(path) as file:
        file.write_text(page, encoding="utf-8", errors="replace")


def _diagnosis(report: "Report") -> dict[str, Any] | None:
    noise: dict[str, float] = {}
    for row in report.rows:
        if row["recipe"] in report.simulated and row["sqnr"] is not None and row["sqnr"] < math.inf:
            noise.setdefault(row["recipe"], row["sqnr"])
    if not noise or report.data is None:
        return None
    from qjax.diagnosis import diagnose  # Merging runs needs no JAX.

    recipe = min(noise, key=noise.__getitem__)
    sim = report.simulated[recipe]
    sample = [
        {name: x[: batch.size] for name, x in batch.inputs.items()}
        for batch in itertools.islice(report.data, 1)
    ]
    found = diagnose(sim, sample, sensitivity=len(sim.graph.live_nodes) <= _MAX_NODES_FOR_SENSITIVITY)
    return {
        "recipe": recipe,
        "errors": _image(found.plot_errors()),
        "histograms": _image(found.plot_histograms()) if sim.plan.schemes else None,
        "tables": Markup(diagnosis_html(found)),
    }


def _recipes(report: "Report") -> list[tuple[str, str]]:
    """Each distinct recipe's name and settings."""
    described = (
        (row["recipe"], json.dumps(row["settings"], default=repr, ensure_ascii=False))
        for row in report.rows
        if row["settings"] is not None
    )
    return list(dict.fromkeys(described))


def _image(figure: Figure) -> dict[str, Any]:
    data = base64.b64encode(png(figure, _DPI)).decode()
    return {"source": f"data:image/png;base64,{data}", "width": round(figure.get_figwidth() * 100)}
