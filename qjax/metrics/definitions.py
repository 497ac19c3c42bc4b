"""Metrics, tallied batch by batch on the host. Each keeps at most a number for each example."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

from qjax.analysis.decibels import decibels
from qjax.analysis.output_kinds import kind_of
from qjax.data.coco import BOX_COLUMNS
from qjax.errors import QjaxError, blaming, unknown, warn
from qjax.graph.graph import Graph
from qjax.importers.hub.transformer import IDS
from qjax.metrics.counted import Tokens, by_place, is_by_token, powers
from qjax.metrics.detections import Decoding
from qjax.metrics.precision import Matched, average_precision, match
from qjax.programs import program

# Each output has one row for each example.
Outputs = tuple[np.ndarray, ...]
Metric = str | Mapping[str, Any] | Callable[[Any, np.ndarray | None], Any]

NAMES = (
    "accuracy",
    "top-5",
    "agreement",
    "sqnr",
    "mse",
    "mae",
    "perplexity",
    "kl",
    "f1",
    "roc-auc",
    "box-ap",
)
BOX_AP, BOX_AP_VS_FLOAT = "box-ap", "box-ap-vs-float"
NEED_LABELS = ("accuracy", "top-5", "f1", "roc-auc")
SHARES = (*NEED_LABELS, "agreement", BOX_AP, BOX_AP_VS_FLOAT)
AGAINST_FLOAT = ("agreement", "sqnr", "kl")

# A user's metric sees all the outputs at once, up to this size.
HELD_BYTES = 2**28
_JACKKNIFE_GROUPS = 20
# A language model's logits are too large to copy whole into float64.
_VALUES_AT_ONCE = 2**18


class Score(NamedTuple):
    """A metric's value, and independent samples whose mean estimates it, if there are any."""

    value: float
    samples: np.ndarray | None = None


class Seen(NamedTuple):
    """What a metric sees of one batch: the outputs of a reading and of the float model, with no filler."""

    outputs: Outputs
    floats: Outputs
    labels: np.ndarray | None
    tokens: Tokens | None


class Tally:
    """The mean of a measure, which gives a total and a count for each example of a batch."""

    nothing_counted = "There is no token to score: the rows are all masked, or too short."

    def __init__(self, measure: Callable[[Seen], np.ndarray]) -> None:
        self.measure = measure
        self.values: list[np.ndarray] = []

    def add(self, seen: Seen) -> None:
        self.values.append(self.measure(seen))

    def score(self) -> Score:
        totals, counts = np.concatenate(self.values, axis=1)
        if not counts.any():
            raise QjaxError(self.nothing_counted)
        mean = float(totals.sum() / counts.sum())
        if (counts == counts[0]).all():
            return Score(mean, totals / counts)
        # A ratio of sums, linearized so that each example gives one sample (the delta method).
        return Score(mean, mean + (totals - mean * counts) / counts.mean())


class _Decisions(Tally):
    """A lone score turns to class 1 at 0 if it is a logit, and at 0.5 if it is a probability."""

    def __init__(self, measure: Callable[..., np.ndarray], output: str, kind: str | None) -> None:
        super().__init__(partial(measure, kind))
        self.output, self.ambiguous = output, kind is None

    def add(self, seen: Seen) -> None:
        super().add(seen)
        scores = (seen.floats or seen.outputs)[0]
        lone = scores.dtype.kind == "f" and _is_lone(scores, seen.labels)
        self.ambiguous &= lone and scores.min() >= 0 and scores.max() <= 1

    def score(self) -> Score:
        if self.ambiguous:
            raise QjaxError(
                f"Every value of the output {self.output!r} lies between 0 and 1: is it a probability or a "
                "logit? Say which with model.declare('probabilities'), or with output_kinds in a recipe or "
                "a config."
            )
        return super().score()


class _F1(_Decisions):
    nothing_counted = "F1 needs an example of class 1, but neither the labels nor the predictions have one."


class _BoxPrecision(Tally):
    """Against labelled boxes or, without any, against the float model's confident detections."""

    def __init__(self, decoding: Decoding, outputs: tuple[str, ...]) -> None:
        decoding.check(outputs)
        self.decoding, self.outputs, self.labelled = decoding, outputs, False
        self.images: list[Matched] = []

    def add(self, seen: Seen) -> None:
        def decoded(outputs: Outputs, row: int, min_score: float) -> Any:
            return self.decoding.decode(
                {n: x[row] for n, x in zip(self.outputs, outputs, strict=True)}, min_score
            )

        self.labelled = has_boxes(seen.labels)
        for row in range(len(seen.outputs[0])):
            if seen.labels is not None and self.labelled:
                labels = seen.labels[row].astype(np.float64)
                boxes, classes, crowd = labels[:, :4], labels[:, 4], labels[:, 5] != 0
            else:
                boxes, classes, _ = decoded(seen.floats, row, self.decoding.float_score)
                crowd = np.zeros(len(boxes), bool)
            real = (classes >= 0) & (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
            found = decoded(seen.outputs, row, self.decoding.min_score)
            self.images.append(match(found, boxes[real], classes[real], crowd[real]))

    def score(self) -> Score:
        whole = average_precision(self.images)
        if math.isnan(whole):
            raise QjaxError(
                "box-ap has no object to find: the labels have no box for these images."
                if self.labelled
                else f"The float model detects no box with a score of {self.decoding.float_score} or more. "
                "Check the preprocessing and box-ap's options, or use images that show its objects."
            )
        return _jackknifed(
            whole, len(self.images), lambda kept: average_precision(list(compress(self.images, kept)))
        )


class _Perplexity(Tally):
    """exp(mean(−log p(next token))), over the real tokens that follow a real token."""

    def score(self) -> Score:
        mean, samples = super().score()
        assert samples is not None
        with np.errstate(over="ignore", invalid="ignore"):
            return Score(float(np.exp(mean)), np.exp(mean) * (1 + samples - mean))


class _Sqnr(Tally):
    """That of the noisiest output. Its measure gives each output's signal and noise."""

    def score(self) -> Score:
        return Score(float(np.min([decibels(*pair) for pair in np.sum(self.values, axis=0)])))


class _Own(Tally):
    """The user's `function(outputs, labels)`: one number for the whole data set, or one for each example."""

    def __init__(self, function: Callable[[Any, np.ndarray | None], Any]) -> None:
        self.function = function
        self.held: list[tuple[np.ndarray, ...]] = []
        self.labelled, self.bytes = False, 0
        self.parts: list[tuple[np.ndarray, int]] = []

    def add(self, seen: Seen) -> None:
        outputs, _, labels, _ = seen
        arrays = outputs if labels is None else (*outputs, labels)
        reshaped = self.held and [x.shape[1:] for x in arrays] != [x.shape[1:] for x in self.held[0]]
        if reshaped or self.bytes > HELD_BYTES:
            self._flush()
        self.labelled, self.bytes = labels is not None, self.bytes + sum(x.nbytes for x in arrays)
        self.held.append(arrays)

    def score(self) -> Score:
        arrays = self._flush()
        values, counts = zip(*self.parts, strict=True)
        if values[0].ndim:
            samples = np.concatenate(values)
            return Score(float(samples.mean()), samples)
        if len(values) == 1:
            return _jackknifed(
                float(values[0]), len(arrays[0]), lambda kept: self._call([x[kept] for x in arrays])
            )
        warn(
            "The outputs are too large or too varied in shape for one call of the metric, so it is averaged "
            "over parts of the data. To be exact, have it return one value for each example."
        )
        return Score(float(np.average(values, weights=counts)))

    def _flush(self) -> list[np.ndarray]:
        arrays = [np.concatenate(column) for column in zip(*self.held, strict=True)]
        self.parts.append((self._call(arrays), len(arrays[0])))
        self.held, self.bytes = [], 0
        return arrays

    def _call(self, arrays: list[np.ndarray]) -> np.ndarray:
        outputs, labels = (arrays[:-1], arrays[-1]) if self.labelled else (arrays, None)
        result = np.asarray(self.function(outputs[0] if len(outputs) == 1 else tuple(outputs), labels))
        if result.dtype.kind not in "fiub" or result.shape[:1] not in ((), (len(arrays[0]),)):
            raise QjaxError(f"A metric must return a number, or one for each example, not {result!r:.60}.")
        return _row_means(result) if result.ndim else result


def tally(metric: Metric, graph: Graph) -> Tally:
    """An empty tally. All metrics but `sqnr`, `box-ap` and the user's own look at the first output."""
    if callable(metric):
        return _Own(metric)
    if isinstance(metric, Mapping) or metric == BOX_AP:
        return _BoxPrecision(box_decoding(metric), graph.results)
    if metric not in NAMES:
        raise unknown("metric", metric, NAMES)
    if metric == "roc-auc":
        return _Own(_roc_auc)
    if metric == "f1":
        return _F1(_f1, graph.results[0], kind_of(graph, graph.results[0]))
    if metric == "sqnr":
        return _Sqnr(_powers)
    if metric == "perplexity":
        return _Perplexity(_surprisals)
    if metric in ("mse", "mae"):
        return Tally(partial(_error, np.square if metric == "mse" else np.abs))
    if metric == "kl":
        return _Decisions(_divergence, graph.results[0], kind_of(graph, graph.results[0]))
    measure = _agreement if metric == "agreement" else partial(_top, 1 if metric == "accuracy" else 5)
    return _Decisions(measure, graph.results[0], kind_of(graph, graph.results[0]))


def box_decoding(metric: Any) -> Decoding:
    """The options in `{"box-ap": options}`."""
    if not (isinstance(metric, Mapping) and list(metric) == [BOX_AP] and isinstance(metric[BOX_AP], Mapping)):
        raise QjaxError(
            "The one metric with options is box-ap, which must be told how to read the outputs, as in "
            "{box-ap: {boxes: NAME, scores: NAME, classes: NAME, order: yxyx, divisor: 1}}."
        )
    with blaming(BOX_AP):
        return Decoding(**metric[BOX_AP])


def has_boxes(labels: np.ndarray | None) -> bool:
    """A class for each image, as its folder gives it, says nothing of boxes."""
    if labels is None or labels.ndim == 1:
        return False
    if labels.ndim != 3 or labels.shape[-1] != BOX_COLUMNS:
        raise QjaxError(
            f"The labels of an image have the shape {labels.shape[1:]}, but box-ap needs a row for each box: "
            "left, top, right, bottom, class and crowd. A COCO file, given as `labels`, is read as that."
        )
    return True


def reads_classes(metric: Metric | None) -> bool:
    """Whether it matters how the evaluation data's class folders are numbered."""
    return metric not in AGAINST_FLOAT and not isinstance(metric, Mapping)


def metric_name(metric: Metric, labels: np.ndarray | None) -> str:
    if isinstance(metric, Mapping):
        return BOX_AP if has_boxes(labels) else BOX_AP_VS_FLOAT
    return metric if isinstance(metric, str) else getattr(metric, "__name__", type(metric).__name__)


def looks_like_classes(output: np.ndarray) -> bool:
    """Whether an output holds class indices, or scores for each example or token."""
    return output.dtype.kind != "f" or _squeezed(output).ndim in (2, 3)


def paired_interval(ours: Score, theirs: Score) -> tuple[float | None, float | None]:
    """The 95% interval of the difference, by Student's t on the paired samples.

    Right-or-wrong samples get half an example in each cell of their 2×2 table (Agresti and Min 2005), so that
    full agreement on few examples does not pass for certainty.
    """
    if ours.samples is None or theirs.samples is None or len(ours.samples) < 2:
        return None, None
    differences, centre = ours.samples - theirs.samples, ours.value - theirs.value
    count = len(differences)
    variance = differences.var(ddof=1) / count
    if np.isin([ours.samples, theirs.samples], (0, 1)).all():
        changed, net = np.abs(differences).sum() + 1, differences.sum()
        centre, variance = net / (count + 2), (changed - net**2 / (count + 2)) / (count + 2) ** 2
    margin = special.stdtrit(count - 1, 0.975) * math.sqrt(variance)
    return float(centre - margin), float(centre + margin)


def _jackknifed(whole: float, examples: int, score: Callable[[np.ndarray], Any]) -> Score:
    """With Tukey's pseudo-values, from leaving out one group at a time. `score` gets a mask of the rest."""
    count = _JACKKNIFE_GROUPS
    if examples < 2 * count:
        return Score(whole)
    try:
        others = np.array([score(np.arange(examples) % count != index) for index in range(count)], np.float64)
    except (ValueError, TypeError, IndexError):  # a metric with labels of its own needs every example
        return Score(whole)
    return Score(whole, count * whole - (count - 1) * others if np.isfinite(others).all() else None)


def _squeezed(x: np.ndarray) -> np.ndarray:
    return x.reshape(len(x), *(size for size in x.shape[1:] if size != 1))


def _row_means(x: np.ndarray) -> np.ndarray:
    return x.reshape(len(x), -1).mean(axis=1, dtype=np.float64)


def _is_lone(output: np.ndarray, labels: np.ndarray | None) -> bool:
    """Whether each decision has one score, and not one for each class."""
    scores, wanted = _squeezed(output), None if labels is None else _squeezed(labels).shape
    return scores.ndim == 1 or (output.shape[-1] == 1 and scores.shape == wanted)


def _class_scores(output: np.ndarray, labels: np.ndarray | None, kind: str | None) -> np.ndarray:
    """The output with the classes on its last axis. The labels' shape tells a channels-first one."""
    scores, wanted = _squeezed(output), None if labels is None else _squeezed(labels).shape
    if _is_lone(output, labels):
        return np.stack([np.full_like(scores, 0.5 if kind == "probabilities" else 0), scores], axis=-1)
    moved = np.moveaxis(scores, 1, -1)
    return moved if scores.shape[:-1] != wanted and moved.shape[:-1] == wanted else scores


def _top(k: int, kind: str | None, seen: Seen) -> np.ndarray:
    """Whether the label is among the k best scores. Of equal scores the first wins, as in argmax."""
    assert seen.labels is not None
    output, labels, classes = seen.outputs[0], seen.labels, _squeezed(seen.labels)
    decided = output.dtype.kind != "f" or kind == "indices"
    scores = _squeezed(output)[..., None] if decided else _class_scores(output, labels, kind)
    if classes.shape != scores.shape[:-1] or (classes.dtype.kind == "f" and (classes % 1).any()):
        raise QjaxError(
            f"Accuracy needs a class index for each prediction, but the labels are {labels.dtype} of shape "
            f"{labels.shape[1:]} and the output has shape {output.shape[1:]}. Take the argmax of one-hot "
            "labels; for regression, use the metric 'mse'."
        )
    if decided:
        if k > 1:
            raise QjaxError(f"Top-{k} accuracy needs scores, but the model gives class indices.")
        return _means(scores[..., 0] == classes, seen)
    classes, count = classes.astype(np.int64)[..., None], scores.shape[-1]
    if (outside := classes[(classes < 0) | (classes >= count)]).size:
        raise QjaxError(
            f"The label {outside[0]} is out of range: the model has the classes 0 to {count - 1}."
        )
    own = np.take_along_axis(scores, classes, axis=-1)
    ahead = (scores > own) | ((scores == own) & (np.arange(count) < classes))
    return _means((ahead.sum(axis=-1) < k) & ~np.isnan(own[..., 0]), seen)


def _margins(name: str, output: np.ndarray, labels: Any, kind: str | None) -> tuple[np.ndarray, np.ndarray]:
    """By how much class 1 leads class 0, and whether it is the label, with a row for each example."""
    scores, wanted = _class_scores(output.astype(np.float64), labels, kind), _squeezed(labels)
    if scores.shape != (*wanted.shape, 2) or not np.isin(wanted, (0, 1)).all():
        raise QjaxError(
            f"The metric {name!r} needs a label of 0 or 1 for each score or pair of scores. The "
            f"output has shape {output.shape[1:]}, and the labels {labels.shape[1:]} with values up to "
            f"{labels.max()}."
        )
    return (scores[..., 1] - scores[..., 0]).reshape(len(scores), -1), wanted.reshape(len(scores), -1) == 1


def _f1(kind: str | None, seen: Seen) -> np.ndarray:
    """`2·hits / (predicted + labelled)`, of class 1."""
    margins, wanted = _margins("f1", seen.outputs[0], seen.labels, kind)
    return np.stack([2 * ((margins > 0) & wanted).sum(1), (margins > 0).sum(1) + wanted.sum(1)]).astype(float)


def _roc_auc(outputs: Any, labels: np.ndarray | None) -> float:
    """The chance that an example of class 1 outscores one of class 0. A tie counts half."""
    first = outputs[0] if isinstance(outputs, tuple) else outputs
    margins, wanted = _margins("roc-auc", first, labels, None)
    ones, zeros = margins[wanted], np.sort(margins[~wanted])
    if not (ones.size and zeros.size):
        raise QjaxError("The metric 'roc-auc' needs examples of both classes, but the labels have only one.")
    return sum(np.searchsorted(zeros, ones, side).mean() for side in ("left", "right")) / (2 * zeros.size)


def _agreement(kind: str | None, seen: Seen) -> np.ndarray:
    ours, theirs = (
        _class_scores(x, seen.labels, kind).argmax(-1) if x.dtype.kind == "f" and kind != "indices" else x
        for x in (seen.outputs[0], seen.floats[0])
    )
    return _means(ours == theirs, seen)


def _error(size: Any, seen: Seen) -> np.ndarray:
    """Against the labels or, without any, against the float model."""
    ours, wanted = map(_squeezed, (seen.outputs[0], seen.floats[0] if seen.labels is None else seen.labels))
    if ours.shape != wanted.shape:
        raise QjaxError(
            f"This metric needs labels of the output's shape {ours.shape[1:]}, not {wanted.shape[1:]}. "
            "To measure the error against the float model, use 'sqnr'."
        )
    return _means(size(ours.astype(np.float64) - wanted), seen)


def _surprisals(seen: Seen) -> np.ndarray:
    """`-log p(token | those before)`, of each token but a row's first."""
    logits, tokens = seen.outputs[0], seen.tokens
    if tokens is None or logits.shape[:-1] != tokens.ids.shape or tokens.ids.max() >= logits.shape[-1]:
        raise QjaxError(
            f"Perplexity is for language models: from {IDS} (batch, length) to a score for each token of "
            f"the vocabulary at each position. This model's output has shape {logits.shape}."
        )
    return _totals(np.asarray(_next_token_loss(logits, tokens.ids)), tokens.real[:, :-1] & tokens.real[:, 1:])


@program
def _next_token_loss(logits: Array, ids: Array) -> Array:
    # The ids are shifted rather than the logits, which would be copied.
    following = jnp.take_along_axis(logits, jnp.roll(ids, -1, axis=1)[..., None], axis=-1)[..., 0]
    return (jax.nn.logsumexp(logits, axis=-1) - following)[:, :-1]


def _divergence(kind: str | None, seen: Seen) -> np.ndarray:
    """`KL(float ‖ ours) = Σ p·(log p - log q)` in nats, over the classes of each token or example."""
    if seen.outputs[0].dtype.kind != "f" or kind == "indices":
        raise QjaxError("The metric 'kl' needs scores, but the model gives class indices. Use 'agreement'.")
    is_lone = _is_lone(seen.outputs[0], seen.labels)
    pair = [_class_scores(x, seen.labels, kind) for x in (seen.floats[0], seen.outputs[0])]
    theirs, ours = (x.reshape(-1, x.shape[-1]) for x in pair)
    if kind is None and not is_lone and theirs.min() >= 0 and np.allclose(theirs.sum(-1), 1, atol=1e-3):
        raise QjaxError(
            "The scores of the output add up to 1: are they probabilities or logits? Say which with "
            "model.declare('probabilities'), or with output_kinds in a recipe or a config."
        )

    def log_shares(x: np.ndarray) -> np.ndarray:
        x = x.astype(np.float64)
        if kind == "probabilities":
            x = np.log(np.maximum(np.stack([1 - x[:, 1], x[:, 1]], -1) if is_lone else x, 0))
        return special.log_softmax(x, axis=-1)

    values, step = np.empty(len(ours)), _VALUES_AT_ONCE // ours.shape[1] + 1
    for rows in (slice(start, start + step) for start in range(0, len(ours), step)):
        with np.errstate(divide="ignore", invalid="ignore"):
            p, q = log_shares(theirs[rows]), log_shares(ours[rows])
            values[rows] = (np.exp(p) * (p - q)).sum(axis=-1, where=p != -np.inf)
    return _means(values.reshape(pair[0].shape[:-1]), seen)


def _powers(seen: Seen) -> np.ndarray:
    pairs = list(zip(seen.floats, seen.outputs, strict=True))
    # Class indices count only if there is nothing else.
    pairs = [pair for pair in pairs if pair[0].dtype.kind == "f"] or pairs
    sums = np.zeros((len(pairs), 2))
    for own, (exact, noisy) in zip(sums, pairs, strict=True):
        exact, real = by_place(exact, seen.tokens.real if seen.tokens else np.ones(len(exact), bool))
        noisy, rows = noisy.reshape(exact.shape), np.flatnonzero(real)
        step = _VALUES_AT_ONCE // (exact.shape[1] + 1) + 1
        for part in np.split(rows, range(step, len(rows), step)) if len(rows) else ():
            with np.errstate(invalid="ignore"):
                own += powers(exact[part].astype(np.float64), noisy[part], real[part])
    return sums


def _means(values: np.ndarray, seen: Seen) -> np.ndarray:
    """Each example counts once or, if the output is by token, each real token does."""
    tokens = seen.tokens
    if tokens and is_by_token(seen.outputs[0], tokens.real.shape) and values.shape[:2] == tokens.real.shape:
        return _totals(values.reshape(*tokens.real.shape, -1).mean(axis=-1), tokens.real)
    return np.stack([_row_means(values), np.ones(len(values))])


def _totals(values: np.ndarray, real: np.ndarray) -> np.ndarray:
    return np.stack([values.sum(1, np.float64, where=real), real.sum(1)])
