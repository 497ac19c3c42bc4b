"""Writes layer and RMS norms in simpler ops, for the runtimes that have no integer kernel for them."""

import numpy as np

from qjax.graph.graph import Node, claim_name
from qjax.graph.op import Op
from qjax.graph.size import Size
from qjax.ops.arithmetic import Add, Multiply, Subtract
from qjax.ops.batch_norm import BatchNorm
from qjax.ops.conv import Conv
from qjax.ops.elementwise import Elementwise
from qjax.ops.layer_norm import LayerNorm
from qjax.ops.movement import Reshape
from qjax.ops.pooling import Mean
from qjax.passes.tidy import rebuild
from qjax.readings.model import Model, infer_specs, stored_constants
from qjax.readings.reading import Tensors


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


def batch_norm_to_depthwise(model: Model) -> Model:
    """LiteRT has no batch norm. A depthwise 1×1 convolution keeps a scale per channel and a wide offset."""
    graph, specs, values = model.graph, infer_specs(model), stored_constants(model)
    taken, nodes = graph.names(), []
    params: Tensors = {}

    for node in graph.nodes:
        known = [name in values for name in node.inputs]
        if not isinstance(node.op, BatchNorm) or known[0] or not all(known[1:]):
            nodes.append(node)
            continue
        x, *statistics = node.inputs
        gamma, beta, mean, variance = (values[name] for name in statistics)
        *leading, channels = specs[x].shape
        axes = 1 if len(leading) == 2 else 2
        factor = node.op.factor(gamma, variance) * np.ones(channels, np.float32)
        weight, bias = (claim_name(f"{node.name}:{part}", taken) for part in ("weight", "bias"))
        params |= {weight: factor.reshape(*(1,) * (axes + 1), channels), bias: beta - mean * factor}
        conv = node.replace(op=Conv((1,) * axes, groups=channels), inputs=(x, weight, bias))
        if len(leading) == axes + 1:
            nodes.append(conv)
            continue
        rows, result, back = (
            claim_name(f"{node.name}:{part}", taken) for part in ("rows", "result", "reshape")
        )
        sizes = (Size.of(x, axis) for axis in range(len(leading)))
        nodes += [
            Node(rows, Reshape((-1, 1, 1, channels)), (x,), rows),
            conv.replace(inputs=(rows, weight, bias), output=result),
            Node(back, Reshape((*sizes, channels)), (result,), node.output),
        ]
    return rebuild(model, nodes, params)
