"""Runs readings of a model over evaluation data."""

import hashlib
import warnings
from typing import Any

import numpy as np

from qjax import sharding
from qjax.batching.batches import Batch, Batches
from qjax.data.dataset import labelled_for
from qjax.devices import check_devices
from qjax.errors import QjaxError, QjaxWarning
from qjax.graph.graph import Graph
from qjax.metrics.definitions import Metric, Outputs, looks_like_classes, metric_name, paired_interval, tally
from qjax.metrics.tokens import Tokens
from qjax.progress import track
from qjax.readings.integer import IntegerModel
from qjax.readings.lowering import by_width
from qjax.readings.model import Model
from qjax.readings.reading import Reading, compute
from qjax.readings.simulated import SimulatedModel

# The float model's outputs are kept up to this size. The rest are computed again for each recipe.
KEPT_BYTES = 2**29

_NEED_LABELS = ("accuracy", "top-5")


def evaluate(
    model: Reading, data: Any, metric: Metric = "accuracy", *, reference: Reading | None = None
) -> float:
    """A metric of a float, simulated or integer model.

    Args:
        data: real-valued inputs and any labels, in any form that `quantize` takes.
        metric: "accuracy", "top-5", "mse", "mae", "perplexity", "agreement" or "sqnr"; or a function
            `(outputs, labels)` that returns a number, or one for each example.
        reference: the float model. "agreement" and "sqnr" need it, and so do "mse" and "mae" without labels.
    """
    for given in (model, model if reference is None else reference):
        if not isinstance(given, Reading):
            raise QjaxError(f"evaluate takes a qjax model, not {type(given).__name__}. See qjax.trace.")
    data = labelled_for(data, model, needed=metric not in ("agreement", "sqnr"))
    scores, batches = tally(metric, model.graph), Batches.of(model.graph, data, "evaluation data")
    if metric in _NEED_LABELS and not batches.labelled:
        raise QjaxError(
            f"The metric {metric!r} needs labels, but the {batches.what} has none. Put them under 'label', "
            "or pass metric='agreement' or 'sqnr' with the float model as reference=."
        )
    relative = metric in ("agreement", "sqnr") or (metric in ("mse", "mae") and not batches.labelled)
    if relative and reference is None:
        raise QjaxError(f"The metric {metric!r} compares with the float model here. Pass it as reference=.")
    if reference and relative and reference.inputs != model.inputs:
        raise QjaxError(f"The model takes {list(model.inputs)}, and the reference {list(reference.inputs)}.")
    model, reference = _runnable(model), _runnable(reference) if reference and relative else None
    for batch in track(batches, "Evaluating", batches.count):
        floats = None if reference is None else _outputs(reference, batch)
        outputs = _outputs(model, batch)
        shapes = [[output.shape[1:] for output in side] for side in (outputs, floats or outputs)]
        if shapes[0] != shapes[1]:
            raise QjaxError(f"The model's outputs have the shapes {shapes[0]}, the reference's {shapes[1]}.")
        scores.add(outputs, floats, *_context(batch))
    return scores.score().value


class Evaluation:
    """Measures quantized models against one float model on one data set."""

    def __init__(self, model: Model, data: Batches, metric: Metric | None) -> None:
        self.model, self.data = _runnable(model), data
        self._kept: dict[bytes, Outputs] = {}
        self._kept_bytes = 0
        data.keep()
        first = next(iter(data))
        self._classifies = looks_like_classes(self._floats(first)[0]) or bool(
            model.graph.kind_of(model.outputs[0])
        )
        self.metric = self._choose(metric, first.labels)

    def float_score(self) -> float:
        """The float pass. It also finds whatever is wrong with the data and its labels."""
        scores = tally(self.metric, self.model.graph)
        for index, batch in enumerate(track(self.data, "Evaluating in float", self.data.count)):
            floats = self._floats(batch)
            try:
                for name, output in zip(self.model.outputs, floats, strict=True):
                    if np.isnan(output).any():
                        raise QjaxError(f"The float model's output {name!r} is NaN. Check the preprocessing.")
                scores.add(floats, floats, *_context(batch))
            except QjaxError as error:
                raise QjaxError(f"In batch {index} of the {self.data.what}: {error}") from None
        return scores.score().value

    def measure(self, sim: SimulatedModel, integer: IntegerModel, description: str) -> dict[str, Any]:
        """The columns of a row that come from running both models."""
        graph: Graph = self.model.graph
        of_float, of_sim, of_integer = (tally(self.metric, graph) for _ in range(3))
        agreement, sqnr = tally("agreement", graph), tally("sqnr", graph)
        readings, mismatches, examples = (_runnable(sim), _runnable(integer)), 0, 0
        for batch in track(self.data, description, self.data.count):
            floats, context = self._floats(batch), _context(batch)
            simulated, lowered = (_outputs(reading, batch) for reading in readings)
            of_float.add(floats, floats, *context)
            of_sim.add(simulated, floats, *context)
            for scores in (of_integer, agreement, sqnr):
                scores.add(lowered, floats, *context)
            mismatches += sum(map(_differing, simulated, lowered))
            examples += batch.size
            del floats, simulated, lowered  # before the next batch's are made: logits can be large
        baseline, score = of_float.score(), of_integer.score()
        low, high = paired_interval(score, baseline)
        classifies = self._classifies or self.metric in (*_NEED_LABELS, "agreement")
        return {
            "metric": metric_name(self.metric),
            "float": baseline.value,
            "simulated": of_sim.score().value,
            "integer": score.value,
            "mismatches": mismatches,
            "agreement": agreement.score().value if classifies else None,
            "sqnr": sqnr.score().value,
            "ci_low": low,
            "ci_high": high,
            "examples": examples,
        }

    def _choose(self, metric: Metric | None, labels: np.ndarray | None) -> Metric:
        if labels is not None:
            regression = labels.dtype.kind == "f" and (labels.ndim > 1 or not self._classifies)
            return metric if metric is not None else "mse" if regression else "accuracy"
        fallback = "agreement" if self._classifies else "sqnr"
        if metric in _NEED_LABELS:
            message = f"The {self.data.what} has no labels, so the metric is {fallback!r}, not {metric!r}."
            warnings.warn(message, QjaxWarning, stacklevel=2)
        return fallback if metric is None or metric in _NEED_LABELS else metric

    def _floats(self, batch: Batch) -> Outputs:
        """Outputs are looked up by the batch's content, since a loader may shuffle on every pass."""
        digest = hashlib.sha1(str(batch.size).encode(), usedforsecurity=False)
        for array in batch.inputs.values():
            digest.update(repr(array.shape).encode() + array.tobytes())
        if (key := digest.digest()) in self._kept:
            return self._kept[key]
        outputs = _outputs(self.model, batch)
        if self._kept_bytes + (size := sum(output.nbytes for output in outputs)) <= KEPT_BYTES:
            self._kept[key], self._kept_bytes = outputs, self._kept_bytes + size
        return outputs


def _runnable(model: Any) -> Reading:
    """The model on every device, in a form that shares compilations with those like it."""
    check_devices(model)
    if isinstance(model, IntegerModel):
        model = IntegerModel(by_width(model.plan), *model.tree_flatten()[0])
    return sharding.replicate(model)


def _outputs(model: Reading, batch: Batch) -> Outputs:
    """The real values of the outputs, a row for each example, without the padding."""
    rows = len(next(iter(batch.inputs.values())))
    outputs = sharding.gather(compute(model, sharding.split(batch.inputs), model.outputs))
    named = zip(model.outputs, outputs, strict=True)
    return tuple(_by_example(name, output, rows)[: batch.size] for name, output in named)


def _by_example(name: str, output: np.ndarray, rows: int) -> np.ndarray:
    if output.shape[:1] == (rows,):
        return output
    if output.ndim and output.shape[0] % rows == 0:
        return output.reshape(rows, -1, *output.shape[1:])
    if rows in output.shape:
        return np.moveaxis(output, output.shape.index(rows), 0)
    raise QjaxError(
        f"The output {name!r} has shape {output.shape} for {rows} examples: it has no batch axis."
    )


def _context(batch: Batch) -> tuple[np.ndarray | None, Tokens | None]:
    """What metrics need beside the outputs: the labels and the tokens."""
    return None if batch.labels is None else batch.labels[: batch.size], Tokens.of(batch.inputs, batch.size)


def _differing(ours: np.ndarray, theirs: np.ndarray) -> int:
    return int(np.count_nonzero((ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))))
