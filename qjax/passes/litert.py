"""Rewrites for the `litert` target."""

import numpy as np

from qjax.graph.graph import Node, claim_name
from qjax.graph.model import Model, constant_values, infer_specs, is_float
from qjax.graph.reading import Tensors
from qjax.graph.size import Size
from qjax.ops.batch_norm import BatchNorm
from qjax.ops.conv import Conv
from qjax.ops.elementwise import Elementwise
from qjax.ops.movement import Reshape
from qjax.passes.tidy import rebuild

_NAMED = [
    *map(Elementwise.of, ("sigmoid", "tanh", "hard_swish", "abs", "gelu", "gelu_tanh")),
    Elementwise.of("elu", 1),
]


def batch_norm_to_depthwise(model: Model) -> Model:
    """LiteRT has no batch norm. A depthwise 1×1 convolution keeps a scale per channel and a wide offset."""
    graph, specs, values = model.graph, infer_specs(model), constant_values(model)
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


def name_activations(model: Model) -> Model:
    """Writes a program as one function where it is one that LiteRT has an operator for."""
    specs = infer_specs(model)

    def named(node: Node) -> Node:
        op = node.op
        if not isinstance(op, Elementwise) or len(op.steps) == 1:
            return node
        if not (is_float(specs[node.inputs[0]]) and is_float(specs[node.output])):
            return node
        slope = -float(op.sample(-np.ones(1))[0])
        candidates = [*_NAMED, *([Elementwise.of("leaky_relu", slope)] if 0 < slope < 1 else [])]
        return node.replace(op=next((known for known in candidates if op.matches(known)), op))

    return rebuild(model, map(named, model.graph.nodes))
