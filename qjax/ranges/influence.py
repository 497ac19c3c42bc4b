"""How much each value of a tensor matters to a model's outputs.

An error e in a tensor adds about `Σ H[i, i] · e[i]²` to the outputs' relative squared error, where H is the
Gauss-Newton matrix. Its diagonal is the mean squared gradient of a random projection of the outputs, so one
backward pass serves all tensors.
"""

import itertools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qjax.progress import track
from qjax.ranges.task import Task
from qjax.readings.model import Model, constant_values
from qjax.readings.reading import Tensors
from qjax.training.losses import objective
from qjax.training.settings import Learning

_BATCH_SIZE = 8

# From the model's inputs, a random key and the names of the outputs, to a pytree of arrays.
Measure = Callable[[Any, Array, tuple[str, ...]], Any]


def mean_over_examples(task: Task, samples: int, measure: Measure) -> Any:
    """The mean of `measure` over small batches of calibration data, in float64."""
    outputs = objective(task.model, task.data, Learning()).tensors
    count = -(-samples // _BATCH_SIZE)
    batches = itertools.islice(task.data.shuffled(_BATCH_SIZE, task.seed), count)
    keys = jax.random.split(jax.random.key(task.seed), count)
    total: Any = None
    for batch, key in zip(track(batches, "Measuring sensitivity", count), keys, strict=True):
        found = jax.tree.map(lambda x: np.asarray(x, np.float64) / count, measure(batch.inputs, key, outputs))
        total = found if total is None else jax.tree.map(np.add, total, found)
    return total


def influence(
    model: Model, names: Collection[str], inputs: Tensors, key: Array, outputs: tuple[str, ...]
) -> dict[str, tuple[Array, Array]]:
    """Each named tensor's values and their `H[i, i]`. Activations get a first axis over the examples."""
    rows = model.graph.inputs[0].shape[0] or 1
    examples = {name: x.reshape(-1, rows, *x.shape[1:]) for name, x in inputs.items()}
    live = [name for name in names if not model.graph.is_constant(name)]

    def run(weight_shifts: Tensors, shifts: Tensors, example: Tensors) -> Tensors:
        shifts = weight_shifts | shifts
        tensors = run_changed(model, lambda name, x: x + shifts[name] if name in shifts else x, example)
        return {name: tensors[name] for name in (*outputs, *live)}

    def projection(weight_shifts: Tensors, shifts: Tensors) -> Array:
        found = jax.vmap(run, in_axes=(None, 0, 0))(weight_shifts, shifts, examples)
        total = jnp.float32(0)
        for name, own_key in zip(outputs, jax.random.split(key, len(outputs)), strict=True):
            size = jnp.maximum(jnp.linalg.norm(values[name].ravel()), np.finfo(np.float32).tiny)
            total += (
                found[name] * jax.random.rademacher(own_key, found[name].shape, jnp.float32)
            ).sum() / size
        return total

    weights = {name: value for name, value in constant_values(model).items() if name in names}
    values = weights | jax.vmap(lambda example: run({}, {}, example))(examples)
    zeros = [{name: jnp.zeros_like(values[name]) for name in group} for group in (weights, live)]
    by_weight, by_activation = jax.grad(projection, argnums=(0, 1))(*zeros)
    return {name: (values[name], jnp.square(slope)) for name, slope in (by_weight | by_activation).items()}


def run_changed(model: Model, change: Callable[[str, Array], Array], inputs: Tensors) -> Tensors:
    """The float model's tensors, with `change(name, value)` in place of each."""
    tensors = {name: change(name, x) for name, x in (constant_values(model) | inputs).items()}
    for node in model.graph.live_nodes:
        tensors[node.output] = change(node.output, node.apply(tensors))
    return tensors
