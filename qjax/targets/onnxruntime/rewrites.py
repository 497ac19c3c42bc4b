"""Rewrites for the `onnxruntime` target."""

from qjax.graph.graph import Node
from qjax.passes.tidy import rebuild
from qjax.readings.model import Model, infer_shapes


def broadcast_second(model: Model) -> Model:
    """Puts the smaller operand of an addition second.

    QLinearAdd swaps its operands, and so rounds otherwise, when the first is broadcast along whichever axis
    the runtime keeps last. The export expands a first operand to rule that out; this saves it the work.
    """
    shapes = infer_shapes(model)

    def ordered(node: Node) -> Node:
        if node.op.kind != "add":
            return node
        first, second = (shapes[name] == shapes[node.output] for name in node.inputs)
        return node.replace(inputs=node.inputs[::-1]) if second and not first else node

    return rebuild(model, map(ordered, model.graph.nodes))
