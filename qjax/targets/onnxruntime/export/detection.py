"""Emits a detector's post-processing. The rows from NonMaxSuppression vary in number, and so are padded."""

from typing import Any

import numpy as np

from qjax.errors import QjaxError
from qjax.graph.graph import Node
from qjax.ops.detection import DETECTION_FIELDS
from qjax.targets.onnxruntime.export.context import Emitter, OnnxExport, int64s


def _rows(file: OnnxExport, boxes: str, scores: str, groups: int, count: int, *thresholds: Any) -> str:
    """As `Suppress` gives them, in int64."""
    if not 0 <= thresholds[0] <= 1:
        raise QjaxError(
            f"ONNX suppresses boxes at an overlap from 0 to 1, unlike {file.scope!r}. Save as .tflite."
        )
    rows = file.op("NonMaxSuppression", boxes, scores, int64s([count]), *np.array([thresholds], np.float32).T)
    padded = file.op("Concat", rows, np.full((groups * count, 3), -1, np.int64), axis=0)
    return file.sliced(padded, [(0, groups * count, 0, 1)])


def _suppress(file: OnnxExport, node: Node, op: Any) -> None:
    boxes, scores = map(file.real, node.inputs)
    groups = file.specs[node.output].shape[0] // op.count
    file.keep(file.cast(_rows(file, boxes, scores, groups, op.count, op.overlap, op.score), np.int32))


def _top(file: OnnxExport, x: str, count: int) -> tuple[str, str]:
    values = file.op("TopK", x, int64s([count]))
    file.nodes[values].output.append(indices := file.fresh(f"{values}/indices"))
    return values, indices


def _corners(file: OnnxExport, op: Any, offsets: str, anchors: str) -> str:
    """`[1, n, 4]`, in float64 as the op has it."""
    steps = file.op("Div", file.cast(offsets, np.float64), np.float64(op.scales))
    (shift, growth), (centre, size) = (
        [file.sliced(x, [(start, start + 2, -1, 1)]) for start in (0, 2)]
        for x in (steps, file.cast(anchors, np.float64))
    )
    centre = file.cast(file.op("Add", file.op("Mul", shift, size), centre), np.float32)
    half = file.op(
        "Mul", file.cast(file.op("Mul", file.op("Exp", growth), size), np.float32), np.float32(0.5)
    )
    return file.op("Concat", file.op("Sub", centre, half), file.op("Add", centre, half), axis=-1)


def _detect(file: OnnxExport, node: Node, op: Any) -> None:
    offsets, scores, anchors = map(file.real, node.inputs)
    (_, n, columns), rows = file.specs[node.inputs[1]].shape, op.count * op.labels
    boxes = _corners(file, op, file.sliced(offsets, [(0, 4, 2, 1)]), anchors)
    scores = file.reshape(file.sliced(scores, [(columns - op.classes, columns, 2, 1)]), (n, op.classes))
    # Scores below the threshold become a number that ONNX's own, strict threshold excludes.
    lowest = np.finfo(np.float32).min
    ranked = file.op("Where", file.op("GreaterOrEqual", scores, np.float32(op.score)), scores, lowest)
    ranked = file.op("Transpose", ranked) if op.per_class else file.op("ReduceMax", ranked, int64s([1]))
    groups, count = (op.classes, op.per_class) if op.per_class else (1, op.count)
    chosen = _rows(file, boxes, file.reshape(ranked, (1, groups, n)), groups, count, op.overlap, lowest)
    label, box = (file.op("Gather", chosen, int64s([column]), axis=1) for column in (1, 2))

    def is_used(box: str) -> str:
        return file.op("GreaterOrEqual", box, np.int64(0))

    if op.per_class:
        values = file.op("GatherND", scores, file.op("Concat", box, label, axis=1))
        values = file.op("Where", file.reshape(is_used(box), (-1,)), values, lowest)
        values, best = _top(file, values, count := min(op.count, groups * count))
        box, label = (file.op("Gather", x, best) for x in (box, label))
        width, padding = 1, [rows - count, 0, 0]
    else:
        width = min(op.labels, op.classes)
        padding = [0, op.labels - width, 0]
        values, label = _top(file, file.op("Gather", scores, file.reshape(box, (-1,))), width)
    corners = file.op("Gather", file.reshape(boxes, (n, 4)), file.op("Expand", box, int64s([count, width])))
    others = (file.reshape(x, (count, width, 1)) for x in (file.cast(label, np.float32), values))
    table = file.op("Concat", corners, *others, axis=2)
    table = file.op("Where", file.reshape(is_used(box), (count, 1, 1)), table, np.float32(0))
    table = file.op("Pad", table, int64s([0, 0, 0, *padding]))
    found = file.op("Expand", file.op("ReduceSum", file.cast(is_used(box), np.float32)), int64s([1, rows, 1]))
    file.finish(file.op("Concat", file.reshape(table, (1, rows, 6)), found, axis=2))


def _field(file: OnnxExport, node: Node, op: Any) -> None:
    x = file.real(node.inputs[0])
    for axis, part in reversed(list(enumerate(DETECTION_FIELDS[op.index], start=1))):
        if isinstance(part, int):
            x = file.op("Gather", x, np.int64(part), axis=axis)
        elif part.stop:
            x = file.sliced(x, [(0, part.stop, axis, 1)])
    file.finish(x)


EMITTERS: dict[str, Emitter] = {"detect": _detect, "detection_field": _field, "suppress": _suppress}
