"""The operators that surround a kernel which would wrap around, so that it gives the integer model's codes.

The importer folds such a run back into its one operator, which means the same to qjax.
"""

import dataclasses
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import numpy as np

from qjax.targets.litert.file.flatbuffer import Operator, Subgraph, Tensor
from qjax.targets.litert.rescalers import MEAN_FRACTION_BITS, SUM_DROPPED_BITS

# The 8-bit softmax aborts the process once a row's sum of exp(x - max) reaches this. No guard prevents it.
SOFTMAX_SUM_LIMIT = 512
_INT32_MAX = 2**31 - 1
# Far beyond any code, and still safe from the left shift with which a kernel starts to rescale.
_SATURATED_STEPS = 2**28


class _Run:
    def __init__(self, name: str) -> None:
        self.operators: list[Operator] = []
        self._names = (f"{name}:guard{index}" for index in count())

    def add(self, code: str, inputs: Sequence[Any], like: Tensor, **options: Any) -> Tensor:
        """A number among the inputs becomes a constant with the type of `like`."""
        inputs = [x if isinstance(x, Tensor) else self.constant(x, like.dtype) for x in inputs]
        self.operators.append(Operator(code, inputs, [like.replace(name=next(self._names))], options))
        return self.operators[-1].outputs[0]

    def constant(self, value: Any, dtype: str) -> Tensor:
        return Tensor.constant(next(self._names), value, dtype)

    def clamp(self, x: Tensor, lowest: Any, highest: Any, like: Tensor | None = None) -> Tensor:
        return self.add("MINIMUM", [self.add("MAXIMUM", [x, lowest], x), highest], like or x)

    def end(self, code: str, inputs: list[Tensor], output: Tensor) -> list[Operator]:
        return [*self.operators, Operator(code, inputs, [output])]


def _plain(tensor: Tensor, dtype: str) -> Tensor:
    return tensor.replace(dtype=dtype, data=None, scale=None, zero_point=None)


def saturating(quantize: Operator) -> list[Operator]:
    """QUANTIZE converts to int32 before it clamps, which turns NaN and huge values into arbitrary codes."""
    x, y = quantize.inputs[0], quantize.outputs[0]
    run, (lowest, highest) = _Run(y.name), y.ends()
    is_number = run.add("EQUAL", [x, x], _plain(x, "bool"))
    number = run.add("SELECT_V2", [is_number, x, 0], _plain(x, "float32"))
    return run.end("QUANTIZE", [run.clamp(number, lowest, highest)], y)


def widened(reduction: Operator) -> list[Operator]:
    """MEAN and SUM add in int32. Where that wraps, the result comes from a sum in int64."""
    (x, axes), y, options = reduction.inputs, reduction.outputs[0], reduction.options
    run, wide, narrow = _Run(y.name), _plain(y, "int64"), _plain(y, "int32")

    def bound(unit: np.ndarray) -> int:
        return int(np.clip(_SATURATED_STEPS * float(y.scale[0]) / float(unit[0]), 1, _INT32_MAX))

    native = run.add(reduction.code, [x, axes], y, **options)
    codes = run.add("CAST", [x], _plain(x, "int64"))
    steps = run.add("SUB", [codes, x.zero_point[0]], codes)
    total = run.add("SUM", [steps, axes], wide, **options)
    if reduction.code == "MEAN":
        unit, safe = x.scale / np.float32(2**MEAN_FRACTION_BITS), _INT32_MAX
        fine = run.add("MUL", [steps, 2**MEAN_FRACTION_BITS], steps)
        result = run.add("CAST", [run.add("MEAN", [fine, axes], wide, **options)], narrow)
    else:
        unit, safe = x.scale * np.float32(2**SUM_DROPPED_BITS), max(bound(x.scale), 2**SUM_DROPPED_BITS)
        # No kernel divides or shifts an int64, so the bits to keep are moved into its high word.
        moved = run.add("MUL", [total, 2 ** (32 - SUM_DROPPED_BITS)], wide)
        words = run.add("BITCAST", [moved], narrow.replace(shape=(*y.shape, 2)))
        result = run.add("GATHER", [words, 1], narrow, axis=len(y.shape))
    result = run.clamp(result, -bound(unit), bound(unit), narrow.replace(scale=unit, zero_point=np.zeros(1)))
    rescaled = run.add("QUANTIZE", [result], y)
    fits = run.add("EQUAL", [run.clamp(total, -safe, safe), total], _plain(y, "bool"))
    return run.end("SELECT_V2", [fits, native, rescaled], y)


def can_abort(operator: Operator) -> bool:
    """Whether this is an 8-bit softmax whose rows may be long enough to reach the kernel's limit."""
    if operator.code != "SOFTMAX" or operator.outputs[0].dtype not in ("int8", "uint8"):
        return False
    x = operator.inputs[0]
    return not x.shape or x.shape[-1] >= SOFTMAX_SUM_LIMIT or len(x.shape) - 1 in x.free


def fold_guards(subgraph: Subgraph) -> Subgraph:
    """The subgraph with each run that `saturating` or `widened` makes replaced by its one operator."""
    operators, folded, start = subgraph.operators, [], 0
    while start < len(operators):
        operator, length = _guarded(operators, start) or (operators[start], 1)
        folded.append(operator)
        start += length
    return dataclasses.replace(subgraph, operators=folded)


def _guarded(operators: list[Operator], start: int) -> tuple[Operator, int] | None:
    """The operator whose guard starts here, and the length of that run."""
    first = operators[start]
    if len(first.inputs) != 2 or None in first.inputs or not first.outputs:
        return None
    guard: Callable[[Operator], list[Operator]]
    if first.code == "EQUAL" and first.inputs[0] is first.inputs[1]:
        quantize = next((operator for operator in operators[start:] if operator.code == "QUANTIZE"), first)
        guard, plain = saturating, Operator("QUANTIZE", first.inputs[:1], quantize.outputs)
    elif first.code in ("MEAN", "SUM") and first.inputs[0].has_one_grid():
        guard, plain = widened, first
    else:
        return None
    if not plain.outputs or not plain.outputs[0].has_one_grid():
        return None
    expected = guard(plain)
    found = operators[start : start + len(expected)]
    if _outline(found) != _outline(expected):
        return None
    return dataclasses.replace(plain, outputs=found[-1].outputs), len(found)


def _outline(operators: list[Operator]) -> list[Any]:
    """What a run computes, whatever its tensors are called."""
    places = {y: place for place, operator in enumerate(operators) for y in operator.outputs}

    def operand(x: Tensor | None) -> Any:
        return places.get(x, x) if x is None or x.data is None else (x.dtype, x.shape, x.data.tobytes())  # type: ignore[arg-type]

    def grid(y: Tensor) -> Any:
        return y.dtype, np.ravel(y.scale).tolist(), np.ravel(y.zero_point).tolist()

    return [(op.code, [*map(operand, op.inputs)], [*map(grid, op.outputs)]) for op in operators]
