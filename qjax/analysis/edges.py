"""Finds the edges of a network, which low-bit recipes keep wider."""

from collections.abc import Iterable

from qjax.graph.graph import Graph, Node
from qjax.graph.loops import Carry, Scan, fed_back
from qjax.graph.op import WeightedOp
from qjax.graph.target import Target


def edge_layers(graph: Graph) -> tuple[set[str], set[str]]:
    """The names of the nodes with no weighted layer before them, and of those with none after them."""
    behind: set[str] = set()
    head = set()
    for node in graph.live_nodes:
        if not behind.intersection(node.inputs):
            head.add(node.name)
        if node.name not in head or isinstance(node.op, WeightedOp | Carry):
            behind.add(node.output)
    ahead: set[str] = set()
    tail = set()
    for node in reversed(graph.live_nodes):
        if node.output not in ahead:
            tail.add(node.name)
        if node.name not in tail or isinstance(node.op, WeightedOp | Scan):
            ahead.update(node.inputs)
    return head, tail


def edge_nodes(graph: Graph, target: Target) -> tuple[set[str], set[str]]:
    """The nodes whose weights are at an edge, and those whose outputs are.

    These are the first and last weighted layers, their inputs, all that lies outside them, and the model's
    outputs. A first layer's own output is inside.
    """
    head, tail = edge_layers(graph)
    layers = [
        node for node in graph.live_nodes if isinstance(node.op, WeightedOp) and node.name in head | tail
    ]
    outside = (head - {node.name for node in layers}) | tail
    feeding = _owners(graph, target, [*(node.inputs[0] for node in layers), *graph.outputs])
    tables = (node for node in graph.live_nodes if node.op.kind == "lookup")
    return {node.name for node in (*layers, *tables)}, outside | {node.name for node in feeding}


def _owners(graph: Graph, target: Target, tensors: Iterable[str]) -> Iterable[Node]:
    """The producers of these tensors, back through the ops that keep their input's parameters."""
    waiting, fed = list(tensors), fed_back(graph.nodes)
    for tensor in waiting:
        if node := graph.producers.get(tensor):
            yield node
            source = fed.get(tensor) or (target.form(node.op).keeps_params(node.op) and node.inputs[0])
            waiting += [source] if source and source not in waiting else []
