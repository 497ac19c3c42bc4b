"""Rewrites for the `litert` target."""

import numpy as np

from qjax.graph.graph import Node
from qjax.ops.elementwise import Elementwise
from qjax.passes.tidy import rebuild
from qjax.readings.model import Model, infer_specs, is_float

_NAMED = [
    *map(Elementwise.of, ("sigmoid", "tanh", "hard_swish", "abs", "gelu", "gelu_tanh")),
    Elementwise.of("elu", 1),
]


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
