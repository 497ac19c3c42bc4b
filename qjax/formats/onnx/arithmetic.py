"""Converters for arithmetic on several tensors, comparisons and casts."""

from functools import reduce

import numpy as np

from qjax.formats.onnx.context import Context, converts, floats
from qjax.formats.onnx.values import Value, dtype_of, refuse_if
from qjax.ops.arithmetic import Add, Divide, Maximum, Minimum, Multiply, Power, PRelu, Subtract
from qjax.ops.discrete import Cast, Compare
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
    if dtype in (x.dtype, g.builder.specs[g.tensor(x)].dtype if x.data is None else x.dtype):
        return x
    return g.add(Cast("float32" if dtype.kind == "f" else dtype.name), x)


@converts("Cast")
def cast(g: Context, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return _cast(g, x, dtype_of(to))


@converts("CastLike")
def cast_like(g: Context, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return _cast(g, x, like.dtype)
