"""The limit that `Recipe.bias_bits` puts on biases."""

import numpy as np

from qjax.errors import QjaxError
from qjax.graph.interpreter import interpret
from qjax.readings.encoding import biased_nodes
from qjax.readings.simulated import SimulatedModel


def check_biases(sim: SimulatedModel, bits: int | None) -> None:
    """Refuses a bias that needs more bits at the scales that the range pass chose."""
    if bits is None:
        return
    floats, ranges = interpret(sim.graph.constant_nodes, sim.params["weights"]), sim.params["ranges"]
    for node, _ in biased_nodes(sim.plan):
        x, weight = (np.asarray(ranges[sim.plan.owner(name)].scale, np.float64) for name in node.inputs[:2])
        largest = np.max(np.abs(np.asarray(floats[node.inputs[2]])) / (x * np.atleast_2d(weight).max(axis=0)))
        if largest >= 2 ** (bits - 1):
            raise QjaxError(
                f"The bias of {node.name!r} overflows int{bits}: it is {largest:.3g} times its "
                "input's scale times its weight's. Use narrower activations, or set bias_bits=None."
            )
