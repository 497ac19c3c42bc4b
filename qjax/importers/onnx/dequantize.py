"""Rewrites the operators that quantize while they run, or that hold packed weights, as float ones."""

import numpy as np
import onnx
from onnx.helper import make_node
from onnx.numpy_helper import from_array, to_array

from qjax.importers.onnx.unfuse import attributes_of
from qjax.importers.onnx.values import refuse_if
from qjax.schemes.file_values import real_values

_PRODUCTS = {"ConvInteger": "Conv", "MatMulInteger": "MatMul"}


def dequantized(proto: onnx.ModelProto) -> onnx.ModelProto:
    """The same record, changed in place."""
    _drop_dynamic_scales(proto.graph)
    _unpack_weights(proto.graph)
    return proto


def _drop_dynamic_scales(graph: onnx.GraphProto) -> None:
    """Lets real values pass for the codes of DynamicQuantizeLinear, with a scale of 1."""
    dynamic, nodes = set(), []
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "DynamicQuantizeLinear":
            dynamic.add(node.output[0])
            graph.initializer.append(from_array(np.ones((), np.float32), node.output[1]))
            node = make_node("Identity", node.input, node.output[:1])
        elif node.op_type == "DequantizeLinear" and node.input[0] in dynamic:
            node = make_node("Identity", node.input[:1], node.output)
        elif node.op_type in _PRODUCTS and node.input[0] in dynamic:
            x, w, _, zero = [*node.input, "", ""][:4]
            if w not in dynamic:
                refuse_if({w, zero} - {*stored, ""}, f"computing the weights of {node.name!r} at run time")
                codes, centre = to_array(stored[w]), to_array(stored[zero]) if zero else np.zeros((), int)
                centre = centre.reshape(-1, *(1,) * (codes.ndim - 1)) if "Conv" in node.op_type else centre
                graph.initializer.append(
                    from_array(real_values(codes, 1, centre), w := f"{node.output[0]}/w")
                )
            node = make_node(_PRODUCTS[node.op_type], [x, w], node.output, node.name, **attributes_of(node))
        nodes.append(node)
    _replace(graph, nodes)


def _unpack_weights(graph: onnx.GraphProto) -> None:
    """MatMulNBits has codes `[columns, blocks, bytes]` with the low bits first, and a scale a block."""
    nodes = []
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "MatMulNBits":
            x, w, scale, zero, order, bias = [*node.input, "", "", ""][:6]
            refuse_if(order or {w, scale, zero} - {*stored, ""}, f"the form of the weights of {node.name!r}")
            given, y = attributes_of(node), node.output[0]
            bits, columns = given.get("bits", 4), given["N"]
            scales = to_array(stored[scale]).reshape(columns, -1, 1)
            zeros = to_array(stored[zero]).reshape(columns, -1) if zero else np.full((1, 1), 2 ** (bits - 1))
            zeros = (_unpacked(zeros, bits) if zeros.dtype == np.uint8 else zeros)[:, : scales.shape[1], None]
            codes = _unpacked(to_array(stored[w]).reshape(*scales.shape[:2], -1), bits)
            weights = real_values(codes, scales, zeros).reshape(columns, -1)[:, : given["K"]]
            graph.initializer.append(from_array(weights.T, f"{y}/w"))
            node = make_node("MatMul", [x, f"{y}/w"], [f"{y}/product" if bias else y], node.name)
            if bias:
                nodes.append(node)
                node = make_node("Add", [node.output[0], bias], [y])
        nodes.append(node)
    _replace(graph, nodes)


def _unpacked(packed: np.ndarray, bits: int) -> np.ndarray:
    codes = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
    return codes.reshape(*packed.shape[:-1], -1)


def _replace(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    copies = onnx.GraphProto(node=nodes).node
    graph.ClearField("node")
    graph.node.extend(copies)
