"""From an elementwise op to LiteRT's own operator where that gives our table, and else to a lookup."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from qjax.errors import QjaxError
from qjax.ops.discrete import Compare
from qjax.ops.elementwise import Elementwise, Step
from qjax.targets.litert.export.call import Call, Writer
from qjax.targets.litert.export.context import Exporter
from qjax.targets.litert.file.flatbuffer import Operator, Tensor
from qjax.targets.litert.file.interpreter import tabulate
from qjax.targets.litert.operators import FUNCTIONS, PLAIN

_COMPARISONS = {op.function: code for code, op in PLAIN.items() if isinstance(op, Compare)}
_OF_SEVERAL = _COMPARISONS | {
    **{name: name.upper() for name in ("add", "sub", "mul", "div", "pow")},
    "max": "MAXIMUM",
    "min": "MINIMUM",
    "where": "SELECT_V2",
}


def _native(op: Elementwise) -> Iterator[tuple[str, dict[str, Any]]]:
    """The operator that is this function, if there is one, with its options."""
    yield from ((code, {}) for code, known in FUNCTIONS.items() if known == op)
    function, _, *constants = op.steps[0]
    if len(op.steps) == 1 and function == "leaky_relu":
        yield "LEAKY_RELU", {"alpha": constants[0]}
    if len(op.steps) == 1 and function in ("gelu", "gelu_tanh"):
        yield "GELU", {"approximate": function == "gelu_tanh"}


def _elementwise(call: Call) -> Tensor:
    if call.dtype == "float32":
        return _program(call.file, call.op.steps, call.input())
    file, x, scheme = call.file, call.input(), call.site.scheme(0)
    table = call.carried(call.constant("table"))
    codes = np.arange(scheme.qmin, scheme.qmax + 1) + file.offset(call.node.inputs[0], call.dtype)
    call.within = table.min(), table.max()
    for code, options in (*_native(call.op), *([("QUANTIZE", {})] if call.op.as_clip() else [])):
        theirs = tabulate(Operator(code, [x], [call.output], options), codes)
        if theirs is not None and np.array_equal(np.clip(theirs, *call.within), table):
            result = file.add(code, [x], call.output, **options)
            return file.clamp(result, call.within, (theirs.min(), theirs.max()))
    indices = file.add("CAST", [x], x.on_grid_of(Tensor("", dtype="int32")))
    indices = file.add("ADD", [indices, file.constant(-codes[0])], indices)
    return file.add("GATHER", [file.codes_like(call.output, table), indices], call.output)


def _program(file: Exporter, steps: tuple[Step, ...], x: Tensor) -> Tensor:
    """The float form, an operator for each step."""
    results = {"x": x}
    for index, (function, *operands) in enumerate(steps):
        results[f"t{index}"] = _step(
            file, function, [results[o] if isinstance(o, str) else o for o in operands]
        )
    return results[f"t{len(steps) - 1}"]


def _step(file: Exporter, function: str, operands: list[Any]) -> Tensor:
    x = [operand for operand in operands if isinstance(operand, Tensor)][-1]
    if function in _OF_SEVERAL:
        real = "float32" if x.dtype == "bool" and function not in ("and", "or") else x.dtype
        inputs = [o if isinstance(o, Tensor) else file.constant(o, real) for o in operands]
        return file.add(
            _OF_SEVERAL[function], inputs, x.replace(dtype="bool" if function in _COMPARISONS else real)
        )
    if function == "square" and x.dtype != "float32":  # which the kernel insists on
        return file.add("MUL", [x, x], x)
    constants = operands[1:]
    for code, options in _native(Elementwise.of(function, *constants)):
        return file.add(code, [x], x, **options)
    if function == "clip":
        return file.clamp(x, constants, (-math.inf, math.inf))
    slope, offset = constants if len(constants) == 2 else (1 / 6, 0.5)
    spelled_out: dict[str, tuple[Step, ...]] = {
        "silu": (("sigmoid", "x"), ("mul", "x", "t0")),
        "hard_sigmoid": (("mul", "x", slope), ("add", "t0", offset), ("clip", "t1", 0, 1)),
    }
    if function not in spelled_out:
        raise QjaxError(
            f"LiteRT has no float operator for {function!r}. Quantize this node, which makes it a table."
        )
    return _program(file, spelled_out[function], x)


WRITERS: dict[str, Writer] = {"elementwise": _elementwise}
