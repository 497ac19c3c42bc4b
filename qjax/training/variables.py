"""What the optimizer moves: offsets from the start, in units that suit one learning rate per kind.

    weight = start + rms(start) * offset
    scale = start * exp(offset)
    zero_point = start + (qmax - qmin) * offset

Offsets begin at zero, so whatever is not learned keeps every bit, and a scale stays positive.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from qjax.graph.op import WeightedOp
from qjax.graph.weights import sources
from qjax.readings.model import is_float
from qjax.readings.simulated import Rules, SimulatedModel
from qjax.schemes import QuantParams, scaling
from qjax.schemes.params import make_valid, with_values

# "weights", "scales" and "zero_points", each by tensor name. The trainer adds "bounds", which are no
# offsets: the lower and the upper end of each range that follows a moving average.
Offsets = dict[str, dict[str, Array]]

# Gives a weight that starts at zero a unit to move in.
_MIN_RMS = 1e-2


def free_ranges(sim: SimulatedModel) -> dict[str, QuantParams]:
    """All but those that are pinned, tied, or of an input that is wide enough to hold the data as it is."""
    graph, plan = sim.graph, sim.plan
    fixed = {*plan.pinned, *plan.tied} | {
        name for name in graph.input_names if name in plan.schemes and plan.schemes[name].bits >= 8
    }
    return {name: params for name, params in sim.params["ranges"].items() if name not in fixed}


def initial_offsets(sim: SimulatedModel, rules: Rules, *, weights: bool) -> Offsets:
    ranges, unlearned = free_ranges(sim), rules.unlearned
    trained = {
        n: w for n, w in sim.params["weights"].items() if weights and is_float(w) and n not in rules.frozen
    }
    averaged = (name for name in rules.ranges_that_are("average") if name in ranges)
    return {
        "weights": {name: jnp.zeros_like(weight) for name, weight in trained.items()},
        "bounds": {name: jnp.stack(ranges[name].range) for name in averaged},
        **range_offsets({name: params for name, params in ranges.items() if name not in unlearned}),
    }


def range_offsets(ranges: Mapping[str, QuantParams]) -> Offsets:
    # After a ReLU no code below zero is ever used, so the zero point has nothing to gain by moving.
    one_sided = {
        name for name, own in ranges.items() if (np.asarray(own.zero_point) == own.scheme.qmin).all()
    }
    return {
        "scales": {name: jnp.zeros_like(params.scale) for name, params in ranges.items()},
        "zero_points": {
            name: jnp.zeros_like(params.zero_point)
            for name, params in ranges.items()
            if not (params.scheme.symmetric or params.scheme.mirrored) and name not in one_sided
        },
    }


def unit_of(weight: Array) -> Array:
    rms = jnp.sqrt(jnp.square(weight).mean())
    return jnp.maximum(rms, _MIN_RMS) if weight.ndim < 2 else jnp.where(rms == 0, _MIN_RMS, rms)


def moved(start: SimulatedModel, offsets: Offsets) -> SimulatedModel:
    """The model at these offsets from `start`. With `keep_codes`, a weight grows as its scale does."""
    weights, keep_codes = dict(start.params["weights"]), start.plan.train and start.plan.train.keep_codes
    for name, offset in offsets["weights"].items():
        weights[name] = weights[name] + offset * unit_of(weights[name])
    ranges = {name: moved_range(name, params, offsets) for name, params in start.params["ranges"].items()}
    for name, params in start.params["ranges"].items():
        if keep_codes and name in weights and name in offsets["scales"] and not params.scheme.power_of_two:
            reached = ranges[name] if scaling.has_free_scales(params.scheme) else make_valid(ranges[name])
            growth = reached.scale / params.scale
            weights[name] *= scaling.spread(params.scheme, growth, weights[name].shape)
    ranges |= {name: start.plan.schemes[name].params(*ends) for name, ends in offsets["bounds"].items()}
    ranges |= {name: ranges[source] for name, source in start.plan.tied.items()}
    return start.replace(params={"weights": weights, "ranges": ranges})


def moved_range(name: str, start: QuantParams, offsets: Offsets) -> QuantParams:
    scheme, scale, zero_point = start.scheme, start.scale, start.zero_point
    if name in offsets["scales"]:
        scale = scale * jnp.exp(offsets["scales"][name])
    if name in offsets["zero_points"]:
        zero_point = zero_point + (scheme.qmax - scheme.qmin) * offsets["zero_points"][name]
    return with_values(start, scale, zero_point)


def by_kind(make: Callable[[Any], Any], rates: Mapping[str, Any]) -> optax.GradientTransformation:
    """An optimizer of offsets, from a learning rate or a schedule for each kind."""
    return optax.partition({kind: make(rate) for kind, rate in rates.items()}, {kind: kind for kind in rates})


def measured_from_zero(
    optimizer: optax.GradientTransformation, start: SimulatedModel, hide_others: bool
) -> optax.GradientTransformation:
    """Shows an optimizer matrices and kernels as they are, so that it decays them to zero, not to the start.

    With `hide_others`, it sees zeros in place of all other offsets, which therefore do not decay.
    """
    graph, weights = start.graph, start.params["weights"]
    kernels = sources(graph, (node.inputs[1] for node in graph.live_nodes if isinstance(node.op, WeightedOp)))

    def is_matrix(name: str) -> bool:
        return sum(size > 1 or name in kernels for size in weights[name].shape) > 1

    def shown(offsets: Offsets, origins: Mapping[str, Array]) -> Offsets:
        others = optax.tree.zeros_like(offsets) if hide_others else offsets
        matrices = {name: origin + offsets["weights"][name] for name, origin in origins.items()}
        return others | {"weights": others["weights"] | matrices}

    def init(offsets: Any) -> Any:
        origins = {
            name: weights[name] / unit_of(weights[name]) for name in filter(is_matrix, offsets["weights"])
        }
        return optimizer.init(shown(offsets, origins)), origins

    def update(gradients: Any, state: Any, offsets: Any = None) -> Any:
        updates, inner = optimizer.update(gradients, state[0], shown(offsets, state[1]))
        return updates, (inner, state[1])

    return optax.GradientTransformation(init, update)
