"""From the TFLite operators that compute to our ops."""

from functools import partial, reduce

import numpy as np

from qjax.errors import QjaxError
from qjax.graph.op import Op
from qjax.importers.tflite.importer import Converter, Importer, fused_clip, is_whole, known, working_dtype
from qjax.ops import arithmetic, pooling
from qjax.ops.conv import Conv
from qjax.ops.dense import Dense, MatMul
from qjax.ops.discrete import ArgMax, Cast
from qjax.ops.division import Quotient, Remainder, WholeMean
from qjax.ops.elementwise import Elementwise
from qjax.ops.indexing import CumulativeSum
from qjax.ops.movement import Reshape, Transpose
from qjax.ops.normalize import LocalResponseNorm
from qjax.ops.requantize import Requantize, Where
from qjax.ops.softmax import Softmax
from qjax.targets.litert.file.flatbuffer import PADDINGS, Operator, Tensor
from qjax.targets.litert.operators import FUNCTIONS, PLAIN, REDUCTIONS, resize_op


def _plain(op: Op, graph: Importer, operator: Operator) -> None:
    name = operator.code.lower() if isinstance(op, Elementwise) else None
    graph.emit(op, *operator.inputs, output=operator.outputs[0], clip=fused_clip(operator), name=name)


def _permuted(graph: Importer, weight: Tensor, permutation: tuple[int, ...]) -> Tensor:
    if weight.data is None:
        return graph.emit(Transpose(permutation), weight)
    return weight.rearranged(weight.data.transpose(permutation), permutation.index(weight.axis))


def _pair(operator: Operator, field: str, default: int = 0) -> tuple[int, int]:
    height, width = (operator.options.get(field.format(axis), default) for axis in "HW")
    if min(height, width) < 1:
        raise QjaxError(f"its {field.format('')} is {height, width}, but must be positive.")
    return height, width


def _conv(graph: Importer, operator: Operator) -> None:
    x, weight, *bias = operator.inputs
    depthwise = operator.code == "DEPTHWISE_CONV_2D"
    weight = _permuted(graph, weight, (1, 2, 0, 3) if depthwise else (1, 2, 3, 0))
    op = Conv(
        strides=_pair(operator, "stride{}"),
        padding=PADDINGS[operator.options["padding"]],
        dilation=_pair(operator, "dilation{}Factor", 1),
        groups=graph.shape(x)[-1] // graph.shape(weight)[2],
    )
    name = "depthwise" if depthwise else None
    graph.emit(op, x, weight, *bias, output=operator.outputs[0], clip=fused_clip(operator), name=name)


def _transpose_conv(graph: Importer, operator: Operator) -> None:
    """Scattering each input's window is correlating the dilated input with the mirrored window."""
    output_shape, weight, x, *bias = operator.inputs
    if weight.data is None:
        raise QjaxError(f"its weight {weight.name!r} must be a constant.")
    weight, strides = _permuted(graph, weight, (1, 2, 3, 0)), _pair(operator, "stride{}")
    pads = []
    for axis, stride in enumerate(strides):
        window, size = weight.shape[axis], graph.shape(x)[axis + 1]
        wanted = graph.example(known(output_shape)[axis + 1])
        # LiteRT pads as the forward convolution from the output's size would.
        same = PADDINGS[operator.options["padding"]] == "SAME"
        steps = -(-wanted // stride) if same else (wanted + stride - window) // stride
        cropped = max((steps - 1) * stride + window - wanted, 0) // 2
        pads.append((window - 1 - cropped, wanted + cropped - (size - 1) * stride - 1))
    op = Conv(padding=tuple(pads), input_dilation=strides)
    weight = weight.rearranged(weight.data[::-1, ::-1], weight.axis)
    output, clip = operator.outputs[0], fused_clip(operator)
    graph.emit(op, x, weight, *bias, output=output, clip=clip, name="conv_transpose")


def _fully_connected(graph: Importer, operator: Operator) -> None:
    x, weight, *bias = operator.inputs
    if operator.options.get("weightsFormat"):
        raise QjaxError("its weights are shuffled for one processor. Convert the model again without that.")
    depth = graph.shape(weight)[1]
    if not operator.options.get("keepNumDims") and graph.shape(x)[1:] != (depth,):
        x = graph.emit(Reshape((-1, depth)), x)
    weight = _permuted(graph, weight, (1, 0))
    graph.emit(Dense(), x, weight, *bias, output=operator.outputs[0], clip=fused_clip(operator))


def _batch_matmul(graph: Importer, operator: Operator) -> None:
    operands = []
    for tensor, flag in zip(operator.inputs, ("adjX", "adjY"), strict=True):
        rank = len(graph.shape(tensor))
        swapped = (*range(rank - 2), rank - 1, rank - 2)
        operands.append(_permuted(graph, tensor, swapped) if operator.options.get(flag) else tensor)
    a, b = operands
    # On codes, this kernel rounds otherwise than FULLY_CONNECTED does.
    is_dense = (
        b.data is not None
        and b.data.ndim == 2
        and not (graph.on_codes and operator.outputs[0].scale is not None)
    )
    graph.emit(Dense() if is_dense else MatMul(), a, b, output=operator.outputs[0])


def _pool(kind: type, graph: Importer, operator: Operator) -> None:
    window = operator.options["filterHeight"], operator.options["filterWidth"]
    _plain(kind(window, _pair(operator, "stride{}"), PADDINGS[operator.options["padding"]]), graph, operator)


def _resize(graph: Importer, operator: Operator) -> None:
    op = resize_op(operator.code, known(operator.inputs[1]), operator.options)
    graph.emit(op, operator.inputs[0], output=operator.outputs[0])


def _local_response_norm(graph: Importer, operator: Operator) -> None:
    radius, alpha, beta, bias = (operator.options[name] for name in ("radius", "alpha", "beta", "bias"))
    _plain(LocalResponseNorm(2 * radius + 1, alpha, beta, bias), graph, operator)


def _lookup(graph: Importer, operator: Operator) -> None:
    """`table[codes + offset]`, which `join_lookups` made of three operators."""
    x, table, offset = operator.inputs
    step = float(x.scale[0])
    op = Elementwise.of("lookup", (-offset.data.item() - int(x.zero_point[0])) * step, step, *known(table))
    graph.emit(op, x, output=operator.outputs[0], name="lookup")


def _reduce(kind: type, graph: Importer, operator: Operator) -> None:
    x, axes = operator.inputs
    rank = len(graph.shape(x))
    op = (WholeMean if operator.code == "MEAN" and is_whole(x) else kind)(
        tuple(sorted({int(axis) % rank for axis in np.ravel(known(axes))})),
        bool(operator.options.get("keepDims")),
    )
    graph.emit(op, x, output=operator.outputs[0])


def _cumulative_sum(graph: Importer, operator: Operator) -> None:
    if operator.options.get("exclusive") or operator.options.get("reverse"):
        raise QjaxError("qjax takes a running sum only forwards and inclusively.")
    graph.emit(CumulativeSum(known(operator.inputs[1])), operator.inputs[0], output=operator.outputs[0])


def _arg_extreme(graph: Importer, operator: Operator) -> None:
    x, axis = operator.inputs
    op = ArgMax(int(np.ravel(known(axis))[0]), minimum=operator.code == "ARG_MIN")
    graph.emit(op, x, output=operator.outputs[0])


def _softmax(graph: Importer, operator: Operator) -> None:
    x, beta = operator.inputs[0], operator.options["beta"]
    if beta != 1:
        if graph.on_codes and x.scale is not None:
            raise QjaxError(
                f"qjax runs a quantized softmax only with beta 1, not {beta}. Load it with as_float=True."
            )
        x = graph.emit(Elementwise.of("mul", beta), x)
    graph.emit(Softmax(), x, output=operator.outputs[0])


def _squared_difference(graph: Importer, operator: Operator) -> None:
    difference = graph.emit(arithmetic.Subtract(), *operator.inputs)
    graph.emit(Elementwise.of("square"), difference, output=operator.outputs[0], name="square")


def _l2_normalization(graph: Importer, operator: Operator) -> None:
    x = operator.inputs[0]
    squares = graph.emit(Elementwise.of("square"), x, name="square")
    total = graph.emit(pooling.Sum((len(graph.shape(x)) - 1,), keepdims=True), squares)
    inverse = graph.emit(Elementwise((("sqrt", "x"), ("max", "t0", 1e-6), ("div", 1.0, "t1"))), total)
    graph.emit(arithmetic.Multiply(), x, inverse, output=operator.outputs[0])


def _add_n(graph: Importer, operator: Operator) -> None:
    total = reduce(partial(graph.emit, arithmetic.Add()), operator.inputs[:-1])
    graph.emit(arithmetic.Add(), total, operator.inputs[-1], output=operator.outputs[0])


def _select(graph: Importer, operator: Operator) -> None:
    condition, a, b = operator.inputs
    if len(graph.shape(condition)) == 1 and len(graph.shape(a)) > 1:
        condition = graph.emit(Reshape((-1, *(1,) * (len(graph.shape(a)) - 1))), condition)
    graph.emit(Where(), condition, a, b, output=operator.outputs[0])


def _divide(graph: Importer, operator: Operator) -> None:
    _plain(Quotient(floored=False) if is_whole(operator.outputs[0]) else PLAIN["DIV"], graph, operator)


def _floored(op: Op, graph: Importer, operator: Operator) -> None:
    if operator.outputs[0].scale is not None:
        raise QjaxError("it divides raw codes, whatever their scales. Convert the model with it in float.")
    _plain(op, graph, operator)


def _requantize(graph: Importer, operator: Operator) -> None:
    x, output = operator.inputs[0], operator.outputs[0]
    if x.data is not None and operator.code == "DEQUANTIZE":
        graph.define(output, x.real_values().astype(np.float32))
    else:
        graph.emit(Requantize(), x, output=output, name=operator.code.lower())


def _cast(graph: Importer, operator: Operator) -> None:
    x, output = operator.inputs[0], operator.outputs[0]
    if x.scale is not None or output.scale is not None:
        raise QjaxError("it reads or writes raw codes, which qjax understands only in a table lookup.")
    dtype = {"int64": "int32", "float16": "float32", "float64": "float32"}.get(output.dtype)
    graph.emit(Cast(dtype or working_dtype(output)), x, output=output)


def _leaky_relu(graph: Importer, operator: Operator) -> None:
    _plain(Elementwise.of("leaky_relu", operator.options.get("alpha", 0.0)), graph, operator)


def _gelu(graph: Importer, operator: Operator) -> None:
    _plain(Elementwise.of("gelu_tanh" if operator.options.get("approximate") else "gelu"), graph, operator)


CONVERTERS: dict[str, Converter] = {
    **{code: partial(_plain, op) for code, op in (FUNCTIONS | PLAIN).items()},
    **{code: partial(_reduce, kind) for code, kind in REDUCTIONS.items()},
    "CONV_2D": _conv,
    "DEPTHWISE_CONV_2D": _conv,
    "TRANSPOSE_CONV": _transpose_conv,
    "FULLY_CONNECTED": _fully_connected,
    "BATCH_MATMUL": _batch_matmul,
    "AVERAGE_POOL_2D": partial(_pool, pooling.AveragePool),
    "MAX_POOL_2D": partial(_pool, pooling.MaxPool),
    "RESIZE_BILINEAR": _resize,
    "RESIZE_NEAREST_NEIGHBOR": _resize,
    "LOCAL_RESPONSE_NORMALIZATION": _local_response_norm,
    "LOOKUP": _lookup,
    "CUMSUM": _cumulative_sum,
    "ARG_MAX": _arg_extreme,
    "ARG_MIN": _arg_extreme,
    "SOFTMAX": _softmax,
    "LEAKY_RELU": _leaky_relu,
    "GELU": _gelu,
    "SQUARED_DIFFERENCE": _squared_difference,
    "L2_NORMALIZATION": _l2_normalization,
    "ADD_N": _add_n,
    "SELECT": _select,
    "DIV": _divide,
    "FLOOR_DIV": partial(_floored, Quotient()),
    "FLOOR_MOD": partial(_floored, Remainder()),
    "QUANTIZE": _requantize,
    "DEQUANTIZE": _requantize,
    "CAST": _cast,
}
