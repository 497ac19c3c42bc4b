"""From a detector's outputs to boxes, classes and scores, in the way that the user states."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt
from scipy import special

from qjax.data.arrays import map_npy
from qjax.errors import QjaxError, unknown
from qjax.metrics.precision import MOST_DETECTIONS, Detections, overlaps
from qjax.options import Options

Share = Annotated[float, Field(gt=0, le=1)]

_COLUMNS = re.compile(r"(.+)\[(\d*)(:?)(\d*)\]")
# A quantized probability may lie a step outside 0 to 1.
_SLACK = 0.1


class Decoding(Options):
    """The options of the metric `box-ap`. docs/metrics.md describes each."""

    boxes: str
    scores: str
    classes: str | None = None
    count: str | None = None
    order: Literal["xyxy", "yxyx", "xywh", "yxhw"]
    divisor: PositiveFloat | tuple[PositiveFloat, PositiveFloat, PositiveFloat, PositiveFloat]
    anchors: (
        str | Annotated[tuple[tuple[PositiveInt, PositiveInt, PositiveInt], ...], Field(min_length=1)] | None
    ) = None
    sizes: Literal["linear", "exp"] | None = None
    activation: Literal["sigmoid", "softmax"] | None = None
    nms: Share | None = None
    min_score: Share = 0.05
    float_score: Share = 0.5

    def check(self, outputs: Sequence[str]) -> None:
        for name in filter(None, (self.boxes, self.scores, self.classes, self.count)):
            _place(name, outputs)
        if self.anchors is None and self.sizes:
            raise QjaxError("box-ap's `sizes` says how a box follows from its anchor. Give `anchors` too.")
        if self.anchors is not None and not (self.sizes and self.nms and self.order in ("xywh", "yxhw")):
            raise QjaxError(
                "With `anchors`, box-ap needs the `order` xywh or yxhw, `sizes` (linear or exp), and `nms`: "
                "the overlap above which the weaker of two boxes is dropped."
            )
        if self.min_score > self.float_score:
            raise QjaxError("box-ap's min_score is above its float_score. Raise that too.")

    def decode(self, outputs: Mapping[str, np.ndarray], min_score: float) -> Detections:
        """The detections in one image's outputs, in fractions of the image."""
        boxes = _columns(self.boxes, outputs)
        if boxes.shape[-1:] != (4,):
            raise QjaxError(
                f"box-ap's boxes need 4 numbers on their last axis, but {self.boxes!r} has the shape "
                f"{boxes.shape}. If it holds more, name the columns, as in NAME[0:4]."
            )
        boxes = self._corners(boxes.reshape(-1, 4))
        scores = _by_box(self.scores, _columns(self.scores, outputs, self.activation), len(boxes))
        if self.count:
            count = _columns(self.count, outputs)
            if count.size != 1:
                raise QjaxError(f"box-ap's count is one number, but {self.count!r} has {count.size}.")
            scores = scores[: max(round(count.item()), 0)]
        if ((scores < -_SLACK) | (scores > 1 + _SLACK)).any():
            raise QjaxError(
                f"box-ap's scores lie from 0 to 1, but {self.scores!r} has {scores.min():.3g} to "
                f"{scores.max():.3g}. If they are logits, give the `activation`: sigmoid or softmax."
            )
        rows, classes = np.nonzero(scores >= min_score)
        found = Detections(boxes[rows], classes, scores[rows, classes])
        if self.classes:
            numbers = _by_box(self.classes, _columns(self.classes, outputs), len(boxes))
            if numbers.shape[1] > 1 or scores.shape[1] > 1:
                raise QjaxError("With `classes`, box-ap needs one class and one score for each box.")
            found = found._replace(classes=np.rint(numbers[rows, 0]).astype(np.int64))
        return self._best(found)

    @cached_property
    def anchor_boxes(self) -> np.ndarray | None:
        """`[anchors, 4]`: the centre's x and y, the width and the height."""
        if isinstance(self.anchors, str):
            stored = map_npy(self.anchors, "file of anchors")
            if stored.shape[1:] != (4,) or stored.dtype.kind != "f":
                raise QjaxError(f"{self.anchors} must hold floats of shape [anchors, 4], not {stored.shape}.")
            if not np.isfinite(stored).all():
                raise QjaxError(f"{self.anchors} holds anchors that are NaN or infinite.")
            return np.array(stored, np.float64)
        grids = []
        for rows, columns, count in self.anchors or ():
            y, x, _ = np.indices((rows, columns, count)).reshape(3, -1) + 0.5
            grids.append(np.stack([x / columns, y / rows, np.ones_like(x), np.ones_like(x)], axis=1))
        return np.concatenate(grids) if grids else None

    def _corners(self, numbers: np.ndarray) -> np.ndarray:
        """Against an anchor, `centre = its centre + t · its size` and `size = t or exp(t) · its size`."""
        numbers = numbers / self.divisor
        numbers = numbers[:, [1, 0, 3, 2]] if self.order.startswith("y") else numbers
        if self.order in ("xyxy", "yxyx"):
            return numbers
        centres, sizes = numbers[:, :2], numbers[:, 2:]
        if (anchors := self.anchor_boxes) is not None:
            if len(anchors) != len(numbers):
                raise QjaxError(f"box-ap has {len(anchors)} `anchors`, but the model {len(numbers)} boxes.")
            centres = anchors[:, :2] + centres * anchors[:, 2:]
            sizes = (np.exp(np.minimum(sizes, 80)) if self.sizes == "exp" else sizes) * anchors[:, 2:]
        return np.hstack([centres - sizes / 2, centres + sizes / 2])

    def _best(self, found: Detections) -> Detections:
        """The best of each class, after any greedy non-maximum suppression."""
        order, kept = np.argsort(-found.scores, kind="stable"), np.zeros(len(found.scores), bool)
        for number in np.unique(found.classes):
            left = order[found.classes[order] == number]
            for _ in range(MOST_DETECTIONS):
                if not left.size:
                    break
                best, left = left[:1], left[1:]
                kept[best] = True
                if self.nms:
                    left = left[overlaps(found.boxes[best], found.boxes[left])[0] <= self.nms]
        return Detections(*(column[order[kept[order]]] for column in found))


def _place(text: str, outputs: Sequence[str]) -> tuple[str, slice | None]:
    """An output's name, and which part of its last axis `NAME[0:4]` or `NAME[5]` asks for."""
    if text in outputs:
        return text, None
    name, start, colon, stop = parts.groups() if (parts := _COLUMNS.fullmatch(text)) else (text, "", "", "")
    if name not in outputs:
        raise unknown("output for box-ap:", name, outputs)
    first = int(start or 0)
    return name, slice(first, int(stop) if stop else None if colon else first + 1)


def _columns(text: str, outputs: Mapping[str, np.ndarray], activation: str | None = None) -> np.ndarray:
    name, columns = _place(text, list(outputs))
    x = np.atleast_1d(outputs[name]).astype(np.float64)
    if activation:  # before the columns are taken, since a softmax needs the background's too
        x = special.expit(x) if activation == "sigmoid" else special.softmax(x, axis=-1)
    if columns and not x[..., columns].shape[-1]:
        raise QjaxError(f"{text!r} names no column: the last axis of that output has {x.shape[-1]}.")
    return x[..., columns] if columns else x


def _by_box(name: str, x: np.ndarray, boxes: int) -> np.ndarray:
    """`[boxes, values]`."""
    if x.size not in (boxes, boxes * x.shape[-1]):
        raise QjaxError(
            f"box-ap needs a value or a row for each of {boxes} boxes, but {name!r} has shape {x.shape}."
        )
    return x.reshape(boxes, 1 if x.size == boxes else -1)
