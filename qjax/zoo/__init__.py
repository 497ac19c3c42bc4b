"""Reference models, trained on the spot: "digits-cnn" and "fashion-cnn"."""

from typing import Any

import jax
import numpy as np

from qjax.batching.batches import Batches
from qjax.errors import QjaxError, unknown
from qjax.graph.graph import Graph, Input
from qjax.importers.jaxpr import trace
from qjax.readings.model import Model
from qjax.training.losses import supervised
from qjax.zoo.networks import CLASSES, NETWORKS, Params
from qjax.zoo.training import Fit, ZooTraining

__all__ = ["build"]


def inputs(name: str) -> dict[str, tuple[int | None, ...]]:
    """The shape of a model's input by its name, as `qjax.data.load` takes it."""
    if name not in NETWORKS:
        raise unknown("zoo model", name, NETWORKS)
    return {"x": (None, *NETWORKS[name].image)}


def build(name: str, train: Any, *, seed: int = 0, **options: Any) -> Model:
    """Trains a small reference classifier. The same seed gives the same weights.

    Args:
        name: "digits-cnn", for images `[batch, 8, 8, 1]`, or "fashion-cnn", for images `[batch, 28, 28, 1]`.
        train: Examples with labels from 0 to 9, in any form that `quantize` takes.
        seed: Fixes the first weights and the order of the examples.
        **options: `epochs`, `batch_size` and `learning_rate`. Each model has its own defaults.

    Returns:
        A float model from the input "x" to logits `[batch, 10]`.
    """
    shape, network, settings = inputs(name)["x"], NETWORKS[name], ZooTraining(**options)
    if train is None:
        raise QjaxError(f"The zoo model {name!r} is trained on the spot, so it needs labelled training data.")
    signature = Graph((Input("x", shape, (2, *network.image)),), nodes=(), outputs=())
    data = Batches(signature, train, "training data")
    fitting = network.fitting.replace(**settings.model_dump(exclude_none=True), reestimate=False)
    examples = _count_examples(data)
    fit = Fit(network.trainable, data, examples, fitting, seed, loss=_cross_entropy)
    fit.run("Training the float model")
    return traced(name, fit.params)


def outline(name: str) -> Model:
    """The model's graph with placeholder weights, to check recipes and data on before training."""
    inputs(name)
    shapes = jax.eval_shape(NETWORKS[name].init, jax.random.key(0))
    return traced(name, jax.tree.map(lambda spec: np.full(spec.shape, 0.01, spec.dtype), shapes))


def traced(name: str, params: Params) -> Model:
    return trace(NETWORKS[name].predict, params, np.zeros((2, *NETWORKS[name].image), np.float32))


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Labels are classes, even if they come as floats."""
    return supervised(logits, labels.astype(np.int32))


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
