"""Where ONNX Runtime adds the bias of a product of codes: to the accumulator, or to the result in float."""

from collections import defaultdict
from typing import NamedTuple

from qjax.importers.onnx.strip import Stripped


class BiasUse(NamedTuple):
    """How a file adds a constant to a product."""

    product: str  # the operator
    own: bool  # as the product's third input, and not by an Add
    whole: bool  # it is stored in int32, or the runtime rounds it to that

    def is_operand(self, is_gemm: bool) -> bool:
        """`is_gemm` is whether the runtime joins a MatMul and an Add: on matrices, or at fixed shapes."""
        return self.own or (self.product == "MatMul" and is_gemm)


def bias_uses(stripped: Stripped) -> dict[str, BiasUse]:
    """By the name of the constant. The runtime only rounds a vector, and only if a quantizer comes next."""
    graph = stripped.proto.graph
    ranks = {tensor.name: len(tensor.dims) for tensor in graph.initializer}
    makers = {node.output[0]: node.op_type for node in graph.node}
    readers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node.domain)
    uses = {}
    for node in graph.node:
        if node.op_type in ("Conv", "ConvTranspose", "Gemm") and len(node.input) == 3:
            product, bias = node.op_type, node.input[2]
        elif node.op_type == "Add":
            x, bias = sorted(node.input, key=lambda name: name in ranks)
            product = makers.get(x, "")
        else:
            continue
        whole = bias in stripped.biases or (ranks.get(bias) == 1 and readers[node.output[0]] == ["qjax"])
        uses[bias] = BiasUse(product, node.op_type != "Add", whole)
    return uses
