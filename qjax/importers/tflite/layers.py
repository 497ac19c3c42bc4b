"""Converters for the TFLite operators that compute."""

import struct
from collections.abc import Sequence
from functools import partial
from typing import Any

from qjax.errors import QjaxError
from qjax.graph.op import Op
from qjax.importers import operators
from qjax.importers.context import Converter
from qjax.importers.tflite.context import RUN_OUTSIDE, TfliteContext, known, real_dtype
from qjax.importers.values import Value, listed
from qjax.ops.arithmetic import Add, Multiply, Subtract
from qjax.ops.conv import Conv
from qjax.ops.dense import Dense, MatMul
from qjax.ops.discrete import ArgMax
from qjax.ops.division import Quotient, Remainder
from qjax.ops.elementwise import Elementwise
from qjax.ops.indexing import CumulativeSum
from qjax.ops.normalize import LocalResponseNorm
from qjax.ops.pooling import AveragePool, MaxPool, Sum
from qjax.ops.requantize import Requantize, Where
from qjax.ops.softmax import Softmax
from qjax.targets.litert.file.flatbuffer import CUSTOM, PADDINGS
from qjax.targets.litert.operators import FUNCTIONS, PLAIN, REDUCTIONS, resize_op


def _plain(op: Op, g: TfliteContext, *inputs: Value) -> Value:
    name = g.operator.code.lower() if isinstance(op, Elementwise | Requantize) else None
    return g.add(op, *inputs, name=name)


def _pair(g: TfliteContext, field: str, default: int = 0) -> tuple[int, int]:
    height, width = (g.option(field.format(axis), default) for axis in "HW")
    if min(height, width) < 1:
        raise QjaxError(f"its {field.format('')} is {height, width}, but must be positive.")
    return height, width


def _conv(g: TfliteContext, x: Value, weight: Value, bias: Value | None = None) -> Value:
    depthwise = g.operator.code == "DEPTHWISE_CONV_2D"
    weight = g.transpose(weight, (1, 2, 0, 3) if depthwise else (1, 2, 3, 0))
    strides, gaps = _pair(g, "stride{}"), _pair(g, "dilation{}Factor", 1)
    op = Conv(strides, PADDINGS[g.operator.options["padding"]], gaps, x.shape[-1] // weight.shape[2])
    return g.add(op, x, weight, bias, name="depthwise" if depthwise else None)


def _transpose_conv(g: TfliteContext, shape: Value, weight: Value, x: Value, bias: Any = None) -> Value:
    same = PADDINGS[g.operator.options["padding"]] == "SAME"
    return _transposed(g, x, weight, bias, known(shape)[1:3], _pair(g, "stride{}"), same)


def _mediapipe_transpose_conv(g: TfliteContext, x: Value, weight: Value, bias: Value) -> Value:
    """Its options are a C struct, and only its output's stored shape says how large the result is."""
    padding, *strides = struct.unpack("<3i", g.operator.options[CUSTOM][:12].ljust(12, b"\0"))
    if padding not in (1, 2) or min(strides) < 1:
        raise ValueError("its options are invalid")
    before, after, strides = g.operator.inputs[0].shape, g.operator.outputs[0].shape, strides[::-1]
    sizes = [after[i] + (g.sizes(x)[i] - before[i]) * stride for i, stride in enumerate(strides, start=1)]
    return _transposed(g, x, weight, bias, sizes, tuple(strides), same=padding == 1)


def _transposed(
    g: TfliteContext, x: Value, weight: Value, bias: Any, sizes: Sequence[Any], strides: Any, same: bool
) -> Value:
    """Scattering each input's window is correlating the dilated input with the mirrored window."""
    if not weight.constant:
        raise QjaxError(f"its weight {weight.name!r} must be a constant.")
    pads = []
    for axis, size, stride in zip((1, 2), sizes, strides, strict=True):
        if not isinstance(g.resolved(size - g.sizes(x)[axis] * stride), int):
            raise QjaxError("the size of its result does not follow that of its input.")
        window, wanted = weight.shape[axis], g.example(size)
        # LiteRT pads as the forward convolution from the output's size would.
        steps = -(-wanted // stride) if same else (wanted + stride - window) // stride
        cropped = max((steps - 1) * stride + window - wanted, 0) // 2
        pads.append((window - 1 - cropped, wanted + cropped - (x.shape[axis] - 1) * stride - 1))
    mirrored = operators.reverse(g, weight, (1, 2))
    mirrored.name, op = weight.name, Conv(padding=tuple(pads), input_dilation=strides)
    return g.add(op, x, g.transpose(mirrored, (1, 2, 3, 0)), bias, name="conv_transpose")


def _fully_connected(g: TfliteContext, x: Value, weight: Value, bias: Value | None = None) -> Value:
    if g.option("weightsFormat"):
        raise QjaxError(
            f"its weights are shuffled for one processor, which qjax does not undo. {RUN_OUTSIDE}"
        )
    if not g.option("keepNumDims") and x.shape[1:] != weight.shape[1:]:
        x = g.reshape(x, (-1, weight.shape[1]))
    return g.add(Dense(), x, g.transpose(weight, (1, 0)), bias)


def _batch_matmul(g: TfliteContext, a: Value, b: Value) -> Value:
    a, b = (operators.swap_last_axes(g, x) if g.option(flag) else x for x, flag in ((a, "adjX"), (b, "adjY")))
    # On codes, this kernel rounds otherwise than FULLY_CONNECTED does.
    on_codes = g.on_codes and g.operator.outputs[0].scale is not None
    return g.add(MatMul(), a, b) if on_codes else operators.matmul(g, a, b)


def _pool(kind: type, g: TfliteContext, x: Value) -> Value:
    options = g.operator.options
    window = options["filterHeight"], options["filterWidth"]
    return g.add(kind(window, _pair(g, "stride{}"), PADDINGS[options["padding"]]), x)


def _resize(g: TfliteContext, x: Value, sizes: Value) -> Value:
    return g.add(resize_op(g.operator.code, known(sizes), g.operator.options), x)


def _local_response_norm(g: TfliteContext, x: Value) -> Value:
    radius, alpha, beta, bias = (g.operator.options[name] for name in ("radius", "alpha", "beta", "bias"))
    return g.add(LocalResponseNorm(2 * radius + 1, alpha, beta, bias), x)


def _lookup(g: TfliteContext, x: Value, table: Value, _: Value) -> Value:
    """`table[codes + offset]`, which `join_lookups` made of three operators."""
    codes, offset = g.operator.inputs[0], g.operator.inputs[2].data.item()
    step, first = float(codes.scale[0]), -offset - int(codes.zero_point[0])
    return _plain(Elementwise.of("lookup", first * step, step, *known(table)), g, x)


def _reduce(kind: type | None, g: TfliteContext, x: Value, axes: Value) -> Value:
    return operators.reduction(g, kind, x, listed(axes, "an axis"), bool(g.option("keepDims")))


def _cumulative_sum(g: TfliteContext, x: Value, axis: Value) -> Value:
    if g.option("exclusive") or g.option("reverse"):
        raise QjaxError("qjax takes a running sum only forwards and inclusively.")
    return g.add(CumulativeSum(*known(axis)), x)


def _softmax(g: TfliteContext, x: Value) -> Value:
    if (beta := g.operator.options["beta"]) != 1 and g.on_codes and g.operator.inputs[0].scale is not None:
        raise QjaxError(
            f"qjax runs a quantized softmax only with beta 1, not {beta}. Load it with as_float=True."
        )
    return g.add(Softmax(), x if beta == 1 else g.function(x, "mul", beta))


def _squared(g: TfliteContext, x: Value) -> Value:
    return g.add(Elementwise.of("square"), x, name="square")


def _l2_normalization(g: TfliteContext, x: Value) -> Value:
    total = g.add(Sum((x.rank - 1,), keepdims=True), _squared(g, x))
    inverse = Elementwise((("sqrt", "x"), ("max", "t0", 1e-6), ("div", 1.0, "t1")))
    return g.add(Multiply(), x, g.add(inverse, total))


def _select(g: TfliteContext, condition: Value, a: Value, b: Value) -> Value:
    if condition.rank == 1 and a.rank > 1:
        condition = g.reshape(condition, (-1, *(1,) * (a.rank - 1)))
    return g.add(Where(), condition, a, b)


def _floored(op: Op, g: TfliteContext, a: Value, b: Value) -> Value:
    if g.operator.outputs[0].scale is not None:
        raise QjaxError(f"it divides raw codes, whatever their scales. {RUN_OUTSIDE}")
    return g.add(op, a, b)


def _cast(g: TfliteContext, x: Value) -> Value:
    if any(tensor.scale is not None for tensor in (*g.operator.inputs, *g.operator.outputs)):
        raise QjaxError("it reads or writes raw codes, which qjax understands only in a table lookup.")
    return operators.cast(g, x, real_dtype(g.operator.outputs[0]))


CONVERTERS: dict[str, Converter] = {
    **{code: partial(_plain, op) for code, op in (FUNCTIONS | PLAIN).items()},
    **{code: partial(_reduce, kind) for code, kind in (REDUCTIONS | {"REDUCE_PROD": None}).items()},
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), _conv),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), _resize),
    **dict.fromkeys(("QUANTIZE", "DEQUANTIZE"), partial(_plain, Requantize())),
    "TRANSPOSE_CONV": _transpose_conv,
    "Convolution2DTransposeBias": _mediapipe_transpose_conv,
    "FULLY_CONNECTED": _fully_connected,
    "BATCH_MATMUL": _batch_matmul,
    "AVERAGE_POOL_2D": partial(_pool, AveragePool),
    "MAX_POOL_2D": partial(_pool, MaxPool),
    "LOCAL_RESPONSE_NORMALIZATION": _local_response_norm,
    "LOOKUP": _lookup,
    "CUMSUM": _cumulative_sum,
    "ARG_MAX": lambda g, x, axis: g.add(ArgMax(known(axis)[0]), x),
    "ARG_MIN": lambda g, x, axis: g.add(ArgMax(known(axis)[0], minimum=True), x),
    "SOFTMAX": _softmax,
    "LEAKY_RELU": lambda g, x: _plain(Elementwise.of("leaky_relu", g.option("alpha")), g, x),
    "GELU": lambda g, x: _plain(Elementwise.of("gelu_tanh" if g.option("approximate") else "gelu"), g, x),
    "SQUARED_DIFFERENCE": lambda g, a, b: _squared(g, g.add(Subtract(), a, b)),
    "L2_NORMALIZATION": _l2_normalization,
    "ADD_N": lambda g, *inputs: operators.fold(g, Add(), inputs),
    "SELECT": _select,
    "DIV": operators.divide,
    "FLOOR_DIV": partial(_floored, Quotient()),
    "FLOOR_MOD": partial(_floored, Remainder()),
    "CAST": _cast,
}
