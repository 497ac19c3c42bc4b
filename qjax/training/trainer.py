"""Learns ranges and weights through the simulation, and lets a caller watch the ranges move."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from qjax import sharding
from qjax.batching.batches import Batches
from qjax.batching.rows import Batch, sharded
from qjax.errors import QjaxError
from qjax.progress import track
from qjax.readings.encoding import ParamsByTensor
from qjax.readings.model import Model
from qjax.readings.reading import Tensors, compute, over_batch
from qjax.readings.simulated import SimulatedModel, simulate
from qjax.schemes.params import make_valid
from qjax.training.augment import shifted
from qjax.training.checkpoint import Checkpoints
from qjax.training.descent import Descent, Point
from qjax.training.losses import check_classes, distance_from_codes, objective, shape_by_example
from qjax.training.settings import OPTIMIZERS, Learning, Train
from qjax.training.variables import Offsets, by_kind, initial_offsets, moved

# Looking at the loss waits for the device, so it is not done at every step.
_CHECK_EVERY = 25


def train(
    start: SimulatedModel, teacher: Model, data: Batches, settings: Learning, seed: int
) -> SimulatedModel:
    """Learns the ranges, and with `Train` settings the weights too, through the exact simulation."""
    tensors, loss_of = objective(teacher, data, settings)
    trains_weights, steps = isinstance(settings, Train), settings.steps
    extra = settings if isinstance(settings, Train) else Train(learning_rate=0)
    move = partial(moved, keep_codes=extra.keep_codes)
    output_shape = shape_by_example(teacher, tensors[0])
    augments = settings.augment and settings.loss == "distill" and start.graph.inputs[0].batch_axis == 0

    def loss(
        offsets: Offsets, start: SimulatedModel, teacher: Model, inputs: Tensors, labels: Any, index: int
    ) -> tuple[Array, Array]:
        shifting_key, rounding_key = jax.random.split(jax.random.fold_in(jax.random.key(seed), index))
        inputs = shifted(inputs, shifting_key) if augments else inputs
        wanted, sim = compute(teacher, inputs, tensors), move(start, offsets)
        forward = partial(simulate, sim, key=rounding_key, estimator=settings.estimator)
        value = loss_of(over_batch(start.graph, forward, inputs, tensors), wanted, labels)
        if extra.dampening:  # it rises along a cosine, so that weights are free to move at first
            value += extra.dampening * (1 - jnp.cos(jnp.pi * index / steps)) / 2 * distance_from_codes(sim)
        return value, value

    descent = Descent(loss, _optimizer(start, settings, extra), sharding.keep_replicated, donate=True)
    checkpoints = Checkpoints()
    done, point = checkpoints.restore(descent.start(initial_offsets(start, weights=trains_weights)))
    point, models = sharding.replicate((point, (start, teacher)))

    def arguments(index: int, batch: Batch) -> tuple[Any, ...]:
        if settings.loss == "labels":
            check_classes(batch.labels, output_shape)
        return *models, sharded(start.graph, batch.inputs), sharding.split(batch.labels), index

    def after(taken: int, point: Point) -> None:
        index, (offsets, state, value) = done + taken, point
        if index % _CHECK_EVERY == 0 and not np.isfinite(value):
            _check_finite(jax.jit(move)(start, sharding.gather(offsets)), index)
            raise QjaxError(f"The loss became {value} at step {index}. Check the labels, or lower the rates.")
        checkpoints.save_if_due(index + 1, Point(offsets, state))
        _show(start, offsets, index + 1, steps)

    _show(start, point.variables, done, steps)
    batches = data.shuffled(settings.batch_size, seed, done)
    indices = track(range(done, steps), "Training" if trains_weights else "Learning ranges", steps - done)
    point = descent.run(point, map(arguments, indices, batches), after)
    trained = jax.jit(move)(start, sharding.gather(point.variables))
    _check_finite(trained, steps)
    return trained


def _optimizer(sim: SimulatedModel, settings: Learning, extra: Train) -> optax.GradientTransformation:
    if (weight_rate := extra.learning_rate) is None:
        bits = min((scheme.bits for scheme in sim.plan.schemes.values()), default=8)
        weight_rate = 1e-2 * 2 ** (-0.75 * np.clip(bits - 2, 0, 4))
    rates = {"weights": weight_rate, "scales": settings.scale_rate, "zero_points": settings.zero_point_rate}
    make = OPTIMIZERS[settings.optimizer] if isinstance(settings.optimizer, str) else settings.optimizer
    return by_kind(make, {k: optax.cosine_decay_schedule(float(x), settings.steps) for k, x in rates.items()})


def _check_finite(sim: SimulatedModel, step: int) -> None:
    for kind, tensors in sim.params.items():
        for name, values in tensors.items():
            if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(values)):
                raise QjaxError(
                    f"Training diverged by step {step}: the {kind} of {name!r} are not finite. "
                    "Check the labels, or lower the learning rates."
                )


# Takes the number of steps done in this training run, and the ranges after them.
Watcher = Callable[[int, ParamsByTensor], None]

_SNAPSHOTS = 50

_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Calls `watcher` at the start, the end and about fifty steps of every training run in this block."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def _show(start: SimulatedModel, offsets: Offsets, done: int, steps: int) -> None:
    """It costs nothing unless someone is watching."""
    watcher = _watcher.get()
    if watcher is not None and (done % -(-steps // _SNAPSHOTS) == 0 or done == steps):
        watcher(done, _ranges(start, offsets))


@jax.jit
def _ranges(start: SimulatedModel, offsets: Offsets) -> ParamsByTensor:
    return {name: make_valid(own) for name, own in moved(start, offsets).params["ranges"].items()}
