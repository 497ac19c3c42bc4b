"""Writes quotients, remainders and means of whole numbers, in forms that import exactly too."""

from typing import Any

import numpy as np

from qjax.graph.graph import Node
from qjax.targets.onnxruntime.export.context import Exporter
from qjax.targets.onnxruntime.export.layers import Writer
from qjax.targets.onnxruntime.export.pointwise import common_order
from qjax.targets.onnxruntime.onnx_graph import int64s


def _division(file: Exporter, node: Node, op: Any) -> None:
    order = common_order(file, node)
    a, b = (file.real(name, order) for name in node.inputs)
    dtype = file.specs[node.output].dtype
    if dtype.kind != "f":
        result = _of_integers(file, node, op, file.cast(a, np.int64), file.cast(b, np.int64))
    elif op.kind == "remainder":
        rest = file.op("Mod", a, b, fmod=1)  # it has the sign of a
        is_opposite = file.op("Less", file.op("Mul", file.op("Sign", rest), b), np.float32(0))
        result = file.op("Where", is_opposite, file.op("Add", rest, b), rest)
    else:
        result = file.op("Div", file.cast(a, np.float64), file.cast(b, np.float64))
        result = file.op("Floor", result) if op.floored else file.cast(result, np.int64)
    file.finish(node, file.cast(result, dtype), order)


def _of_integers(file: Exporter, node: Node, op: Any, a: str, b: str) -> str:
    """A division by zero would stop the runtime. Our remainder is then 0, and our quotient saturates."""
    zero, divisor = np.int64(0), node.inputs[1]
    if divisor in file.model.weights and np.all(file.model.weights[divisor]):
        return _by_nonzero(file, op, a, b)
    is_zero = file.op("Equal", b, zero)
    result = _by_nonzero(file, op, a, file.op("Where", is_zero, np.int64(1), b))
    if op.kind == "remainder":
        return result
    limits = np.iinfo(file.specs[node.output].dtype)
    below = file.op("Where", file.op("Less", a, zero), np.int64(limits.min), zero)
    saturated = file.op("Where", file.op("Greater", a, zero), np.int64(limits.max), below)
    return file.op("Where", is_zero, saturated, result)


def _by_nonzero(file: Exporter, op: Any, a: str, b: str) -> str:
    """Mod has the sign of `b`, and Div rounds towards zero."""
    if op.kind == "remainder":
        return file.op("Mod", a, b)
    quotient = file.op("Div", a, b)
    if not op.floored:
        return quotient
    is_floor = file.op("Equal", file.op("Mod", a, b), file.op("Sub", a, file.op("Mul", quotient, b)))
    return file.op("Where", is_floor, quotient, file.op("Sub", quotient, np.int64(1)))


def _whole_mean(file: Exporter, node: Node, op: Any) -> None:
    x = file.cast(file.real(node.inputs[0]), np.int64)
    mean = file.op("ReduceMean", x, int64s(op.axes), keepdims=int(op.keepdims))
    file.finish(node, file.cast(mean, file.specs[node.output].dtype), tuple(range(file.rank(node.output))))


WRITERS: dict[str, Writer] = {"quotient": _division, "remainder": _division, "whole_mean": _whole_mean}
