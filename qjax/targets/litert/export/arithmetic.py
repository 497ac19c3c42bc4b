"""From arithmetic, reductions, softmax, normalizations and elementwise ops to TFLite operators."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from qjax.errors import QjaxError
from qjax.graph.size import Size, largest
from qjax.ops.discrete import Compare
from qjax.ops.division import Remainder
from qjax.ops.elementwise import Elementwise
from qjax.ops.weighted import code_span
from qjax.targets.exporting import SPELLED_OUT, run_steps
from qjax.targets.litert.export.context import OPERATOR_OF_FUNCTION, Call, Emitter, LitertExport
from qjax.targets.litert.export.movement import transpose
from qjax.targets.litert.file.flatbuffer import INT32, Operator, Tensor
from qjax.targets.litert.file.guards import SOFTMAX_SUM_LIMIT, can_abort, widened
from qjax.targets.litert.file.interpreter import tabulate
from qjax.targets.litert.forms import headroom
from qjax.targets.litert.operators import FUNCTIONS, PLAIN, REDUCTIONS
from qjax.targets.litert.softmax import kernel_grid

OPERATOR_OF = {op: code for code, op in PLAIN.items()} | {Remainder(): "FLOOR_MOD"}
_COMPARISONS = {op.function: code for code, op in PLAIN.items() if isinstance(op, Compare)}
_OF_SEVERAL = _COMPARISONS | OPERATOR_OF_FUNCTION


def _limit_terms(call: Call, axis: int, term: int, activations: str | None) -> None:
    """For a kernel that adds values up to `term` in int32, along an axis of the node's first input."""
    terms, most = call.input_sizes[axis], (2**31 - 1) // term
    advice = f"overrides={{{call.name!r}: {{'activations': {activations!r}}}}}"
    if isinstance(terms, Size):
        # LiteRT has no assertion, but it refuses to divide by zero.
        call.file.vector([1 // largest(most + 1 - terms, 0)])
        call.file.cautions.append(
            f"LiteRT's 32 bits hold the sum in {call.name!r} for at most {most:,} terms. At a larger "
            f'size the file stops with "Division by 0". To lift that limit, use {advice}.'
        )
    elif terms > most:
        raise QjaxError(f"its sum of {terms} terms can overflow LiteRT's 32 bits. Use {advice}.")


def _plain(call: Call) -> Tensor:
    return call.emit(OPERATOR_OF[call.op])


def check_sum(inputs: Sequence[Tensor], output: Tensor) -> None:
    """The kernel aborts the process unless its multiplier from twice the larger scale stays below 1."""
    ratio = max(x.scale[0] for x in inputs) / output.scale[0]
    if ratio >= 2 ** (headroom(wide=output.dtype == "int16") - 1):
        raise QjaxError(f"its output's scale is {ratio:.0f} times finer than an input's. Widen its range.")


def _add(call: Call) -> Tensor:
    if call.dtype != "float32":
        check_sum(call.inputs(), call.output)
    return call.emit(OPERATOR_OF[call.op], potScaleInt16=False, **call.fuse_clip())


def _extreme(call: Call) -> Tensor:
    return call.emit(OPERATOR_OF[call.op], *call.aligned(*call.inputs()))


def _prelu(call: Call) -> Tensor:
    file, (x, slope) = call.file, call.inputs()
    if call.dtype != "int16" and file.shapes[call.node.inputs[0]] == file.shapes[call.node.output]:
        return _plain(call)
    # PRELU lacks 16-bit arithmetic. One of these two terms is always zero, so their sum is exact.
    zero = file.codes_like(x, 0 if x.scale is None else x.zero_point[0])
    above = file.convert(file.add("MAXIMUM", [x, zero], x), call.output)
    below = file.add("MUL", [file.add("MINIMUM", [x, zero], x), slope], call.output)
    return file.add("ADD", [above, below], call.output, potScaleInt16=False)


def _matmul(call: Call) -> Tensor:
    inputs = call.inputs()
    if call.dtype == "int8":
        _limit_terms(call, -1, math.prod(code_span(call.site.scheme(i)) for i in (0, 1)), "int16")
    return call.emit("BATCH_MATMUL", *inputs)


def _reduce(code: str, call: Call) -> Tensor:
    x, axes = call.input(), call.file.constant(call.op.axes)
    if code.startswith("REDUCE_"):
        return call.move(code, x, axes, keepDims=call.op.keepdims)
    result = call.emit(code, x, axes, keepDims=call.op.keepdims)
    if x.scale is not None:
        terms = call.op.terms(call.input_sizes)
        # SUM shifts its total left before it rescales to a finer grid.
        gain = max(1.0, 2 * float(x.scale[0] / result.scale[0])) if code == "SUM" else 1
        if isinstance(terms, Size) or terms * code_span(call.site.scheme(0)) * gain >= 2**31:
            call.file.guard(widened)
    return result


def _arg_max(call: Call) -> Tensor:
    file, op, x = call.file, call.op, call.input()
    if x.dtype == "int16":  # which the kernel lacks
        x = file.convert(x, Tensor(""))
    axis, sizes = op.axis % len(x.shape), call.input_sizes
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    like = Tensor("", shape, "int32", free=tuple(free - (free > axis) for free in x.free if free != axis))
    code = "ARG_MIN" if op.minimum else "ARG_MAX"
    result = file.add(code, [x, file.constant(axis)], like, outputType=INT32)
    kept = [*sizes[:axis], 1, *sizes[axis + 1 :]]
    return file.reshape(result, kept, call.output) if op.keepdims else result


def _softmax(call: Call) -> Tensor:
    file, (x, *mask) = call.file, call.inputs()
    if mask:
        x = file.convert(x, Tensor(""))
        lowest = file.codes_like(x, np.finfo(np.float32).min)
        x = file.add("SELECT_V2", [*mask, x, lowest], call.output.on_grid_of(x))
    order, axis = list(range(len(x.shape))), call.op.axis % len(x.shape)
    order[axis], order[-1] = order[-1], order[axis]
    x = x if order == sorted(order) else transpose(file, x, order)
    if call.op.kind == "log_softmax":
        y = file.add("LOG_SOFTMAX", [x], x)
    else:
        y = file.add("SOFTMAX", [x], x, beta=1.0) if x.scale is None else _integer_softmax(call, x)
    return file.convert(y if order == sorted(order) else transpose(file, y, order), call.output)


def _integer_softmax(call: Call, x: Tensor) -> Tensor:
    if x.dtype != "int8":
        _limit_terms(call, call.op.axis, 2**15 - 1, None)
    elif x.scale[0] <= 2**-26:  # the kernel aborts the process unless it exceeds 1 in Q5
        raise QjaxError(f"its input's scale, {x.scale[0]}, is too fine for LiteRT. Widen that range.")
    scale, zero_point = kernel_grid(wide=x.dtype != "int8")
    prescribed = x.replace(scale=np.array([scale], np.float32), zero_point=np.array([zero_point]))
    result = call.file.add("SOFTMAX", [x], prescribed, beta=1.0)
    if can_abort(call.file.operators[-1]):
        call.file.cautions.append(
            f"LiteRT's 8-bit reference kernel aborts on a row of {call.name!r} in which no "
            f"probability exceeds 1/{SOFTMAX_SUM_LIMIT}. To rule that out, use overrides="
            f"{{{call.name!r}: {{'activations': 'int16'}}}}."
        )
    return result


def _normalize(call: Call) -> Tensor:
    """Batch and instance norm, in float. The `litert` target has made batch norm a convolution before."""
    file = call.file
    x, gamma, beta, *statistics = (file.read(name, "float32") for name in call.node.inputs)
    if statistics:
        mean, variance = statistics
        centred = file.add("SUB", [x, mean], x)
    else:
        axes = file.constant(range(1, len(x.shape) - 1))
        shape = (x.shape[0], *(1,) * (len(x.shape) - 2), x.shape[-1])
        pooled = x.replace(shape=shape, free=tuple({0} & set(x.free)))
        centred = file.add("SUB", [x, file.add("MEAN", [x, axes], pooled, keepDims=True)], x)
        variance = file.add("MEAN", [file.add("SQUARE", [centred], x), axes], pooled, keepDims=True)
    spread = file.add("ADD", [variance, file.constant(call.op.epsilon, "float32")], variance)
    scaled = file.add("MUL", [centred, file.add("RSQRT", [spread], variance)], x)
    return file.convert(file.add("ADD", [file.add("MUL", [scaled, gamma], x), beta], x), call.output)


def _local_response_norm(call: Call) -> Tensor:
    """Spelled out, because LiteRT's reference kernel for it misses the last channel of each window."""
    file, op, x = call.file, call.op, call.input()
    file.require_fixed(call.input_sizes[-1], "is written as a matrix over its channels")
    channels = np.arange(x.shape[-1])
    distances = channels - channels[:, None]
    windows = (distances >= -((op.size - 1) // 2)) & (distances <= op.size // 2)
    weight = file.constant(op.alpha * windows, "float32")
    bias = file.constant(np.full(len(channels), op.bias), "float32")
    energy = file.add("FULLY_CONNECTED", [file.add("SQUARE", [x], x), weight, bias], x, keepNumDims=True)
    return file.add("MUL", [x, file.add("POW", [energy, file.constant(-op.beta, "float32")], x)], x)


def _native(op: Elementwise) -> Iterator[tuple[str, dict[str, Any]]]:
    """The operator that is this function, if there is one, with its options."""
    yield from ((code, {}) for code, known in FUNCTIONS.items() if known == op)
    function, _, *constants = op.steps[0]
    if len(op.steps) == 1 and function == "leaky_relu":
        yield "LEAKY_RELU", {"alpha": constants[0]}
    if len(op.steps) == 1 and function in ("gelu", "gelu_tanh"):
        yield "GELU", {"approximate": function == "gelu_tanh"}


def _elementwise(call: Call) -> Tensor:
    """On codes it is LiteRT's own operator where that gives our table, and else a lookup."""
    if call.dtype == "float32":
        return run_steps(call.op, call.input(), partial(_step, call.file))
    file, x, scheme = call.file, call.input(), call.site.scheme(0)
    table = call.carried(call.constant("table"))
    codes = np.arange(scheme.qmin, scheme.qmax + 1) + file.offset(call.node.inputs[0], call.dtype)
    call.within = table.min(), table.max()
    for code, options in (*_native(call.op), *([("QUANTIZE", {})] if call.op.as_clip() else [])):
        theirs = tabulate(Operator(code, [x], [call.output], options), codes)
        if theirs is not None and np.array_equal(np.clip(theirs, *call.within), table):
            result = call.emit(code, **options)
            return file.clamp(result, call.within, (theirs.min(), theirs.max()))
    indices = file.add("CAST", [x], x.on_grid_of(Tensor("", dtype="int32")))
    indices = file.add("ADD", [indices, file.constant(-codes[0])], indices)
    return call.emit("GATHER", file.codes_like(call.output, table), indices)


def _step(file: LitertExport, function: str, *operands: Any) -> Tensor:
    """One function of a program in float."""
    x = [operand for operand in operands if isinstance(operand, Tensor)][-1]
    if function in _OF_SEVERAL:
        real = "float32" if x.dtype == "bool" and function not in ("and", "or") else x.dtype
        inputs = [o if isinstance(o, Tensor) else file.constant(o, real) for o in operands]
        like = x.replace(dtype="bool" if function in _COMPARISONS else real)
        return file.add(_OF_SEVERAL[function], inputs, like)
    if function != "square" or x.dtype == "float32":  # SQUARE takes no other type
        for code, options in _native(Elementwise.of(function, *operands[1:])):
            if code not in file.lacks:
                return file.add(code, [x], x, **options)
    if function == "clip":
        return file.clamp(x, operands[1:], (-math.inf, math.inf))
    if function not in ("square", "silu", "hard_sigmoid"):  # others, such as expm1, would lose their digits
        raise QjaxError(f"it has no float operator for {function!r}. {file.without_float_operator}")
    return SPELLED_OUT[function](partial(_step, file), *operands)


EMITTERS: dict[str, Emitter] = {
    **{op.kind: _plain for op in OPERATOR_OF},  # unless a later entry says more
    **dict.fromkeys(("add", "subtract"), _add),
    **dict.fromkeys(("maximum", "minimum"), _extreme),
    **dict.fromkeys(("elementwise", "unmask"), _elementwise),
    **dict.fromkeys(("softmax", "log_softmax"), _softmax),
    **dict.fromkeys(("batch_norm", "instance_norm"), _normalize),
    **{op.kind: partial(_reduce, code) for code, op in REDUCTIONS.items()},
    "whole_mean": partial(_reduce, "MEAN"),
    "quotient": lambda call: call.emit("FLOOR_DIV" if call.op.floored else "DIV"),
    "multiply": lambda call: call.emit("MUL", **call.fuse_clip()),
    "prelu": _prelu,
    "matmul": _matmul,
    "cumulative_sum": lambda call: call.emit("CUMSUM", call.input(), call.file.constant(call.op.axis)),
    "argmax": _arg_max,
    "local_response_norm": _local_response_norm,
    "cast": lambda call: call.emit("CAST"),
}
