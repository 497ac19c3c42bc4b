"""Converters for functions of one value."""

import math
from typing import Any

import numpy as np

from qjax.importers.onnx.context import Context, converts, floats
from qjax.importers.onnx.values import Value, listed, refuse_if
from qjax.ops.arithmetic import Maximum, Minimum
from qjax.ops.elementwise import Elementwise

_FUNCTIONS = {
    **{name: Elementwise.of(name.lower()) for name in ("Ceil", "Cos", "Erf", "Exp", "Log", "Round")},
    **{name: Elementwise.of(name.lower()) for name in ("Sigmoid", "Sin", "Softplus", "Sqrt", "Tanh")},
    "HardSwish": Elementwise.of("hard_swish"),
    "Mish": Elementwise((("softplus", "x"), ("tanh", "t0"), ("mul", "x", "t1"))),
    "Reciprocal": Elementwise((("div", 1.0, "x"),)),
    "Relu": Elementwise.of("clip", 0, math.inf),
    "Softsign": Elementwise((("abs", "x"), ("add", "t0", 1.0), ("div", "x", "t1"))),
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
