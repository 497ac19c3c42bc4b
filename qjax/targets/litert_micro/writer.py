"""Writes an `IntegerModel` as a `.tflite` file that TFLite Micro runs."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qjax.display import first_few
from qjax.errors import QjaxError
from qjax.readings.integer import IntegerModel
from qjax.targets.exporting import write_file
from qjax.targets.free_axes import with_example_batch, with_static_shapes
from qjax.targets.litert.export import writer
from qjax.targets.litert.export.arithmetic import check_sum
from qjax.targets.litert.export.context import Call, LitertExport
from qjax.targets.litert.file import interpreter as reference
from qjax.targets.litert.file.flatbuffer import TARGET, Operator, Subgraph, Tensor
from qjax.targets.litert.file.guards import can_abort, widened
from qjax.targets.litert.file.serialize import pack
from qjax.targets.litert_micro import LITERT_MICRO
from qjax.targets.litert_micro.interpreter import can_run, run
from qjax.targets.litert_micro.operators import STAND_INS, fits_4_bits
from qjax.targets.litert_micro.spelling import Program, spell
from qjax.targets.plain_grids import on_plain_grids

_TAKE_4_BITS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
_READ_WEIGHTS = (*_TAKE_4_BITS, "TRANSPOSE_CONV", "GATHER")
# A table is close to its function within so many steps, or this share of its output's grid.
_CLOSE_STEPS, _CLOSE_SHARE = 2, 0.02


class MicroExport(LitertExport):
    """Every shape is fixed."""

    target = LITERT_MICRO
    lacks = frozenset({"uint8", "RELU_N1_TO_1", "RELU_0_TO_1", "GELU"})
    without_float_operator = (
        "If it is a common activation, quantize it. Else write it with other functions, or run it outside."
    )

    def __init__(self, model: IntegerModel, edges: str | None) -> None:
        model, cautions = with_static_shapes(model, "TFLite Micro has no free axes")
        super().__init__(model, edges)
        self.cautions += cautions

    def add(self, code: str, inputs: Sequence[Tensor | None], like: Tensor, **options: Any) -> Tensor:
        result = STAND_INS[code](self, inputs, like, **options) if code in STAND_INS else None
        return result or super().add(code, inputs, like, **options)

    def guard(self, guard: Callable[[Operator], list[Operator]]) -> None:
        if guard is widened:
            raise QjaxError(
                "its sum can overflow 32 bits. Reduce one axis at a time, or leave it in float with "
                f"overrides={{{self.original(self.scope)!r}: {{'activations': None}}}}."
            )
        super().guard(guard)

    def metadata(self, file_format: str) -> list[tuple[str, str | bytes]]:
        return [*super().metadata(file_format), (TARGET, self.target.name)]


def write(model: Any, path: Path, *, edges: str | None = None) -> None:
    """`edges` is as for LiteRT."""
    write_file(model, path, edges, MicroExport, lambda file: pack(checked_subgraph(file)))


def default_subgraph(model: IntegerModel) -> Subgraph:
    plain = with_example_batch(on_plain_grids(model, not model.plan.preserve_type), 1)
    return _subgraph(MicroExport(plain, None))[0]


def checked_subgraph(file: MicroExport) -> Subgraph:
    """Each operator is tried in the runtime, so that one error names all that it lacks."""
    subgraph, authors = _subgraph(file)
    verdicts: dict[Any, bool] = {}
    lacking: dict[str, list[str]] = {}
    for operator in subgraph.operators:
        tensors = [x for x in (*operator.inputs, *operator.outputs) if x is not None]
        kind = operator.code, *((x.dtype, x.shape) for x in tensors)
        if kind not in verdicts:
            verdicts[kind] = can_abort(operator) or can_run(operator)
        if not verdicts[kind]:
            x = next((x for x in tensors if x.dtype != "bool"), tensors[0])
            name = f"{operator.code} on {x.dtype} with {len(x.shape)} axes"
            lacking.setdefault(name, []).append(authors[operator.outputs[-1]])
    if lacking:
        listed = "; ".join(f"{name} (node {nodes[0]!r})" for name, nodes in lacking.items())
        raise QjaxError(
            f"TFLite Micro lacks {listed}. Run that part outside the model, or use target='litert'."
        )
    return subgraph


def _subgraph(file: MicroExport) -> tuple[Subgraph, Mapping[Tensor, str]]:
    subgraph, authors = writer.written_subgraph(file, EMITTERS)
    by_result = {op.outputs[-1]: name for op, name in zip(subgraph.operators, authors, strict=True)}
    operators = [operator for operator in subgraph.operators if not _folded(operator, subgraph.outputs)]
    dequantized = {op.outputs[0] for op in subgraph.operators if op.code == "DEQUANTIZE"}
    widened_in = [
        by_result[operator.outputs[-1]]
        for operator in operators
        if operator.code in _READ_WEIGHTS
        and any(x in dequantized and x.data is not None for x in operator.inputs if x)
    ]
    if widened_in:
        file.cautions.append(
            f"TFLite Micro computes {first_few([*dict.fromkeys(widened_in)], 3)} on floats, so the file "
            "holds their weights as float32, and is no smaller for them. Give those nodes 8-bit activations."
        )
    for operator in operators:
        if operator.code in _TAKE_4_BITS and fits_4_bits(*operator.inputs[:2]):
            operator.inputs[1].dtype = "int4"
    return dataclasses.replace(subgraph, operators=operators), by_result


def _folded(operator: Operator, outputs: Sequence[Tensor]) -> bool:
    """Computes an operator of constants now. The runtime would on each call, if it had the kernel."""
    if any(x is not None and x.data is None for x in operator.inputs) or set(operator.outputs) & set(outputs):
        return False
    results = reference.invoke(
        reference.open_interpreter(pack(Subgraph([], [operator], operator.outputs))), []
    )
    for y, data in zip(operator.outputs, results, strict=True):
        y.data = data
    return True


def _elementwise(call: Call) -> Tensor:
    if call.dtype == "float32":
        return writer.EMITTERS["elementwise"](call)
    file, scheme, x = call.file, call.site.scheme(0), call.input()
    program = spell(call.op, call.dtype == "int16")
    assert program is not None
    table, first = call.carried(call.constant("table")), len(file.operators)
    # The runtime's answer for every code shows what still has to be clamped, and that the table is true.
    codes = np.arange(scheme.qmin, scheme.qmax + 1) + file.offset(call.node.inputs[0], call.dtype)
    every = x.replace(shape=codes.shape, data=None)
    y = _emit(call, program, every)
    theirs = run(Subgraph([every], file.operators[first:], [y]), [codes.astype(x.dtype)])[0]
    del file.operators[first:]
    call.within = table.min(), table.max()
    if not np.array_equal(np.clip(theirs, *call.within), table):
        raise QjaxError("at these scales its kernels overflow. Narrow the range of its input.")
    _check_closeness(call)
    return file.clamp(_emit(call, program, x), call.within, (theirs.min(), theirs.max()))


def _check_closeness(call: Call) -> None:
    """Operators that round on their own grids, or a fitted curve, can stray at some ranges."""
    x, y = (call.file.qparams[name] for name in (call.node.inputs[0], call.node.output))
    steps = np.arange(x.scheme.qmin, x.scheme.qmax + 1) - x.zero_point.item()
    wanted = call.op.sample(steps * x.scale.item()) / y.scale.item() + y.zero_point.item()
    errors = np.abs(np.clip(wanted, y.scheme.qmin, y.scheme.qmax) - call.constant("table"))
    error, span = errors[np.isfinite(wanted)].max(initial=0), y.scheme.qmax - y.scheme.qmin
    if error > max(_CLOSE_STEPS, _CLOSE_SHARE * span):
        call.file.cautions.append(
            f"In TFLite Micro's operators, {call.name!r} is off its function by up to {error / span:.0%} of "
            "its range, in the model as in the file. Narrow the range of its input, give it int16 "
            f"activations, or leave it in float with overrides={{{call.name!r}: {{'activations': None}}}}."
        )


def _emit(call: Call, program: Program, x: Tensor) -> Tensor:
    file, values = call.file, [x]
    scales = np.asarray(file.model.constants[call.node.name]["scales"])
    for place, step in enumerate(program.steps[1:], 1):
        like, operands = x.on_grid_of(call.output), [values[operand] for operand in step.operands]
        if place < len(scales):
            zero_point = call.constant("zero_points")[place : place + 1]
            like = x.replace(dtype=step.dtype, scale=scales[place : place + 1], zero_point=zero_point)
        if step.code in ("CONSTANT", "BOUND"):
            values.append(file.codes_like(like, call.constant("codes")[place]))
        elif step.code == "QUANTIZE":
            values.append(file.convert(operands[0], like))
        elif step.code in ("ADD", "SUB"):
            check_sum(operands, like)
            values.append(file.add(step.code, operands, like, potScaleInt16=False))
        else:
            options = {"alpha": step.number} if step.code == "LEAKY_RELU" else {}
            values.append(file.add(step.code, operands, like, **options))
    return values[-1]


EMITTERS = writer.EMITTERS | {"elementwise": _elementwise}
