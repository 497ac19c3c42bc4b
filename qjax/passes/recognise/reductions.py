"""Patterns around a sum: means, average pooling and softmax."""

import dataclasses
import math
from typing import Any

import numpy as np

from qjax.graph.graph import Node
from qjax.graph.op import Op
from qjax.ops.arithmetic import Add, Divide, Multiply, Subtract
from qjax.ops.movement import Reshape
from qjax.ops.pooling import AveragePool, Mean, ReduceMax, ReduceMin, Sum
from qjax.ops.requantize import Where
from qjax.ops.softmax import LogSoftmax, Softmax
from qjax.passes.recognise.matching import Matcher
from qjax.readings.model import is_float


def kept_axes(m: Matcher, node: Node) -> str | None:
    """A reduction whose axes are put back with size 1."""
    reduction = isinstance(node.op, Reshape) and m.made_by(node.inputs[0], Sum, Mean, ReduceMax, ReduceMin)
    if not reduction:
        return None
    shape = m.shape(reduction.inputs[0])
    axes = [axis % len(shape) for axis in reduction.op.axes]
    if m.shape(node.output) != tuple(1 if axis in axes else size for axis, size in enumerate(shape)):
        return None
    return m.add(dataclasses.replace(reduction.op, keepdims=True), *reduction.inputs)


def mean(m: Matcher, node: Node) -> str | None:
    """A sum, divided by the number of its terms."""
    if (scaled := _scaled(m, node, Sum)) is None:
        return None
    total, views, factor = scaled
    # A constant that happens to equal a free size in the example is not that size.
    count = total.op.terms(m.sizes[total.inputs[0]])
    if not isinstance(count, int) or not _is_one(factor * count):
        return None
    return m.replay(views, m.add(Mean(total.op.axes, total.op.keepdims), *total.inputs))


def average_pool(m: Matcher, node: Node) -> str | None:
    """A window's sum (its average times its size), divided by that size or by the count of real values."""
    if (scaled := _scaled(m, node, AveragePool)) is None:
        return None
    pool, views, factor = scaled
    if _is_one(factor):
        return m.replay(views, pool.output)
    shape, op = m.shape(pool.inputs[0]), pool.sized_op(m.specs)
    ratio = dataclasses.replace(op, count_padding=False).count(shape) / op.count(shape)
    if not _is_one(factor * m.moved(np.broadcast_to(ratio, m.shape(pool.output)), views)):
        return None
    return m.replay(views, m.add(dataclasses.replace(pool.op, count_padding=False), *pool.inputs))


def _scaled(m: Matcher, node: Node, kind: type[Op]) -> tuple[Any, list[Node], np.ndarray] | None:
    """`(source, views, factor)`, if the node is a view of a `kind` of node times one or two constants."""
    tensor = node.output
    views: list[Node] = []
    scalings: list[tuple[str, float]] = []
    while (
        len(scalings) < 2
        and (step := m.made_by(tensor, Multiply, Divide))
        and (pair := m.with_constant(step))
    ):
        (x, constant), divides = pair, isinstance(step.op, Divide)
        if (
            (divides and pair != step.inputs)
            or m.shape(x) != m.shape(tensor)
            or (views and m.shape(constant))
        ):
            return None
        scalings.append((constant, -1.0 if divides else 1.0))
        tensor, earlier = m.behind_views(x)
        views = earlier + views
    source = m.made_by(tensor, kind)
    if not scalings or not source or not is_float(m.specs[tensor]):
        return None
    with np.errstate(all="ignore"):
        return (
            source,
            views,
            np.asarray(math.prod(m.value(c).astype(float) ** power for c, power in scalings)),
        )


def _is_one(factor: np.ndarray) -> bool:
    return np.allclose(factor, 1, rtol=3e-7, atol=0)


def softmax(m: Matcher, node: Node) -> str | None:
    """`exp(x - shift) / sum(exp(x - shift))`, with or without the shift."""
    found = _sum_of_exponentials(m, node.inputs[1]) if isinstance(node.op, Divide) else None
    if found is None or m.argument_of(node.inputs[0], "exp") != found[0]:
        return None
    return m.add(Softmax(found[1]), _unshifted(m, *found))


def log_softmax(m: Matcher, node: Node) -> str | None:
    """`(x - shift) - log(sum(exp(x - shift)))`."""
    total = m.argument_of(node.inputs[1], "log") if isinstance(node.op, Subtract) else None
    found = _sum_of_exponentials(m, total) if total else None
    if found is None or node.inputs[0] != found[0]:
        return None
    return m.add(LogSoftmax(found[1]), _unshifted(m, *found))


def less_logsumexp(m: Matcher, node: Node) -> str | None:
    """`x - (log(sum(exp(x - shift))) + shift)`, as `jax.nn.logsumexp` spells it, is a log softmax too."""
    outer = m.made_by(m.behind_reshapes(node.inputs[1]), Add) if isinstance(node.op, Subtract) else None
    if not outer or not (argument := m.argument_of(outer.inputs[0], "log")):
        return None
    total = m.made_by(m.argument_of(argument, "abs") or argument, Sum)
    shifted = m.argument_of(total.inputs[0], "exp") if total and len(total.op.axes) == 1 else None
    inner = m.made_by(shifted, Subtract) if shifted else None
    x = node.inputs[0]
    if (
        not inner
        or inner.inputs[0] != x
        or m.behind_reshapes(inner.inputs[1]) != m.behind_reshapes(outer.inputs[1])
    ):
        return None
    axis = total.op.axes[0] % len(m.shape(x))
    kept = (*m.shape(x)[:axis], 1, *m.shape(x)[axis + 1 :])
    fits = m.shape(node.inputs[1]) == m.shape(inner.inputs[1]) == kept
    return m.add(LogSoftmax(axis), x) if fits else None


def _sum_of_exponentials(m: Matcher, tensor: str) -> tuple[str, int] | None:
    """`x` and the axis, if the tensor is `sum(exp(x), axis, keepdims=True)`."""
    total = m.made_by(tensor, Sum)
    x = m.argument_of(_unfiltered(m, total.inputs[0]), "exp") if total and len(total.op.axes) == 1 else None
    if x is None:
        return None
    rank = len(m.shape(x))
    axis = total.op.axes[0] % rank
    # Without keepdims, a sum over the first axis still broadcasts back in the right place.
    return (x, -1 if axis == rank - 1 else axis) if total.op.keepdims or axis == 0 else None


def _unfiltered(m: Matcher, tensor: str) -> str:
    """`jax.nn.softmax(where=...)` sums only some powers, though the others are those of minus infinity."""
    choice = m.made_by(tensor, Where)
    shift = m.made_by(m.argument_of(choice.inputs[1], "exp") or "", Subtract) if choice else None
    inner = m.made_by(shift.inputs[0], Where) if shift else None
    if inner and inner.inputs[0] == choice.inputs[0]:
        fills = m.scalar(choice.inputs[2]), m.scalar(inner.inputs[2])
        return choice.inputs[1] if fills == (0, -math.inf) else tensor
    return tensor


def _unshifted(m: Matcher, tensor: str, axis: int) -> str:
    """Subtracting anything that is the same along the axis, such as the maximum, changes no softmax."""
    shift = m.made_by(tensor, Subtract)
    if not shift or m.shape(shift.inputs[0]) != m.shape(tensor):
        return tensor
    shape = m.shape(shift.inputs[1])
    aligned = (1,) * (len(m.shape(tensor)) - len(shape)) + shape
    return shift.inputs[0] if aligned[axis] == 1 else tensor
