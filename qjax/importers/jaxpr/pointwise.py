"""Rules for primitives that act on each value alone, and for reductions over whole axes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.graph.op import Op
from qjax.importers.jaxpr.writer import Writer, is_floating, output_shape, rule
from qjax.ops.arithmetic import Add, Divide, Maximum, Minimum, Multiply, Power, Subtract
from qjax.ops.discrete import ArgMax, Cast, Compare
from qjax.ops.division import Quotient
from qjax.ops.elementwise import Elementwise
from qjax.ops.gradients import StopGradient
from qjax.ops.indexing import Arange
from qjax.ops.movement import Reshape
from qjax.ops.pooling import Mean, ReduceMax, ReduceMin, Sum
from qjax.ops.requantize import Where

_BINARY: dict[str, Op] = {
    "add": Add(),
    "add_any": Add(),
    "sub": Subtract(),
    "mul": Multiply(),
    "max": Maximum(),
    "min": Minimum(),
    "pow": Power(),
    **{name: Compare(name) for name in ("gt", "ge", "lt", "le", "eq", "ne")},
}
_UNARY = {
    "logistic": "sigmoid",
    **{name: name for name in ("neg", "abs", "sign", "floor", "ceil", "square", "sqrt", "rsqrt")},
    **{name: name for name in ("exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "erfc")},
}
_REDUCTIONS = {"reduce_sum": Sum, "reduce_max": ReduceMax, "reduce_min": ReduceMin}
_HINTS = ("copy", "device_put", "name", "optimization_barrier", "reshard", "sharding_constraint")


@rule(*_BINARY, broadcasting=True)
def _binary(w: Writer, equation: Any, a: str, b: str) -> str:
    # `jnp.var` divides by a count less zero, which has to stay recognisable as that count.
    of_count = equation.primitive.name == "sub" and a in w.dimension_values
    if of_count and w.is_constant(b) and not w.value(b).any():
        return a
    # `jnp.arange` of a free size is `0 + 1 * iota`.
    neutral = {"add": 0, "mul": 1}.get(equation.primitive.name) if w.made_by(b, Arange) else None
    if w.is_constant(a) and not w.shapes[a] and neutral is not None and w.value(a) == neutral:
        return b
    return w.add_broadcasting(_BINARY[equation.primitive.name], a, b)


@rule(*_UNARY, broadcasting=True)
def _unary(w: Writer, equation: Any, x: str) -> str | None:
    if jnp.issubdtype(equation.invars[0].aval.dtype, jnp.complexfloating):
        return None
    return w.add_broadcasting(Elementwise.of(_UNARY[equation.primitive.name]), x)


@rule("and", "or", "not", broadcasting=True)
def _logical(w: Writer, equation: Any, *inputs: str) -> str | None:
    if equation.invars[0].aval.dtype != bool:
        return None
    name = equation.primitive.name
    return w.add_broadcasting(Elementwise.of(name) if name == "not" else Compare(name), *inputs)


@rule("is_finite", broadcasting=True)
def _is_finite(w: Writer, equation: Any, x: str) -> str:
    return w.add_broadcasting(Elementwise((("abs", "x"), ("lt", "t0", math.inf))), x)


@rule("integer_pow", broadcasting=True)
def _integer_pow(w: Writer, equation: Any, x: str) -> str:
    return w.add_broadcasting(Elementwise.of("pow", equation.params["y"]), x)


@rule("round", broadcasting=True)
def _round(w: Writer, equation: Any, x: str) -> str | None:
    to_even = equation.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    return w.add_broadcasting(Elementwise.of("round"), x) if to_even else None


@rule("clamp", broadcasting=True)
def _clamp(w: Writer, equation: Any, lo: str, x: str, hi: str) -> str:
    return w.add_broadcasting(Minimum(), w.add_broadcasting(Maximum(), x, lo), hi)


@rule("div", broadcasting=True)
def _divide(w: Writer, equation: Any, a: str, b: str) -> str | None:
    if not is_floating(equation.invars[0]):
        return w.add_broadcasting(Quotient(floored=False), a, b) if _is_int32(equation) else None
    # A mean over a free axis can only be seen here, where its divisor is still a symbolic dimension.
    kept = w.made_by(a, Reshape)
    if b in w.dimension_values and (total := w.made_by(kept.inputs[0] if kept else a, Sum)):
        x, axes = total.inputs[0], total.op.axes
        if math.prod(w.shapes[x][axis] for axis in axes) == w.dimension_values[b]:
            return w.reshape(w.add(Mean(axes), x, shape=w.shapes[total.output]), w.shapes[a])
    return w.add_broadcasting(Divide(), a, b)


@rule("rem", broadcasting=True)
def _remainder(w: Writer, equation: Any, a: str, b: str) -> str | None:
    """Of whole numbers, such as a position in a ring buffer."""
    if not _is_int32(equation):
        return None
    whole = w.add_broadcasting(Multiply(), w.add_broadcasting(Quotient(floored=False), a, b), b)
    return w.add_broadcasting(Subtract(), a, whole)


def _is_int32(equation: Any) -> bool:
    return equation.outvars[0].aval.dtype == np.int32


@rule("select_n", broadcasting=True)
def _select(w: Writer, equation: Any, which: str, *cases: str) -> str | None:
    if equation.invars[0].aval.dtype != bool or len(cases) != 2:
        return None
    if w.is_constant(which) and not w.shapes[which]:
        return cases[int(w.value(which))]
    return w.add_broadcasting(Where(), which, cases[1], cases[0])


@rule("convert_element_type", broadcasting=True)
def _cast(w: Writer, equation: Any, x: str) -> str:
    floating = is_floating(equation.outvars[0])
    dtype = np.dtype(np.float32 if floating else jax.dtypes.canonicalize_dtype(equation.params["new_dtype"]))
    source = w.builder.specs[x].dtype
    if source == dtype:
        return x
    if source == np.bool_ and floating:
        return w.add_broadcasting(Where(), x, w.constant(1.0), w.constant(0.0))
    y = w.add_broadcasting(Cast(dtype.name), x)
    if x in w.dimension_values:
        w.dimension_values[y] = w.dimension_values[x]
    return y


@rule("stop_gradient", broadcasting=True)
def _stop_gradient(w: Writer, equation: Any, x: str) -> str:
    return w.add_broadcasting(StopGradient(), x) if is_floating(equation.invars[0]) else x


@rule(*_HINTS, broadcasting=True)
def _unchanged(w: Writer, equation: Any, *inputs: str) -> list[str]:
    return list(inputs)


@rule("dim_as_value")
def _dimension(w: Writer, equation: Any) -> str:
    return w.size_value(equation.params["dim"])


@rule(*_REDUCTIONS)
def _reduce(w: Writer, equation: Any, x: str) -> str:
    axes = tuple(map(int, equation.params["axes"]))
    return w.add(_REDUCTIONS[equation.primitive.name](axes), x, shape=output_shape(equation)) if axes else x


@rule("argmax", "argmin")
def _argmax(w: Writer, equation: Any, x: str) -> str:
    op = ArgMax(int(equation.params["axes"][0]), minimum=equation.primitive.name == "argmin")
    return w.add(op, x, shape=output_shape(equation))
