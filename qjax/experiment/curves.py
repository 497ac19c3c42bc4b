"""The plot of training from scratch: loss and score on the validation data, over the steps."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import PercentFormatter

from qjax.metrics.definitions import SHARES
from qjax.views.figure import GREY, Plot, label, panels

_LEGEND_ROWS = 16


def curves(rows: Sequence[Mapping[str, Any]]) -> Plot | None:
    """A line for each row, in its recipe's colour, and a dashed one for each float run."""
    if not (rows := [row for row in rows if row["curve"]]):
        return None
    figure, axes = panels(2, 2, (5.5, 4))
    names = [label(": ".join(filter(None, (row.get("run"), row["recipe"])))) for row in rows]
    colours = {name: f"C{index % 10}" for index, name in enumerate(dict.fromkeys(names))}
    floats = {(row.get("run"), row["seed"]): row["float_curve"] for row in rows if row["float_curve"]}
    lines = [("float", curve, GREY, "--") for curve in floats.values()]
    lines += [(name, row["curve"], colours[name], ".-") for name, row in zip(names, rows, strict=True)]
    legend = {}
    for name, curve, colour, style in lines:
        for panel, column in zip(axes, ("loss", "score"), strict=True):
            (line,) = panel.plot(curve["step"], np.array(curve[column], float), style, color=colour, lw=1.2)
        legend[name, style] = line
    metrics = list(dict.fromkeys(row["metric"] for row in rows))
    axes[0].set(xlabel="step", ylabel="validation loss")
    axes[1].set(xlabel="step", ylabel=label(f"validation {', '.join(metrics)}"))
    if set(metrics) <= set(SHARES):
        axes[1].yaxis.set_major_formatter(PercentFormatter(1))
    if len(legend) <= _LEGEND_ROWS:
        axes[1].legend(legend.values(), [name for name, _ in legend], frameon=False)
    return figure
