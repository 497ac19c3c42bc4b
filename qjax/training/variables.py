"""What the optimizer moves: offsets from the start, in units that suit one learning rate per kind.

    weight = start + rms(start) * offset
    scale = start * exp(offset)
    zero_point = start + (qmax - qmin) * offset

Offsets begin at zero, so whatever is not learned keeps every bit, and a scale stays positive.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from qjax.readings.model import is_float
from qjax.readings.simulated import SimulatedModel
from qjax.schemes import QuantParams, scaling

# "weights", "scales" and "zero_points", each by tensor name.
Offsets = dict[str, dict[str, Array]]

# Gives a bias that starts at zero a unit to move in.
_MIN_RMS = 1e-2


def initial_offsets(sim: SimulatedModel, *, weights: bool) -> Offsets:
    graph, plan = sim.graph, sim.plan
    fixed = {*plan.pinned, *plan.tied} | {
        name for name in graph.input_names if name in plan.schemes and plan.schemes[name].bits >= 8
    }
    ranges = {name: params for name, params in sim.params["ranges"].items() if name not in fixed}
    statistics = {name for node in graph.nodes if node.op.kind == "batch_norm" for name in node.inputs[3:]}
    statistics |= {node.inputs[0] for node in graph.constant_nodes if node.output in statistics}
    trained = {
        name: w
        for name, w in sim.params["weights"].items()
        if weights and is_float(w) and name not in statistics
    }
    return {"weights": {name: jnp.zeros_like(weight) for name, weight in trained.items()}} | range_offsets(
        ranges
    )


def range_offsets(ranges: Mapping[str, QuantParams]) -> Offsets:
    # After a ReLU no code below zero is ever used, so the zero point has nothing to gain by moving.
    one_sided = {name for name, params in ranges.items() if (params.zero_point == params.scheme.qmin).all()}
    return {
        "scales": {name: jnp.zeros_like(params.scale) for name, params in ranges.items()},
        "zero_points": {
            name: jnp.zeros_like(params.zero_point)
            for name, params in ranges.items()
            if not params.scheme.symmetric and name not in one_sided
        },
    }


def moved(start: SimulatedModel, offsets: Offsets, keep_codes: bool = False) -> SimulatedModel:
    """The model at these offsets from `start`. With `keep_codes`, a weight grows as its scale does."""
    weights = dict(start.params["weights"])
    for name, offset in offsets["weights"].items():
        rms = jnp.sqrt(jnp.square(weights[name]).mean())
        weights[name] = weights[name] + offset * (jnp.maximum(rms, _MIN_RMS) if offset.ndim < 2 else rms)
    ranges = {name: moved_range(name, params, offsets) for name, params in start.params["ranges"].items()}
    for name, params in start.params["ranges"].items():
        if keep_codes and name in weights and not params.scheme.power_of_two:
            growth = ranges[name].scale / params.scale
            weights[name] *= scaling.spread(params.scheme, growth, weights[name].shape)
    ranges |= {name: ranges[source] for name, source in start.plan.tied.items()}
    return SimulatedModel(start.plan, {"weights": weights, "ranges": ranges})


def moved_range(name: str, start: QuantParams, offsets: Offsets) -> QuantParams:
    scheme, scale, zero_point = start.scheme, start.scale, start.zero_point
    if name in offsets["scales"]:
        scale = scale * jnp.exp(offsets["scales"][name])
    if name in offsets["zero_points"]:
        zero_point = zero_point + (scheme.qmax - scheme.qmin) * offsets["zero_points"][name]
    return QuantParams.tree_unflatten(scheme, (scale, zero_point))


def by_kind(make: Callable[[Any], Any], rates: Mapping[str, Any]) -> optax.GradientTransformation:
    """An optimizer of offsets, from a learning rate or a schedule for each kind."""
    return optax.partition({kind: make(rate) for kind, rate in rates.items()}, {kind: kind for kind in rates})
