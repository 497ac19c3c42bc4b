"""Trains a network from random weights, in float or with a recipe's quantizers."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from pydantic import Field

from qjax import sharding
from qjax.batching.batches import Batches
from qjax.batching.rows import Batch
from qjax.errors import QjaxError, unknown
from qjax.importers.jaxpr.weights import weight_positions
from qjax.options import Options
from qjax.progress import track
from qjax.training.checkpoint import Checkpoints
from qjax.training.descent import Descent, Point
from qjax.training.losses import supervised
from qjax.training.settings import Train
from qjax.transform import Training

Named = dict[str, Any]  # arrays by their path in the parameters

_WARM_UP = 0.15
# Looking for a fault waits for the device, so it is not done at every step.
_CHECK_EVERY = 25
_CURVE_POINTS = 10
_STATISTICS_BATCHES = 100


class ZooTraining(Options):
    """How a reference model is trained in float. What is left out takes the model's own default."""

    epochs: int | None = Field(default=None, gt=0)
    batch_size: int | None = Field(default=None, gt=1)
    learning_rate: float | None = Field(default=None, gt=0, allow_inf_nan=False)


class Fitting(Options):
    """The optimizer is AdamW. Its rate climbs to `learning_rate` and then falls to zero on a cosine.

    Attributes:
        weight_decay: applies to the parameters with two or more axes.
        reestimate: replaces the moving averages of batch norm by plain ones, taken with the final weights.
    """

    epochs: float = Field(default=10, gt=0, allow_inf_nan=False)
    batch_size: int = Field(default=128, gt=1)
    learning_rate: float = Field(default=0.003, gt=0, allow_inf_nan=False)
    weight_decay: float = Field(default=0.05, ge=0, allow_inf_nan=False)
    reestimate: bool = True


class Trainable(NamedTuple):
    """A network as functions.

    Attributes:
        init: from a seed to the parameters, which include any statistics.
        train: `(params, key, *inputs)` to the outputs and the new statistics, at their paths in `params`.
        predict: `(params, *inputs)` to the outputs.
    """

    init: Callable[[int], Any]
    train: Callable[..., tuple[Any, Any]]
    predict: Callable[..., Any]

    def statistics(self, params: Any, *inputs: Any) -> set[str]:
        """The paths that `train` gives new values for. It refuses functions that do not fit together."""

        def results(arrays: Named) -> tuple[Array, Named, Array]:
            trained = self.train(filled(params, arrays), jax.random.key(0), *inputs)
            if not isinstance(trained, tuple) or len(trained) != 2:
                raise QjaxError("train must return (outputs, statistics), with None if it has no statistics.")
            if len(named(trained[1])) < len(jax.tree.leaves(trained[1])):
                raise QjaxError("The statistics that train returns must all be float arrays.")
            return (
                _first(trained[0]),
                named(trained[1]),
                _first(self.predict(filled(params, arrays), *inputs)),
            )

        output, statistics, predicted = jax.eval_shape(results, arrays := named(params))
        if output.shape != predicted.shape:
            raise QjaxError(f"train gives an output of shape {output.shape}, and predict {predicted.shape}.")
        for name, new in statistics.items():
            if name not in arrays or new.shape != arrays[name].shape:
                alike = [other for other, array in arrays.items() if array.shape == new.shape]
                raise unknown(f"parameter of shape {new.shape} among train's statistics:", name, alike)
        if arrays.keys() == statistics.keys():
            raise QjaxError("train returns every parameter, so none would learn. Return only the statistics.")
        return set(statistics)


class Carried(NamedTuple):
    """What goes from step to step beside the optimizer's variables."""

    fixed: Named  # statistics and frozen weights
    state: Any  # that of `Training`
    fault: Any  # the first step whose loss was not finite, or -1


class Fit:
    """One run. Step n depends on the seed alone, so that a checkpoint leads to the same bits.

    Args:
        data: labelled, with the batch first, and `examples` long.
        training: the quantizers; None is float. `train` gives the rates of their ranges.
    """

    def __init__(
        self,
        network: Trainable,
        data: Batches,
        examples: int,
        settings: Fitting,
        seed: int,
        training: Training | None = None,
        train: Train | None = None,
        loss: Callable[[Array, Array], Array] = supervised,
    ) -> None:
        self._data, self._settings, self._seed, self._training = data, settings, seed, training
        self._epoch = max(examples // settings.batch_size, 1)
        self.steps = max(round(settings.epochs * self._epoch), 1)
        self._network, self._loss_of, self._start = network, loss, network.init(seed)

        inputs = self._inputs(next(data.shuffled(settings.batch_size, seed)))
        arrays, fixed = named(self._start), network.statistics(self._start, *inputs)
        ranges: Any = {"scales": {}, "zero_points": {}}
        state = None
        if training:
            ranges, state = training.init(network.train, self._start, self._key(0), *inputs)
            free = jax.tree.leaves(training.trainable(self._start))
            fixed |= {name for name, place in weight_positions(self._start).items() if not free[place]}
        self._descent = Descent(self._loss, self._optimizer(train or Train()), sharding.keep_replicated)
        weights = {name: array for name, array in arrays.items() if name not in fixed}
        carried = Carried({name: arrays[name] for name in fixed}, state, np.int32(-1))
        self.point = jax.jit(self._descent.start)({"weights": weights, **ranges})._replace(found=carried)
        self._predict = jax.jit(lambda *given: self._call(network.predict, *given)[0])

    @property
    def params(self) -> Any:
        """The network's pytree as it is now."""
        arrays = sharding.gather(self.point.variables["weights"] | self.point.found.fixed)
        return filled(self._start, jax.device_put(arrays))

    @property
    def quantizers(self) -> tuple[Any, Any]:
        """The ranges and the state, as `Training.finish` takes them."""
        return jax.device_put(sharding.gather((_ranges(self.point.variables), self.point.found.state)))

    def predict(self, batch: Batch) -> list[np.ndarray]:
        """The outputs in inference mode, rounded as in training."""
        inputs = sharding.split(self._inputs(batch))
        return jax.tree.leaves(
            sharding.gather(self._predict(self.point.variables, self.point.found, *inputs))
        )

    def arguments(self, start: int) -> Iterator[tuple[Any, ...]]:
        """Those of each step from this one on."""
        batches = self._data.shuffled(self._settings.batch_size, self._seed, start)
        for step, batch in enumerate(batches, start):
            yield np.int32(step), *sharding.split((batch.labels, self._inputs(batch)))

    def step(self, arguments: tuple[Any, ...]) -> Point:
        self.point = self._descent.run(self.point, [(self.point.found, *arguments)])
        return self.point

    def run(
        self, title: str, validate: Callable[["Fit"], tuple[float, float]] | None = None
    ) -> dict[str, list[float]] | None:
        """Trains to the end, and returns the curve of `validate`'s loss and score."""
        marks = sorted({-(-self.steps * part // _CURVE_POINTS) for part in range(1, _CURVE_POINTS + 1)})
        checkpoints, curve = Checkpoints(), np.zeros((len(marks), 2), np.float32)
        # Through NumPy, so that a new and a restored point have the same types.
        done, (point, curve) = checkpoints.restore(sharding.gather((self.point, curve)))
        self.point, curve = sharding.replicate(jax.device_put(point)), np.array(curve)
        remaining = islice(self.arguments(done), self.steps - done)
        for step, arguments in enumerate(track(remaining, title, self.steps - done), done + 1):
            self.step(arguments)
            if step % _CHECK_EVERY == 0 or step in marks:
                self._check(step)
            if step == self.steps and self._settings.reestimate:
                self._reestimate()
            if validate and step in marks:
                curve[marks.index(step)] = validate(self)
            checkpoints.save_if_due(step, (self.point, curve))
        if done < self.steps and not self._training:  # rows that come later start from the float run
            checkpoints.save(self.steps, (self.point, curve))
        loss, score = ([float(str(value)) for value in column] for column in curve.T)
        return {"step": [*marks], "loss": loss, "score": score} if validate else None

    def _optimizer(self, train: Train) -> optax.GradientTransformation:
        def schedule(peak: float) -> optax.Schedule:
            return optax.warmup_cosine_decay_schedule(0.0, peak, int(self.steps * _WARM_UP), self.steps)

        optimizers = {
            "weights": optax.adamw(
                schedule(self._settings.learning_rate),
                weight_decay=self._settings.weight_decay,
                mask=lambda weights: jax.tree.map(lambda weight: weight.ndim > 1, weights),
            ),
            "scales": optax.adam(schedule(train.scale_rate)),
            "zero_points": optax.adam(schedule(train.zero_point_rate)),
        }
        return optax.partition(optimizers, {kind: kind for kind in optimizers})

    def _inputs(self, batch: Batch) -> list[np.ndarray]:
        return [batch.inputs[name] for name in self._data.graph.input_names]

    def _key(self, step: Any) -> Array:
        """The second fold keeps these apart from the keys of the initial weights and of rounding."""
        return jax.random.fold_in(jax.random.fold_in(jax.random.key(self._seed), 2**31), step)

    def _call(self, fn: Callable[..., Any], variables: Any, carried: Carried, *args: Any) -> tuple[Any, Any]:
        params = filled(self._start, variables["weights"] | carried.fixed)
        if self._training is None:
            return fn(params, *args), None
        return self._training.wrap(fn)(params, _ranges(variables), carried.state, *args)

    def _loss(
        self, variables: Any, carried: Carried, step: Array, labels: Array, inputs: list[Array]
    ) -> tuple[Array, Carried]:
        (outputs, new), state = self._call(self._network.train, variables, carried, self._key(step), *inputs)
        loss = self._loss_of(_first(outputs).astype(jnp.float32), labels)
        new = {name: value.astype(carried.fixed[name].dtype) for name, value in named(new).items()}
        fault = jnp.where((carried.fault < 0) & ~jnp.isfinite(loss), step, carried.fault)
        return loss, Carried(carried.fixed | new, state, fault)

    def _check(self, step: int) -> None:
        variables, _, (fixed, state, fault) = self.point
        if self._training:
            self._training.check(state)
        arrays = variables["weights"] | fixed if step == self.steps else {}
        broken = [repr(name) for name, array in arrays.items() if not np.isfinite(array).all()]
        if (fault := int(fault)) >= 0 or broken:
            step, what = (fault, "the loss") if fault >= 0 else (step - 1, broken[0])
            raise QjaxError(
                f"Training diverged at step {step}: {what} is not finite. Lower the learning_rate."
            )

    def _reestimate(self) -> None:
        """A moving average is `m · old + (1 - m) · batch`. Two starts show m, and so the batches' mean."""
        variables, _, carried = self.point

        @jax.jit
        def updated(variables: Any, carried: Carried, step: Array, _: Array, inputs: list[Array]) -> Named:
            return named(self._call(self._network.train, variables, carried, self._key(step), *inputs)[0][1])

        batches = islice(self.arguments(self.steps), min(_STATISTICS_BATCHES, self._epoch))
        first = next(batches)
        if not (found := [sharding.gather(updated(variables, carried, *first))])[0]:
            return
        found += (sharding.gather(updated(variables, carried, *batch)) for batch in batches)
        old = sharding.gather(carried.fixed)
        other = {name: 2 * np.abs(old[name]) + 1 for name in found[0]}
        shifted = carried._replace(fixed=sharding.replicate(jax.device_put(old | other)))
        for name, moved in sharding.gather(updated(variables, shifted, *first)).items():
            start = old[name].astype(np.float64)
            momentum = (moved - found[0][name].astype(np.float64)) / (other[name] - start)
            if np.ptp(momentum) < 1e-4 and -1e-4 < momentum.mean() < 0.9995:  # else it is no moving average
                drift = np.mean([own[name] for own in found], 0, np.float64) - start
                mean = start + drift / (1 - momentum.mean())
                # Rounding must not take a variance below zero.
                old[name] = np.where((start >= 0) & (-1e-4 * start < mean), abs(mean), mean).astype(
                    moved.dtype
                )
        self.point = self.point._replace(
            found=carried._replace(fixed=sharding.replicate(jax.device_put(old)))
        )


def named(tree: Any) -> Named:
    leaves = jax.tree.leaves(tree)
    return {name: leaves[place] for name, place in weight_positions(tree).items()}


def filled(tree: Any, arrays: Mapping[str, Any]) -> Any:
    """A copy of the pytree with these float arrays."""
    leaves, structure = jax.tree.flatten(tree)
    for name, place in weight_positions(tree).items():
        leaves[place] = arrays[name]
    return jax.tree.unflatten(structure, leaves)


def _first(outputs: Any) -> Array:
    return jax.tree.leaves(outputs)[0]


def _ranges(variables: Any) -> Any:
    return {kind: offsets for kind, offsets in variables.items() if kind != "weights"}
