"""Rewrites the operators that work on codes as float ones, with any quantizers as nodes around them."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx
from onnx.helper import make_node

from qjax.importers.onnx.parse import attributes_of
from qjax.importers.values import refuse_if
from qjax.schemes.file_values import real_values
from qjax.schemes.scaling import MIN_SCALE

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
_PRODUCTS = {"ConvInteger": "Conv", "MatMulInteger": "MatMul"}
_GATHER = "GatherBlockQuantized"
_BIAS_INPUT = {"QGemm": 6, "QLinearConv": 8}

QUANTIZED_OPERATORS = frozenset(
    {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulNBits", _GATHER, *_FUSED}
)

# Dequantizes a bias, given the scales of the input and of the weight.
BIAS = "DequantizeBias"
Constants = dict[str, np.ndarray]


def unfused(nodes: Sequence[onnx.NodeProto], constants: Constants) -> Iterator[onnx.NodeProto]:
    """Dequantized weights are added to `constants`."""
    dynamic = set()  # real values pass for the codes of DynamicQuantizeLinear, with a scale of 1
    tables = {node.input[0] for node in nodes if node.op_type == _GATHER}
    for node in nodes:
        if node.op_type == "DynamicQuantizeLinear":
            dynamic.add(node.output[0])
            constants[node.output[1]] = np.ones((), np.float32)
            yield make_node("Identity", node.input, node.output[:1])
        elif node.op_type == "DequantizeLinear" and node.input[0] in dynamic:
            yield make_node("Identity", node.input[:1], node.output)
        elif node.op_type in _PRODUCTS and node.input[0] in dynamic:
            w = node.input[1] if node.input[1] in dynamic else _centred_weights(node, constants)
            yield make_node(
                _PRODUCTS[node.op_type], [node.input[0], w], node.output, node.name, **attributes_of(node)
            )
        elif node.op_type == "MatMulNBits":
            yield from _packed_product(node, constants)
        elif node.op_type == "Reshape" and node.output[0] in tables and constants.keys() >= {*node.input}:
            constants[node.output[0]] = constants[node.input[0]].reshape(constants[node.input[1]])
        elif node.op_type == _GATHER:
            yield _packed_lookup(node, constants)
        else:
            yield from _between_quantizers(node) if node.op_type in _FUSED else [node]


def _centred_weights(node: onnx.NodeProto, constants: Constants) -> str:
    _, w, _, zero = [*node.input, "", ""][:4]
    refuse_if({w, zero} - {*constants, ""}, f"computing the weights of {node.name!r} at run time")
    codes, centre = constants[w], constants[zero] if zero else np.zeros((), int)
    centre = centre.reshape(-1, *(1,) * (codes.ndim - 1)) if "Conv" in node.op_type else centre
    constants[name := f"{node.output[0]}/w"] = real_values(codes, 1, centre)
    return name


def _packed_product(node: onnx.NodeProto, constants: Constants) -> Iterator[onnx.NodeProto]:
    """MatMulNBits has codes `[columns, blocks, bytes]` with the low bits first, and a scale a block."""
    x, w, scale, zero, order, bias = [*node.input, "", "", ""][:6]
    refuse_if(order or {w, scale, zero} - {*constants, ""}, f"the form of the weights of {node.name!r}")
    given, y = attributes_of(node), node.output[0]
    bits, size = _bits(node), given.get("block_size", 0)
    blocks = given["N"] * -(-given["K"] // max(size, 1))
    if constants[scale].size != blocks or constants[w].size * 8 != blocks * size * bits:
        raise ValueError(f"the weights of {node.name or y!r} do not fit its K, N, bits and block_size")
    codes, scales, zeros = _blocks(constants, w, scale, zero, given["N"], bits)
    by_column = all((own == own[:, :1]).all() for own in (scales, zeros)) and (scales >= MIN_SCALE).all()
    if by_column and zeros.dtype.kind in "iu" and bits < 8:  # an integer model keeps these codes
        names = [f"{y}/w/{part}" for part in ("codes", "scale", "zero_point")]
        middle = 2 ** (bits - 1)
        steps, zeros = (a.astype(np.int8).reshape(len(a), -1) - middle for a in (codes, zeros))
        constants.update(zip(names, (steps[:, : given["K"]].T, scales[:, 0, 0], zeros[:, 0]), strict=True))
        yield make_node("DequantizeLinear", names, [f"{y}/w"], axis=1)
    else:
        constants[f"{y}/w"] = real_values(codes, scales, zeros).reshape(len(codes), -1)[:, : given["K"]].T
    yield make_node("MatMul", [x, f"{y}/w"], [f"{y}/product" if bias else y], node.name)
    if bias:
        yield make_node("Add", [f"{y}/product", bias], [y])


def _packed_lookup(node: onnx.NodeProto, constants: Constants) -> onnx.NodeProto:
    """A table whose rows are packed as the columns of MatMulNBits are."""
    w, ids, scale, zero = [*node.input, ""][:4]
    given, what = attributes_of(node), f"the form of the table of {node.name!r}"
    refuse_if({w, scale, zero} - {*constants, ""}, what)
    table, bits = constants[w], _bits(node)
    by_row = table.ndim == 2 and given.get("gather_axis", 0) == 0 and given.get("quantize_axis", 1) in (1, -1)
    is_whole = table.size * 8 // bits == constants[scale].size * given.get("block_size", 128)
    refuse_if(not (by_row and is_whole and table.dtype == np.uint8), what)
    values = real_values(*_blocks(constants, w, scale, zero, len(table), bits))
    constants[name := f"{node.output[0]}/table"] = values.reshape(len(table), -1)
    return make_node("Gather", [name, ids], node.output, node.name)


def _bits(node: onnx.NodeProto) -> int:
    bits = attributes_of(node).get("bits", 4)
    refuse_if(bits not in (2, 4, 8), f"packing {bits} bits in {node.name or node.output[0]!r}")
    return bits


def _blocks(
    constants: Constants, w: str, scale: str, zero: str, columns: int, bits: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Codes `[columns, blocks, size]`, with the scales and zero points that broadcast against them."""
    scales = constants[scale].reshape(columns, -1, 1)
    zeros = constants[zero].reshape(columns, -1) if zero else np.full((columns, 1), 2 ** (bits - 1))
    zeros = (_unpacked(zeros, bits) if zeros.dtype == np.uint8 else zeros)[:, : scales.shape[1], None]
    return _unpacked(constants[w].reshape(*scales.shape[:2], -1), bits), scales, zeros


def _unpacked(packed: np.ndarray, bits: int) -> np.ndarray:
    codes = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
    return codes.reshape(*packed.shape[:-1], -1)


def _between_quantizers(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """A QLinear operator as DequantizeLinear, a float operator and QuantizeLinear."""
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
