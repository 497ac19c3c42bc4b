"""Average precision over boxes, as COCO defines it (Lin et al. 2014, arXiv 1405.0312; cocodataset.org)."""

from typing import NamedTuple

import numpy as np

MOST_DETECTIONS = 100
_OVERLAPS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)


class Detections(NamedTuple):
    """Those of one image, from the best score down. A box is left, top, right and bottom."""

    boxes: np.ndarray
    classes: np.ndarray
    scores: np.ndarray


class Matched(NamedTuple):
    """An image's detections, and the classes of the objects in it.

    `right` and `wrong` are `[detections, overlaps]`. A detection in a crowd is neither.
    """

    classes: np.ndarray
    scores: np.ndarray
    right: np.ndarray
    wrong: np.ndarray
    objects: np.ndarray


def overlaps(boxes: np.ndarray, others: np.ndarray, crowd: np.ndarray | bool = False) -> np.ndarray:
    """Intersection over union, `[boxes, others]`. With a crowd it is over the box's own area."""

    def area(corners: np.ndarray, opposite: np.ndarray) -> np.ndarray:
        return np.maximum(opposite - corners, 0).prod(axis=-1)

    ours, theirs = boxes[:, None], others[None]
    own, other = (area(x[..., :2], x[..., 2:]) for x in (ours, theirs))
    shared = area(np.maximum(ours, theirs)[..., :2], np.minimum(ours, theirs)[..., 2:])
    return np.divide(
        shared, np.where(crowd, own, own + other - shared), np.zeros_like(shared), where=shared > 0
    )


def match(found: Detections, boxes: np.ndarray, classes: np.ndarray, crowd: np.ndarray) -> Matched:
    """At each threshold, detections take in turn the free object of their class that they overlap most."""
    table = overlaps(found.boxes, boxes, crowd) * (found.classes[:, None] == classes)
    close = table[:, None] >= _OVERLAPS[:, None]  # [detections, overlaps, objects]
    right, free = np.zeros(close.shape[:2], bool), np.tile(~crowd, (len(_OVERLAPS), 1))
    for index in np.flatnonzero(close.any(axis=(1, 2))):
        offers = table[index] * (close[index] & free)
        right[index] = offers.any(axis=1)
        best = len(boxes) - 1 - offers[:, ::-1].argmax(axis=1)  # of equals the last, as in COCO's own code
        free[right[index], best[right[index]]] = False
    return Matched(found.classes, found.scores, right, ~right & ~(close & crowd).any(axis=2), classes[~crowd])


def average_precision(images: list[Matched]) -> float:
    """The best precision at or past each of 101 recalls, as a mean over those, 10 overlaps and the classes.

    Only classes with an object count. Without any, it is NaN.
    """
    classes, scores, right, wrong, objects = map(np.concatenate, zip(*images, strict=True))
    order, means = np.argsort(-scores, kind="stable"), []
    for number, count in zip(*np.unique(objects, return_counts=True), strict=True):
        own = order[classes[order] == number]
        for hits, misses in zip(right[own].cumsum(axis=0).T, wrong[own].cumsum(axis=0).T, strict=True):
            precision = np.append(hits / np.maximum(hits + misses, 1), 0)
            best = np.maximum.accumulate(precision[::-1])[::-1]
            means.append(best[np.searchsorted(hits / count, _RECALLS)].mean())
    return float(np.mean(means)) if means else np.nan
