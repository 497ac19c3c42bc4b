"""The values that pass between the operators of a file, and the evaluation of those that need no data.

Shape arithmetic is done in NumPy, on arrays of objects where a `Size` stands for the length of a free axis.
"""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import jax
import numpy as np

from qjax.errors import QjaxError
from qjax.graph.op import Op
from qjax.graph.size import Size, largest, measured_tensors, smallest
from qjax.limits import check_tensor


class Unsupported(QjaxError):
    """A valid use of an operator that the importer does not cover."""


def refuse_if(condition: Any, what: str) -> None:
    if condition:
        raise Unsupported(f"{what} is not supported")


@dataclass(eq=False)
class Value:
    """A file's tensor. `data` is set if it is known without running; `tensor` once it is in the graph."""

    name: str
    shape: tuple[int, ...]  # on the example inputs
    dtype: np.dtype
    data: np.ndarray | None = None
    tensor: str | None = None
    view_of: tuple[Op, "Value"] | None = None  # how a constant is a rearrangement of another

    @staticmethod
    def known(data: Any, name: str = "") -> "Value":
        array = np.asarray(data)
        if array.dtype == object and not any(isinstance(item, Size | Scaled) for item in array.flat):
            array = np.array(array.tolist(), None if array.size else np.int64).reshape(array.shape)
        if array.dtype != object:
            return Value(name, array.shape, array.dtype, array)
        real = any(isinstance(item, Scaled) for item in array.flat)
        return Value(name, array.shape, np.dtype(np.float32 if real else np.int64), array)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def real(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def symbolic(self) -> bool:
        return self.data is not None and self.data.dtype == object

    @property
    def constant(self) -> bool:
        return self.data is not None and not self.symbolic

    def axis(self, axis: int, added: int = 0) -> int:
        """An axis counted from the front, once `added` more have been inserted."""
        if not -self.rank - added <= axis < self.rank + added:
            raise ValueError(f"axis {axis} is out of range")
        return axis % (self.rank + added)


@dataclass(frozen=True)
class Scaled:
    """A size in floating point, times an exact factor: how exporters write `floor(height * 2.0)`."""

    size: Size
    factor: Fraction = Fraction(1)

    def __mul__(self, other: Any) -> "Scaled":
        # Other factors round in float32, so that the exact product could floor differently.
        if not isinstance(other, int | float) or Fraction(other).denominator > 256:
            raise TypeError("inexact factor")
        return Scaled(self.size, self.factor * Fraction(other))

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> "Scaled":
        return Scaled(self.size, self.factor / (Scaled(self.size) * other).factor)

    def __floor__(self) -> "Scaled":
        return Scaled(self.size * self.factor.numerator // self.factor.denominator)

    def __ceil__(self) -> "Scaled":
        numerator, denominator = self.factor.as_integer_ratio()
        return Scaled((self.size * numerator + denominator - 1) // denominator)


def floats(x: Value) -> Value:
    """`x`, for an operator that is only covered in floating point."""
    refuse_if(not x.real, f"the type {x.dtype}")
    return x


def listed(value: Any, what: str, sizes: bool = False) -> list[Any]:
    """An attribute, or the input that stands in its place, as a list. It may be absent."""
    if not isinstance(value, Value):
        return [] if value is None else np.ravel(value).tolist()
    refuse_if(value.data is None, f"{what} that depends on the data")
    refuse_if(value.symbolic and not sizes, f"{what} that depends on a free axis")
    return np.ravel(np.asarray(value.data)).tolist()


def _towards_zero(a: Any, b: Any) -> Any:
    """`a / b` as C rounds it, for ints and sizes, whose own division rounds down."""
    if (sign := largest(smallest(b, 1), -1)) != 1:
        a, b = a * sign, b * sign
    return largest(a, 0) // b - largest(0 - a, 0) // b


def _each(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _cast(op: Any, x: np.ndarray) -> np.ndarray:
    def cast(item: Any) -> Any:
        if not isinstance(item, Size | Scaled):
            return np.asarray(item).astype(op.dtype).item()
        scaled = item if isinstance(item, Scaled) else Scaled(item)
        if np.dtype(op.dtype).kind == "f":
            return scaled
        if op.dtype not in ("int32", "int64"):
            raise TypeError("a size may not fit")
        return scaled.size if scaled.factor == 1 else scaled.__floor__().size

    return _each(cast, x) if x.dtype == object else x.astype(op.dtype)


def _quotient(op: Any, a: np.ndarray, b: np.ndarray) -> Any:
    if a.dtype.kind == "f" and b.dtype.kind == "f":
        return op.apply(a, b)
    whole = _each(operator.floordiv if op.floored else _towards_zero, a, b)
    return whole if object in (a.dtype, b.dtype) else whole.astype(a.dtype)


def _equal(a: Any, b: Any) -> bool:
    """Exporters compare shapes with -1, which no length is. Other comparisons wait for the inputs."""
    if a == b or not any(isinstance(item, Size | Scaled) for item in (a, b)) or -1 in (a, b):
        return bool(a == b)
    raise TypeError("not known yet")


def _concat(op: Any, *arrays: np.ndarray) -> np.ndarray:
    return np.concatenate([array for array in arrays if array.size] or arrays, op.axis)


def _as_it_is(op: Op, *arrays: Any) -> Any:
    return op.apply(*arrays)


# In NumPy, since it keeps 64-bit integers and compiles nothing.
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("add", "subtract", "multiply", "reshape", "transpose", "slice"), _as_it_is),
    "broadcast": lambda op, x: np.broadcast_to(x, np.broadcast_shapes(x.shape, op.shape)),
    "cast": _cast,
    "concat": _concat,
    "divide": lambda op, a, b: a / b,
    "gather": lambda op, x, indices: np.take(x, indices, op.axis),
    "quotient": _quotient,
    "remainder": lambda op, a, b: a % b,
    "where": lambda op, *arrays: np.where(*arrays),
}
_ON_SIZES: dict[Any, Callable[..., Any]] = {
    "eq": lambda op, a, b: _each(_equal, a, b),
    "maximum": lambda op, a, b: _each(largest, a, b),
    "minimum": lambda op, a, b: _each(smallest, a, b),
    (("neg", "x"),): lambda op, x: _each(operator.mul, x, np.asarray(-1)),
    (("floor", "x"),): lambda op, x: _each(lambda item: item.__floor__() * 1.0, x),
    (("ceil", "x"),): lambda op, x: _each(lambda item: item.__ceil__() * 1.0, x),
}


def _result_shape(op: Op, arrays: list[Any]) -> tuple[int, ...]:
    with suppress(TypeError, ValueError, IndexError):  # NumPy may still manage, or will say why not.
        return jax.eval_shape(op.apply, *arrays).shape
    return ()


def evaluate(op: Op, inputs: Sequence[Value]) -> Any:
    """The op's result, or None if it has to wait for the model's inputs."""
    if op.varies or any(value.data is None for value in inputs) or any(True for _ in measured_tensors(op)):
        return None
    arrays = [value.data for value in inputs]
    function = _IN_NUMPY.get(op.kind)
    if not any(value.symbolic for value in inputs):
        if op.kind not in ("reshape", "transpose", "slice", "cast"):  # these cannot grow a tensor
            check_tensor("Its result", _result_shape(op, arrays))
        with np.errstate(all="ignore"):
            return (function or _as_it_is)(op, *arrays)
    function = function or _ON_SIZES.get(getattr(op, "steps", getattr(op, "function", op.kind)))
    try:
        return function and function(op, *arrays)
    except TypeError:
        return None
