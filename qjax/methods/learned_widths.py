"""Mixed precision by gradient descent on the widths (after Uhlich et al. 2020, arXiv 1905.11452)."""

import itertools
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from pydantic import PositiveFloat, PositiveInt

from qjax.methods.budget import Budgeted, Candidate, Problem
from qjax.progress import track
from qjax.promotion import standard_promotion
from qjax.ranges.influence import run_changed
from qjax.ranges.task import Task
from qjax.readings.model import Model
from qjax.readings.reading import Tensors, compute, over_batch
from qjax.training.losses import objective
from qjax.training.settings import Learning

# Against the logarithm of the loss, this holds the cost within a few per cent of the budget.
_PENALTY = 50.0


class LearnedWidths(Budgeted):
    """Gives each tensor a real-valued width b, and descends on `log(loss) + penalty for the excess cost`.

    Each step quantizes all tensors at once, each at one of the two widths around its b, drawn at random. The
    gradient is that of a rounding error which halves with each bit. Unlike a sensitivity, this sees how
    errors interact. `Budgeted` has the other options.

    Attributes:
        width_rate: the learning rate, in bits. It falls to zero along a cosine.
    """

    name = "learned_widths"

    steps: PositiveInt = 200
    batch_size: PositiveInt = 16
    width_rate: PositiveFloat = 0.1

    def losses(self, task: Task, problem: Problem) -> dict[str, np.ndarray]:
        """At the optimum a last bit is worth what it costs, and each bit fewer quadruples a tensor's loss."""
        bits = self._learn(task, problem)
        prices = {name: problem.cost(bits | {name: 1}) - problem.cost(bits | {name: 0}) for name in bits}
        return {name: prices[name] * 4.0 ** (bits[name] - np.array(self.widths)) for name in bits}

    def _learn(self, task: Task, problem: Problem) -> dict[str, float]:
        outputs, distance = objective(task.model, task.data, Learning())
        optimizer = optax.adam(optax.cosine_decay_schedule(self.width_rate, self.steps))
        names, widths = list(problem.candidates), jnp.array(self.widths, jnp.float32)

        def loss(
            bits: Array, model: Model, candidates: dict[str, Candidate], inputs: Tensors, key: Array
        ) -> Array:
            place = jnp.interp(lax.stop_gradient(bits), widths, jnp.arange(len(widths)))
            drawn = jnp.minimum(place + jax.random.uniform(key, place.shape), len(widths) - 1).astype(int)
            gains = 2 ** (lax.stop_gradient(bits) - bits)

            def quantized(name: str, x: Array) -> Array:
                if name not in candidates:
                    return x
                index = names.index(name)
                candidate = jax.tree.map(lambda part: part[drawn[index]], candidates[name])
                return x + gains[index] * lax.stop_gradient(candidate.error(x))

            found = over_batch(model.graph, partial(run_changed, model, quantized), inputs, outputs)
            error = jnp.maximum(distance(found, compute(model, inputs, outputs), None), 1e-12)
            excess = problem.cost(dict(zip(names, bits, strict=True))) / problem.budget - 1
            return jnp.log(error) + _PENALTY * jnp.square(jnp.maximum(excess, 0))

        @jax.jit
        def step(bits: Array, state: Any, *arguments: Any) -> tuple[Array, Any]:
            gradients = jax.grad(loss)(bits, *arguments)
            with standard_promotion():
                updates, state = optimizer.update(gradients, state)
            return jnp.clip(bits + updates, widths[0], widths[-1]), state

        even = np.linspace(self.widths[0], self.widths[-1], 64)
        affordable = even[problem.cost(dict.fromkeys(names, even)) <= problem.budget]
        bits = jnp.full(len(names), affordable[-1], jnp.float32)
        state = optimizer.init(bits)
        batches = itertools.islice(task.data.shuffled(self.batch_size, task.seed), self.steps)
        keys = jax.random.split(jax.random.key(task.seed), self.steps)
        for batch, key in zip(track(batches, "Learning widths", self.steps), keys, strict=True):
            bits, state = step(bits, state, task.model, problem.candidates, batch.inputs, key)
        return dict(zip(names, bits.tolist(), strict=True))
