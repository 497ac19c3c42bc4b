"""Converters for matrix products."""

import string

import numpy as np

from qjax.importers import operators
from qjax.importers.onnx.context import OnnxContext, converts
from qjax.importers.values import Value, floats, refuse_if
from qjax.ops.arithmetic import Add, Multiply
from qjax.ops.pooling import Sum


@converts("MatMul")
def matmul(g: OnnxContext, a: Value, b: Value) -> Value:
    return operators.matmul(g, floats(a), b)


def _scaled(g: OnnxContext, x: Value, factor: float) -> Value:
    return x if factor == 1 else g.add(Multiply(), x, Value.known(np.float32(factor)))


@converts("Gemm")
def gemm(
    g: OnnxContext,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    a, b = (operators.swap_last_axes(g, x) if flag else x for x, flag in ((a, transA), (b, transB)))
    product = matmul(g, a, _scaled(g, b, alpha)) if b.constant else _scaled(g, matmul(g, a, b), alpha)
    return product if c is None or beta == 0 else g.add(Add(), product, _scaled(g, c, beta))


def _labels(equation: str, operands: tuple[Value, ...]) -> tuple[list[str], str]:
    """The labels of each operand's axes and of the result's, with digits for those of an ellipsis."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    hidden = [x.rank - len(term) + 3 if "..." in term else 0 for term, x in zip(terms, operands, strict=True)]
    digits = string.digits[: max(hidden)]
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    terms = [term.replace("...", digits[len(digits) - n :]) for term, n in zip(terms, hidden, strict=True)]
    return terms, result.replace("...", digits)


@converts("Einsum")
def einsum(g: OnnxContext, *operands: Value, equation: str) -> Value:
    terms, result = _labels(equation, operands)
    refuse_if(terms[2:] or any(len(set(term)) < len(term) for term in terms), f"the equation {equation!r}")
    values = []
    for index, (term, x) in enumerate(zip(terms, operands, strict=True)):
        elsewhere = result + "".join(terms[:index] + terms[index + 1 :])
        lone = tuple(axis for axis, label in enumerate(term) if label not in elsewhere)
        values.append(g.add(Sum(lone), x) if lone else x)
        terms[index] = "".join(label for label in term if label in elsewhere)
    x, labels = _contract(g, values, terms, result) if values[1:] else (values[0], terms[0])
    return g.transpose(x, [labels.index(label) for label in result])


def _contract(g: OnnxContext, values: list[Value], terms: list[str], result: str) -> tuple[Value, str]:
    """Two operands as one batched matrix product, and the labels of its axes."""
    left, right = terms
    batch = [label for label in left if label in right and label in result]
    summed = "".join(label for label in left if label not in result)
    rows, columns = ("".join(label for label in a if label not in b) for a, b in (terms, terms[::-1]))
    sizes = dict(zip(left + right, g.sizes(values[0]) + g.sizes(values[1]), strict=True))
    a = operators.rearrange(g, values[0], left, [*batch, rows, summed])
    product = matmul(g, a, operators.rearrange(g, values[1], right, [*batch, summed, columns]))
    shape = [*g.sizes(product)[:-2], *(sizes[label] for label in rows + columns)]
    return g.reshape(product, shape), "".join(batch) + rows + columns
