"""Converters for the operators that work along whole axes: softmax, reductions and ranking."""

from typing import Any

import numpy as np

from qjax.importers.onnx.context import Context, converts
from qjax.importers.onnx.values import Value, listed, refuse_if
from qjax.ops.arithmetic import Add, Multiply, Subtract
from qjax.ops.discrete import ArgMax
from qjax.ops.division import WholeMean
from qjax.ops.elementwise import Elementwise
from qjax.ops.indexing import CumulativeSum, GatherElements, TopIndices
from qjax.ops.movement import Slice
from qjax.ops.pooling import Mean, ReduceMax, ReduceMin, Sum
from qjax.ops.softmax import LogSoftmax, Softmax


@converts("Softmax", "LogSoftmax")
def softmax(g: Context, x: Value, *, axis: int | None = None) -> Value:
    op = Softmax if g.node.op_type == "Softmax" else LogSoftmax
    axis = x.axis(axis if axis is not None else 1 if g.opset < 13 else -1)
    if g.opset >= 13 or axis == x.rank - 1 or all(size == 1 for size in g.sizes(x)[axis + 1 :]):
        return g.add(op(axis), x)
    # Older opsets normalize over all axes from `axis` on.
    sizes = g.sizes(x)
    return g.reshape(g.add(op(axis), g.reshape(x, (*sizes[:axis], -1))), sizes)


@converts(
    *(
        f"Reduce{name}"
        for name in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
    )
)
def reduction(
    g: Context, x: Value, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    name, keep = g.node.op_type.removeprefix("Reduce"), bool(keepdims)
    every = () if noop_with_empty_axes else range(x.rank)
    over = tuple(sorted(x.axis(axis) for axis in listed(axes, "an axis") or every))
    refuse_if(0 in x.shape and all(isinstance(size, int) for size in g.sizes(x)), "an empty tensor")
    if name == "Prod":
        refuse_if(x.data is None, "a product of data")
        return Value.known(np.prod(np.asarray(x.data), over, keepdims=keep))  # type: ignore[call-overload]
    if name in ("Max", "Min", "Sum"):
        return g.add({"Max": ReduceMax, "Min": ReduceMin, "Sum": Sum}[name](over, keep), x)
    if name == "Mean":
        return g.add((Mean if x.real else WholeMean)(over, keep), x)
    if name == "LogSumExp":
        # The floor keeps a row of -inf from giving NaN.
        peak = g.function(g.add(ReduceMax(over, True), x), "clip", -3e38, 3e38)
        total = g.function(g.add(Sum(over, keep), g.function(g.add(Subtract(), x, peak), "exp")), "log")
        return g.add(Add(), total, g.reshape(peak, g.sizes(total)))
    before, after = {
        "L1": ("abs", ""),
        "L2": ("square", "sqrt"),
        "LogSum": ("", "log"),
        "SumSquare": ("square", ""),
    }[name]
    total = g.add(Sum(over, keep), g.function(x, before) if before else x)
    return g.function(total, after) if after else total


@converts("LpNormalization")
def lp_normalization(g: Context, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    total = g.add(Sum((x.axis(axis),), True), g.function(x, {1: "abs", 2: "square"}[p]))
    inverse = Elementwise((("pow", "x", -1 / p), ("gt", "x", 0.0), ("where", "t1", "t0", 0.0)))
    return g.add(Multiply(), x, g.add(inverse, total))


def _reversed(g: Context, x: Value, axis: int) -> Value:
    return g.add(Slice((*((None, None, None),) * axis, (None, None, -1))), x)


@converts("ArgMax", "ArgMin")
def arg_extreme(
    g: Context, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    op = ArgMax(x.axis(axis), bool(keepdims), minimum=g.node.op_type == "ArgMin")
    if not select_last_index:
        return g.add(op, x)
    return g.add(Subtract(), Value.known(g.sizes(x)[axis] - 1), g.add(op, _reversed(g, x, op.axis)))


@converts("TopK")
def top_k(g: Context, x: Value, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Value]:
    (count,) = listed(k, "a count", sizes=True)
    if g.example(count) > x.shape[axis]:
        raise ValueError(f"it takes {g.example(count)} of {x.shape[axis]} values")
    indices = g.add(TopIndices(count, x.axis(axis), bool(largest)), x)
    return [g.add(GatherElements(x.axis(axis)), x, indices), indices]


@converts("CumSum")
def cumulative_sum(g: Context, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    refuse_if(exclusive, "exclusive=1")
    op = CumulativeSum(x.axis(listed(axis, "an axis")[0]))
    return _reversed(g, g.add(op, _reversed(g, x, op.axis)), op.axis) if reverse else g.add(op, x)
