import jax
import numpy as np

import qjax
from qjax import nn


def residual(params, x):
    return nn.relu(nn.dense(params["branch"], x) + nn.dense(params["skip"], x)) @ params["head"]


def test_fisher_gives_up_a_tail_that_a_relu_removes():
    rng = np.random.default_rng(0)
    params = {name: nn.init_dense(jax.random.key(i), 16, 16) for i, name in enumerate(("branch", "skip"))}
    params["branch"]["bias"] = np.where(np.arange(16) < 4, -30, 0).astype(np.float32)
    params["head"] = rng.normal(size=(16, 4)).astype(np.float32)
    x, unseen = rng.normal(size=(2, 256, 16)).astype(np.float32)
    model = qjax.trace(residual, params, x)

    def error(ranges):
        recipe = qjax.Recipe(ranges=ranges, overrides={"branch": {"activations": "uint4"}})
        batches = (part for part in np.split(x, 4))  # it has to go over these twice
        return np.square(qjax.lower(qjax.quantize(model, recipe, batches))(unseen) - model(unseen)).mean()

    assert error("fisher") < error("mse") / 2
