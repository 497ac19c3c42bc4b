"""What is checked of a recipe once it has been applied: biases that overflow, and weights left in float."""

import numpy as np

from qjax.analysis.whole_numbers import kept_exact
from qjax.errors import QjaxError
from qjax.graph.interpreter import interpret
from qjax.graph.masks import mask_logic
from qjax.graph.op import Role
from qjax.readings.encoding import biased_nodes, operands
from qjax.readings.float_weights import float_weights
from qjax.readings.model import Model, infer_specs
from qjax.readings.plan import Plan
from qjax.readings.simulated import SimulatedModel
from qjax.recipe.recipe import Recipe
from qjax.recipe.settings import matching

_NAMES_SHOWN = 5


def leftover_weights(recipe: Recipe, model: Model, plan: Plan) -> str | None:
    """A warning, unless every weight in float is so at the user's word."""
    if plan.target.weights_only:  # which has warned of its own choices
        return None
    graph, specs = plan.graph, infer_specs(model)
    if recipe.weights is None or recipe.constants is None or not (left := float_weights(plan, specs)):
        return None
    asked = {
        name
        for pattern, override in recipe.overrides.items()
        if None in override.changed_fields().values()
        for name in matching(pattern, graph)
    }
    exact = mask_logic(graph) | kept_exact(model, specs)
    left = {
        name: node
        for name, node in left.items()
        if node.name not in asked and node.output not in exact and Role.MASK not in node.op.roles
        if not recipe.select.objection(node, graph, specs)
    }
    if not left:
        return None
    largest = sorted(left, key=lambda name: -specs[name].size)
    named = ", ".join(f"{name!r} (read by {left[name].name!r})" for name in largest[:_NAMES_SHOWN])
    more = f" and {len(left) - _NAMES_SHOWN} more" if largest[_NAMES_SHOWN:] else ""
    size = sum(specs[name].size * specs[name].dtype.itemsize for name in left)
    return (
        f"{size:,} bytes of weights stay in float, since no dense layer or convolution reads them: "
        f"{named}{more}. Quantize them with constants='int8', or keep them with constants=None."
    )


def check_biases(sim: SimulatedModel, bits: int | None) -> None:
    """Refuses a bias that needs more bits at the scales that the range pass chose."""
    if bits is None:
        return
    floats, ranges = interpret(sim.graph.constant_nodes, sim.params["weights"]), sim.params["ranges"]
    for node, _ in biased_nodes(sim.plan):
        read = operands(sim.plan, node, {name: ranges[sim.plan.owner(name)] for name in node.inputs[:2]}, {})
        x, weight = (np.asarray(operand.params.scale, np.float64) for operand in read[:2])
        largest = np.max(np.abs(np.asarray(floats[node.inputs[2]])) / (x * np.atleast_2d(weight).max(axis=0)))
        if largest >= 2 ** (bits - 1):
            raise QjaxError(
                f"The bias of {node.name!r} overflows int{bits}: it is {largest:.3g} times its "
                "input's scale times its weight's. Use narrower activations, or set bias_bits=None."
            )
