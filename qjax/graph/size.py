"""Sizes that are only known once the inputs' shapes are, such as the batch or the sequence length.

Arithmetic keeps a size in one form, a polynomial over its variables and over the quotients and extremes that
do not simplify. So `(2*h) // 2` is `h`, sizes that compare equal are equal on every input, and a size that
turns out not to vary is an int.
"""

import dataclasses
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, Union

from jax.core import max_dim, min_dim

Dim = Union[int, "Size"]
Shape = tuple[Dim, ...]
# A polynomial: the coefficient of each sorted product of factors.
_Terms = dict[tuple["Size", ...], int]

_LONGEST_AXIS = 2**31 - 1
_SIGNS = {"add": " + ", "sub": " - ", "mul": "*"}


def _method(function: Callable[[Any, Any], Dim], reflected: bool = False) -> Callable[["Size", Dim], Any]:
    def method(self: "Size", other: Dim) -> Any:
        other = other if isinstance(other, Size) else operator.index(other)
        return function(other, self) if reflected else function(self, other)

    return method


def _add(a: Dim, b: Dim, sign: int = 1) -> Dim:
    first, second = _terms(a), _terms(b)
    return _from_terms({key: first.get(key, 0) + sign * second.get(key, 0) for key in first | second})


def _multiply(a: Dim, b: Dim) -> Dim:
    terms: Counter[tuple[Size, ...]] = Counter()
    for first, count in _terms(a).items():
        for second, other in _terms(b).items():
            terms[tuple(sorted(first + second, key=str))] += count * other
    return _from_terms(terms)


def _floor_divide(a: Dim, b: Dim) -> Dim:
    if isinstance(b, Size):
        return exact if (exact := _exact_quotient(a, b)) is not None else Size("floordiv", (a, b))
    if b < 0:
        return -a // -b
    terms = _terms(a)
    if next(iter(terms.values())) < 0:  # so that both ways of rounding up agree
        return -((b - 1 - a) // b)
    whole = _from_terms({key: count // b for key, count in terms.items()})
    rest = {key: count % b for key, count in terms.items() if count % b}
    offset = rest.pop((), 0)
    if not rest:
        return whole
    common = math.gcd(b, *rest.values())
    varying: Any = _from_terms({key: count // common for key, count in rest.items()})
    offset, b = offset // common, b // common
    if varying.function == "floordiv" and isinstance(inner := varying.arguments[1], int) and inner > 0:
        return whole + (varying.arguments[0] + offset * inner) // (inner * b)
    return whole + Size("floordiv", (varying + offset, b))


def _remainder(a: Any, b: Any) -> Dim:
    return a - a // b * b


@dataclass(frozen=True)
class Size:
    """An integer expression.

    In an op's attribute it measures the axes of the graph's tensors. In the shape of a tensor it is written
    in the variables of the inputs' shapes, each of which is at least 1.
    """

    function: str  # "axis" of (tensor, axis), "variable" of (name,), or a key of `ARITHMETIC` of two dims
    arguments: tuple[Any, ...]

    @staticmethod
    def of(tensor: str, axis: int) -> "Size":
        return Size("axis", (tensor, axis))

    @staticmethod
    def named(variable: str) -> "Size":
        return Size("variable", (variable,))

    def substituted(self, value_of: Callable[["Size"], Any]) -> Any:
        """The expression with `value_of(leaf)` in place of each axis and variable."""
        if self.function not in ARITHMETIC:
            return value_of(self)
        operands = (x.substituted(value_of) if isinstance(x, Size) else x for x in self.arguments)
        return ARITHMETIC[self.function](*operands)

    def evaluate(self, tensors: Mapping[str, Any]) -> int:
        return self.substituted(lambda leaf: tensors[leaf.arguments[0]].shape[leaf.arguments[1]])

    def renamed(self, names: Mapping[str, str]) -> Dim:
        return self.substituted(
            lambda leaf: Size.of(names.get(leaf.arguments[0], leaf.arguments[0]), leaf.arguments[1])
        )

    def __str__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        if self.function in _SIGNS:
            return _SIGNS[self.function].join(map(str, self.arguments))
        if self.function in ARITHMETIC:
            return "{}({}, {})".format(self.function, *self.arguments)
        return self.arguments[0] if self.function == "variable" else "{}.shape[{}]".format(*self.arguments)

    def __neg__(self) -> Dim:
        return self * -1

    __add__ = __radd__ = _method(_add)
    __mul__ = __rmul__ = _method(_multiply)
    __sub__, __rsub__ = _method(lambda a, b: _add(a, b, -1)), _method(lambda a, b: _add(b, a, -1))
    __floordiv__, __rfloordiv__ = _method(_floor_divide), _method(_floor_divide, reflected=True)
    __mod__, __rmod__ = _method(_remainder), _method(_remainder, reflected=True)


def largest(a: Dim, b: Dim) -> Any:
    if not isinstance(a, Size) and not isinstance(b, Size):
        return max_dim(a, b)  # under `jax.export` they may be JAX's symbolic sizes
    return a if at_least(a, b) else b if at_least(b, a) else Size("max", tuple(sorted((a, b), key=str)))


def smallest(a: Dim, b: Dim) -> Any:
    if not isinstance(a, Size) and not isinstance(b, Size):
        return min_dim(a, b)
    return b if at_least(a, b) else a if at_least(b, a) else Size("min", tuple(sorted((a, b), key=str)))


ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": largest,
    "min": smallest,
}


def at_least(a: Dim, b: Dim) -> bool:
    """Whether `a >= b` is known to hold on every input."""
    return (
        _bounds(a - b)[0] >= 0
        or (isinstance(a, Size) and a.function == "max" and any(at_least(x, b) for x in a.arguments))
        or (isinstance(b, Size) and b.function == "min" and any(at_least(a, x) for x in b.arguments))
    )


def _bounds(size: Dim) -> tuple[float, float]:
    if not isinstance(size, Size):
        return size, size
    if size.function not in ARITHMETIC:
        return int(size.function == "variable"), _LONGEST_AXIS
    first, second = map(_bounds, size.arguments)
    if size.function == "mod" or (size.function == "floordiv" and second[0] < 1):
        reach = max(map(abs, (*first, *second)))
        return (0 if min(*first, *second) >= 0 else -reach), reach
    corners = [ARITHMETIC[size.function](a, b) for a in first for b in second]
    return min(corners), max(corners)


def _terms(size: Dim) -> _Terms:
    """In the order in which `_from_terms` wrote them."""
    if not isinstance(size, Size):
        return {(): size}
    if size.function not in _SIGNS:
        return {(size,): 1}
    first, second = map(_terms, size.arguments)
    if size.function != "mul":
        sign = -1 if size.function == "sub" else 1
        keys = sorted(first | second, key=_rank, reverse=True)
        return {key: first.get(key, 0) + sign * second.get(key, 0) for key in keys}
    return _terms(_multiply(*size.arguments)) if len(first) * len(second) > 1 else _product(first, second)


def _product(first: _Terms, second: _Terms) -> _Terms:
    (a, count), (b, other) = *first.items(), *second.items()
    return {tuple(sorted(a + b, key=str)): count * other}


def _rank(factors: tuple[Size, ...]) -> tuple[int, list[str]]:
    return len(factors), list(map(str, factors))


def _from_terms(terms: Mapping[tuple[Size, ...], int]) -> Dim:
    total: Dim = 0
    for factors in sorted(filter(terms.__getitem__, terms), key=_rank, reverse=True):
        count = abs(terms[factors]) if total else terms[factors]
        parts: list[Any] = [count, *factors] if count != 1 or not factors else list(factors)
        term = reduce(lambda a, b: Size("mul", (a, b)), parts)
        total = Size("add" if terms[factors] > 0 else "sub", (total, term)) if total else term
    return total


def _exact_quotient(a: Dim, b: Size) -> Dim | None:
    """Long division of polynomials, if it leaves nothing."""
    quotient: Dim = 0
    divisor, count = next(iter(_terms(b).items()))
    while a != 0:
        factors, leading = next(iter(_terms(a).items()))
        if Counter(divisor) - Counter(factors) or leading % count:
            return None
        term = _from_terms({tuple((Counter(factors) - Counter(divisor)).elements()): leading // count})
        quotient, a = quotient + term, a - term * b
    return quotient


def leaves(value: Any) -> Iterator[Size]:
    """The axes and variables that the sizes in an op, a tuple or a size are made of."""
    if isinstance(value, Size) and value.function not in ARITHMETIC:
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from leaves(item)
    elif dataclasses.is_dataclass(value):
        yield from leaves(tuple(getattr(value, field.name) for field in dataclasses.fields(value)))


def measured_tensors(value: Any) -> Iterator[str]:
    """The tensors whose shapes the sizes in an op, a tuple or a size depend on."""
    return (leaf.arguments[0] for leaf in leaves(value) if leaf.function == "axis")


def map_sizes(value: Any, function: Callable[[Size], Any]) -> Any:
    """An op or a tuple with `function` applied to each size in it."""
    if isinstance(value, Size):
        return function(value)
    if next(leaves(value), None) is None:
        return value
    if isinstance(value, tuple):
        return tuple(map_sizes(item, function) for item in value)
    changes = {
        field.name: map_sizes(getattr(value, field.name), function) for field in dataclasses.fields(value)
    }
    return dataclasses.replace(value, **changes)


def substituted(value: Any, value_of: Callable[[Size], Any]) -> Any:
    """An op, a tuple or a size with `value_of(leaf)` in place of each axis and variable."""
    return map_sizes(value, lambda size: size.substituted(value_of))


def shape_text(shape: Shape) -> str:
    return f"({', '.join(map(str, shape))})"
