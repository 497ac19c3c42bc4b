"""Runs readings of a model over evaluation data."""

import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from qjax import sharding
from qjax.batching.batches import Batches
from qjax.batching.rows import LABEL, Batch
from qjax.batching.sequences import Runner, Sequences, batches_for
from qjax.data.dataset import labelled_for
from qjax.devices import check_devices
from qjax.errors import QjaxError, blaming, warn
from qjax.graph.deferred import any_deferred
from qjax.metrics import definitions
from qjax.metrics.counted import Tokens, by_example
from qjax.metrics.definitions import AGAINST_FLOAT, NEED_LABELS, SHARES, Metric, Outputs, Seen, tally
from qjax.progress import track
from qjax.readings.integer import IntegerModel
from qjax.readings.lowering import lower
from qjax.readings.model import Model
from qjax.readings.reading import Reading
from qjax.readings.simulated import SimulatedModel
from qjax.readings.stepwise import activations, hollow

# The float model's outputs are kept up to this size. The rest are computed again for each recipe.
KEPT_BYTES = 2**29


def evaluate(
    model: Reading, data: Any, metric: Metric = "accuracy", *, reference: Reading | None = None
) -> float:
    """Measures one metric of a model on a data set.

    Args:
        model: A float, simulated or integer model.
        data: Real-valued inputs and any labels, in any form that `quantize` takes.
        metric: "accuracy", "top-5", "mse", "mae", "perplexity", "agreement", "sqnr", "kl", "f1" or "roc-auc";
            `{"box-ap": options}`; or a function `(outputs, labels)` that returns a number, or one for each
            example.
        reference: The float model, for "agreement", "sqnr" and "kl", and for "mse", "mae" and "box-ap"
            without labels.

    Returns:
        The metric over all the data. A share, such as accuracy, lies between 0 and 1.
    """
    for given in (model, model if reference is None else reference):
        if not isinstance(given, Reading):
            raise QjaxError(f"evaluate takes a qjax model, not {type(given).__name__}. See qjax.trace.")
    data = labelled_for(data, model, needed=definitions.reads_classes(metric))
    scores, batches = tally(metric, model.graph), batches_for(model, data, "evaluation data")
    if metric in NEED_LABELS and not batches.labelled:
        raise QjaxError(
            f"The metric {metric!r} needs labels, but the {batches.what} has none. Put them under 'label', "
            "or pass metric='agreement' or 'sqnr' with the float model as reference=."
        )
    relative = metric in AGAINST_FLOAT or (metric in ("mse", "mae") and not batches.labelled)
    name = definitions.metric_name(metric, batches.example.labels)
    relative |= name == definitions.BOX_AP_VS_FLOAT
    if relative and reference is None:
        raise QjaxError(f"The metric {name!r} compares with the float model here. Pass it as reference=.")
    if reference and relative and reference.inputs != model.inputs:
        raise QjaxError(f"The model takes {list(model.inputs)}, and the reference {list(reference.inputs)}.")
    states = [dict(each.graph.state).keys() for each in (model, reference or model)]
    if relative and isinstance(batches, Sequences) and states[0] != states[1]:
        raise QjaxError(
            f"The model has the state {list(states[0])}. Name it in the reference too, with with_state."
        )
    if isinstance(model, SimulatedModel) and model.plan.exact and any_deferred(model.stored["weights"]):
        model = lower(model)  # the same bits, with no weight held in float
    ours, theirs = Runner(_runnable(model)), Runner(_runnable(reference)) if reference and relative else None
    for batch in track(batches, "Evaluating", batches.count):
        floats = () if theirs is None else _outputs(theirs, batch)
        outputs = _outputs(ours, batch)
        shapes = [[output.shape[1:] for output in side] for side in (outputs, floats or outputs)]
        if shapes[0] != shapes[1]:
            raise QjaxError(f"The model's outputs have the shapes {shapes[0]}, the reference's {shapes[1]}.")
        scores.add(_seen(batch, outputs, floats))
    return scores.score().value


class Evaluation:
    """Measures quantized models against one float model on one data set."""

    def __init__(self, model: Model, data: Batches, metric: Metric | None) -> None:
        self.model, self.data = _runnable(model), data
        self._kept: dict[bytes, Outputs] = {}
        self._kept_bytes = 0
        data.keep()
        first = next(iter(data))
        declared = model.graph.kind_of(model.graph.results[0])
        self._classifies = definitions.looks_like_classes(self._floats(first)[0]) or bool(declared)
        self._classifies &= not isinstance(metric, Mapping)  # a detector's boxes are no class scores
        self.metric = self._choose(metric, first.labels)
        self.name = definitions.metric_name(self.metric, first.labels)

    def float_score(self) -> float:
        """The float pass. It also finds whatever is wrong with the data and its labels."""
        scores = tally(self.metric, self.model.graph)
        for index, batch in enumerate(track(self.data, "Evaluating in float", self.data.count)):
            floats = self._floats(batch)
            with blaming(f"In batch {index} of the {self.data.what}"):
                for name, output in zip(self.model.graph.results, floats, strict=True):
                    if np.isnan(output).any():
                        raise QjaxError(f"The float model's output {name!r} is NaN. Check the preprocessing.")
                scores.add(_seen(batch, floats, floats))
        return scores.score().value

    def measure(self, sim: SimulatedModel, integer: IntegerModel, description: str) -> dict[str, Any]:
        """The columns of a row that come from running both models."""
        metrics = (self.metric, self.metric, self.metric, "agreement", "sqnr")
        of_float, of_sim, of_integer, agreement, sqnr = (tally(name, self.model.graph) for name in metrics)
        readings, mismatches, examples = [Runner(_runnable(each)) for each in (sim, integer)], 0, 0
        for batch in track(self.data, description, self.data.count):
            floats = self._floats(batch)
            simulated, lowered = (_outputs(reading, batch) for reading in readings)
            of_float.add(_seen(batch, floats, floats))
            of_sim.add(_seen(batch, simulated, floats))
            for scores in (of_integer, agreement, sqnr):
                scores.add(_seen(batch, lowered, floats))
            mismatches += sum(map(_differing, simulated, lowered))
            examples += batch.size
            del floats, simulated, lowered  # before the next batch's are made: logits can be large
        baseline, score = of_float.score(), of_integer.score()
        low, high = definitions.paired_interval(score, baseline)
        classifies = self._classifies or self.metric in SHARES
        return {
            "metric": self.name,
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

    def mismatches(self, *models: IntegerModel) -> int:
        """The output values in which two models differ."""
        runners = [Runner(_runnable(model)) for model in models]
        outputs = ([_outputs(runner, batch) for runner in runners] for batch in self.data)
        return sum(sum(map(_differing, ours, theirs)) for ours, theirs in outputs)

    def _choose(self, metric: Metric | None, labels: np.ndarray | None) -> Metric:
        if labels is not None:
            regression = labels.dtype.kind == "f" and (labels.ndim > 1 or not self._classifies)
            return metric if metric is not None else "mse" if regression else "accuracy"
        fallback = "agreement" if self._classifies or metric in ("f1", "roc-auc") else "sqnr"
        if metric in NEED_LABELS:
            warn(f"The {self.data.what} has no labels, so the metric is {fallback!r}, not {metric!r}.")
        return fallback if metric is None or metric in NEED_LABELS else metric

    def _floats(self, batch: Batch) -> Outputs:
        """Outputs are looked up by the batch's content, since a loader may shuffle on every pass."""
        digest = hashlib.sha1(str(batch.size).encode(), usedforsecurity=False)
        for array in batch.inputs.values():
            digest.update(repr(array.shape).encode() + array.tobytes())
        if (key := digest.digest()) in self._kept:
            return self._kept[key]
        outputs = _outputs(Runner(self.model), batch)  # a batch comes with the float model's state
        if self._kept_bytes + (size := sum(output.nbytes for output in outputs)) <= KEPT_BYTES:
            self._kept[key], self._kept_bytes = outputs, self._kept_bytes + size
        return outputs


def _runnable(model: Any) -> Reading:
    """The model on every device."""
    if _runs_in_turn(model):
        check_devices(hollow(model))
        return model
    check_devices(model)
    sharding.check_outside_mesh(model)
    return sharding.replicate(sharding.automatic(model))


def _runs_in_turn(model: Reading) -> bool:
    """One program would load all the deferred weights, and keep them."""
    is_plain = not model.graph.state and not model.graph.fixed_batch
    return isinstance(model, Model) and is_plain and any_deferred(model.stored)


def outputs_of(model: Reading, batch: Batch) -> Outputs:
    return _outputs(Runner(_runnable(model)), batch)


def _outputs(runner: Runner, batch: Batch) -> Outputs:
    """The real values of the results, a row for each example."""
    if isinstance(model := runner.model, Model) and _runs_in_turn(model):
        found = activations(model, jax.device_put(batch.inputs), model.outputs)
        return by_example(model, batch, {name: np.asarray(x) for name, x in found})
    return by_example(model, batch, runner(batch))


def _seen(batch: Batch, outputs: Outputs, floats: Outputs) -> Seen:
    return Seen(outputs, floats, batch.rows.arrays.get(LABEL), Tokens.of(batch.rows))


def _differing(ours: np.ndarray, theirs: np.ndarray) -> int:
    return int(np.count_nonzero((ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))))
