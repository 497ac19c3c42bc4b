"""Mixed precision by sensitivity and integer programming (Yao et al. 2021, HAWQ-V3, arXiv 2011.10680)."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from pydantic import PositiveInt

from qjax.methods.budget import Budgeted, Candidate, Problem
from qjax.ranges.influence import influence, mean_over_examples
from qjax.ranges.task import Task
from qjax.readings.model import Model
from qjax.readings.reading import Tensors


class MixedPrecision(Budgeted):
    """Estimates what a width adds to the outputs' error from gradients, as `qjax.ranges.influence` explains.

    `Budgeted` has the other options.

    Attributes:
        samples: the number of calibration examples to measure on.
    """

    name = "mixed_precision"

    samples: PositiveInt = 256

    def losses(self, task: Task, problem: Problem) -> dict[str, np.ndarray]:
        return mean_over_examples(task, self.samples, partial(_measure, task.model, problem.candidates))


@jax.jit(static_argnames="outputs")
def _measure(
    model: Model, candidates: dict[str, Candidate], inputs: Tensors, key: Array, outputs: tuple[str, ...]
) -> Tensors:
    """The loss of each tensor at each width, from one batch."""

    def losses(name: str, values: Array, weights: Array) -> Array:
        return lax.map(lambda own: (weights * jnp.square(own.error(values))).sum(), candidates[name])

    return {
        name: losses(name, *pair) for name, pair in influence(model, candidates, inputs, key, outputs).items()
    }
