"""Converters for arithmetic on several tensors, comparisons and casts."""

from functools import reduce

import numpy as np

from qjax.importers.onnx.context import Context, converts, floats
from qjax.importers.onnx.values import Value, dtype_of
from qjax.ops.arithmetic import Add, Divide, Maximum, Minimum, Multiply, Power, PRelu, Subtract
from qjax.ops.discrete import Cast, Compare
from qjax.ops.division import Quotient, Remainder
from qjax.ops.requantize import Where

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


@converts(*_BINARY)
def binary(g: Context, *inputs: Value) -> Value:
    return reduce(lambda a, b: g.add(_BINARY[g.node.op_type], a, b), inputs)


@converts("Mean")
def mean(g: Context, *inputs: Value) -> Value:
    return g.function(reduce(lambda a, b: g.add(Add(), a, b), inputs), "div", len(inputs))


@converts("Div")
def divide(g: Context, a: Value, b: Value) -> Value:
    if not a.real and (a.data is None or b.data is None):
        return g.add(Quotient(floored=False), a, b)
    if g.doubles.issuperset(g.node.input):
        g.wide_quotients[g.node.output[0]] = a, b
    quotient = g.add(Divide(), a, b)
    return quotient if a.real or quotient.symbolic else g.add(Cast(a.dtype.name), quotient)


@converts("Floor")
def floor(g: Context, x: Value) -> Value:
    """A file divides in float64 because a float32 quotient may round up to a whole number."""
    operands = g.wide_quotients.get(g.node.input[0]) if x.data is None else None
    return g.function(x, "floor") if operands is None else g.add(Quotient(), *operands)


@converts("Mod")
def modulo(g: Context, a: Value, b: Value, *, fmod: int = 0) -> Value:
    """With `fmod` the result has the sign of `a`, and otherwise that of `b`."""
    if a.data is not None and b.data is not None and (not fmod or (a.constant and b.constant)):
        with np.errstate(all="ignore"):
            return Value.known((np.fmod if fmod else np.mod)(np.asarray(a.data), np.asarray(b.data)))
    if not fmod:
        return g.add(Remainder(), a, b)
    if not a.real:
        return g.add(Subtract(), a, g.add(Multiply(), g.add(Quotient(floored=False), a, b), b))
    rest = g.add(Remainder(), g.function(a, "abs"), g.function(b, "abs"))
    return g.add(Multiply(), rest, g.function(a, "sign"))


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
    if dtype in (x.dtype, g.builder.specs[g.tensor(x)].dtype if x.data is None else x.dtype):
        return x
    return g.add(Cast("float32" if dtype.kind == "f" else dtype.name), x)


@converts("Cast")
def cast(g: Context, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    if dtype_of(to) == np.float64:
        g.doubles.add(g.node.output[0])
    return _cast(g, x, dtype_of(to))


@converts("CastLike")
def cast_like(g: Context, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return _cast(g, x, like.dtype)
