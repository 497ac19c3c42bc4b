"""How much each value of a tensor matters to a model's outputs, and the ranges that follow from it.

An error e in a tensor adds about `Σ H[i, i] · e[i]²` to the outputs' relative squared error, where H is the
Gauss-Newton matrix. Its diagonal is the mean squared gradient of a random projection of the outputs, so one
backward pass serves all tensors.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import PositiveInt

from qjax.batching.rows import smallest_calls
from qjax.graph.interpreter import interpret
from qjax.programs import program
from qjax.progress import track
from qjax.ranges.calibrated import MSE
from qjax.ranges.statistics import BINS, Statistics, add_to_histogram
from qjax.ranges.task import Task
from qjax.readings.model import Model, constant_values
from qjax.readings.reading import Tensors
from qjax.training.losses import objective
from qjax.training.settings import Learning

_BATCH_SIZE = 8
# A value behind a closed ReLU has no gradient, yet clipping it far enough opens that ReLU. So every value
# also counts for this share of the mean.
_FLOOR = 0.005

# From the model's inputs, a random key and the names of the outputs, to a pytree of arrays.
Measure = Callable[[Any, Array, tuple[str, ...]], Any]


def random_batches(task: Task, size: int, count: int, description: str) -> Iterator[tuple[Any, Array]]:
    """The inputs of so many shuffled batches of calibration data, each with a random key."""
    keys = track(jax.random.split(jax.random.key(task.seed), count), description, count)
    for key, batch in zip(keys, task.data.shuffled(size, task.seed), strict=False):
        yield batch.inputs, key


def mean_over_examples(task: Task, samples: int, measure: Measure) -> Any:
    """The mean of `measure` over small batches of calibration data, in float64."""
    outputs = objective(task.model, task.data, Learning()).tensors
    count = -(-samples // _BATCH_SIZE)
    total: Any = None
    for inputs, key in random_batches(task, _BATCH_SIZE, count, "Measuring sensitivity"):
        found = jax.tree.map(lambda x: np.asarray(x, np.float64) / count, measure(inputs, key, outputs))
        total = found if total is None else jax.tree.map(np.add, total, found)
    return total


def influence(
    model: Model, names: Collection[str], inputs: Tensors, key: Array, outputs: tuple[str, ...]
) -> dict[str, tuple[Array, Array]]:
    """Each named tensor's values and their `H[i, i]`. Activations get a first axis over the examples."""
    examples = smallest_calls(model.graph, inputs)
    live = [name for name in names if not model.graph.is_constant(name)]

    def run(weight_shifts: Tensors, shifts: Tensors, example: Tensors) -> Tensors:
        shifts, given = weight_shifts | shifts, constant_values(model) | example
        given |= {name: x + shifts[name] for name, x in given.items() if name in shifts}
        tensors = interpret(model.graph.live_nodes, given, shifts=shifts)
        return {name: tensors[name] for name in (*outputs, *live)}

    def projection(weight_shifts: Tensors, shifts: Tensors) -> Array:
        found = jax.vmap(run, in_axes=(None, 0, 0))(weight_shifts, shifts, examples)
        total = jnp.float32(0)
        for name, own_key in zip(outputs, jax.random.split(key, len(outputs)), strict=True):
            size = jnp.maximum(jnp.linalg.norm(values[name].ravel()), np.finfo(np.float32).tiny)
            signs = jax.random.rademacher(own_key, found[name].shape, jnp.float32)
            total += (found[name] * signs).sum() / size
        return total

    weights = {name: value for name, value in constant_values(model).items() if name in names}
    values = weights | jax.vmap(lambda example: run({}, {}, example))(examples)
    zeros = [{name: jnp.zeros_like(values[name]) for name in group} for group in (weights, live)]
    by_weight, by_activation = jax.grad(projection, argnums=(0, 1))(*zeros)
    return {name: (values[name], jnp.square(slope)) for name, slope in (by_weight | by_activation).items()}


class Fisher(MSE):
    """`mse`, with each value's error weighted by the outputs' squared gradient to it.

    Few bits then go where they matter: not, say, to the negative tail of a sum's operand that a ReLU removes.
    The weighting is that of Kim et al. 2023 (arXiv 2306.07629).

    Attributes:
        samples: The number of calibration examples that gradients are measured on.
    """

    name = "fisher"
    rereads_data: ClassVar[bool] = True

    samples: PositiveInt = 128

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


@program(static=("names", "outputs"))
def _histograms(
    model: Model, names: tuple[str, ...], inputs: Tensors, key: Array, outputs: tuple[str, ...]
) -> Tensors:
    found = influence(model, names, inputs, key, outputs)
    return {name: add_to_histogram(jnp.zeros(BINS, jnp.float32), *pair) for name, pair in found.items()}
