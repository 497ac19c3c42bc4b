"""Rewrites each QLinear operator as DequantizeLinear, a float operator and QuantizeLinear."""

from collections.abc import Iterator, Sequence
from typing import Any

import onnx
from onnx.helper import make_node

from qjax.importers.onnx.values import refuse_if

# The float operator; where each quantized input's codes, scale and zero point begin; and where the output's
# scale and zero point do. Any other input is a bias or a condition.
_FUSED: dict[str, tuple[str, Sequence[int], int]] = {
    "QGemm": ("Gemm", (0, 3), 7),
    "QLinearAdd": ("Add", (0, 3), 6),
    "QLinearAveragePool": ("AveragePool", (0,), 3),
    "QLinearConcat": ("Concat", (), 0),
    "QLinearConv": ("Conv", (0, 3), 6),
    "QLinearGlobalAveragePool": ("GlobalAveragePool", (0,), 3),
    "QLinearLeakyRelu": ("LeakyRelu", (0,), 3),
    "QLinearMatMul": ("MatMul", (0, 3), 6),
    "QLinearMul": ("Mul", (0, 3), 6),
    "QLinearSigmoid": ("Sigmoid", (0,), 3),
    "QLinearSoftmax": ("Softmax", (0,), 3),
    "QLinearWhere": ("Where", (1, 4), 7),
}
_BIAS_INPUT = {"QGemm": 6, "QLinearConv": 8}

QUANTIZED_OPERATORS = frozenset(
    {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulNBits", *_FUSED}
)

# Dequantizes a bias, given the scales of the input and of the weight.
BIAS = "DequantizeBias"


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def unfused(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield from _unfused(node) if node.op_type in _FUSED else [node]


def _unfused(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    op_type, starts, output_start = _FUSED[node.op_type]
    given, attributes, result = [*node.input, *[""] * 9], attributes_of(node), node.output[0]
    refuse_if(attributes.pop("channels_last", 0), f"channels_last in {node.name!r}")
    attributes.pop("opset", None)
    channel_axis = 0 if op_type == "Conv" or attributes.get("transB") else -1
    inputs = [given[0]] if op_type == "Where" else []
    for start in starts or range(2, len(node.input), 3):
        inputs.append(f"{result}/input_{start}")
        yield make_node("DequantizeLinear", given[start : start + 3], inputs[-1:], axis=channel_axis)
    if node.op_type in _BIAS_INPUT and (bias := given[_BIAS_INPUT[node.op_type]]):
        inputs.append(f"{result}/bias")
        yield make_node(BIAS, [bias, given[1], given[4]], inputs[-1:])
    if not given[output_start]:  # QGemm may return floats
        yield make_node(op_type, inputs, [result], node.name, **attributes)
        return
    yield make_node(op_type, inputs, [f"{result}/real"], node.name, **attributes)
    yield make_node("QuantizeLinear", [f"{result}/real", *given[output_start : output_start + 2]], [result])
