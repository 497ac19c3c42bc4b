"""The training loop."""

import itertools
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from qjax import sharding
from qjax.batching.batches import Batches
from qjax.errors import QjaxError
from qjax.progress import track
from qjax.promotion import standard_promotion
from qjax.readings.model import Model, infer_specs
from qjax.readings.reading import Tensors, compute, over_batch
from qjax.readings.simulated import SimulatedModel, simulate
from qjax.training.augment import shifted
from qjax.training.checkpoint import Checkpoints
from qjax.training.dampening import distance_from_codes
from qjax.training.losses import check_classes, objective
from qjax.training.settings import OPTIMIZERS, Learning, Train
from qjax.training.variables import Offsets, initial_offsets, moved
from qjax.training.watch import show

# Looking at the loss waits for the device, so it is not done at every step.
_CHECK_EVERY = 25


def train(
    start: SimulatedModel, teacher: Model, data: Batches, settings: Learning, seed: int
) -> SimulatedModel:
    """Learns the ranges, and with `Train` settings the weights too, through the exact simulation."""
    tensors, loss_of = objective(teacher, data, settings)
    move = partial(moved, keep_codes=isinstance(settings, Train) and settings.keep_codes)
    dampening = settings.dampening if isinstance(settings, Train) else 0.0
    optimizer = _optimizer(start, settings)
    augment = settings.augment and settings.loss == "distill"

    # The models are arguments, since as constants they would be compiled into the program.
    @partial(jax.jit, donate_argnames=("offsets", "state"))
    def step(
        offsets: Offsets,
        state: Any,
        start: SimulatedModel,
        teacher: Model,
        inputs: Tensors,
        labels: Any,
        index: int,
    ) -> tuple[Offsets, Any, Array]:
        shifting_key, rounding_key = jax.random.split(jax.random.fold_in(jax.random.key(seed), index))
        inputs = shifted(inputs, shifting_key) if augment else inputs
        wanted = compute(teacher, inputs, tensors)

        def loss(offsets: Offsets) -> Array:
            sim = move(start, offsets)
            forward = partial(simulate, sim, key=rounding_key, estimator=settings.estimator)
            value = loss_of(over_batch(start.graph, forward, inputs, tensors), wanted, labels)
            if dampening:  # it rises along a cosine, so that weights are free to move at first
                value += (
                    dampening * (1 - jnp.cos(jnp.pi * index / settings.steps)) / 2 * distance_from_codes(sim)
                )
            return value

        value, gradients = jax.value_and_grad(loss)(offsets)
        with standard_promotion():
            updates, state = optimizer.update(gradients, state, offsets)
        return sharding.keep_replicated((optax.apply_updates(offsets, updates), state, value))

    offsets = initial_offsets(start, weights=isinstance(settings, Train))
    checkpoints = Checkpoints()
    done, saved = checkpoints.restore((offsets, optimizer.init(offsets)))
    (offsets, state), models = sharding.replicate((saved, (start, teacher)))
    batches = itertools.islice(data.shuffled(settings.batch_size, seed, done), settings.steps - done)
    description = "Training" if isinstance(settings, Train) else "Learning ranges"
    output_shape = infer_specs(teacher)[tensors[0]].shape
    for index, batch in enumerate(track(batches, description, settings.steps - done), done):
        if settings.loss == "labels":
            check_classes(batch.labels, output_shape)
        show(start, offsets, index, settings.steps)
        inputs, labels = sharding.split((batch.inputs, batch.labels))
        offsets, state, value = step(offsets, state, *models, inputs, labels, index)
        if index % _CHECK_EVERY == 0 and not np.isfinite(value):
            _check_finite(jax.jit(move)(start, sharding.gather(offsets)), index)
            raise QjaxError(f"The loss became {value} at step {index}. Check the labels, or lower the rates.")
        checkpoints.save_if_due(index + 1, (offsets, state))
    offsets = sharding.gather(offsets)
    show(start, offsets, settings.steps, settings.steps)
    trained = jax.jit(move)(start, offsets)
    _check_finite(trained, settings.steps)
    return trained


def _optimizer(sim: SimulatedModel, settings: Learning) -> optax.GradientTransformation:
    weight_rate = settings.learning_rate if isinstance(settings, Train) else 0.0
    if weight_rate is None:
        bits = min((scheme.bits for scheme in sim.plan.schemes.values()), default=8)
        weight_rate = 1e-2 * 2 ** (-0.75 * np.clip(bits - 2, 0, 4))
    rates = {"weights": weight_rate, "scales": settings.scale_rate, "zero_points": settings.zero_point_rate}
    make = OPTIMIZERS[settings.optimizer] if isinstance(settings.optimizer, str) else settings.optimizer
    parts = {
        kind: make(optax.cosine_decay_schedule(float(rate), settings.steps)) for kind, rate in rates.items()
    }
    return optax.partition(parts, {kind: kind for kind in rates})


def _check_finite(sim: SimulatedModel, step: int) -> None:
    for kind, tensors in sim.params.items():
        for name, values in tensors.items():
            if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(values)):
                raise QjaxError(
                    f"Training diverged by step {step}: the {kind} of {name!r} are not finite. "
                    "Check the labels, or lower the learning rates."
                )
