"""Reference models, trained on the spot: "digits-cnn" and "fashion-cnn"."""

from typing import Any

import jax
import numpy as np
from jax import Array

from qjax import nn
from qjax.batching.batches import Batches
from qjax.errors import QjaxError, unknown
from qjax.graph.graph import Graph, Input
from qjax.importers.jaxpr import trace
from qjax.readings.model import Model
from qjax.zoo.networks import NETWORKS, Params
from qjax.zoo.training import ZooTraining, fit

__all__ = ["build"]


def inputs(name: str) -> dict[str, tuple[int | None, ...]]:
    """The shape of a model's input by its name, as `qjax.data.load` takes it."""
    if name not in NETWORKS:
        raise unknown("zoo model", name, NETWORKS)
    return {"x": (None, *NETWORKS[name].image)}


def build(name: str, train: Any, *, seed: int = 0, **options: Any) -> Model:
    """Trains a classifier from the input "x" to ten logits. The same seed gives the same weights.

    `options` are `epochs`, `batch_size` and `learning_rate`. Each model has its own defaults.
    """
    shape, network, settings = inputs(name)["x"], NETWORKS[name], ZooTraining(**options)
    if train is None:
        raise QjaxError(f"The zoo model {name!r} is trained on the spot, so it needs labelled training data.")
    signature = Graph((Input("x", shape, (2, *network.image)),), nodes=(), outputs=())
    data = Batches(signature, train, "training data")
    return _traced(name, fit(network, data, settings, seed))


def outline(name: str) -> Model:
    """The model's graph with placeholder weights, to check recipes and data on before training."""
    inputs(name)
    shapes = jax.eval_shape(NETWORKS[name].init, jax.random.key(0))
    return _traced(name, jax.tree.map(lambda spec: np.full(spec.shape, 0.01, spec.dtype), shapes))


def _traced(name: str, params: Params) -> Model:
    network = NETWORKS[name]

    def predict(params: Params, x: Array) -> Array:
        return network.logits(params, x, lambda norm, x: nn.batch_norm(params[norm], x))

    return trace(predict, params, np.zeros((2, *network.image), np.float32))
