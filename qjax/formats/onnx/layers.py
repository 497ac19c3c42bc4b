"""Converters for products, convolutions, pooling and normalization."""

import math
import string

import numpy as np

from qjax.formats.onnx.context import Context, converts, floats
from qjax.formats.onnx.values import Value, refuse_if
from qjax.ops.arithmetic import Add, Multiply, Subtract
from qjax.ops.batch_norm import BatchNorm
from qjax.ops.conv import Conv
from qjax.ops.dense import Dense, MatMul
from qjax.ops.movement import Slice
from qjax.ops.normalize import InstanceNorm, LocalResponseNorm
from qjax.ops.pooling import AveragePool, MaxPool, Mean, ReduceMax, Sum
from qjax.ops.window import Padding, spans

Ints = list[int] | None

_AUTO_PADS = {"VALID": "VALID", "SAME_UPPER": "SAME", "SAME_LOWER": "SAME_LOWER"}


@converts("MatMul")
def matmul(g: Context, a: Value, b: Value) -> Value:
    floats(a)
    if b.rank == 1:
        product = matmul(g, a, g.reshape(b, (-1, 1)))
        return g.reshape(product, g.sizes(product)[:-1])
    if b.constant and b.rank == 2:
        return g.add(Dense(), a, b)
    if a.rank == 1:
        product = g.add(MatMul(), g.reshape(a, (1, -1)), b)
        *batch, _, columns = g.sizes(product)
        return g.reshape(product, (*batch, columns))
    return g.add(MatMul(), a, b)


def _scaled(g: Context, x: Value, factor: float) -> Value:
    return x if factor == 1 else g.add(Multiply(), x, Value.known(np.float32(factor)))


def _swapped(g: Context, x: Value) -> Value:
    return g.transpose(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))


@converts("Gemm")
def gemm(
    g: Context,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    a, b = (_swapped(g, x) if flag else x for x, flag in ((a, transA), (b, transB)))
    product = matmul(g, a, _scaled(g, b, alpha)) if b.constant else _scaled(g, matmul(g, a, b), alpha)
    return product if c is None or beta == 0 else g.add(Add(), product, _scaled(g, c, beta))


def _labels(equation: str, operands: tuple[Value, ...]) -> tuple[list[str], str]:
    """The labels of each operand's axes and of the result's, with digits for those of an ellipsis."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    hidden = [x.rank - len(term) + 3 if "..." in term else 0 for term, x in zip(terms, operands, strict=True)]
    digits = string.digits[: max(hidden)]
    if not arrow:
        result = "..." + "".join(
            sorted(label for label in left if label.isalpha() and left.count(label) == 1)
        )
    terms = [
        term.replace("...", digits[len(digits) - count :]) for term, count in zip(terms, hidden, strict=True)
    ]
    return terms, result.replace("...", digits)


@converts("Einsum")
def einsum(g: Context, *operands: Value, equation: str) -> Value:
    terms, result = _labels(equation, operands)
    refuse_if(
        len(terms) > 2 or any(len(set(term)) < len(term) for term in terms), f"the equation {equation!r}"
    )
    values = []
    for index, (term, x) in enumerate(zip(terms, operands, strict=True)):
        elsewhere = result + "".join(terms[:index] + terms[index + 1 :])
        lone = tuple(axis for axis, label in enumerate(term) if label not in elsewhere)
        values.append(g.add(Sum(lone), x) if lone else x)
        terms[index] = "".join(label for label in term if label in elsewhere)
    x, labels = _contract(g, values, terms, result) if values[1:] else (values[0], terms[0])
    return g.transpose(x, [labels.index(label) for label in result])


def _contract(g: Context, values: list[Value], terms: list[str], result: str) -> tuple[Value, str]:
    """Two operands as one batched matrix product, and the labels of its axes."""
    left, right = terms
    batch = [label for label in left if label in right and label in result]
    summed = [label for label in left if label not in result]
    rows, columns = ([label for label in own if label not in other] for own, other in (terms, terms[::-1]))
    matrices, kept = [], []
    for x, term, groups in zip(values, terms, ((rows, summed), (summed, columns)), strict=True):
        size = dict(zip(term, g.sizes(x), strict=True))
        x = g.transpose(x, [term.index(label) for label in batch + groups[0] + groups[1]])
        merged = [math.prod(size[label] for label in group) for group in groups]
        matrices.append(g.reshape(x, [*(size[label] for label in batch), *merged]))
        kept += [size[label] for label in term if label in rows + columns]
    product = matmul(g, *matrices)
    return g.reshape(product, g.sizes(product)[:-2] + kept), "".join(batch + rows + columns)


def _per_axis(x: Value, values: Ints, default: int = 1) -> tuple[int, ...]:
    return tuple(values or (default,) * (x.rank - 2))


def _padding(x: Value, auto_pad: str, pads: Ints) -> Padding:
    if auto_pad not in ("NOTSET", ""):
        return _AUTO_PADS[auto_pad]
    pads = pads or [0] * (2 * x.rank - 4)
    return tuple(zip(pads[: x.rank - 2], pads[x.rank - 2 :], strict=True))


@converts("Conv")
def conv(
    g: Context,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    op = Conv(_per_axis(x, strides), _padding(x, auto_pad, pads), _per_axis(x, dilations), group)
    return g.channels_last(op, floats(x), g.transpose(w, (*range(2, w.rank), 1, 0)), *filter(None, [bias]))


@converts("ConvTranspose")
def conv_transpose(
    g: Context,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    """A convolution of the dilated input with the mirrored window. ONNX's pads crop its full result."""
    inputs, outputs, *window = w.shape
    steps, gaps, extra = _per_axis(x, strides), _per_axis(x, dilations), _per_axis(x, output_padding, 0)
    reach, crops = spans(window, gaps), _padding(x, auto_pad, pads)
    if output_shape:
        sizes = g.sizes(x)[2:]
        refuse_if(not all(isinstance(size, int) for size in sizes), "output_shape with a free image size")
        totals = np.multiply(steps, np.subtract(sizes, 1)) + extra + reach - output_shape[-len(window) :]
    else:
        totals = np.add(extra, reach) - steps
        refuse_if(
            crops in ("SAME", "SAME_LOWER") and totals.min() < 0, "auto_pad with a stride beyond the window"
        )
    if output_shape or isinstance(crops, str):
        totals = totals * bool(output_shape or crops != "VALID")
        firsts = np.maximum(totals // 2 if crops == "SAME" else totals - totals // 2, 0)
        crops = tuple(zip(firsts.tolist(), (totals - firsts).tolist(), strict=True))
    padding = tuple(
        (span - 1 - before, span - 1 - after + more)
        for span, (before, after), more in zip(reach, crops, extra, strict=True)
    )
    name = w.name
    w = g.transpose(
        g.reshape(w, (group, inputs // group, outputs, *window)), (*range(3, w.rank + 1), 1, 0, 2)
    )
    w = g.add(Slice(((None, None, -1),) * len(window)), g.reshape(w, (*window, inputs // group, -1)))
    w.name = name
    op = Conv((1,) * len(window), padding, gaps, group, input_dilation=steps)
    return g.channels_last(op, floats(x), w, *filter(None, [bias]))


@converts("MaxPool", "AveragePool")
def pool(
    g: Context,
    x: Value,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
) -> Value:
    padding, gaps = (
        _padding(x, auto_pad, pads),
        tuple(dilations) if max(dilations or [1]) > 1 and dilations else None,
    )
    geometry = (tuple(kernel_shape), _per_axis(x, strides), padding, gaps, bool(ceil_mode))
    if g.node.op_type == "MaxPool":
        return g.channels_last(MaxPool(*geometry), x)
    # ONNX's tests and ONNX Runtime differ here.
    refuse_if(gaps and ceil_mode and count_include_pad, "dilation with ceil_mode and count_include_pad")
    return g.channels_last(AveragePool(*geometry, count_padding=bool(count_include_pad)), floats(x))


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(g: Context, x: Value) -> Value:
    reduction = Mean if g.node.op_type == "GlobalAveragePool" else ReduceMax
    return g.channels_last(reduction(tuple(range(1, x.rank - 1)), keepdims=True), floats(x))


@converts("BatchNormalization")
def batch_norm(
    g: Context,
    x: Value,
    *statistics: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Value:
    refuse_if(training_mode or any(g.node.output[1:]), "training mode")
    refuse_if(not spatial, "spatial=0")
    return g.channels_last(BatchNorm(epsilon), x, *statistics)


@converts("InstanceNormalization")
def instance_norm(g: Context, x: Value, gamma: Value, beta: Value, *, epsilon: float = 1e-5) -> Value:
    return g.channels_last(InstanceNorm(epsilon), x, gamma, beta)


@converts("LRN")
def local_response_norm(
    g: Context, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    return g.channels_last(LocalResponseNorm(size, alpha / size, beta, bias), x)


@converts("LayerNormalization", "RMSNormalization")
def layer_norm(
    g: Context,
    x: Value,
    gamma: Value,
    beta: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    axes = tuple(range(x.axis(axis), x.rank))
    statistics = []
    if g.node.op_type == "LayerNormalization":
        statistics.append(g.add(Mean(axes, keepdims=True), x))
        x = g.add(Subtract(), x, statistics[0])
    variance = g.add(Mean(axes, keepdims=True), g.function(x, "square"))
    statistics.append(g.function(g.function(variance, "add", epsilon), "rsqrt"))
    y = g.add(Multiply(), g.add(Multiply(), x, statistics[-1]), gamma)
    return [y if beta is None else g.add(Add(), y, beta), *statistics]


@converts("GroupNormalization")
def group_norm(
    g: Context,
    x: Value,
    gamma: Value,
    beta: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    refuse_if(g.opset < 21, "the withdrawn definition before opset 21")
    sizes, ones = g.sizes(x), np.ones(num_groups, np.float32)
    groups = g.reshape(x, (sizes[0], num_groups, -1))
    y = g.reshape(instance_norm(g, groups, Value.known(ones), Value.known(0 * ones), epsilon=epsilon), sizes)
    gamma, beta = (g.reshape(vector, (-1, *(1,) * (x.rank - 2))) for vector in (gamma, beta))
    return g.add(Add(), g.add(Multiply(), y, gamma), beta)
