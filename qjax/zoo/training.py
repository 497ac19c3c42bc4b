"""Trains a reference network in float."""

from functools import partial
from itertools import islice

import jax
import numpy as np
import optax
from jax import Array
from pydantic import Field

from qjax import nn
from qjax.batching.batches import Batches
from qjax.errors import QjaxError
from qjax.options import Options
from qjax.progress import track
from qjax.training.descent import Descent, Point
from qjax.zoo.networks import CLASSES, Network, Params

_WEIGHT_DECAY = 0.05
_WARM_UP = 0.15


class ZooTraining(Options):
    """How a reference model is trained. What is left out takes the model's own default.

    The optimizer is AdamW. Its rate climbs to `learning_rate` and then falls to zero on a cosine.
    """

    epochs: int | None = Field(default=None, gt=0)
    batch_size: int | None = Field(default=None, gt=1)
    learning_rate: float | None = Field(default=None, gt=0, allow_inf_nan=False)


def fit(network: Network, data: Batches, options: ZooTraining, seed: int) -> Params:
    """The parameters after minimising cross-entropy, with the batch norms' running statistics."""
    batch_size = options.batch_size or network.batch_size
    steps = (options.epochs or network.epochs) * max(_count_examples(data) // batch_size, 1)
    schedule = optax.warmup_cosine_decay_schedule(
        0.0, options.learning_rate or network.learning_rate, int(steps * _WARM_UP), steps
    )
    optimizer = optax.adamw(schedule, weight_decay=_WEIGHT_DECAY, mask=_is_weight)
    descent = Descent(partial(_loss, network), optimizer, _with_running_statistics)
    start = jax.jit(lambda key: descent.start(network.init(key)))
    batches = track(islice(data.shuffled(batch_size, seed), steps), "Training the float model", steps)
    arguments = ((batch.inputs["x"], np.asarray(batch.labels, np.int32)) for batch in batches)
    params = descent.run(start(jax.random.key(seed, impl=network.generator)), arguments).variables
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params)):
        raise QjaxError("Training the float model diverged. Lower its learning_rate.")
    return params


def _loss(network: Network, params: Params, x: Array, labels: Array) -> tuple[Array, Params]:
    running = {}

    def normalize(name: str, x: Array) -> Array:
        x, running[name] = nn.batch_norm_train(params[name], x)
        return x

    logits = network.logits(params, x, normalize)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), running


def _with_running_statistics(point: Point) -> Point:
    params, state, running = point
    return Point({name: layer | running.get(name, {}) for name, layer in params.items()}, state)


def _is_weight(params: Params) -> dict[str, dict[str, bool]]:
    return {name: {field: field == "weight" for field in layer} for name, layer in params.items()}


def _count_examples(data: Batches) -> int:
    """Goes over the data once, so that a bad label is found before training starts."""
    data.keep()
    count = 0
    for batch in data:
        if batch.labels is None or batch.labels.ndim != 1 or not np.isin(batch.labels, range(CLASSES)).all():
            raise QjaxError(
                f"The {data.what} needs a label for each example: a class index from 0 to {CLASSES - 1}."
            )
        count += batch.size
    return count
