"""Converters for activations, arithmetic, comparisons and casts."""

import math
from typing import Any

import numpy as np

from qjax.importers import operators
from qjax.importers.onnx.context import OPERATORS, OnnxContext, converts
from qjax.importers.onnx.parse import dtype_of
from qjax.importers.values import Value, floats, listed, refuse_if
from qjax.ops.arithmetic import Add, Maximum, Minimum, Multiply, Power, PRelu, Subtract
from qjax.ops.discrete import Cast, Compare
from qjax.ops.division import Quotient, Remainder
from qjax.ops.elementwise import Elementwise, Step
from qjax.ops.requantize import Where

# Functions that are ours under the same name: those of floats, and those of any type.
_REAL = ("Ceil", "Cos", "Erf", "Exp", "Log", "Round", "Sigmoid", "Sin", "Softplus", "Sqrt", "Tanh")
_ANY = ("Abs", "Neg", "Not", "Sign")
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
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


def _steps(g: OnnxContext, x: Value, *steps: Step) -> Value:
    return g.add(Elementwise(steps), floats(x))


OPERATORS |= dict.fromkeys(_REAL, lambda g, x: g.function(x, g.node.op_type.lower()))
OPERATORS |= dict.fromkeys(_ANY, lambda g, x: g.add(Elementwise.of(g.node.op_type.lower()), x))
OPERATORS |= dict.fromkeys(_BINARY, lambda g, *inputs: operators.fold(g, _BINARY[g.node.op_type], inputs))
OPERATORS |= {
    "Elu": lambda g, x, alpha=1.0: g.function(x, "elu", alpha),
    "Gelu": lambda g, x, approximate="none": g.function(x, _GELUS[approximate]),
    "HardSigmoid": lambda g, x, alpha=0.2, beta=0.5: g.function(x, "hard_sigmoid", alpha, beta),
    "HardSwish": lambda g, x: g.function(x, "hard_swish"),
    "IsNaN": lambda g, x: g.add(Compare("ne"), x, x),
    "LeakyRelu": lambda g, x, alpha=0.01: g.function(x, "leaky_relu", alpha),
    "Mish": lambda g, x: _steps(g, x, ("softplus", "x"), ("tanh", "t0"), ("mul", "x", "t1")),
    "Pow": lambda g, x, y: g.add(Power(), floats(x), y if y.real else g.add(Cast("float32"), y)),
    "Reciprocal": lambda g, x: _steps(g, x, ("div", 1.0, "x")),
    "Relu": lambda g, x: g.function(x, "clip", 0, math.inf),
    "Softsign": lambda g, x: _steps(g, x, ("abs", "x"), ("add", "t0", 1.0), ("div", "x", "t1")),
    "ThresholdedRelu": lambda g, x, alpha=1.0: _steps(g, x, ("gt", "x", alpha), ("where", "t0", "x", 0.0)),
    "Where": lambda g, condition, a, b: g.add(Where(), condition, a, b),
}


@converts("Selu")
def selu(
    g: OnnxContext, x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Value:
    return _steps(g, x, ("elu", "x", alpha), ("mul", "t0", gamma))


@converts("Celu")
def celu(g: OnnxContext, x: Value, *, alpha: float = 1.0) -> Value:
    refuse_if(alpha <= 0, "an alpha that is not positive")
    return _steps(g, x, ("div", "x", alpha), ("elu", "t0", 1.0), ("mul", "t1", alpha))


@converts("Swish")
def swish(g: OnnxContext, x: Value, *, alpha: float = 1.0) -> Value:
    steps = ("mul", "x", alpha), ("sigmoid", "t0"), ("mul", "x", "t1")
    return g.function(x, "silu") if alpha == 1 else _steps(g, x, *steps)


@converts("Clip")
def clip(g: OnnxContext, x: Value, min: Any = None, max: Any = None) -> Value:
    bounds = [end if end is None or isinstance(end, Value) else Value.known(end) for end in (min, max)]
    if x.real and all(bound is None or bound.constant for bound in bounds):
        (lo,), (hi,) = listed(bounds[0], "a bound") or [-math.inf], listed(bounds[1], "a bound") or [math.inf]
        # Exporters write the largest float for an open end.
        lo, hi = (bound if abs(bound) < 3e38 else math.copysign(math.inf, bound) for bound in (lo, hi))
        return g.function(x, "clip", np.minimum(lo, hi), hi)
    for op, bound in zip((Maximum(), Minimum()), bounds, strict=True):
        x = x if bound is None else g.add(op, x, bound)
    return x


@converts("Mean")
def mean(g: OnnxContext, *inputs: Value) -> Value:
    return g.function(operators.fold(g, Add(), inputs), "div", len(inputs))


@converts("Div")
def divide(g: OnnxContext, a: Value, b: Value) -> Value:
    if g.doubles.issuperset(g.node.input):
        g.wide_quotients[g.node.output[0]] = a, b
    return operators.divide(g, a, b)


@converts("Floor")
def floor(g: OnnxContext, x: Value) -> Value:
    """A file divides in float64 because a float32 quotient may round up to a whole number."""
    operands = g.wide_quotients.get(g.node.input[0]) if x.data is None else None
    return g.function(x, "floor") if operands is None else g.add(Quotient(), *operands)


@converts("Mod")
def modulo(g: OnnxContext, a: Value, b: Value, *, fmod: int = 0) -> Value:
    """With `fmod` the result has the sign of `a`, and otherwise that of `b`."""
    if not fmod:
        return g.add(Remainder(), a, b)
    if not a.real:
        return g.add(Subtract(), a, g.add(Multiply(), operators.divide(g, a, b), b))
    rest = g.add(Remainder(), g.function(a, "abs"), g.function(b, "abs"))
    return g.add(Multiply(), rest, g.function(a, "sign"))


@converts("Cast", "CastLike")
def cast(
    g: OnnxContext, x: Value, like: Any = None, *, to: int = 0, saturate: int = 1, round_mode: str = "up"
) -> Value:
    if not like and dtype_of(to) == np.float64:
        g.doubles.add(g.node.output[0])
    return operators.cast(g, x, like.dtype if like else dtype_of(to))
