"""Converters for the operators that work along whole axes: softmax, reductions and ranking."""

from typing import Any

from qjax.importers import operators
from qjax.importers.onnx.context import OnnxContext, converts
from qjax.importers.values import Value, listed, refuse_if
from qjax.ops.arithmetic import Add, Multiply, Subtract
from qjax.ops.discrete import ArgMax
from qjax.ops.elementwise import Elementwise
from qjax.ops.indexing import CumulativeSum
from qjax.ops.pooling import Mean, ReduceMax, ReduceMin, Sum
from qjax.ops.softmax import LogSoftmax, Softmax


@converts("Softmax", "LogSoftmax")
def softmax(g: OnnxContext, x: Value, *, axis: int | None = None) -> Value:
    op = Softmax if g.node.op_type == "Softmax" else LogSoftmax
    axis = x.axis(axis if axis is not None else 1 if g.opset < 13 else -1)
    if g.opset >= 13 or axis == x.rank - 1 or all(size == 1 for size in g.sizes(x)[axis + 1 :]):
        return g.add(op(axis), x)
    # Older opsets normalize over all axes from `axis` on.
    sizes = g.sizes(x)
    return g.reshape(g.add(op(axis), g.reshape(x, (*sizes[:axis], -1))), sizes)


# Each as a function of the values, the op that reduces them, and a function of the result.
_REDUCTIONS = {
    "ReduceL1": ("abs", Sum, None),
    "ReduceL2": ("square", Sum, "sqrt"),
    "ReduceLogSum": (None, Sum, "log"),
    "ReduceLogSumExp": ("exp", Sum, "log"),
    "ReduceMax": (None, ReduceMax, None),
    "ReduceMean": (None, Mean, None),
    "ReduceMin": (None, ReduceMin, None),
    "ReduceProd": (None, None, None),
    "ReduceSum": (None, Sum, None),
    "ReduceSumSquare": ("square", Sum, None),
}


@converts(*_REDUCTIONS)
def reduction(
    g: OnnxContext, x: Value, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    before, kind, after = _REDUCTIONS[g.node.op_type]
    over, peak = listed(axes, "an axis") or range(0 if noop_with_empty_axes else x.rank), None
    refuse_if(0 in x.shape and all(isinstance(size, int) for size in g.sizes(x)), "an empty tensor")
    if before == "exp":  # The floor keeps a row of -inf from giving NaN.
        peak = g.function(operators.reduction(g, ReduceMax, x, over, True), "clip", -3e38, 3e38)
        x = g.add(Subtract(), x, peak)
    y = operators.reduction(g, kind, g.function(x, before) if before else x, over, bool(keepdims))
    y = g.function(y, after) if after else y
    return g.add(Add(), y, g.reshape(peak, g.sizes(y))) if peak else y


@converts("LpNormalization")
def lp_normalization(g: OnnxContext, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    total = g.add(Sum((x.axis(axis),), True), g.function(x, {1: "abs", 2: "square"}[p]))
    inverse = Elementwise((("pow", "x", -1 / p), ("gt", "x", 0.0), ("where", "t1", "t0", 0.0)))
    return g.add(Multiply(), x, g.add(inverse, total))


@converts("ArgMax", "ArgMin")
def arg_extreme(
    g: OnnxContext, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    op = ArgMax(x.axis(axis), bool(keepdims), minimum=g.node.op_type == "ArgMin")
    if not select_last_index:
        return g.add(op, x)
    return g.add(Subtract(), Value.known(g.sizes(x)[axis] - 1), g.add(op, operators.reverse(g, x, [axis])))


@converts("TopK")
def top_k(
    g: OnnxContext, x: Value, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Value]:
    return operators.top_k(g, x, k, axis, bool(largest))


@converts("CumSum")
def cumulative_sum(g: OnnxContext, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    refuse_if(exclusive, "exclusive=1")
    op = CumulativeSum(x.axis(listed(axis, "an axis")[0]))
    axes = [op.axis] if reverse else []
    return operators.reverse(g, g.add(op, operators.reverse(g, x, axes)), axes)
