"""Finds what a user's `stop_gradient` and custom derivatives mean for weights and for sensitivities."""

import jax
import numpy as np

from qjax.graph.graph import Graph, Node
from qjax.ops.elementwise import Elementwise
from qjax.ops.gradients import StopGradient
from qjax.readings.model import Model

# Both signs and many magnitudes, and no point at which a step is likely to lie.
_POINTS = np.float32(np.geomspace(0.0013, 977, 64) * np.resize([1, -1], 64))


def has_rule(node: Node) -> bool:
    """Whether the node's derivative is the user's, and not that of its values."""
    return node.forward_only() is not node


def frozen_constants(graph: Graph) -> set[str]:
    """The derived constants from which no gradient reaches a stored weight."""
    frozen: set[str] = set()
    for node in graph.constant_nodes:
        stops = isinstance(node.op, StopGradient) or (has_rule(node) and _is_flat(node))
        if stops or (node.inputs and frozen.issuperset(node.inputs)):
            frozen.add(node.output)
    return frozen


def ruled_constants(graph: Graph) -> set[str]:
    """The constants that are derived through a rule: the frozen ones, and those with latent weights."""
    ruled: set[str] = set()
    for node in graph.constant_nodes:
        if has_rule(node) or ruled.intersection(node.inputs):
            ruled.add(node.output)
    return ruled


def frozen_weights(model: Model) -> dict[str, str]:
    """For each constant that is only `stop_gradient(w)`, that stored weight, if it has no other use."""
    return {
        node.output: node.inputs[0]
        for node in model.graph.constant_nodes
        if isinstance(node.op, StopGradient) and node.clip is None
        if node.inputs[0] in model.stored and model.graph.uses(node.inputs[0]) == 1
    }


def passes_a_step(graph: Graph, node: Node) -> bool:
    """Whether a rule stands in for the derivative of a sign or a rounding, which is zero."""
    waiting = [node]
    for own in waiting:
        if _is_flat(own.forward_only()):
            return True
        sources = (graph.producers.get(name) for name in own.forward_only().inputs)
        waiting += [source for source in sources if source and source.op.pointwise and source not in waiting]
    return False


def _is_flat(node: Node) -> bool:
    """Whether the node is a function of one tensor, with a derivative of zero."""
    if not isinstance(op := node.op, Elementwise):
        return False
    slopes = jax.jit(jax.grad(lambda x: op.apply(x).astype(np.float32).sum()))(_POINTS)
    return not np.asarray(slopes).any()
