"""JAX's symbolic dimensions, read through their documented text form, such as `floordiv(h + 1, 2)`."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from jax.export import is_symbolic_dim

from qjax.graph.size import largest, smallest

JaxDim = Any  # an int or a symbolic dimension
JaxShape = tuple[JaxDim, ...]


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: lambda base, power: math.prod([base] * power),
    ast.USub: lambda x: 0 - x,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": largest,
    "min": smallest,
}


def evaluate(dim: JaxDim, variables: Mapping[str, Any]) -> Any:
    """A dimension with ints or sizes in place of its variables."""
    return _evaluate(_parse(str(dim)), variables) if is_symbolic_dim(dim) else int(dim)


def variables_of(dim: JaxDim) -> set[str]:
    names = {node.id for node in ast.walk(_parse(str(dim))) if isinstance(node, ast.Name)}
    return names - set(_FUNCTIONS)


def slacks(scope: Any, variables: Mapping[str, Any]) -> dict[str, Any]:
    """For each constraint that a user gave a scope of dimensions, a size that is negative where it fails."""
    found = {}
    for text in map(str.strip, str(scope).splitlines()[1:]):
        comparison: Any = _parse(text)
        if {node.id for node in ast.walk(comparison) if isinstance(node, ast.Name)} <= {
            *variables,
            *_FUNCTIONS,
        }:
            more = _evaluate(comparison.left, variables) - _evaluate(comparison.comparators[0], variables)
            found[text] = {ast.GtE: more, ast.LtE: -more, ast.Eq: smallest(more, -more)}[
                type(comparison.ops[0])
            ]
    return found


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
