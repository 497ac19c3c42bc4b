"""From arithmetic, reductions, softmax and normalizations to TFLite operators."""

import math
import warnings
from functools import partial

import numpy as np

from qjax.errors import QjaxError, QjaxWarning
from qjax.graph.size import Size
from qjax.ops.division import Remainder
from qjax.ops.softmax import SENTINEL
from qjax.ops.weighted import code_span
from qjax.targets.litert.export.call import Call, Writer
from qjax.targets.litert.export.movement import transpose
from qjax.targets.litert.file.flatbuffer import INT32, Tensor
from qjax.targets.litert.file.guards import widened
from qjax.targets.litert.limits import SOFTMAX_SUM_LIMIT, check_add, check_softmax
from qjax.targets.litert.operators import PLAIN, REDUCTIONS
from qjax.targets.litert.softmax import kernel_grid

OPERATOR_OF = {op: code for code, op in PLAIN.items()} | {Remainder(): "FLOOR_MOD"}


def _limit_terms(call: Call, axis: int, largest: int, activations: str | None) -> None:
    """For a kernel that adds terms up to `largest` in int32, along an axis of the node's first input."""
    terms, most = call.input_sizes()[axis], (2**31 - 1) // largest
    advice = f"overrides={{{call.node.name!r}: {{'activations': {activations!r}}}}}"
    if isinstance(terms, Size):
        # LiteRT has no assertion, but it refuses to divide by zero.
        call.file.sizes([1 // Size("max", (most + 1 - terms, 0))])
        warnings.warn(
            f"LiteRT's 32 bits hold the sum in {call.node.name!r} for at most {most:,} terms. At a larger "
            f'size the file stops with "Division by 0". To lift that limit, use {advice}.',
            QjaxWarning,
            stacklevel=8,
        )
    elif terms > most:
        raise QjaxError(f"its sum of {terms} terms can overflow LiteRT's 32 bits. Use {advice}.")


def _plain(call: Call) -> Tensor:
    return call.file.add(OPERATOR_OF[call.op], call.inputs(), call.output)


def _multiply(call: Call) -> Tensor:
    return call.file.add("MUL", call.inputs(), call.output, **call.fuse_clip())


def _add(call: Call) -> Tensor:
    inputs = call.inputs()
    if call.dtype != "float32":
        check_add([x.scale[0] for x in inputs], call.output.scale[0], wide=call.dtype == "int16")
    return call.file.add(OPERATOR_OF[call.op], inputs, call.output, potScaleInt16=False, **call.fuse_clip())


def _extreme(call: Call) -> Tensor:
    """The kernel compares codes, so both inputs are brought to the output's grid first."""
    inputs = [call.file.convert(x, call.output) for x in call.inputs()]
    return call.file.add(OPERATOR_OF[call.op], inputs, call.output)


def _prelu(call: Call) -> Tensor:
    file, (x, slope) = call.file, call.inputs()
    if call.dtype != "int16" and x.shape == call.output.shape:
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
    return call.file.add("BATCH_MATMUL", inputs, call.output)


def _reduce(code: str, call: Call) -> Tensor:
    x = call.input()
    inputs, selects = [x, call.file.constant(call.op.axes)], code.startswith("REDUCE_")
    if selects:
        return call.kept(call.file.add(code, inputs, call.output.on_grid_of(x), keepDims=call.op.keepdims))
    result = call.file.add(code, inputs, call.output, keepDims=call.op.keepdims)
    if x.scale is not None:
        terms = call.op.terms(call.input_sizes())
        # SUM shifts its total left before it rescales to a finer grid.
        gain = max(1.0, 2 * float(x.scale[0] / result.scale[0])) if code == "SUM" else 1
        if isinstance(terms, Size) or terms * code_span(call.site.scheme(0)) * gain >= 2**31:
            call.file.guard(widened)
    return result


def _arg_max(call: Call) -> Tensor:
    file, op, x = call.file, call.op, call.input()
    if x.dtype == "int16":  # which the kernel lacks
        x = file.convert(x, Tensor(""))
    axis, sizes = op.axis % len(x.shape), call.input_sizes()
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    like = Tensor("", shape, "int32", free=tuple(free - (free > axis) for free in x.free if free != axis))
    result = file.add(
        "ARG_MIN" if op.minimum else "ARG_MAX", [x, file.constant(axis)], like, outputType=INT32
    )
    return (
        file.reshape(result, [*sizes[:axis], 1, *sizes[axis + 1 :]], call.output) if op.keepdims else result
    )


def _softmax(call: Call) -> Tensor:
    file, (x, *mask) = call.file, call.inputs()
    if mask:
        x = file.convert(x, Tensor(""))
        x = file.add(
            "SELECT_V2", [*mask, x, file.codes_like(x, np.finfo(np.float32).min)], call.output.on_grid_of(x)
        )
    order, axis = list(range(len(x.shape))), call.op.axis % len(x.shape)
    order[axis], order[-1] = order[-1], order[axis]
    x = x if order[-1] == len(order) - 1 else transpose(file, x, order)
    if call.op.kind == "log_softmax":
        result = file.add("LOG_SOFTMAX", [x], x)
    elif x.scale is None:
        result = file.add("SOFTMAX", [x], x, beta=1.0)
    else:
        if x.dtype == "int8":
            check_softmax(x.scale[0])
        else:
            _limit_terms(call, axis, 2**15 - 1, None)
        if x.dtype == "int8" and (x.shape[-1] >= SOFTMAX_SUM_LIMIT or len(x.shape) - 1 in x.free):
            warnings.warn(
                f"LiteRT's 8-bit reference kernel aborts on a row of {call.node.name!r} in which no "
                f"probability exceeds 1/{SOFTMAX_SUM_LIMIT}. To rule that out, use overrides="
                f"{{{call.node.name!r}: {{'activations': 'int16'}}}}.",
                QjaxWarning,
                stacklevel=6,
            )
        scale, zero_point = kernel_grid(wide=x.dtype != "int8")
        prescribed = x.replace(scale=np.array([scale], np.float32), zero_point=np.array([zero_point]))
        result = file.add("SOFTMAX", [x], prescribed, beta=1.0)
    return file.convert(
        result if order[-1] == len(order) - 1 else transpose(file, result, order), call.output
    )


def _normalize(call: Call) -> Tensor:
    """Batch and instance norm, in float. The `litert` target has made batch norm a convolution before."""
    file = call.file
    x, gamma, beta, *statistics = (file.read(name, "float32") for name in call.node.inputs)
    if statistics:
        mean, variance = statistics
        centred = file.add("SUB", [x, mean], x)
    else:
        axes = file.constant(range(1, len(x.shape) - 1))
        pooled = x.replace(
            shape=(x.shape[0], *(1,) * (len(x.shape) - 2), x.shape[-1]), free=tuple({0} & set(x.free))
        )
        centred = file.add("SUB", [x, file.add("MEAN", [x, axes], pooled, keepDims=True)], x)
        variance = file.add("MEAN", [file.add("SQUARE", [centred], x), axes], pooled, keepDims=True)
    spread = file.add("ADD", [variance, file.constant(call.op.epsilon, "float32")], variance)
    scaled = file.add("MUL", [centred, file.add("RSQRT", [spread], variance)], x)
    return file.convert(file.add("ADD", [file.add("MUL", [scaled, gamma], x), beta], x), call.output)


def _local_response_norm(call: Call) -> Tensor:
    """Spelled out, because LiteRT's reference kernel for it misses the last channel of each window."""
    file, op, x = call.file, call.op, call.input()
    channels = np.arange(x.shape[-1])
    distances = channels - channels[:, None]
    windows = (distances >= -((op.size - 1) // 2)) & (distances <= op.size // 2)
    weight, bias = (
        file.constant(v, "float32") for v in (op.alpha * windows, np.full(len(channels), op.bias))
    )
    energy = file.add("FULLY_CONNECTED", [file.add("SQUARE", [x], x), weight, bias], x, keepNumDims=True)
    return file.add("MUL", [x, file.add("POW", [energy, file.constant(-op.beta, "float32")], x)], x)


def _unmask(call: Call) -> Tensor:
    file, x = call.file, call.input()
    kept = file.add("GREATER", [x, file.constant(SENTINEL, "float32")], x.replace(dtype="bool"))
    return file.add("SELECT_V2", [kept, x, file.constant(0, "float32")], call.output)


WRITERS: dict[str, Writer] = {
    **dict.fromkeys(("add", "subtract"), _add),
    **dict.fromkeys(("maximum", "minimum"), _extreme),
    **dict.fromkeys(("divide", "power", "compare", "remainder"), _plain),
    **dict.fromkeys(("softmax", "log_softmax"), _softmax),
    **dict.fromkeys(("batch_norm", "instance_norm"), _normalize),
    **{op.kind: partial(_reduce, code) for code, op in REDUCTIONS.items()},
    "whole_mean": partial(_reduce, "MEAN"),
    "quotient": lambda call: call.file.add(
        "FLOOR_DIV" if call.op.floored else "DIV", call.inputs(), call.output
    ),
    "multiply": _multiply,
    "prelu": _prelu,
    "unmask": _unmask,
    "matmul": _matmul,
    "cumulative_sum": lambda call: call.file.add(
        "CUMSUM", [call.input(), call.file.constant(call.op.axis)], call.output
    ),
    "argmax": _arg_max,
    "local_response_norm": _local_response_norm,
    "cast": lambda call: call.file.add("CAST", [call.input()], call.output),
}
