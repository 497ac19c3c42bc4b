"""Finds the tensors that only serve to compute attention masks, and so must never be quantized."""

from functools import lru_cache

from qjax.graph.graph import Graph
from qjax.graph.op import Role


@lru_cache(maxsize=64)
def mask_logic(graph: Graph) -> frozenset[str]:
    """The activations whose values reach the outputs through masks alone, or only by their shape."""
    data = set(graph.outputs)
    for node in reversed(graph.live_nodes):
        if node.output in data:
            data.update(
                name for index, name in enumerate(node.inputs) if node.op.role(index) is not Role.MASK
            )
    masks = {
        name
        for node in graph.live_nodes
        for index, name in enumerate(node.inputs)
        if node.op.role(index) is Role.MASK
    }
    for node in reversed(graph.live_nodes):
        if node.output in masks:
            masks.update(node.inputs)
    # An input that is only measured stays an ordinary input.
    return frozenset(name for name in graph.activations if name in masks or name in graph.producers) - data
