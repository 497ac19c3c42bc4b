"""A comparison whose rows are trained from random weights, each beside the same network trained in float."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from qjax.analysis.output_kinds import kind_of
from qjax.batching.batches import Batches
from qjax.batching.rows import Batch
from qjax.data.dataset import Dataset, held_out
from qjax.errors import QjaxError, blaming, warn
from qjax.experiment.compare import Comparison
from qjax.experiment.config import Experiment
from qjax.experiment.report import Row
from qjax.experiment.sources import Sources
from qjax.metrics.counted import Tokens
from qjax.metrics.definitions import Seen, reads_classes, tally
from qjax.metrics.evaluation import Evaluation, outputs_of
from qjax.passes.free_batch import output_axes
from qjax.pipeline import prepare
from qjax.progress import track
from qjax.readings.integer import IntegerModel
from qjax.readings.model import Model, infer_specs
from qjax.readings.simulated import SimulatedModel
from qjax.recipe import Recipe
from qjax.training.losses import check_classes, objective, supervised
from qjax.training.settings import Learning
from qjax.transform import Training
from qjax.zoo.training import Fit, Fitting

# By default a tenth of the training data is held out, up to this many examples.
_MOST_HELD_OUT = 5000
_CALIBRATION_EXAMPLES = 1024
# Of what training took off the loss, the share that the integer model may give back without a warning.
_TOLERATED = 0.1

_loss = jax.jit(supervised)


class _Baseline(NamedTuple):
    evaluation: Evaluation
    score: float
    curve: Any


class _Validated(NamedTuple):
    loss: float
    score: float
    blind_loss: float  # of always giving the first batch's mean output


class FromScratch(Comparison):
    """`model` only has the right graph. A seed's rows need `train_float` first."""

    def __init__(self, sources: Sources, experiment: Experiment) -> None:
        model, data, settings = sources.model, sources.data, experiment.config.from_scratch
        assert sources.network and settings
        self._network, self._trace = sources.network
        self._settings = experiment.config.fitting()
        self._amended = {entry.name: entry.fitting or self._settings for entry in experiment.entries}
        train, validation = _split(data, settings.holdout)
        calibration = data.get("calibration") or held_out(train, _CALIBRATION_EXAMPLES)[0]
        super().__init__(model, calibration, data["evaluation"], train, sources.metric)
        self._examples, self._held = len(train), len(validation or ())
        self._validation = Batches(model.graph, validation, "validation data") if validation else None
        self.baselines: dict[int, _Baseline] = {}
        self._check_task()

    def check(self, recipe: Recipe) -> None:
        self._declare(prepare(self.model, recipe).model.graph)
        Training(self.model, recipe)

    def start(self) -> None:
        """On the untrained model, so that bad data is found before training."""
        shape = infer_specs(self.model)[self.model.outputs[0]].shape
        for data in filter(None, (self.train, self._validation)):
            with blaming(f"In the {data.what}"):
                for batch in track(data, f"Checking the {data.what}", data.count):
                    check_classes(batch.labels, shape)
        super().start()

    def train_float(self, seed: int) -> None:
        with blaming(f"The float run of seed {seed}"):
            fit = self._fit(self._settings, seed)
            curve = self._trained(fit, "Training in float")
        evaluation = Evaluation(self._traced(fit), self._evaluated, self._evaluation.metric)
        self.baselines[seed] = _Baseline(evaluation, evaluation.float_score(), curve)

    def quantized(self, recipe: Recipe, row: Row) -> SimulatedModel:
        seed, settings = row["seed"], self._amended[row["recipe"]]
        self._evaluation, row["float"], row["float_curve"] = self.baselines[seed]
        row |= {"from_scratch": dict(settings), "validation_examples": self._held}
        training = Training(self.model.declare(self._kinds), recipe, seed)
        self._last = fit = self._fit(settings, seed, training, recipe.train)
        row["curve"] = self._trained(fit, f"Training {row['recipe']}")
        return training.finish(self._traced(fit), *fit.quantizers, self.calibration)

    def examine(self, sim: SimulatedModel, integer: IntegerModel, recipe: Recipe, row: Row) -> None:
        """The float model is another network, and unrounded weights never ran. Training is the reference."""
        row["agreement"] = row["sqnr"] = None
        data = self._validation or self.calibration
        if data is None or not data.labelled:
            data = self._evaluated
        trained = self._validate(data, self._last.predict)
        lowered = self._validate(data, partial(outputs_of, integer))
        learned = trained.blind_loss - trained.loss
        if not learned > 0.01 * trained.blind_loss:
            warn(
                f"The network has not learned: its loss on the {data.what} is {trained.loss:.3g}, and a "
                f"constant output's {trained.blind_loss:.3g}. Try more epochs, or another learning_rate."
            )
        elif not lowered.loss - trained.loss <= _TOLERATED * max(learned, trained.loss):
            warn(
                f"The integer model's loss on the {data.what} is {lowered.loss:.3g}, where training ended at "
                f"{trained.loss:.3g}. Only what products read is rounded in training. Give the other tensors "
                "more bits, with `activations: int16` and the narrow scheme as `product_inputs`."
            )

    def _fit(self, settings: Fitting, seed: int, *quantizers: Any) -> Fit:
        assert self.train
        return Fit(self._network, self.train, self._examples, settings, seed, *quantizers)

    def _trained(self, fit: Fit, title: str) -> Any:
        data = self._validation
        return fit.run(title, (lambda fit: self._validate(data, fit.predict)[:2]) if data else None)

    def _traced(self, fit: Fit) -> Model:
        return self._trace(fit.params).declare(self._kinds)

    def _validate(self, data: Batches, predict: Callable[[Batch], Any]) -> _Validated:
        scores, sums = tally(self._evaluation.metric, self._evaluation.model.graph), np.zeros(3)
        mean = None
        for batch in data:
            assert batch.labels is not None
            outputs, labels = tuple(x[: batch.size] for x in predict(batch)), batch.labels[: batch.size]
            scores.add(Seen(outputs, (), labels, Tokens.of(batch.rows)))
            output = np.asarray(outputs[0], np.float32)
            mean = (
                output.reshape(-1, output.shape[-1] if output.ndim > 1 else 1).mean(0)
                if mean is None
                else mean
            )
            losses = (float(_loss(x, labels)) for x in (output, np.broadcast_to(mean, output.shape)))
            sums += batch.size * np.array([*losses, 1])
        return _Validated(sums[0] / sums[2], scores.score().value, sums[1] / sums[2])

    def _check_task(self) -> None:
        model, output = self.model, self.model.outputs[0]
        if not reads_classes(self.metric):
            raise QjaxError(
                f"The metric {self.metric!r} compares with the float model, and from_scratch trains each row "
                "apart from that. Use a metric of the labels."
            )
        for data in filter(None, (self.train, self._validation, self._evaluated)):
            if not data.labelled:
                raise QjaxError(f"from_scratch needs labels, but the {data.what} has none.")
            tensors = objective(model, data, Learning(loss="labels")).tensors
        classes = self._evaluated.example.labels.dtype.kind != "f"  # type: ignore[union-attr]
        if tensors != (output,) or (classes and kind_of(model.graph, output) == "probabilities"):
            raise QjaxError(
                f"The loss is taken on the first output, so {output!r} must hold logits. Leave any final "
                "softmax, sigmoid or argmax out of train and predict."
            )
        if any(axis != 0 for axis in (*output_axes(model), *(x.batch_axis for x in model.graph.inputs))):
            raise QjaxError("from_scratch needs the batch on the first axis of every input and output.")


def _split(data: Mapping[str, Dataset], holdout: int | None) -> tuple[Dataset, Dataset | None]:
    """The data to train on, and to validate on."""
    train, validation = data["train"], data.get("validation")
    if validation is not None:
        if holdout is not None:
            raise QjaxError("Give data.validation or from_scratch.holdout, and not both.")
        if validation.fingerprint() == data["evaluation"].fingerprint():
            raise QjaxError(
                "data.validation is the evaluation data, so tuning on the curve would flatter the result. "
                "Leave it out, and training examples are held out."
            )
        return train, validation
    count = min(len(train) // 10, _MOST_HELD_OUT) if holdout is None else holdout
    if count >= len(train):
        raise QjaxError(
            f"from_scratch.holdout is {count:,}, and data.train has only {len(train):,} examples."
        )
    validation, rest = held_out(train, count) if count else (None, train)
    return rest or train, validation
