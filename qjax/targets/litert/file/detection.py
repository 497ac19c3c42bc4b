"""How a `.tflite` file states the ops of `qjax.ops.detection`."""

from typing import Any

import numpy as np

from qjax.errors import require
from qjax.ops.detection import Detect
from qjax.targets.litert.file.flatbuffer import CUSTOM, Operator, Subgraph

POST_PROCESS = "TFLite_Detection_PostProcess"

_OPTIONS = {
    "count": "max_detections",
    "classes": "num_classes",
    "overlap": "nms_iou_threshold",
    "score": "nms_score_threshold",
    "labels": "max_classes_per_detection",
}
_SCALES = ("y_scale", "x_scale", "h_scale", "w_scale")
_PER_CLASS = 100  # where a file does not say


def detect_op(operator: Operator) -> Detect:
    """As in the runtime, an option that is absent is 0."""
    stored = require("flatbuffers.flexbuffers", "litert").Loads(operator.options[CUSTOM])
    count, classes, overlap, score, labels = (stored.get(name, 0) for name in _OPTIONS.values())
    overlap, score, *scales = np.array([overlap, score, *(stored.get(x, 0) for x in _SCALES)], "f").tolist()
    per_class = min(stored.get("detections_per_class", _PER_CLASS), count)
    is_regular = bool(stored.get("use_regular_nms"))
    if min(count, classes, labels, per_class if is_regular else 1) < 1 or not 0 < overlap <= 1 or 0 in scales:
        raise ValueError(f"its options {stored} are invalid")
    return Detect(
        int(count), int(classes), overlap, score, tuple(scales), int(labels), int(per_class) * is_regular
    )


def detect_options(op: Detect) -> dict[str, Any]:
    stored = {name: getattr(op, field) for field, name in _OPTIONS.items()}
    stored |= dict(zip(_SCALES, op.scales, strict=True))
    stored |= {"use_regular_nms": bool(op.per_class), "detections_per_class": op.per_class or _PER_CLASS}
    return {CUSTOM: bytes(require("flatbuffers.flexbuffers", "litert").Dumps(stored))}


def ranks_classes(op: Detect) -> bool:
    """Whether the kernel sorts each box's classes, which it does with no rule for equal scores."""
    return not op.per_class and min(op.labels, op.classes) > 1


def next_threshold(value: float, direction: int) -> float:
    """The float32 above or below, which turns `>` into `>=` or back. The runtimes flush subnormal ones."""
    after, tiny = np.nextafter(np.float32(value), np.float32(direction * np.inf)), np.finfo(np.float32).tiny
    return float(after if abs(after) >= tiny else 0 if value else direction * tiny)


def without_stale_rows(subgraph: Subgraph, outputs: list[np.ndarray]) -> list[np.ndarray]:
    """A file's outputs with 0 where the post-processing writes nothing, and leaves what its memory held."""
    values = dict(zip(subgraph.outputs, outputs, strict=True))
    for operator in subgraph.operators:
        if operator.code == POST_PROCESS and operator.outputs[3] in values:
            op, found = detect_op(operator), values[operator.outputs[3]].item()
            row = np.arange(op.count * op.labels)
            stale = (
                row >= found if op.per_class else (row >= found * op.labels) | (row % op.labels >= op.classes)
            )
            for tensor in values.keys() & operator.outputs[:3]:
                values[tensor][:, stale] = 0
    return [values[tensor] for tensor in subgraph.outputs]
