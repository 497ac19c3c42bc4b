"""A detector's post-processing. It stays in float, and pads its results to a fixed number of rows."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from qjax.graph.axes import Axes
from qjax.graph.op import FloatOp, Role
from qjax.graph.size import Shape

# Where `Detect` puts the boxes, the classes, the scores and their number.
DETECTION_FIELDS: tuple[Any, ...] = ((slice(None), slice(4)), (slice(None), 4), (slice(None), 5), (0, 6))


@dataclass(frozen=True)
class Suppress(FloatOp):
    """Non-maximum suppression of `boxes [batch, n, 4]` by `scores [batch, classes, n]`, as ONNX has it.

    In each class it chooses up to `count` boxes with scores above `score`, best first, and drops those whose
    intersection over union with a chosen one exceeds `overlap`. Of equal scores the first wins. The result
    is int32 `[batch * classes * count, 3]`: rows of example, class and box, and then rows of -1.
    """

    kind = "suppress"

    count: int
    overlap: float
    score: float

    def apply(self, boxes: Array, scores: Array) -> Array:
        boxes, scores = lax.stop_gradient((boxes, scores))
        choose = partial(_choose, count=self.count, overlap=self.overlap)
        chosen = jax.vmap(jax.vmap(choose, (None, 0, 0)))(boxes, scores, scores > self.score)
        rows = jnp.stack([*jnp.indices(chosen.shape, jnp.int32)[:2], chosen], -1).reshape(-1, 3)
        rows = jnp.where(rows[:, 2:] < 0, -1, rows)
        return rows[jnp.argsort(rows[:, 2] < 0, stable=True)]

    def result_axes(self, boxes: Shape, scores: Shape) -> Axes:
        return [scores[0] * scores[1] * self.count, 3]


@dataclass(frozen=True)
class Detect(FloatOp):
    """TFLite's post-processing for SSD (Liu et al. 2016, arXiv 1512.02325), on one example.

    It decodes `offsets [1, n, 4 or more]` against `anchors [n, 4]`, both as (y, x, height, width), and
    suppresses by the last `classes` of `scores [1, n, ...]`, from `score` on. With `per_class`, each class
    chooses so many boxes of its own. Otherwise a box competes with its best class, and fills `labels` rows.
    The result is `[1, count * labels, 7]`, as `DETECTION_FIELDS` has it, with 0 in the rows that are unused.
    """

    kind = "detect"
    roles = (Role.ACTIVATION, Role.ACTIVATION, Role.PARAMETER)

    count: int
    classes: int
    overlap: float
    score: float
    scales: tuple[float, ...]
    labels: int = 1
    per_class: int = 0

    def apply(self, offsets: Array, scores: Array, anchors: Array) -> Array:
        boxes = _corners(self.scales, offsets[0, :, :4], anchors)
        scores = scores[0, :, -self.classes :]
        select = self._by_class if self.per_class else self._by_box
        box, label, found = select(*lax.stop_gradient((boxes, scores)))
        rows = jnp.column_stack([boxes[box], label.astype(jnp.float32), scores[box, label]])
        rows = jnp.where((box < 0)[:, None], 0, rows)
        rows = jnp.pad(rows, ((0, self.count * self.labels - len(rows)), (0, 0)))
        return jnp.column_stack([rows, jnp.full(len(rows), found, jnp.float32)])[None]

    def _by_box(self, boxes: Array, scores: Array) -> tuple[Array, Array, Array]:
        best = scores.max(-1)
        chosen = _choose(boxes, best, best >= self.score, self.count, self.overlap)
        labels = lax.top_k(scores[chosen], min(self.labels, self.classes))[1]
        labels = jnp.pad(labels, ((0, 0), (0, self.labels - labels.shape[1])), constant_values=-1)
        return jnp.where(labels < 0, -1, chosen[:, None]).ravel(), labels.ravel(), (chosen >= 0).sum()

    def _by_class(self, boxes: Array, scores: Array) -> tuple[Array, Array, Array]:
        choose, scores = partial(_choose, boxes, count=self.per_class, overlap=self.overlap), scores.T
        chosen = jax.vmap(choose)(scores, scores >= self.score)
        values = jnp.where(chosen < 0, -jnp.inf, jnp.take_along_axis(scores, chosen, 1))
        best = lax.top_k(values.ravel(), min(self.count, values.size))[1]
        box = chosen.ravel()[best]
        return box, best // self.per_class, (box >= 0).sum()

    def result_axes(self, *shapes: Shape) -> Axes:
        return [1, self.count * self.labels, 7]


@dataclass(frozen=True)
class DetectionField(FloatOp):
    """One of the four results of `Detect`, each of which is an output of the runtime's operator."""

    kind = "detection_field"

    index: int

    def apply(self, detections: Array) -> Array:
        return detections[(slice(None), *DETECTION_FIELDS[self.index])]


def _choose(boxes: Array, scores: Array, eligible: Array, count: int, overlap: float) -> Array:
    """The indices `[count]` of the boxes that greedy suppression keeps, and then -1."""
    low, high = jnp.minimum(boxes[:, :2], boxes[:, 2:]), jnp.maximum(boxes[:, :2], boxes[:, 2:])

    def area(low: Array, high: Array) -> Array:
        sides = jnp.maximum(high - low, 0)
        return jnp.maximum(sides[:, 0] * sides[:, 1], 0)  # so that XLA fuses no sum with the product

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        index, chosen, left = state
        best = lax.argmax(jnp.where(left, scores, -jnp.inf), 0, jnp.int32)
        shared = area(jnp.maximum(low, low[best][None]), jnp.minimum(high, high[best][None]))
        ratio = jnp.where(shared > 0, shared / (areas[best] + areas - shared), 0)
        return index + 1, chosen.at[index].set(best), (left & ~(ratio > overlap)).at[best].set(False)

    areas, start = area(low, high), (jnp.int32(0), jnp.full(count, -1, jnp.int32), eligible)
    return lax.while_loop(lambda state: (state[0] < count) & state[2].any(), step, start)[1]


def _decoded(scales: tuple[float, ...], offsets: Array, anchors: Array, dtype: Any = jnp.float32) -> Array:
    steps, anchors = offsets.astype(dtype) / jnp.asarray([scales], dtype), anchors.astype(dtype)
    centre = (steps[:, :2] * anchors[:, 2:] + anchors[:, :2]).astype(jnp.float32)
    half = (0.5 * jnp.exp(steps[:, 2:]) * anchors[:, 2:]).astype(jnp.float32)
    return jnp.concatenate([centre - half, centre + half], -1)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _corners(scales: tuple[float, ...], offsets: Array, anchors: Array) -> Array:
    """In float64, as in LiteRT, since a last bit can decide which boxes are kept."""
    with jax.enable_x64(True):
        return _decoded(scales, offsets, anchors, jnp.float64)


@_corners.defjvp
def _corners_jvp(scales: tuple[float, ...], primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _corners(scales, *primals), jax.jvp(partial(_decoded, scales), primals, tangents)[1]
