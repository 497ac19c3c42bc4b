"""From a detector's post-processing to TFLite operators."""

from typing import Any

import numpy as np

from qjax.errors import QjaxError
from qjax.ops.detection import DETECTION_FIELDS
from qjax.targets.litert.export.context import Call, Emitter, LitertExport
from qjax.targets.litert.export.movement import take
from qjax.targets.litert.file.detection import POST_PROCESS, detect_options, next_threshold, ranks_classes
from qjax.targets.litert.file.flatbuffer import Operator, Tensor

_FAR = 2.0**40


def _detect(call: Call) -> Tensor:
    """The operator is written with its first field. The file has no tensor that holds them all."""
    if call.site.output:
        raise QjaxError("its result has no codes. Remove the override that quantizes it.")
    if ranks_classes(call.op):
        call.file.cautions.append(
            f"{call.name!r} gives several classes for a box. LiteRT leaves their order open where their "
            "scores are equal, so the file's classes may differ from the model's there."
        )
    return call.output


def _field(call: Call) -> Tensor:
    file = call.file
    source = Call(file, file.plan.graph.producers[call.node.inputs[0]])
    inputs, options = source.inputs(), detect_options(source.op)
    operator = next((op for op in file.operators if (op.inputs, op.options) == (inputs, options)), None)
    if operator is None:
        shapes = (np.empty(source.output.shape)[(slice(None), *field)].shape for field in DETECTION_FIELDS)
        outputs = [Tensor(file.fresh(source.node.output), shape) for shape in shapes]
        file.operators.append(operator := Operator(POST_PROCESS, inputs, outputs, options))
    result = operator.outputs[call.op.index]
    result.name = call.node.output
    return result


def _several(file: LitertExport, code: str, inputs: list[Tensor], *likes: Tensor) -> list[Tensor]:
    outputs = [like.replace(name=file.fresh(f"{file.scope}:{code.lower()}"), data=None) for like in likes]
    file.operators.append(Operator(code, inputs, outputs))
    return outputs


def _whole(*shape: int, dtype: str = "int32") -> Tensor:
    return Tensor("", shape, dtype)


def _with_areas(file: LitertExport, boxes: Tensor, overlap: float) -> Tensor:
    """LiteRT chooses a box again and again unless it suppresses itself, which one without area does not.

    So each box that can suppress nothing gives way to one that lies alone, far from the image.
    """
    n = boxes.shape[0]
    apart = file.constant(
        (np.arange(n)[:, None] * [2, 0, 2, 0] + [1, 0, 2, 1]) * [_FAR, 1, _FAR, 1], "float32"
    )
    if overlap >= 1:
        return apart
    y, x, bottom, right = (take(file, boxes, np.array([column]), 1) for column in range(4))
    area = file.add("MUL", [file.add("SUB", [bottom, y], y), file.add("SUB", [right, x], x)], y)
    is_flat = file.add("EQUAL", [area, file.constant(0, "float32")], y.replace(dtype="bool"))
    return file.add("SELECT_V2", [is_flat, apart, boxes], boxes)


def _chosen(file: LitertExport, op: Any, boxes: Tensor, scores: Tensor) -> Tensor:
    """The indices for one class, and then -1.

    LiteRT takes equal scores, of which a quantized model has many, in the order of a heap. So it is given the
    sorted boxes, with their ranks for scores.
    """
    (n,), chosen = scores.shape, _whole(op.count)
    values, order = _several(file, "TOPK_V2", [scores, file.constant(n)], scores, _whole(n))
    eligible = file.add("GREATER", [values, file.constant(op.score, "float32")], _whole(n, dtype="bool"))
    zero, overlap = (file.constant(x, "float32") for x in (0, min(next_threshold(op.overlap, 1), 1)))
    ranks = file.add(
        "MUL", [file.add("CAST", [eligible], scores), file.constant(range(n, 0, -1), "float32")], scores
    )
    operands = [file.add("GATHER", [boxes, order], boxes), ranks, file.constant(op.count), overlap, zero]
    places, found = _several(file, "NON_MAX_SUPPRESSION_V4", operands, chosen, _whole())
    used = file.add("LESS", [file.constant(range(op.count)), found], chosen.replace(dtype="bool"))
    return file.add(
        "SELECT_V2", [used, file.add("GATHER", [order, places], chosen), file.constant(-1)], chosen
    )


def _suppress(call: Call) -> Tensor:
    """LiteRT's operator takes one class of one example."""
    file, op, (boxes, scores) = call.file, call.op, call.inputs()
    (batch, classes, n), total = scores.shape, call.output.shape[0]
    scores, parts = file.reshape(scores, (batch * classes, n), _whole(batch * classes, n)), []
    for example in range(batch):
        own = file.add("GATHER", [boxes, file.constant(example)], Tensor("", (n, 4)))
        own = _with_areas(file, own, op.overlap)
        for row in range(example * classes, (example + 1) * classes):
            parts.append(
                _chosen(file, op, own, file.add("GATHER", [scores, file.constant(row)], Tensor("", (n,))))
            )
    chosen = file.add("CONCATENATION", parts, _whole(total))
    column, groups = (
        file.reshape(chosen, (total, 1), _whole(total, 1)),
        np.indices((batch, classes, op.count))[:2],
    )
    rows = file.add("CONCATENATION", [file.constant(groups.reshape(2, -1).T), column], call.output, axis=1)
    unused = file.add("LESS", [column, file.constant(0)], column.replace(dtype="bool"))
    rows = call.emit("SELECT_V2", unused, file.constant(-1), rows)
    if not parts[1:]:
        return rows
    keys = file.add("MINIMUM", [chosen, file.constant(0)], chosen)
    return call.emit("GATHER", rows, _several(file, "TOPK_V2", [keys, file.constant(total)], keys, keys)[1])


EMITTERS: dict[str, Emitter] = {"detect": _detect, "detection_field": _field, "suppress": _suppress}
