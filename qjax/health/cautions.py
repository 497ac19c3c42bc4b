"""Finds, from a simulated model's ranges and weights alone, what is likely to cost accuracy."""

from collections.abc import Iterator, Mapping

import numpy as np

from qjax.graph.op import Range
from qjax.passes.rules import without_rules
from qjax.readings.encoding import ParamsByTensor
from qjax.readings.simulated import SimulatedModel, unquantized
from qjax.schemes.params import bounds

# A range is absurd beyond this value, or this many times the median range of the model.
_ABSURD, _ABSURD_RATIO = 1e8, 1e4
# A concat flattens an input that is this many times narrower than the result, and left with so few steps.
_NARROWER, _FEW_STEPS = 16, 4


def cautions(
    sim: SimulatedModel, qparams: ParamsByTensor, seen: Mapping[str, Range] | None = None
) -> list[str]:
    """A message for each finding. `seen` has the extremes of tensors on data, which beat their ranges."""
    ranges = {name: bounds(own) for name, own in qparams.items() if not sim.graph.is_constant(name)}
    return [
        *_absurd_ranges(sim, ranges),
        *_flattened_weights(sim, qparams),
        *_flattened_inputs(sim, qparams, {**ranges, **(seen or {})}),
    ]


def _absurd_ranges(sim: SimulatedModel, ranges: Mapping[str, Range]) -> Iterator[str]:
    reach = {name: max(-lo, hi) for name, (lo, hi) in ranges.items() if name in sim.plan.schemes}
    typical = float(np.median(list(reach.values()) or [0]))
    limit = min(_ABSURD, _ABSURD_RATIO * max(typical, 1))
    absurd = [name for name in reach if reach[name] > limit and name not in sim.plan.pinned]
    if absurd:
        lo, hi = ranges[absurd[0]]
        others = f" So are {len(absurd) - 1} later ones." if absurd[1:] else ""
        yield (
            f"The range of {absurd[0]!r}, {lo:.3g} to {hi:.3g}, is absurdly wide.{others} Look for a mask "
            "value or an outlier in the data, or leave the node in float with overrides."
        )


def _flattened_weights(sim: SimulatedModel, qparams: ParamsByTensor) -> Iterator[str]:
    weights = without_rules(unquantized(sim)).stored
    for name, weight in sorted(weights.items()):
        if name not in qparams or qparams[name].scale.ndim or weight.ndim < 2:
            continue
        reach = np.abs(np.asarray(weight)).reshape(-1, weight.shape[-1]).max(axis=0)
        lost = np.flatnonzero((reach < float(qparams[name].scale) / 2) & (reach > 1e-5 * reach.max()))
        layer = sim.graph.consumers(name)[0]
        if lost.size and layer.op.kind in ("dense", "conv"):
            yield (
                f"The per-tensor scale of {layer.name!r} flattens the weights of channel {lost[:8].tolist()} "
                f"to zero ({lost.size} of {reach.size}). Use per-channel weights, or the method 'equalize'."
            )


def _flattened_inputs(
    sim: SimulatedModel, qparams: ParamsByTensor, ranges: Mapping[str, Range]
) -> Iterator[str]:
    for node in sim.graph.live_nodes:
        if node.op.kind != "concat" or node.output not in qparams or qparams[node.output].scale.ndim:
            continue
        step, (lowest, highest) = float(qparams[node.output].scale), bounds(qparams[node.output])
        for name in dict.fromkeys(name for name in node.inputs if name in ranges):
            lo, hi = ranges[name]
            width = max(hi, 0) - min(lo, 0)
            if 0 < width < min(_FEW_STEPS * step, (highest - lowest) / _NARROWER):
                yield (
                    f"The concat {node.name!r} flattens its input {name!r}: that spans {lo:.3g} to {hi:.3g}, "
                    f"and one step of the result is {step:.3g}. Give the concat more bits with overrides, "
                    "or make its inputs separate outputs."
                )
