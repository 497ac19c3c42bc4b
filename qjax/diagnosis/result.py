"""`diagnose`, and the tables and warnings that it returns."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from qjax.analysis.decibels import decibels
from qjax.batching.batches import Batches
from qjax.batching.sequences import batches_for
from qjax.diagnosis import plots
from qjax.diagnosis.reference import float_side
from qjax.diagnosis.sensitivity import sensitivities
from qjax.diagnosis.tensors import Statistics, measure
from qjax.diagnosis.widening import widenings
from qjax.display import Name, Number, first_few, html_list, shortened
from qjax.errors import QjaxError
from qjax.graph.op import WeightedOp
from qjax.health.cautions import cautions
from qjax.readings.encoding import ParamsByTensor
from qjax.readings.lowering import accumulator_bounds, encode_weights
from qjax.readings.model import Model
from qjax.readings.simulated import SimulatedModel, unquantized
from qjax.schemes.params import bounds
from qjax.views.figure import Plot
from qjax.views.tables import Columns, as_html, styled

_COUNTS = ("codes_used", "codes", "dead_channels", "flattened_channels", "accumulator_bits", "headroom")
_MEASURES = ("lo", "hi", "float_lo", "float_hi", "local_sqnr", "sqnr", "clipped")

# A range is unfit for the data if it clips this share of the values, or is this many times too wide.
_CLIPS, _TOO_WIDE = 0.05, 32


def _span(lo: str, hi: str) -> Callable[[Any], Number]:
    return lambda row: Number("" if row[lo] is None else f"{row[lo]:.3g} to {row[hi]:.3g}")


_TENSORS: Columns = {
    "layer": lambda row: row["layer"],
    "tensor": lambda row: Name(row["tensor"]),
    "scheme": lambda row: row["scheme"],
    "range": _span("lo", "hi"),
    "float values": _span("float_lo", "float_hi"),
    "local SQNR dB": styled("local_sqnr", ".1f"),
    "accumulated dB": styled("sqnr", ".1f"),
    "clipped": styled("clipped", ".2%"),
    "codes used": lambda row: Number(f"{row['codes_used']:,} of {row['codes']:,}" if row["codes"] else ""),
    "headroom bits": styled("headroom", ""),
}
_LAYERS: Columns = {
    "layer": lambda row: row["layer"],
    "output SQNR dB": styled("sqnr", ".1f"),
    "agreement": styled("agreement", ".1%"),
}
_WIDENED: Columns = {"layers widened": styled("layers", ""), **dict([*_LAYERS.items()][1:])}
_HOW_TO_WIDEN = (
    "The whole model, with more bits in its n most harmful layers. "
    "For one of these, quantize with recipe.overridden(diagnosis.widened.overrides[n])"
)


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """Where a quantized model's error comes from, as `diagnose` returns it.

    Attributes:
        tensors: A row for each input, quantized weight and activation, in the order that they run.
        layers: A row for each layer when it alone is quantized, the most harmful first.
        widened: The whole model's scores if the first 0, 1, 2, 4, ... of those layers get more bits, by their
            number. The column `overrides` has what `Recipe.overridden` takes to do that.
        warnings: Absurd ranges, dead channels and flattened inputs, by name.
        examples: How many examples were measured.
    """

    tensors: pd.DataFrame
    layers: pd.DataFrame
    widened: pd.DataFrame
    warnings: list[str]
    examples: int
    _reference: Model
    _data: Batches

    def plot_errors(self) -> Plot:
        """Draws each layer's local and accumulated SQNR, beside its sensitivity.

        Returns:
            A matplotlib figure.
        """
        return plots.errors(self.tensors, self.layers)

    def plot_histograms(self, tensors: plots.Names = None) -> Plot:
        """Draws the float values of some tensors, with their ranges.

        Args:
            tensors: A name or several. By default, the six with the most local error.

        Returns:
            A matplotlib figure.
        """
        return plots.histograms(self.tensors, self._reference, self._data, tensors)

    def _repr_html_(self) -> str:
        """The warnings, the most harmful layers, and every tensor."""
        layers, tensors = _records(self.layers.head(10)), _records(self.tensors)
        widened = _records(self.widened[["sqnr", "agreement"]])
        return (
            html_list(self.warnings)
            + (as_html("The layers that hurt most when quantized alone", _LAYERS, layers) if layers else "")
            + (as_html(_HOW_TO_WIDEN, _WIDENED, widened) if widened[1:] else "")
            + as_html(f"Tensors, on {self.examples:,} examples", _TENSORS, tensors)
        )

    def __repr__(self) -> str:
        tensors = self.tensors[["scheme", "local_sqnr", "sqnr", "clipped", "codes_used", "headroom"]]
        frames = [frame for frame in (self.layers.head(10), tensors) if len(frame)]
        parts = [frame.to_string(float_format="{:.3g}".format) for frame in frames]
        if len(self.widened) > 1:
            scores = self.widened[["sqnr", "agreement"]].to_string(float_format="{:.3g}".format)
            parts.append(f"{_HOW_TO_WIDEN}:\n{scores}")
        return "\n\n".join([*parts, *self.warnings])


def diagnose(
    sim: SimulatedModel,
    data: Any,
    *,
    sensitivity: bool = True,
    reference: Model | SimulatedModel | None = None,
) -> Diagnosis:
    """Measures a simulated model against the float model that it was made from, tensor by tensor.

    Errors are given as SQNR, which is `10 log10(Σ float² / Σ error²)` in dB.

    Args:
        sim: The simulation to measure.
        data: Examples in any form that `quantize` takes. Some dozens are enough, and they need no labels.
        sensitivity: Whether to also quantize each layer alone, which costs a float pass for each, and to try
            more bits in the most harmful ones.
        reference: Where the float weights come from, for a simulation that has lost them on its way through
            `jit` or a file. Give the float `Model` that was quantized. If a method rescaled or rotated
            channels, as "equalize" does, give the `SimulatedModel` as `quantize` returned it.

    Returns:
        The tables, warnings and plots.
    """
    if not isinstance(sim, SimulatedModel):
        raise QjaxError(f"diagnose takes the SimulatedModel from qjax.quantize, not {type(sim).__name__}.")
    batches = batches_for(unquantized(sim), data, "data to diagnose on")
    batches.keep()
    reference, doubt = float_side(sim, reference, batches)
    statistics, examples = measure(sim, reference, batches)
    qparams = sim.qparams
    tensors = _table(sim, qparams, statistics)
    rows = sensitivities(sim, reference, batches) if sensitivity else []
    layers = pd.DataFrame(rows, columns=["layer", "sqnr", "agreement"]).set_index("layer")
    layers = layers.sort_values("sqnr", kind="stable")
    trials = widenings(sim, reference, batches, list(layers.index)) if sensitivity else []
    widened = pd.DataFrame(trials, columns=["layers", "sqnr", "agreement", "overrides"]).set_index("layers")
    seen = {name: (row.float_lo, row.float_hi) for name, row in tensors.iterrows()}
    warnings = [*cautions(sim, qparams, seen), *_warnings(sim, tensors), *filter(None, [doubt])]
    return Diagnosis(tensors, layers, widened, warnings, examples, reference, batches)


def _records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    records = frame.reset_index().to_dict("records")
    return [{key: None if pd.isna(value) else value for key, value in row.items()} for row in records]


def _table(sim: SimulatedModel, qparams: ParamsByTensor, statistics: Statistics) -> pd.DataFrame:
    def row(name: str, layer: str, role: str) -> dict[str, Any]:
        return {"tensor": name, "layer": layer, "role": role} | _cells(statistics[name], qparams.get(name))

    accumulators = accumulator_bounds(sim.plan, *encode_weights(sim))
    rows = [row(name, name, "input") for name in sim.inputs if name in statistics]
    for node in sim.graph.live_nodes:
        constants = filter(sim.graph.is_constant, node.inputs)
        rows += [row(name, node.name, "weight") for name in constants if name in statistics]
        if node.output not in statistics:
            continue
        rows.append(row(node.output, node.name, "activation"))
        if isinstance(node.op, WeightedOp):
            own = statistics[node.output]
            varies = own["float_lo"] < own["float_hi"]
            rows[-1]["dead_channels"] = (~varies).sum()
            rows[-1]["flattened_channels"] = (varies & (own["lo"] == own["hi"])).sum()
        if node.name in accumulators:
            _, bits = accumulators[node.name]
            width = min(sim.plan.target.accumulator_bits(sim.plan.site(node)), 32 if bits <= 32 else 64)
            width = min(width, sim.plan.accumulator_limits.get(node.name, width))
            rows[-1] |= {"accumulator_bits": bits, "headroom": width - bits}
    frame = pd.DataFrame(rows, columns=("tensor", "layer", "role", "scheme", *_MEASURES, *_COUNTS)).set_index(
        "tensor"
    )
    return frame.astype(dict.fromkeys(_COUNTS, "Int64"))


def _cells(found: Mapping[str, Any], params: Any) -> dict[str, Any]:
    cells = {
        "scheme": "float",
        "float_lo": float(found["float_lo"].min()),
        "float_hi": float(found["float_hi"].max()),
        "local_sqnr": decibels(*found["local"]),
        "sqnr": decibels(*found["accumulated"]),
    }
    if params is None:
        return cells
    return cells | {
        "scheme": params.scheme.name,
        **dict(zip(("lo", "hi"), bounds(params), strict=True)),
        "clipped": float(found["clipped"][0] / found["clipped"][1]),
        "codes_used": np.count_nonzero(found["used"]),
        "codes": len(found["used"]),
    }


def _warnings(sim: SimulatedModel, tensors: pd.DataFrame) -> Iterator[str]:
    tensors = tensors[tensors.role != "weight"]
    owns = tensors.index.isin(list(sim.plan.schemes.keys() - sim.plan.tied.keys()))
    # A name that is too long to read gives way to its layer's.
    tensors = tensors.set_axis([n if shortened(n) == n else layer for n, layer in tensors.layer.items()])
    owned = tensors[owns]
    needed = owned.float_hi.clip(lower=0) - owned.float_lo.clip(upper=0)
    excess = ((owned.hi - owned.lo) / needed)[needed > 0]
    if named := _worst(excess[excess > _TOO_WIDE], "{:,.0f}×"):
        yield f"Ranges are far wider than the data in {named}. Calibrate them on data like this."
    if named := _worst(owned.clipped[owned.clipped > _CLIPS], "{:.0%}"):
        yield f"Ranges clip much of the data in {named}. Calibrate them on data like this."
    if named := _worst(tensors.flattened_channels, "{}"):
        yield (
            f"Channels that vary in float are stuck on one code in {named}. "
            "Try more bits there, or the method 'equalize'."
        )
    if named := _worst(tensors.dead_channels, "{}"):
        yield f"Channels are dead on this data, in the float model too, in {named}."
    if named := _worst(-tensors.headroom, "by {} bits"):
        yield f"The accumulator can overflow in {named}. Give those layers fewer bits."


def _worst(values: pd.Series, style: str) -> str:
    """The tensors with the largest positive values, as text."""
    values = values.dropna()
    values = values[values > 0].sort_values(ascending=False, kind="stable")
    return first_few([f"{name!r} ({style.format(value)})" for name, value in values.items()], 5)
