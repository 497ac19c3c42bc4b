"""Converters for matrix products."""

import math
import string

import numpy as np

from qjax.importers.onnx.context import Context, converts, floats
from qjax.importers.onnx.values import Value, refuse_if
from qjax.ops.arithmetic import Add, Multiply
from qjax.ops.dense import Dense, MatMul
from qjax.ops.pooling import Sum


@converts("MatMul")
def matmul(g: Context, a: Value, b: Value) -> Value:
    floats(a)
    if b.rank == 1:
        product = matmul(g, a, g.reshape(b, (-1, 1)))
        return g.reshape(product, g.sizes(product)[:-1])
    if b.constant and b.rank == 2:
        return g.add(Dense(), a, b)
    if a.rank == 1:
        product = g.add(MatMul(), g.reshape(a, (1, -1)), b)
        *batch, _, columns = g.sizes(product)
        return g.reshape(product, (*batch, columns))
    return g.add(MatMul(), a, b)


def _scaled(g: Context, x: Value, factor: float) -> Value:
    return x if factor == 1 else g.add(Multiply(), x, Value.known(np.float32(factor)))


def _swapped(g: Context, x: Value) -> Value:
    return g.transpose(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))


@converts("Gemm")
def gemm(
    g: Context,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    a, b = (_swapped(g, x) if flag else x for x, flag in ((a, transA), (b, transB)))
    product = matmul(g, a, _scaled(g, b, alpha)) if b.constant else _scaled(g, matmul(g, a, b), alpha)
    return product if c is None or beta == 0 else g.add(Add(), product, _scaled(g, c, beta))


def _labels(equation: str, operands: tuple[Value, ...]) -> tuple[list[str], str]:
    """The labels of each operand's axes and of the result's, with digits for those of an ellipsis."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    hidden = [x.rank - len(term) + 3 if "..." in term else 0 for term, x in zip(terms, operands, strict=True)]
    digits = string.digits[: max(hidden)]
    if not arrow:
        result = "..." + "".join(
            sorted(label for label in left if label.isalpha() and left.count(label) == 1)
        )
    terms = [
        term.replace("...", digits[len(digits) - count :]) for term, count in zip(terms, hidden, strict=True)
    ]
    return terms, result.replace("...", digits)


@converts("Einsum")
def einsum(g: Context, *operands: Value, equation: str) -> Value:
    terms, result = _labels(equation, operands)
    refuse_if(
        len(terms) > 2 or any(len(set(term)) < len(term) for term in terms), f"the equation {equation!r}"
    )
    values = []
    for index, (term, x) in enumerate(zip(terms, operands, strict=True)):
        elsewhere = result + "".join(terms[:index] + terms[index + 1 :])
        lone = tuple(axis for axis, label in enumerate(term) if label not in elsewhere)
        values.append(g.add(Sum(lone), x) if lone else x)
        terms[index] = "".join(label for label in term if label in elsewhere)
    x, labels = _contract(g, values, terms, result) if values[1:] else (values[0], terms[0])
    return g.transpose(x, [labels.index(label) for label in result])


def _contract(g: Context, values: list[Value], terms: list[str], result: str) -> tuple[Value, str]:
    """Two operands as one batched matrix product, and the labels of its axes."""
    left, right = terms
    batch = [label for label in left if label in right and label in result]
    summed = [label for label in left if label not in result]
    rows, columns = ([label for label in own if label not in other] for own, other in (terms, terms[::-1]))
    matrices, kept = [], []
    for x, term, groups in zip(values, terms, ((rows, summed), (summed, columns)), strict=True):
        size = dict(zip(term, g.sizes(x), strict=True))
        x = g.transpose(x, [term.index(label) for label in batch + groups[0] + groups[1]])
        merged = [math.prod(size[label] for label in group) for group in groups]
        matrices.append(g.reshape(x, [*(size[label] for label in batch), *merged]))
        kept += [size[label] for label in term if label in rows + columns]
    product = matmul(g, *matrices)
    return g.reshape(product, g.sizes(product)[:-2] + kept), "".join(batch + rows + columns)
