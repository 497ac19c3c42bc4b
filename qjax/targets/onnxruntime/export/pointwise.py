"""Writes the ops that work in any order of axes: arithmetic, functions of one tensor, concat, softmax."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qjax.errors import QjaxError
from qjax.graph.graph import Node
from qjax.ops.softmax import SENTINEL
from qjax.passes.axis_orders import Order
from qjax.readings.execute import execute_integer
from qjax.targets.onnxruntime.export.context import Exporter
from qjax.targets.onnxruntime.export.layers import Writer
from qjax.targets.onnxruntime.onnx_graph import int64s

_COMPARISONS = {"gt": "Greater", "ge": "GreaterOrEqual", "lt": "Less", "le": "LessOrEqual", "eq": "Equal"}
_LOGICAL = {"and": "And", "or": "Or", "not": "Not"}
_ANY_TYPE = ("add", "sub", "mul", "max", "min", "neg", "abs", "sign", "where", "clip")
_REAL = ("div", "pow", "floor", "ceil", "round", "exp", "log", "sqrt", "sin", "cos", "tanh", "sigmoid", "erf")
_OPERATORS = {name: name.capitalize() for name in (*_ANY_TYPE, *_REAL, "softplus")} | _COMPARISONS | _LOGICAL
_OPERATORS |= {"hard_swish": "HardSwish", "prelu": "PRelu"}

# Functions that ONNX has no operator for, in terms of those that it has.
_COMPOSED: dict[str, Callable[..., Any]] = {
    "ne": lambda f, a, b: f("not", f("eq", a, b)),
    "square": lambda f, x: f("mul", x, x),
    "rsqrt": lambda f, x: f("div", 1.0, f("sqrt", x)),
    "expm1": lambda f, x: f("sub", f("exp", x), 1.0),
    "log1p": lambda f, x: f("log", f("add", x, 1.0)),
    "erfc": lambda f, x: f("sub", 1.0, f("erf", x)),
    "leaky_relu": lambda f, x, slope: f("where", f("ge", x, 0.0), x, f("mul", x, slope)),
    "elu": lambda f, x, alpha: f("where", f("gt", x, 0.0), x, f("mul", f("expm1", x), alpha)),
    "hard_sigmoid": lambda f, x, slope=1 / 6, offset=0.5: f(
        "clip", f("add", f("mul", x, slope), offset), 0.0, 1.0
    ),
    "silu": lambda f, x: f("mul", x, f("sigmoid", x)),
    "gelu": lambda f, x: f("mul", f("mul", x, 0.5), f("add", f("erf", f("mul", x, math.sqrt(0.5))), 1.0)),
    "gelu_tanh": lambda f, x: f(
        "mul",
        f("mul", x, 0.5),
        f(
            "add",
            f("tanh", f("mul", f("add", x, f("mul", f("pow", x, 3.0), 0.044715)), math.sqrt(2 / math.pi))),
            1.0,
        ),
    ),
}
_FUNCTION_OF = {
    "add": "add",
    "divide": "div",
    "maximum": "max",
    "minimum": "min",
    "multiply": "mul",
    "power": "pow",
    "prelu": "prelu",
    "subtract": "sub",
    "where": "where",
}


class _Value(NamedTuple):
    name: str
    dtype: np.dtype


def _call(file: Exporter, function: str, *operands: Any) -> _Value:
    """One of an elementwise program's functions on tensors and numbers, with JAX's promotion of types."""
    if function in _COMPOSED:
        return _COMPOSED[function](lambda *arguments: _call(file, *arguments), *operands)
    if function == "lookup":
        x, start, step, *values = operands
        place = _call(file, "round", _call(file, "div", _call(file, "sub", x, start), step))
        index = _typed(file, _call(file, "clip", place, 0.0, len(values) - 1.0), np.int32)
        return _Value(file.op("Gather", np.asarray(values, np.float32), index), np.dtype(np.float32))
    if function not in _OPERATORS:
        raise QjaxError(f"ONNX has no function {function!r}.")
    conditions = len(operands) if function in _LOGICAL else int(function == "where")
    kinds = [x.dtype if isinstance(x, _Value) else x for x in operands[conditions:]]
    dtype = np.dtype(jnp.result_type(*kinds, *[np.float32] * (function in _REAL)) if kinds else bool)
    if dtype.kind == "b" and function not in _LOGICAL:  # ONNX Runtime has no arithmetic on booleans
        dtype = np.dtype(np.int32)
    inputs = [_typed(file, x, bool if index < conditions else dtype) for index, x in enumerate(operands)]
    return _Value(
        file.op(_OPERATORS[function], *inputs), np.dtype(bool) if function in _COMPARISONS else dtype
    )


def _typed(file: Exporter, x: Any, dtype: Any) -> str:
    if not isinstance(x, _Value):
        return file.constant(np.asarray(x, dtype))
    return x.name if x.dtype == dtype else file.cast(x.name, dtype)


def _value(file: Exporter, tensor: str, order: Order) -> _Value:
    return _Value(file.real(tensor, order), file.specs[tensor].dtype)


def _finish(file: Exporter, node: Node, result: _Value, order: Order) -> None:
    file.finish(node, _typed(file, result, file.specs[node.output].dtype), order)


def common_order(file: Exporter, node: Node) -> Order:
    """That of the largest activation among the inputs."""
    rank = file.rank(node.output)
    full = [name for name in node.inputs if name in file.held and file.rank(name) == rank]
    return file.order(max(full, key=lambda name: file.specs[name].size)) if full else tuple(range(rank))


def _arithmetic(file: Exporter, node: Node, op: Any) -> None:
    order = common_order(file, node)
    held = [file.stored(name, order) for name in node.inputs]
    if _first_needs_expanding(file, node):
        shape = file.op("Shape", held[1])
        held[0] = file.op("Expand", held[0], shape)
    operands = (
        _Value(file.dequantized(name, x), file.specs[name].dtype)
        for name, x in zip(node.inputs, held, strict=True)
    )
    _finish(file, node, _call(file, _FUNCTION_OF.get(op.kind) or op.function, *operands), order)


def _first_needs_expanding(file: Exporter, node: Node) -> bool:
    """QLinearAdd may swap its operands if the first is broadcast, and PRelu broadcasts its second alone."""
    sensitive = node.op.kind == "prelu" or (node.op.kind == "add" and file.is_integer(node))
    return sensitive and file.specs[node.inputs[0]].shape != file.specs[node.output].shape


def _one_tensor(file: Exporter, node: Node, op: Any) -> None:
    source, order = node.inputs[0], file.order(node.inputs[0])
    if file.is_integer(node) and file.is_coded(source) and file.is_coded(node.output):
        _lookup(file, node, order)
        return
    results = {"x": (result := _value(file, source, order))}
    for index, (function, *operands) in enumerate(getattr(op, "steps", ())):
        result = _call(file, function, *(results[x] if isinstance(x, str) else x for x in operands))
        results[f"t{index}"] = result
    _finish(file, node, result, order)


def _lookup(file: Exporter, node: Node, order: Order) -> None:
    """A Gather from the node's own result for each code, which is exact whatever the function.

    Requantizing goes this way too, since the runtime merges two quantizers in a row into a new one.
    """
    source, model = node.inputs[0], file.model
    scheme = file.qparams[source].scheme
    codes = np.clip(np.arange(256) - file.storage(source).shift, scheme.qmin, scheme.qmax).astype(
        scheme.dtype
    )
    with jax.enable_x64(True):
        table, _ = execute_integer(
            file.plan, node, model.constants[node.name], model.zero_points, {source: jnp.asarray(codes)}
        )
    entries = file.constant(file.storage(node.output).of(table), f"{node.name}/table")
    indices = file.cast(file.stored(source, order), np.int32)
    file.keep(node, file.named(node, file.op("Gather", entries, indices)), order)


def _concat(file: Exporter, node: Node, op: Any) -> None:
    order = common_order(file, node)
    parts = (_typed(file, _value(file, name, order), file.specs[node.output].dtype) for name in node.inputs)
    file.finish(node, file.op("Concat", *parts, axis=order.index(op.axis % len(order))), order)


def _softmax(file: Exporter, node: Node, op: Any) -> None:
    order = common_order(file, node)
    x = file.real(node.inputs[0], order)
    if len(node.inputs) == 2:
        x = file.op("Where", file.real(node.inputs[1], order), x, np.finfo(np.float32).min)
    y = file.op(
        "Softmax" if op.kind == "softmax" else "LogSoftmax", x, axis=order.index(op.axis % len(order))
    )
    file.finish(node, y, order)


def _layer_norm(file: Exporter, node: Node, op: Any) -> None:
    x, gamma, beta = map(file.real, node.inputs)
    if op.centred:
        file.finish(node, file.op("LayerNormalization", x, gamma, beta, epsilon=op.epsilon))
        return
    power = file.op("ReduceMean", file.op("Mul", x, x), int64s([-1]))
    normalized = file.op("Div", x, file.op("Sqrt", file.op("Add", power, np.float32(op.epsilon))))
    file.finish(node, file.op("Add", file.op("Mul", normalized, gamma), beta))


def _unmask(file: Exporter, node: Node, op: Any) -> None:
    x = file.real(node.inputs[0])
    file.finish(node, file.op("Where", file.op("Greater", x, np.float32(SENTINEL)), x, np.float32(0)))


WRITERS: dict[str, Writer] = {
    **dict.fromkeys((*_FUNCTION_OF, "compare"), _arithmetic),
    **dict.fromkeys(("cast", "elementwise", "requantize"), _one_tensor),
    "concat": _concat,
    **dict.fromkeys(("layer_norm", "rms_norm"), _layer_norm),
    **dict.fromkeys(("log_softmax", "softmax"), _softmax),
    "unmask": _unmask,
}
