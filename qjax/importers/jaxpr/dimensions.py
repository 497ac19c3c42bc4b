"""JAX's symbolic dimensions, read through their documented text form, such as `floordiv(h + 1, 2)`."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from jax.export import is_symbolic_dim

from qjax.graph.size import Size

Dim = Any  # an int or a symbolic dimension
Shape = tuple[Dim, ...]


def _extreme(function: Callable[[int, int], int]) -> Callable[[Any, Any], Any]:
    def extreme(a: Any, b: Any) -> Any:
        symbolic = isinstance(a, Size) or isinstance(b, Size)
        return Size(function.__name__, (a, b)) if symbolic else function(a, b)

    return extreme


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: lambda base, power: math.prod([base] * power),
    ast.USub: lambda x: 0 - x,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": _extreme(max),
    "min": _extreme(min),
}


def evaluate(dim: Dim, variables: Mapping[str, Any]) -> Any:
    """A dimension with ints or sizes in place of its variables."""
    return _evaluate(_parse(str(dim)), variables) if is_symbolic_dim(dim) else int(dim)


def variables_of(dim: Dim) -> set[str]:
    names = {node.id for node in ast.walk(_parse(str(dim))) if isinstance(node, ast.Name)}
    return names - set(_FUNCTIONS)


@cache
def _parse(text: str) -> ast.expr:
    return ast.parse(text.replace("^", "**"), mode="eval").body


def _evaluate(node: Any, variables: Mapping[str, Any]) -> Any:
    match node:
        case ast.Name(name):
            return variables[name]
        case ast.BinOp(left, function, right):
            return _FUNCTIONS[type(function)](_evaluate(left, variables), _evaluate(right, variables))
        case ast.UnaryOp(function, operand):
            return _FUNCTIONS[type(function)](_evaluate(operand, variables))
        case ast.Call(ast.Name(name), arguments):
            return _FUNCTIONS[name](*(_evaluate(argument, variables) for argument in arguments))
    return node.value
