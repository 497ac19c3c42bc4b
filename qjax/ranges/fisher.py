"""Ranges by the error that reaches the outputs (the weighting of Kim et al. 2023, arXiv 2306.07629)."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import PositiveInt

from qjax.ranges.calibrated import MSE
from qjax.ranges.influence import influence, mean_over_examples
from qjax.ranges.statistics import BINS, Statistics, add_to_histogram
from qjax.ranges.task import Task
from qjax.readings.model import Model
from qjax.readings.reading import Tensors

# A value behind a closed ReLU has no gradient, yet clipping it far enough opens that ReLU. So every value
# also counts for this share of the mean.
_FLOOR = 0.005


class Fisher(MSE):
    """`mse`, with each value's error weighted by the outputs' squared gradient to it.

    Few bits then go where they matter: not, say, to the negative tail of a sum's operand that a ReLU removes.

    Attributes:
        samples: the number of calibration examples that gradients are measured on.
    """

    name = "fisher"

    samples: PositiveInt = 128

    @property
    def rereads_data(self) -> bool:
        return True

    def statistics(self, task: Task) -> dict[str, Statistics]:
        seen, names = dict(super().statistics(task)), tuple(self.clipped(task))
        if not names:
            return seen
        weighted = mean_over_examples(task, self.samples, partial(_histograms, task.model, names))
        for name, weights in weighted.items():
            counts = seen[name].counts
            assert counts is not None
            if 0 < weights.sum() < np.inf:
                mixed = _FLOOR * counts + weights * (counts.sum() / weights.sum())
                seen[name] = dataclasses.replace(seen[name], counts=mixed)
        return seen


@jax.jit(static_argnames=("names", "outputs"))
def _histograms(
    model: Model, names: tuple[str, ...], inputs: Tensors, key: Array, outputs: tuple[str, ...]
) -> Tensors:
    found = influence(model, names, inputs, key, outputs)
    return {name: add_to_histogram(jnp.zeros(BINS, jnp.float32), *pair) for name, pair in found.items()}
