"""Converters for the TFLite operators that choose among a detector's boxes."""

from collections.abc import Iterator

import numpy as np

from qjax.errors import QjaxError
from qjax.importers import operators
from qjax.importers.context import Converter
from qjax.importers.tflite.context import RUN_OUTSIDE, TfliteContext
from qjax.importers.values import Value, listed
from qjax.ops.arithmetic import Maximum
from qjax.ops.detection import DETECTION_FIELDS, DetectionField
from qjax.ops.discrete import Cast, Compare
from qjax.ops.movement import Gather
from qjax.ops.pooling import Sum
from qjax.ops.requantize import Where
from qjax.targets.litert.file.detection import POST_PROCESS, detect_op, next_threshold, ranks_classes
from qjax.targets.litert.file.flatbuffer import Subgraph


def _post_process(g: TfliteContext, offsets: Value, scores: Value, anchors: Value) -> list[Value]:
    op, boxes = detect_op(g.operator), anchors.shape[0]
    fits = offsets.shape[:2] == scores.shape[:2] == (1, boxes) and offsets.shape[2] >= anchors.shape[1] == 4
    if not fits or scores.shape[2] - op.classes not in (0, 1):
        raise QjaxError(
            f"it takes one example with {boxes} boxes and {op.classes} classes, "
            f"not {offsets.shape} and {scores.shape}."
        )
    detections = g.add(op, offsets, scores, anchors)
    return [g.add(DetectionField(index), detections) for index in range(len(DETECTION_FIELDS))]


def _suppress(g: TfliteContext, boxes: Value, scores: Value, *settings: Value) -> list[Value]:
    """The indices, in V5 their scores, and their number. Unused places hold 0."""
    if g.on_codes and any(x.scale is not None for x in g.operator.inputs):
        raise QjaxError("qjax suppresses boxes only in float. Load it with as_float=True, and quantize that.")
    count, overlap, score, *sigma = (listed(x, "a limit or a threshold")[0] for x in settings)
    if any(sigma):
        raise QjaxError(f"soft suppression (sigma {sigma[0]:g}) is not supported. {RUN_OUTSIDE}")
    batched = g.reshape(boxes, (1, -1, 4)), g.reshape(scores, (1, 1, -1))
    rows = operators.suppress(g, *batched, count, next_threshold(overlap, -1), score)
    chosen = g.add(Gather(1), rows, Value.known(2))
    chosen = operators.pad(g, chosen, [(0, count - chosen.shape[0])], fill=-1)
    used, indices = g.add(Compare("ge"), chosen, Value.known(0)), g.add(Maximum(), chosen, Value.known(0))
    found = g.add(Sum((0,)), g.add(Cast("int32"), used))
    if not sigma:
        return [indices, found]
    return [
        indices,
        g.add(Where(), used, g.add(Gather(0), scores, indices), Value.known(np.float32(0))),
        found,
    ]


def unordered_ties(subgraph: Subgraph) -> Iterator[str]:
    """The operators that take equal scores in the order of a heap. Codes are often equal."""
    producers = {y: operator for operator in subgraph.operators for y in operator.outputs}
    for operator in subgraph.operators:
        if CONVERTERS.get(operator.code) is _suppress:  # Our exports give it ranks, times a mask.
            product = producers.get(operator.inputs[1])
            mask = producers.get(product.inputs[0]) if product and product.code == "MUL" else None
            if mask and mask.code == "CAST":
                continue
        elif operator.code != POST_PROCESS or not ranks_classes(detect_op(operator)):
            continue
        yield f"equal scores in {operator.outputs[0].name} ({operator.code})"


CONVERTERS: dict[str, Converter] = {
    "NON_MAX_SUPPRESSION_V4": _suppress,
    "NON_MAX_SUPPRESSION_V5": _suppress,
    POST_PROCESS: _post_process,
}
