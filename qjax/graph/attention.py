"""Finds the two products of each attention."""

from functools import lru_cache
from typing import NamedTuple

from qjax.graph.graph import Graph, Node


class Attention(NamedTuple):
    """The products `queries @ keys [..., width, tokens]` and `shares @ values [..., tokens, width]`."""

    scores: Node
    softmax: Node
    context: Node


@lru_cache(maxsize=64)
def attentions(graph: Graph) -> tuple[Attention, ...]:
    found = []
    for context in (node for node in graph.live_nodes if _is_product(graph, node)):
        softmax = _source(graph, context.inputs[0])
        if softmax and softmax.op.kind == "softmax":
            scores = _source(graph, softmax.inputs[0])
            found += [Attention(scores, softmax, context)] if scores and _is_product(graph, scores) else []
    return tuple(found)


def _is_product(graph: Graph, node: Node) -> bool:
    return node.op.kind == "matmul" and not any(map(graph.is_constant, node.inputs))


def _source(graph: Graph, tensor: str) -> Node | None:
    """The product or softmax that a tensor comes from, through scaling, added terms and views."""
    waiting = [tensor]
    for name in waiting:
        if node := graph.producers.get(name):
            if node.op.kind in ("matmul", "softmax"):
                return node
            if node.op.pointwise or node.op.kind in ("reshape", "transpose"):
                waiting += [source for source in node.inputs if source not in waiting]
    return None
