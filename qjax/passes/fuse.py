"""Fuses ReLU and other clips into the node before them, where they cost nothing and save a rounding."""

from qjax.graph.graph import Node
from qjax.ops.elementwise import Elementwise
from qjax.passes.tidy import rebuild
from qjax.readings.model import Model


def fuse_activations(model: Model) -> Model:
    """A clip commutes with max pooling, so it also moves up past one: pool(relu(conv)) in either order."""
    graph = model.graph
    nodes: dict[str, Node] = {}
    for node in graph.nodes:
        bounds = node.op.as_clip() if isinstance(node.op, Elementwise) and node.clip is None else None
        source = nodes.get(node.inputs[0]) if bounds and graph.uses(node.inputs[0]) == 1 else None
        if source and source.op.kind == "max_pool" and graph.uses(source.inputs[0]) == 1:
            pooled = nodes.get(source.inputs[0])
            if pooled and _takes_clip(pooled):
                nodes[pooled.output] = pooled.replace(clip=bounds)
                node = source.replace(output=node.output)
        elif source and _takes_clip(source):
            node = source.replace(output=node.output, clip=bounds)
        nodes[node.output] = node
    return rebuild(model, nodes.values())


def _takes_clip(node: Node) -> bool:
    return node.op.takes_clip and node.clip is None
