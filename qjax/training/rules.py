"""What the options of `Train` mean for a simulated model, in the trainer and in `sim.apply` alike."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array

from qjax.graph.graph import Node
from qjax.graph.op import WeightedOp
from qjax.graph.weights import frozen_by, sources, untrained
from qjax.promotion import lifted
from qjax.readings.plan import Plan
from qjax.readings.simulated import Rules, SimulatedModel
from qjax.training.backward import Gradients, Layout, other_axes
from qjax.training.schedules import estimator_at
from qjax.training.settings import Train

# The options that are about derivatives. The others are about the loop, which a model knows nothing of.
_CARRIED = (
    "estimator",
    "freeze",
    "keep_codes",
    "weight_ranges",
    "activation_ranges",
    "input_gradients",
    "weight_gradients",
)


def carrying(sim: SimulatedModel, settings: Train) -> SimulatedModel:
    """The model with the options that its derivatives are to follow from now on."""
    default = Train()
    own = {name: value for name in _CARRIED if (value := getattr(settings, name)) != getattr(default, name)}
    plan = sim.plan.replace(train=Train(**own) if own else None)
    return SimulatedModel(plan, sim.stored, sim.original_weights)


def with_estimator(plan: Plan, estimator: Any) -> Plan:
    return plan.replace(train=(plan.train or Train()).replace(estimator=estimator))


def rules_of(plan: Plan, step: Array | int = 0) -> Rules:
    settings, graph = plan.train or Train(), plan.graph
    # The globs were checked where they were given, which may have been before batch norms were folded.
    frozen = frozen_by(graph, settings.freeze, strict=False) if settings.freeze else set()
    if only := plan.target.weights_only:
        frozen |= only.fixed(graph)

    def rule(name: str) -> str:
        if name in plan.pinned or (frozen and graph.is_constant(name) and sources(graph, [name]) <= frozen):
            return "fixed"
        return settings.range_rule(plan.schemes[name], graph.is_constant(name), calibrated=True)

    return Rules(
        estimator_at(settings.estimator, step),
        frozenset(frozen | untrained(graph)),
        {name: rule(name) for name in plan.schemes},
        partial(_product, plan, settings.gradients) if any(settings.gradients) else None,
    )


def _product(
    plan: Plan,
    schemes: Gradients,
    node: Node,
    function: Callable[..., Array],
    key: Array | None,
    *inputs: Any,
) -> Array:
    """A product's float form, with a quantized backward pass. The gradient of its bias is not rounded."""
    x, w, *bias = inputs
    if isinstance(node.op, WeightedOp):
        layout = Layout.channels_last(x.ndim, w.ndim)
    else:
        summed, columns = (max(w.ndim - 2, 0),), (jax.eval_shape(function, x, w).ndim - 1,) * (w.ndim > 1)
        layout = Layout((x.ndim - 1,), summed, other_axes(w, summed), columns)
    if key is None:
        nearest = (
            s.replace(rounding="half_even") if s and s.rounding == "stochastic" else s for s in schemes
        )
        schemes, key = Gradients(*nearest), jax.random.key(0)
    rounded = (
        bool(plan.scheme(node.inputs[0]) or node.name in plan.dynamic),
        bool(plan.scheme(node.inputs[1])),
    )
    y = schemes.product(function, layout, rounded, key)(x, w)
    return y + lifted(bias[0], y.ndim) if bias else y
