"""Mixed precision by sensitivity and integer programming (Yao et al. 2021, HAWQ-V3, arXiv 2011.10680)."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from pydantic import PositiveInt

from qjax.graph.model import Model, constant_values
from qjax.graph.reading import Tensors
from qjax.methods.budget import Budgeted, Candidate, Problem, run_changed
from qjax.progress import track
from qjax.ranges.task import Task
from qjax.training.losses import objective
from qjax.training.settings import Learning

_BATCH_SIZE = 8


class MixedPrecision(Budgeted):
    """Estimates what a width adds to the outputs' relative squared error as `Σ H[i, i] · error[i]²`.

    H is the Gauss-Newton matrix. Its diagonal is the mean squared gradient of a random projection of the
    outputs, so one backward pass serves all tensors and widths. `Budgeted` has the other options.

    Attributes:
        samples: the number of calibration examples to measure on.
    """

    name = "mixed_precision"

    samples: PositiveInt = 256

    def losses(self, task: Task, problem: Problem) -> dict[str, np.ndarray]:
        outputs = objective(task.model, task.data, Learning()).tensors
        count = -(-self.samples // _BATCH_SIZE)
        batches = itertools.islice(task.data.shuffled(_BATCH_SIZE, task.seed), count)
        keys = jax.random.split(jax.random.key(task.seed), count)
        found = [
            jax.device_get(_measure(task.model, problem.candidates, batch.inputs, key, outputs))
            for batch, key in zip(track(batches, "Measuring sensitivity", count), keys, strict=True)
        ]
        return {name: np.mean([own[name] for own in found], axis=0, dtype=float) for name in found[0]}


@jax.jit(static_argnames="outputs")
def _measure(
    model: Model, candidates: dict[str, Candidate], inputs: Tensors, key: Array, outputs: tuple[str, ...]
) -> Tensors:
    """The loss of each tensor at each width, from one batch."""
    rows = model.graph.inputs[0].shape[0] or 1
    examples = {name: x.reshape(-1, rows, *x.shape[1:]) for name, x in inputs.items()}
    live = [name for name in candidates if not model.graph.is_constant(name)]

    def run(weight_shifts: Tensors, shifts: Tensors, example: Tensors) -> Tensors:
        shifts = weight_shifts | shifts
        tensors = run_changed(model, lambda name, x: x + shifts[name] if name in shifts else x, example)
        return {name: tensors[name] for name in (*outputs, *live)}

    def projection(weight_shifts: Tensors, shifts: Tensors) -> Array:
        found = jax.vmap(run, in_axes=(None, 0, 0))(weight_shifts, shifts, examples)
        total = jnp.float32(0)
        for name, own_key in zip(outputs, jax.random.split(key, len(outputs)), strict=True):
            size = jnp.maximum(jnp.linalg.norm(values[name].ravel()), np.finfo(np.float32).tiny)
            total += (found[name] * jax.random.rademacher(own_key, found[name].shape)).sum() / size
        return total

    weights = {name: value for name, value in constant_values(model).items() if name in candidates}
    values = weights | jax.vmap(lambda example: run({}, {}, example))(examples)
    zeros = [{name: jnp.zeros_like(values[name]) for name in names} for names in (weights, live)]
    by_weight, by_activation = jax.grad(projection, argnums=(0, 1))(*zeros)
    gradients = by_weight | by_activation

    def losses(name: str) -> Array:
        return lax.map(
            lambda own: jnp.square(gradients[name] * own.error(values[name])).sum(), candidates[name]
        )

    return {name: losses(name) for name in candidates}
