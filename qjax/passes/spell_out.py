"""Writes layer and RMS norms in simpler ops, for the runtimes that have no integer kernel for them."""

from qjax.graph.graph import Node, claim_name
from qjax.graph.model import Model, infer_specs
from qjax.graph.op import Op
from qjax.ops.arithmetic import Add, Multiply, Subtract
from qjax.ops.elementwise import Elementwise
from qjax.ops.layer_norm import LayerNorm
from qjax.ops.pooling import Mean
from qjax.passes.tidy import rebuild


def spell_out_norms(model: Model) -> Model:
    """The last of a norm's nodes keeps its name; the others are called "NAME:step"."""
    graph, specs = model.graph, infer_specs(model)
    taken, nodes = graph.names(), []

    def add(norm: Node, step: str, op: Op, *inputs: str) -> str:
        name = claim_name(f"{norm.name}:{step}", taken)
        nodes.append(Node(name, op, inputs, name))
        return name

    for node in graph.nodes:
        if isinstance(node.op, LayerNorm):
            x, gamma, beta = node.inputs
            mean = Mean((specs[x].ndim - 1,), keepdims=True)
            if node.op.centred:
                x = add(node, "centred", Subtract(), x, add(node, "mean", mean, x))
            variance = add(node, "variance", mean, add(node, "square", Multiply(), x, x))
            inverse_root = Elementwise((("add", "x", node.op.epsilon), ("rsqrt", "t0")))
            x = add(node, "normalized", Multiply(), x, add(node, "rsqrt", inverse_root, variance))
            node = node.replace(op=Add(), inputs=(add(node, "scaled", Multiply(), x, gamma), beta))
        nodes.append(node)
    return rebuild(model, nodes)
