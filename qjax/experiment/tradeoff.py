"""The plot of a comparison: each recipe's score against one of its costs."""

import itertools
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, PercentFormatter

from qjax.errors import QjaxError, unknown
from qjax.metrics.definitions import NAMES, SHARES
from qjax.views.figure import GREY, Plot, label, panels

_MARKERS = "os^Dv<>PXph*"
# Beyond this many recipes, only those on the front are named.
_LEGEND_ROWS = 16


class Cost(NamedTuple):
    title: str
    unit: str


# By their columns.
COSTS = {
    "bytes": Cost("size", "B"),
    "file_bytes": Cost("file size", "B"),
    "activation_bytes": Cost("peak activation memory", "B"),
    "macs": Cost("multiply-adds", ""),
    "bops": Cost("bit operations", ""),
}


def varied_costs(frame: pd.DataFrame) -> list[str]:
    """The plots of a page: size, and the costs of running in which the rows differ."""
    fewest = {"bytes": 1, "activation_bytes": 2, "macs": 2}
    return [cost for cost, count in fewest.items() if _plottable(frame, cost)[cost].nunique() >= count]


def _plottable(frame: pd.DataFrame, cost: str) -> pd.DataFrame:
    """The rows that have both a score and this cost."""
    return frame[np.isfinite(frame["integer"]) & (frame[cost].fillna(0) > 0)]


def tradeoff(frame: pd.DataFrame, cost: str) -> Plot:
    """A panel for each metric and float model, with the mean over seeds and its standard deviation."""
    if not isinstance(cost, str) or cost not in COSTS:
        raise unknown("cost to plot", cost, COSTS)
    rows = _plottable(frame, cost)
    if rows.empty:
        raise QjaxError(f"No recipe of this report has an integer model's score and {cost!r} to plot.")
    groups = [group for _, group in rows.groupby(["metric", "float_bytes"], sort=False, dropna=False)]
    figure, axes = panels(len(groups), 1, (9, 4.4))
    for panel, group in zip(axes, groups, strict=True):
        _draw(panel, group.assign(bytes=group[cost]), COSTS[cost])
        if len(groups) > 1 and "run" in group:
            panel.set_title(label(", ".join(map(str, group["run"].unique()))))
    return figure


def fidelity(frame: pd.DataFrame) -> Plot | None:
    """SQNR against size, for the rows whose own metric is a share, and so moves in steps."""
    rows = frame[frame["metric"].isin(SHARES)]
    rows = _plottable(rows.assign(metric="sqnr", integer=rows["sqnr"], float=np.nan), "bytes")
    return tradeoff(rows, "bytes") if rows["recipe"].nunique() > 1 else None


def _higher_is_better(rows: pd.DataFrame) -> bool:
    """For a user's own metric, the noisiest recipe is taken to be worse than float."""
    metric, measured = rows["metric"].iloc[0], rows.dropna(subset=["sqnr", "float"])
    if metric in (*NAMES, *SHARES) or measured.empty:
        return metric not in ("mse", "mae", "perplexity", "kl")
    noisiest = measured.loc[measured["sqnr"].idxmin()]
    return bool(noisiest["integer"] <= noisiest["float"])


def pareto_front(points: pd.DataFrame, higher: bool) -> pd.DataFrame:
    """The points that no other beats in both `bytes` and `score`, from the smallest."""
    ordered = points.sort_values(["bytes", "score"], ascending=[True, not higher], kind="stable")
    merit = ordered["score"] * (1.0 if higher else -1.0)
    return ordered[merit > merit.cummax().shift(fill_value=-float("inf"))]


def _draw(panel: Axes, rows: pd.DataFrame, cost: Cost) -> None:
    """The cost is in the column `bytes`, whichever it is."""
    keys = ["run", "recipe"] if "run" in rows and rows["run"].nunique() > 1 else ["recipe"]
    names = rows[keys].map(label).agg(": ".join, axis=1)
    points = rows.assign(name=names, bytes=rows["bytes"].astype(float)).groupby(keys, sort=False)
    points = points.agg(
        name=("name", "first"), bytes=("bytes", "mean"), score=("integer", "mean"), spread=("integer", "std")
    )
    front = pareto_front(points, _higher_is_better(rows))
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
        text = (
            "float"
            if pd.isna(size) or cost != COSTS["bytes"]
            else f"float, {EngFormatter('B', places=1)(size)}"
        )
        entries.append((panel.axhline(score, color=GREY, linestyle="--", linewidth=1), text))
    panel.legend(*zip(*entries, strict=True), loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False)

    metric, sizes = rows["metric"].iloc[0], points["bytes"]
    if sizes.max() > 10 * sizes.min():
        panel.set_xscale("log")
        panel.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        panel.xaxis.set_minor_formatter(NullFormatter())
    else:
        panel.set_xlim(0.9 * sizes.min(), 1.06 * sizes.max())
    panel.xaxis.set_major_formatter(EngFormatter(cost.unit))
    if metric in SHARES:
        panel.yaxis.set_major_formatter(PercentFormatter(1))
    panel.set(
        xlabel=f"{cost.title} of the integer model", ylabel="SQNR, dB" if metric == "sqnr" else label(metric)
    )
