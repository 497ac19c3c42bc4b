"""Makes a layer of a product with a stack of stored matrices, as in a mixture of experts."""

import math
from typing import Any

from qjax.graph.graph import Node, claim_name
from qjax.graph.op import Op
from qjax.graph.shapes import Specs
from qjax.graph.size import Size
from qjax.ops.conv import Conv
from qjax.ops.dense import MatMul
from qjax.ops.movement import Broadcast, Reshape, Transpose
from qjax.passes.tidy import fold_constants, rebuild
from qjax.readings.model import Model, infer_specs


def stacked_products_to_convolutions(model: Model) -> Model:
    """`x [..., stack, rows, in] @ w [stack, in, out]` is a 1×1 convolution with a group for each matrix.

    As that, its weights take the recipe's scheme with a scale for each channel, and every method sees them.
    """
    graph = model.graph
    products = {
        node
        for node in graph.live_nodes
        if isinstance(node.op, MatMul) and any(map(graph.is_constant, node.inputs))
    }
    if not products:
        return model
    specs, taken, nodes = infer_specs(model), graph.names(), []
    for node in graph.nodes:
        stacked = node in products and min(specs[name].ndim for name in node.inputs) >= 2
        left = stacked and graph.is_constant(node.inputs[0])
        nodes += _as_convolution(node, left, specs, taken) if stacked else [node]
    return fold_constants(rebuild(model, nodes))


def _as_convolution(node: Node, weight_first: bool, specs: Specs, taken: set[str]) -> list[Node]:
    nodes: list[Node] = []

    def add(op: Op, *inputs: str) -> str:
        name = claim_name(f"{node.name}:{op.kind}", taken)
        nodes.append(Node(name, op, inputs, name))
        return name

    def transposed(tensor: str, order: list[int]) -> str:
        return tensor if order == sorted(order) else add(Transpose(tuple(order)), tensor)

    x, weight = node.inputs[::-1] if weight_first else node.inputs
    rank = specs[node.output].ndim
    shape = (1,) * (rank - specs[weight].ndim) + specs[weight].shape
    stack = [axis for axis in range(rank - 2) if shape[axis] > 1]
    groups, (terms, outputs) = math.prod(shape[:-2]), shape[:-3:-1] if weight_first else shape[-2:]
    rows, summed = (rank - 1, rank - 2) if weight_first else (rank - 2, rank - 1)

    if specs[x].ndim < rank or any(specs[x].shape[axis] == 1 for axis in stack):
        x = add(Broadcast((*shape[:-2], 1, 1)), x)
    leading = [*(axis for axis in range(rank - 2) if axis not in stack), rows]
    order = [*leading, *stack, summed]
    flat = add(Reshape((-1, 1, 1, groups * terms)), transposed(x, order))
    weight = transposed(add(Reshape((groups, *shape[-2:])), weight), [2, 0, 1] if weight_first else [1, 0, 2])
    weight = add(Reshape((1, 1, terms, groups * outputs)), weight)
    y = add(Conv(groups=groups), flat, weight)
    nodes[-1] = nodes[-1].replace(name=node.name, clip=node.clip)
    sizes: list[Any] = [*(Size.of(x, axis) for axis in leading), *(shape[axis] for axis in stack), outputs]
    transposed(add(Reshape(tuple(sizes)), y), [order.index(axis) for axis in range(rank)])
    return [*nodes[:-1], nodes[-1].replace(output=node.output)]
