"""What an output is: as the user declared it, or as far as the graph proves."""

import math

import numpy as np

from qjax.graph.graph import Graph, Node
from qjax.graph.loops import Carry
from qjax.graph.op import ForwardingOp, Range
from qjax.ops.elementwise import Elementwise
from qjax.ops.pooling import Averaging
from qjax.ops.requantize import Merging, Requantize, union
from qjax.ops.resize import Resize
from qjax.ops.softmax import LogSoftmax, Softmax

# A sigmoid is within 1.2e-7 of its limits beyond this.
SATURATED = 16.0
# A table that was read from a file holds rounded values.
_SLACK = 0.01
_UNBOUNDED = (-math.inf, math.inf)
_ANY_VALUE = np.concatenate([-np.geomspace(1e6, 1e-3, 512), [0], np.geomspace(1e-3, 1e6, 512)])
_SIGMOID = Elementwise.of("sigmoid")


def kind_of(graph: Graph, output: str) -> str | None:
    """One of `OUTPUT_KINDS`, or None if nothing is known. What must lie in [0, 1] is a probability."""
    if declared := graph.kind_of(output):
        return declared
    bounds: dict[str, Range] = {}
    for node in _tail(graph, output):
        lo, hi = _bounds(node, [bounds.get(name, _UNBOUNDED) for name in node.inputs])
        bounds[node.output] = tuple(np.clip((lo, hi), *node.clip or _UNBOUNDED))
    lo, hi = bounds.get(output, _UNBOUNDED)
    return "probabilities" if lo >= -_SLACK and hi <= 1 + _SLACK else None


def squashing(graph: Graph, output: str) -> Node | None:
    """The sigmoid or softmax that an output comes from, through ops that only move values."""
    node = graph.producers.get(output)
    while node and _passes_on(node):
        node = graph.producers.get(node.inputs[0])
    is_sigmoid = node and isinstance(node.op, Elementwise) and node.op == _SIGMOID
    return node if node and (is_sigmoid or isinstance(node.op, Softmax | LogSoftmax)) else None


def _passes_on(node: Node) -> bool:
    return isinstance(node.op, Requantize) or (
        isinstance(node.op, ForwardingOp) and node.op.keeps_params(node.op) and not isinstance(node.op, Carry)
    )


def _tail(graph: Graph, output: str) -> list[Node]:
    """The nodes between the last layers and an output, in order."""
    needed, nodes = {output}, []
    for node in reversed(graph.live_nodes):
        if node.output in needed:
            nodes.append(node)
            follows = node.op.pointwise or isinstance(node.op, ForwardingOp | Merging | Averaging | Resize)
            needed.update(node.inputs if follows else ())
    return nodes[::-1]


def _bounds(node: Node, inputs: list[Range]) -> Range:
    op, finite = node.op, bool(np.isfinite(inputs).all())
    if isinstance(op, Softmax):
        return 0.0, 1.0
    if isinstance(op, Elementwise):
        values = op.sample(np.clip(_ANY_VALUE, *inputs[0])).astype(np.float32)
        values = values[~np.isnan(values)]
        return (float(values.min()), float(values.max())) if values.size else _UNBOUNDED
    if op.kind in ("add", "subtract", "multiply") and finite:
        corners = np.asarray(op.apply(*np.meshgrid(*np.array(inputs, np.float32))))
        return float(corners.min()), float(corners.max())
    if isinstance(op, Merging):
        return union(inputs[op.kind == "where" :])
    return inputs[0] if _passes_on(node) or isinstance(op, Averaging | Resize) else _UNBOUNDED
