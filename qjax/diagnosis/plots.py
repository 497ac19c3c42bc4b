"""Plots of a model's inside: error by layer, values against ranges, and ranges over training."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from qjax.batching.batches import Batches
from qjax.batching.rows import examples_first
from qjax.display import shortened
from qjax.errors import QjaxError, unknown
from qjax.metrics.counted import by_place, real_rows
from qjax.readings.model import Model, constant_values
from qjax.readings.reading import compute
from qjax.views.figure import BLUE, GREY, ORANGE, Plot, label, panels

Names = str | Sequence[str] | None

_DEFAULT_PANELS = 6
_MAX_LAYERS = 60
_BINS = 100
# Above this SQNR only float32's own rounding is left, and drawing it would squash the axis.
_EXACT_DB = 120


def errors(tensors: pd.DataFrame, layers: pd.DataFrame) -> Plot:
    """A row for each layer that adds error, in running order. Of a deep model, the worst sixty."""
    rows = tensors[tensors["role"] != "weight"].drop_duplicates("layer", keep="last").set_index("layer")
    rows = rows.assign(alone=layers["sqnr"].astype(float))
    adds_error = rows[(rows["local_sqnr"] < _EXACT_DB) | (rows["alone"] < _EXACT_DB)]
    rows = adds_error if len(adds_error) else rows
    worst = rows.sort_values(["alone", "local_sqnr"]).index[:_MAX_LAYERS]
    rows = rows[rows.index.isin(worst)].replace([np.inf, -np.inf], np.nan)

    size = (4.8 if len(layers) else 7, 1.5 + 0.24 * len(rows))
    figure, axes = panels(2 if len(layers) else 1, 2, size, sharey=True)
    places = np.arange(len(rows))
    axes[0].plot(rows["sqnr"], places, "-o", color=BLUE, markersize=4, label="accumulated")
    axes[0].plot(rows["local_sqnr"], places, "D", color=ORANGE, mfc="none", label="local")
    axes[0].set_yticks(places, [label(name) for name in rows.index])
    axes[0].set(ylim=(len(rows) - 0.4, -0.6), xlabel="SQNR at the layer, dB (lower is worse)")
    axes[0].legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    if len(layers):
        colours = [ORANGE if name == worst[0] else BLUE for name in rows.index]
        axes[1].barh(places, rows["alone"], 0.6, color=colours)
        axes[1].set_title("with this layer alone quantized", fontsize="medium")
        axes[1].set_xlabel("SQNR at the output, dB")
    return figure


def histograms(tensors: pd.DataFrame, model: Model, data: Batches, wanted: Names) -> Plot:
    """Counts are on a log scale, since the rare large values are what a range has to decide on."""
    tensors = tensors[~tensors.index.duplicated()]  # A tied weight has a row for each of its layers.
    quantized = tensors[tensors["lo"].notna() & np.isfinite(tensors["float_hi"] - tensors["float_lo"])]
    keys = {"exact": quantized["local_sqnr"] >= _EXACT_DB, "weight": quantized["role"] == "weight"}
    ranked = quantized.assign(**keys).sort_values([*keys, "local_sqnr"])
    names = _chosen(wanted, list(ranked.index), list(tensors.index))
    edges = {
        name: np.histogram_bin_edges(quantized.loc[name, ["float_lo", "float_hi"]].to_numpy(float), _BINS)
        for name in names
    }
    counts = _count(model, data, edges)
    figure, axes = panels(len(names), 3, (3.3, 2.6))
    for panel, name in zip(axes, names, strict=True):
        row = tensors.loc[name]
        panel.stairs(counts[name], edges[name], fill=True, color=BLUE)
        panel.axvspan(row["lo"], row["hi"], color=ORANGE, alpha=0.15, linewidth=0, zorder=0)
        for end in (row["lo"], row["hi"]):
            panel.axvline(end, color=ORANGE, linewidth=1.2)
        source = name if name.startswith(row["layer"]) else f"{row['layer']} → {name}"
        if shortened(source) != source:
            source = f"{row['layer']} ({row['role']})"
        panel.set_title(f"{label(source)}\n{row['scheme']}, {row['clipped']:.2%} clipped", fontsize="medium")
        panel.set(yscale="log", ylim=(0.7, 2 * counts[name].max() + 1))
    figure.supxlabel("float values, and the chosen range (shaded)", fontsize="medium")
    figure.supylabel("count", fontsize="medium")
    return figure


def _count(model: Model, data: Batches, edges: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    def histogram(name: str, values: np.ndarray) -> np.ndarray:
        # Another program measured the extremes, and may differ from this one in the last bit.
        return np.histogram(np.clip(values.astype(float), edges[name][0], edges[name][-1]), edges[name])[0]

    constants = constant_values(model)
    counts = {name: histogram(name, np.asarray(constants.get(name, ()))) for name in edges}
    live = tuple(name for name in edges if name not in constants)
    for batch in data if live else ():
        for name, x in zip(
            live, examples_first(model, live, compute(model, batch.inputs, live)), strict=True
        ):
            values, real = by_place(np.asarray(x), real_rows(batch))
            counts[name] += histogram(name, values[real])
    return counts


def learned_ranges(history: pd.DataFrame, wanted: Names) -> Plot:
    """A panel for each tensor. By default those whose width changed by the largest factor."""
    if history.empty:
        raise QjaxError("No training ran inside record_ranges. Use ranges='learned' or train= in the recipe.")
    widths = np.log(history["hi"] - history["lo"]).groupby(history["tensor"], sort=False)
    moved = (widths.max() - widths.min()).sort_values(ascending=False, kind="stable")
    names = _chosen(wanted, list(moved.index), list(history["tensor"].unique()))
    figure, axes = panels(len(names), 3, (3.3, 2.4))
    for panel, name in zip(axes, names, strict=True):
        rows = history[history["tensor"] == name]
        panel.fill_between(rows["step"], rows["lo"], rows["hi"], color=BLUE, alpha=0.15, linewidth=0)
        for end in ("lo", "hi"):
            panel.plot(rows["step"], rows[end], color=BLUE)
            panel.axhline(rows[end].iloc[0], color=GREY, linestyle="--", linewidth=1)
        panel.set_title(label(name), fontsize="medium")
    figure.supxlabel("training step (dashed: the starting range)", fontsize="medium")
    figure.supylabel("range", fontsize="medium")
    return figure


def _chosen(wanted: Names, ranked: list[str], order: list[str]) -> list[str]:
    """The tensors that were asked for, or the first few of `ranked` in their natural `order`."""
    if wanted is None:
        wanted = [name for name in order if name in ranked[:_DEFAULT_PANELS]]
    names = [wanted] if isinstance(wanted, str) else list(wanted)
    for name in names:
        if name not in ranked:
            raise unknown("quantized tensor", name, ranked)
    if not names:
        raise QjaxError("There is no quantized tensor to plot.")
    return names
