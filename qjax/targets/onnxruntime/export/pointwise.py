"""Emits the ops that work in any order of axes: arithmetic, functions of one tensor, concat, softmax."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qjax.errors import QjaxError
from qjax.graph.axes import Order
from qjax.graph.graph import Node
from qjax.readings.execute import execute_integer
from qjax.targets.exporting import SPELLED_OUT, run_steps
from qjax.targets.onnxruntime.export.context import Emitter, OnnxExport, int64s
from qjax.targets.onnxruntime.forms import is_wide

_COMPARISONS = {"gt": "Greater", "ge": "GreaterOrEqual", "lt": "Less", "le": "LessOrEqual", "eq": "Equal"}
_LOGICAL = {"and": "And", "or": "Or", "not": "Not"}
_ANY_TYPE = ("add", "sub", "mul", "max", "min", "neg", "abs", "sign", "where", "clip")
_REAL = ("div", "pow", "floor", "ceil", "round", "exp", "log", "sqrt", "sin", "cos", "tanh", "sigmoid", "erf")
_OPERATORS = {name: name.capitalize() for name in (*_ANY_TYPE, *_REAL, "softplus")} | _COMPARISONS | _LOGICAL
_OPERATORS |= {"hard_swish": "HardSwish", "prelu": "PRelu"}

# The ops that are one function of their inputs.
_FUNCTION_OF = {
    **{"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div", "power": "pow"},
    **{"maximum": "max", "minimum": "min", "prelu": "prelu", "where": "where"},
}


class _Value(NamedTuple):
    name: str
    dtype: np.dtype


def _call(file: OnnxExport, function: str, *operands: Any) -> _Value:
    """One of an elementwise program's functions on tensors and numbers, with JAX's promotion of types."""
    if function not in _OPERATORS and function in SPELLED_OUT:
        return SPELLED_OUT[function](partial(_call, file), *operands)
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
    result = file.op(_OPERATORS[function], *inputs)
    return _Value(result, np.dtype(bool) if function in _COMPARISONS else dtype)


def _typed(file: OnnxExport, x: Any, dtype: Any) -> str:
    if not isinstance(x, _Value):
        return file.constant(np.asarray(x, dtype))
    return x.name if x.dtype == dtype else file.cast(x.name, dtype)


def _value(file: OnnxExport, tensor: str, order: Order) -> _Value:
    return _Value(file.real(tensor, order), file.specs[tensor].dtype)


def _finish(file: OnnxExport, result: _Value, order: Order) -> None:
    file.finish(_typed(file, result, file.specs[file.node.output].dtype), order)


def _common_order(file: OnnxExport, node: Node) -> Order:
    """That of the largest activation among the inputs."""
    rank = file.rank(node.output)
    full = [name for name in node.inputs if name in file.held and file.rank(name) == rank]
    return file.order(max(full, key=lambda name: file.specs[name].size)) if full else tuple(range(rank))


def _arithmetic(file: OnnxExport, node: Node, op: Any) -> None:
    order = _common_order(file, node)
    held = [file.stored(name, order) for name in node.inputs]
    # QLinearAdd may swap its operands if the first is broadcast, and PRelu broadcasts its second alone.
    sensitive = op.kind == "prelu" or (op.kind == "add" and file.is_integer(node))
    if sensitive and file.shapes[node.inputs[0]] != file.shapes[node.output]:
        held[0] = file.op("Expand", held[0], file.op("Shape", held[1]))
    operands = (
        _Value(file.dequantized(name, x), file.specs[name].dtype)
        for name, x in zip(node.inputs, held, strict=True)
    )
    _finish(file, _call(file, _FUNCTION_OF.get(op.kind) or op.function, *operands), order)


def _one_tensor(file: OnnxExport, node: Node, op: Any) -> None:
    source, order = node.inputs[0], file.order(node.inputs[0])
    is_exact = file.is_integer(node) and not file.native_types and is_wide(file.plan.site(node))
    if is_exact and op.kind == "requantize" and not file.is_coded(source):
        # The maximum of one tensor keeps the runtime from merging the two quantizers.
        file.finish(file.op("Max", file.real(source, order)), order)
    elif is_exact or (file.is_integer(node) and file.is_coded(source) and file.is_coded(node.output)):
        _lookup(file, node, order)
    else:
        _finish(file, run_steps(op, _value(file, source, order), partial(_call, file)), order)


def _lookup(file: OnnxExport, node: Node, order: Order) -> None:
    """A Gather from the node's own result for each code, which is exact whatever the function.

    Requantizing goes this way too, since the runtime merges two quantizers in a row into a new one.
    """
    if (name := file.original(node.name)) not in file.tables:
        file.tables[name] = file.constant(_table(file, node), f"{name}/table")
    codes = file.stored(source := node.inputs[0], order)
    codes = codes if file.is_coded(source) else file.op("QuantizeLinear", codes, *file.quantizer(source))
    codes = file.named(file.op("Gather", file.tables[name], file.cast(codes, np.int32)))
    is_coded = file.is_coded(node.output)
    file.keep(codes if is_coded else file.op("DequantizeLinear", codes, *file.quantizer(node.output)), order)


def _table(file: OnnxExport, node: Node) -> np.ndarray:
    source, model = node.inputs[0], file.model
    scheme, storage = file.qparams[source].scheme, file.storage(source)
    # A negative code counts from the table's end.
    stored = np.arange(256**storage.dtype.itemsize).astype(storage.dtype).astype(np.int32)
    codes = np.clip(stored - storage.shift, scheme.qmin, scheme.qmax)
    with jax.enable_x64(True):
        tensors = {source: jnp.asarray(codes.astype(scheme.dtype))}
        table, _ = execute_integer(file.plan, node, model.constants[node.name], model.zero_points, tensors)
    return file.storage(node.output).of(table)


def _concat(file: OnnxExport, node: Node, op: Any) -> None:
    order = _common_order(file, node)
    parts = (_typed(file, _value(file, name, order), file.specs[node.output].dtype) for name in node.inputs)
    file.finish(file.op("Concat", *parts, axis=op.along(order).axis), order)


def _softmax(file: OnnxExport, node: Node, op: Any) -> None:
    order = _common_order(file, node)
    x = file.real(node.inputs[0], order)
    if len(node.inputs) == 2:
        x = file.op("Where", file.real(node.inputs[1], order), x, np.finfo(np.float32).min)
    op_type = "Softmax" if op.kind == "softmax" else "LogSoftmax"
    file.finish(file.op(op_type, x, axis=op.along(order).axis), order)


def _top_softmax(file: OnnxExport, node: Node, op: Any) -> None:
    """TopK, too, takes the first of equals."""
    axis = op.axis % (rank := file.rank(node.output))
    order = (*(other for other in range(rank) if other != axis), axis)
    file.require_fixed(size := file.sizes(node.output)[axis], "chooses among a number of entries that varies")
    x = file.real(node.inputs[0], order)
    values = file.op("TopK", x, int64s([op.count]), axis=-1)
    file.nodes[values].output.append(indices := file.fresh(f"{values}/indices"))
    hits = file.op("Equal", file.op("Unsqueeze", indices, int64s([-1])), int64s(range(size)))
    chosen = file.op("ReduceMax", file.cast(hits, np.int32), int64s([-2]), keepdims=0)
    x = file.op("Where", file.cast(chosen, bool), x, np.finfo(np.float32).min)
    file.finish(file.op("Softmax", x, axis=-1), order)


def _rotary(file: OnnxExport, node: Node, op: Any) -> None:
    x, half = file.real(node.inputs[0]), len(op.frequencies)
    positions = file.op("Unsqueeze", file.cast(file.real(node.inputs[1]), np.float32), int64s([2, 3]))
    angles = file.op("Mul", positions, np.asarray(op.frequencies, np.float32))
    cosines, sines = (file.op("Mul", file.op(f, angles), np.float32(op.factor)) for f in ("Cos", "Sin"))
    a, b = (file.sliced(x, [(start, start + half, 3, 1)]) for start in (0, half))
    first = file.op("Sub", file.op("Mul", a, cosines), file.op("Mul", b, sines))
    second = file.op("Add", file.op("Mul", b, cosines), file.op("Mul", a, sines))
    file.finish(file.op("Concat", first, second, axis=3))


def _layer_norm(file: OnnxExport, node: Node, op: Any) -> None:
    x, gamma, beta = map(file.real, node.inputs)
    if op.centred:
        file.finish(file.op("LayerNormalization", x, gamma, beta, epsilon=op.epsilon))
        return
    power = file.op("ReduceMean", file.op("Mul", x, x), int64s([-1]))
    normalized = file.op("Div", x, file.op("Sqrt", file.op("Add", power, np.float32(op.epsilon))))
    file.finish(file.op("Add", file.op("Mul", normalized, gamma), beta))


def _division(file: OnnxExport, node: Node, op: Any) -> None:
    """A quotient or a remainder, in a form that imports exactly too."""
    order = _common_order(file, node)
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
    file.finish(file.cast(result, dtype), order)


def _of_integers(file: OnnxExport, node: Node, op: Any, a: str, b: str) -> str:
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


def _by_nonzero(file: OnnxExport, op: Any, a: str, b: str) -> str:
    """Mod has the sign of `b`, and Div rounds towards zero."""
    if op.kind == "remainder":
        return file.op("Mod", a, b)
    quotient = file.op("Div", a, b)
    if not op.floored:
        return quotient
    is_floor = file.op("Equal", file.op("Mod", a, b), file.op("Sub", a, file.op("Mul", quotient, b)))
    return file.op("Where", is_floor, quotient, file.op("Sub", quotient, np.int64(1)))


def _whole_mean(file: OnnxExport, node: Node, op: Any) -> None:
    x = file.cast(file.real(node.inputs[0]), np.int64)
    mean = file.op("ReduceMean", x, int64s(op.axes), keepdims=int(op.keepdims))
    file.finish(file.cast(mean, file.specs[node.output].dtype), tuple(range(file.rank(node.output))))


EMITTERS: dict[str, Emitter] = {
    **dict.fromkeys((*_FUNCTION_OF, "compare"), _arithmetic),
    **dict.fromkeys(("cast", "elementwise", "requantize", "unmask"), _one_tensor),
    "concat": _concat,
    **dict.fromkeys(("layer_norm", "rms_norm"), _layer_norm),
    **dict.fromkeys(("log_softmax", "softmax"), _softmax),
    **dict.fromkeys(("quotient", "remainder"), _division),
    "rotary": _rotary,
    "top_softmax": _top_softmax,
    "whole_mean": _whole_mean,
}
