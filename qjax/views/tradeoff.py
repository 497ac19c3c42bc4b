"""The plot of a comparison: each recipe's score against its size."""

import itertools

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, PercentFormatter

from qjax.errors import QjaxError
from qjax.views.figure import GREY, Plot, label, panels
from qjax.views.scores import higher_is_better, is_share, pareto_front

_MARKERS = "os^Dv<>PXph*"
# Beyond this many recipes, only those on the front are named.
_LEGEND_ROWS = 16


def plottable(frame: pd.DataFrame) -> pd.DataFrame:
    """The rows that have both a score and a size."""
    return frame[np.isfinite(frame["integer"]) & (frame["bytes"].fillna(0) > 0)]


def tradeoff(frame: pd.DataFrame) -> Plot:
    """A panel for each metric and float model, with the mean over seeds and its standard deviation."""
    rows = plottable(frame)
    if rows.empty:
        raise QjaxError("No recipe of this report has an integer model's score and size to plot.")
    groups = [group for _, group in rows.groupby(["metric", "float_bytes"], sort=False, dropna=False)]
    figure, axes = panels(len(groups), 1, (9, 4.4))
    for panel, group in zip(axes, groups, strict=True):
        _draw(panel, group)
        if len(groups) > 1 and "run" in group:
            panel.set_title(label(", ".join(map(str, group["run"].unique()))))
    return figure


def _draw(panel: Axes, rows: pd.DataFrame) -> None:
    several_runs = "run" in rows and rows["run"].nunique() > 1
    names = (
        rows["run"].map(label) + ": " + rows["recipe"].map(label)
        if several_runs
        else rows["recipe"].map(label)
    )
    keys = [rows["run"], rows["recipe"]] if several_runs else [rows["recipe"]]
    points = rows.assign(name=names, bytes=rows["bytes"].astype(float)).groupby(keys, sort=False)
    points = points.agg(
        name=("name", "first"), bytes=("bytes", "mean"), score=("integer", "mean"), spread=("integer", "std")
    )
    front = pareto_front(points, higher_is_better(rows))
    named = points if len(points) <= _LEGEND_ROWS else front.tail(_LEGEND_ROWS)
    others = points.drop(named.index)
    panel.plot(others["bytes"], others["score"], ".", color=GREY, alpha=0.6)

    entries = []
    for index, (point, marker) in enumerate(zip(named.itertuples(), itertools.cycle(_MARKERS))):
        colour = f"C{index % 10}"
        panel.errorbar(point.bytes, point.score, np.nan_to_num(point.spread), color=colour, linewidth=1)
        # Hollow, since recipes of one width often land on the same spot.
        (mark,) = panel.plot(point.bytes, point.score, marker, color=colour, ms=9, mew=1.6, mfc="none")
        entries.append((mark, point.name))
    steps = [*front["bytes"], points["bytes"].max()], [*front["score"], front["score"].iloc[-1]]
    (line,) = panel.step(*steps, where="post", color="black", linewidth=1, zorder=1.5)
    entries.append((line, "Pareto front"))
    if np.isfinite(score := rows["float"].mean()):
        size = rows["float_bytes"].iloc[0]
        text = "float" if pd.isna(size) else f"float, {EngFormatter('B', places=1)(size)}"
        entries.append((panel.axhline(score, color=GREY, linestyle="--", linewidth=1), text))
    panel.legend(*zip(*entries, strict=True), loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False)
    _label_axes(panel, rows["metric"].iloc[0], points["bytes"])


def _label_axes(panel: Axes, metric: str, sizes: pd.Series) -> None:
    if sizes.max() > 10 * sizes.min():
        panel.set_xscale("log")
        panel.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        panel.xaxis.set_minor_formatter(NullFormatter())
    else:
        panel.set_xlim(0.9 * sizes.min(), 1.06 * sizes.max())
    panel.xaxis.set_major_formatter(EngFormatter("B"))
    if is_share(metric):
        panel.yaxis.set_major_formatter(PercentFormatter(1))
    panel.set(xlabel="size of the integer model", ylabel=label(metric))
