"""Converters for activations, arithmetic, comparisons and reductions."""

import math
from functools import reduce
from typing import Any

import numpy as np

from qjax.formats.onnx.context import Context, converts, floats
from qjax.formats.onnx.values import Value, dtype_of, listed, refuse_if
from qjax.ops.arithmetic import Add, Divide, Maximum, Minimum, Multiply, Power, PRelu, Subtract
from qjax.ops.discrete import ArgMax, Cast, Compare
from qjax.ops.elementwise import Elementwise
from qjax.ops.indexing import CumulativeSum, GatherElements, TopIndices
from qjax.ops.movement import Slice
from qjax.ops.pooling import Mean, ReduceMax, ReduceMin, Sum
from qjax.ops.requantize import Where
from qjax.ops.softmax import LogSoftmax, Softmax

_FUNCTIONS = {
    **{name: Elementwise.of(name.lower()) for name in ("Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Round")},
    **{name: Elementwise.of(name.lower()) for name in ("Sigmoid", "Sin", "Softplus", "Sqrt", "Tanh")},
    "HardSwish": Elementwise.of("hard_swish"),
    "Mish": Elementwise((("softplus", "x"), ("tanh", "t0"), ("mul", "x", "t1"))),
    "Reciprocal": Elementwise((("div", 1.0, "x"),)),
    "Relu": Elementwise.of("clip", 0, math.inf),
    "Softsign": Elementwise((("abs", "x"), ("add", "t0", 1.0), ("div", "x", "t1"))),
}
_BINARY = {
    "Add": Add(),
    "And": Compare("and"),
    "Equal": Compare("eq"),
    "Greater": Compare("gt"),
    "GreaterOrEqual": Compare("ge"),
    "Less": Compare("lt"),
    "LessOrEqual": Compare("le"),
    "Max": Maximum(),
    "Min": Minimum(),
    "Mul": Multiply(),
    "Or": Compare("or"),
    "PRelu": PRelu(),
    "Sub": Subtract(),
    "Sum": Add(),
    "Xor": Compare("ne"),
}


@converts(*_FUNCTIONS)
def function(g: Context, x: Value) -> Value:
    return g.add(_FUNCTIONS[g.node.op_type], floats(x))


@converts("Abs", "Neg", "Not", "Sign")
def function_of_any_type(g: Context, x: Value) -> Value:
    return g.add(Elementwise.of(g.node.op_type.lower()), x)


@converts("LeakyRelu")
def leaky_relu(g: Context, x: Value, *, alpha: float = 0.01) -> Value:
    return g.function(x, "leaky_relu", alpha)


@converts("Elu")
def elu(g: Context, x: Value, *, alpha: float = 1.0) -> Value:
    return g.function(x, "elu", alpha)


@converts("Selu")
def selu(
    g: Context, x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Value:
    return g.function(g.function(x, "elu", alpha), "mul", gamma)


@converts("Celu")
def celu(g: Context, x: Value, *, alpha: float = 1.0) -> Value:
    refuse_if(alpha <= 0, "an alpha that is not positive")
    return g.add(Elementwise((("div", "x", alpha), ("elu", "t0", 1.0), ("mul", "t1", alpha))), x)


@converts("HardSigmoid")
def hard_sigmoid(g: Context, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return g.function(x, "hard_sigmoid", alpha, beta)


@converts("ThresholdedRelu")
def thresholded_relu(g: Context, x: Value, *, alpha: float = 1.0) -> Value:
    return g.add(Elementwise((("gt", "x", alpha), ("where", "t0", "x", 0.0))), x)


@converts("Gelu")
def gelu(g: Context, x: Value, *, approximate: str = "none") -> Value:
    return g.function(x, {"none": "gelu", "tanh": "gelu_tanh"}[approximate])


@converts("Swish")
def swish(g: Context, x: Value, *, alpha: float = 1.0) -> Value:
    return g.add(Elementwise((("mul", "x", alpha), ("sigmoid", "t0"), ("mul", "x", "t1"))), x)


@converts("Clip")
def clip(g: Context, x: Value, min: Any = None, max: Any = None) -> Value:
    bounds = [
        bound if bound is None or isinstance(bound, Value) else Value.known(bound) for bound in (min, max)
    ]
    if x.real and all(bound is None or bound.constant for bound in bounds):
        (lo,), (hi,) = listed(bounds[0], "a bound") or [-math.inf], listed(bounds[1], "a bound") or [math.inf]
        # Exporters write the largest float for an open end.
        lo, hi = (bound if abs(bound) < 3e38 else math.copysign(math.inf, bound) for bound in (lo, hi))
        return g.function(x, "clip", np.minimum(lo, hi), hi)
    for op, bound in zip((Maximum(), Minimum()), bounds, strict=True):
        x = x if bound is None else g.add(op, x, bound)
    return x


@converts(*_BINARY)
def binary(g: Context, *inputs: Value) -> Value:
    return reduce(lambda a, b: g.add(_BINARY[g.node.op_type], a, b), inputs)


@converts("Mean")
def mean(g: Context, *inputs: Value) -> Value:
    return g.function(reduce(lambda a, b: g.add(Add(), a, b), inputs), "div", len(inputs))


@converts("Div")
def divide(g: Context, a: Value, b: Value) -> Value:
    if a.real and b.constant and a.data is None and math.prod(b.shape) > 1:
        # A product has an integer form, and a quotient of two tensors has none.
        return g.add(Multiply(), a, g.add(Divide(), Value.known(np.float32(1)), b))
    quotient = g.add(Divide(), a if a.data is not None and b.data is not None else floats(a), b)
    return quotient if a.real or quotient.symbolic else g.add(Cast(a.dtype.name), quotient)


@converts("Mod")
def modulo(g: Context, a: Value, b: Value, *, fmod: int = 0) -> Value:
    refuse_if(
        a.data is None or b.data is None or (fmod and (a.symbolic or b.symbolic)), "a remainder of data"
    )
    with np.errstate(all="ignore"):
        return Value.known((np.fmod if fmod else np.mod)(np.asarray(a.data), np.asarray(b.data)))


@converts("Pow")
def power(g: Context, x: Value, exponent: Value) -> Value:
    return g.add(Power(), floats(x), exponent if exponent.real else g.add(Cast("float32"), exponent))


@converts("IsNaN")
def is_nan(g: Context, x: Value) -> Value:
    return g.add(Compare("ne"), x, x)


@converts("Where")
def where(g: Context, condition: Value, a: Value, b: Value) -> Value:
    return g.add(Where(), condition, a, b)


def _cast(g: Context, x: Value, dtype: np.dtype) -> Value:
    if x.data is None:  # graphs compute in float32 and index in int32
        dtype = np.dtype(np.float32 if dtype.kind == "f" else np.int32 if dtype == np.int64 else dtype)
    if x.dtype == dtype:
        return x
    return g.add(Cast("float32" if dtype.kind == "f" else dtype.name), x)


@converts("Cast")
def cast(g: Context, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return _cast(g, x, dtype_of(to))


@converts("CastLike")
def cast_like(g: Context, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return _cast(g, x, like.dtype)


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
        return g.add(Mean(over, keep), floats(x))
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
