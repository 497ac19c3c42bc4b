"""Sizes that are only known once the inputs' shapes are, such as the batch or the sequence length."""

import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": max,
    "min": min,
}


def _method(function: str, reflected: bool = False) -> Callable[["Size", "Size | int"], "Size"]:
    def method(self: "Size", other: "Size | int") -> "Size":
        other = other if isinstance(other, Size) else operator.index(other)
        return Size(function, (other, self) if reflected else (self, other))

    return method


@dataclass(frozen=True)
class Size:
    """An integer expression over the axes of a graph's tensors. It may stand in any attribute of an op."""

    function: str  # "axis", with arguments (tensor, axis); or a key of `_ARITHMETIC`, with two sizes or ints
    arguments: tuple[Any, Any]

    @staticmethod
    def of(tensor: str, axis: int) -> "Size":
        return Size("axis", (tensor, axis))

    def evaluate(self, tensors: Mapping[str, Any]) -> int:
        first, second = self.arguments
        if self.function == "axis":
            return tensors[first].shape[second]
        return _ARITHMETIC[self.function](
            *(x.evaluate(tensors) if isinstance(x, Size) else x for x in (first, second))
        )

    def renamed(self, names: Mapping[str, str]) -> "Size":
        first, second = self.arguments
        if self.function == "axis":
            return Size.of(names.get(first, first), second)
        return Size(self.function, map_sizes(self.arguments, lambda size: size.renamed(names)))

    __add__, __radd__ = _method("add"), _method("add", reflected=True)
    __sub__, __rsub__ = _method("sub"), _method("sub", reflected=True)
    __mul__, __rmul__ = _method("mul"), _method("mul", reflected=True)
    __floordiv__, __rfloordiv__ = _method("floordiv"), _method("floordiv", reflected=True)
    __mod__, __rmod__ = _method("mod"), _method("mod", reflected=True)


def measured_tensors(value: Any) -> Iterator[str]:
    """The tensors whose shapes the sizes in an op, a tuple or a size depend on."""
    if isinstance(value, Size) and value.function == "axis":
        yield value.arguments[0]
    elif isinstance(value, tuple):
        for item in value:
            yield from measured_tensors(item)
    elif dataclasses.is_dataclass(value):
        yield from measured_tensors(tuple(getattr(value, field.name) for field in dataclasses.fields(value)))


def map_sizes(value: Any, function: Callable[[Size], Any]) -> Any:
    """An op or a tuple with `function` applied to each size in it."""
    if isinstance(value, Size):
        return function(value)
    if next(measured_tensors(value), None) is None:
        return value
    if isinstance(value, tuple):
        return tuple(map_sizes(item, function) for item in value)
    changes = {
        field.name: map_sizes(getattr(value, field.name), function) for field in dataclasses.fields(value)
    }
    return dataclasses.replace(value, **changes)
