"""The generic target's arithmetic in plain NumPy and Python integers, as docs/concepts.md states it.

It takes the graph, the float weights and the scales from a simulated model, and shares no arithmetic with
the package.
"""

import numpy as np

from tests.twin.forms import Twin
from tests.twin.numbers import round_fraction, whole

__all__ = ["Twin", "differing_nodes", "round_fraction", "whole"]


def differing_nodes(sim, stored):
    """The integer nodes whose output is not what the twin makes of their inputs.

    `stored` is what `capture_codes` gives. Each node is judged alone, so a fault is named where it arises.
    """
    twin = Twin(sim, stored)
    nodes = (node for node in sim.graph.live_nodes if node.name in sim.plan.integer_nodes)
    return [node.name for node in nodes if not np.array_equal(stored[node.output], twin.run(node))]
