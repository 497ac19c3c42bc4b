"""Small models that several test files share, so that their programs compile once."""

from functools import cache

import jax
import numpy as np

import qjax
from qjax import nn


def _perceptron(params, x):
    hidden = nn.relu(nn.dense(params["first"], x))
    return nn.dense(params["last"], nn.relu(nn.dense(params["middle"], hidden)))


@cache
def perceptron():
    """A float model with the nodes first, middle and last, and 256 examples labelled by its own answers."""
    rng = np.random.default_rng(0)
    sizes = {"first": (8, 24), "middle": (24, 24), "last": (24, 5)}
    params = {
        name: {"weight": rng.normal(0, 0.4, shape), "bias": rng.normal(0, 0.1, shape[1])}
        for name, shape in sizes.items()
    }
    x = rng.normal(size=(256, 8)).astype(np.float32)
    model = qjax.trace(_perceptron, jax.tree.map(np.float32, params), x)
    return model, {"x": x, "label": np.asarray(model(x)).argmax(-1)}


def squared_error(reading):
    """Against the float perceptron, on its examples."""
    model, data = perceptron()
    return float(np.square(reading(data["x"]) - model(data["x"])).mean())
