"""Mixed precision: two ways to tell what each width loses, by sensitivity and by gradient descent."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from pydantic import PositiveFloat, PositiveInt

from qjax.methods.budget import Budgeted, Candidate, Problem
from qjax.ranges.fisher import influence, mean_over_examples, random_batches, run_changed
from qjax.ranges.task import Task
from qjax.readings.model import Model
from qjax.readings.reading import Tensors, compute, over_batch
from qjax.training.descent import Descent, Point
from qjax.training.losses import objective
from qjax.training.settings import Learning


class MixedPrecision(Budgeted):
    """Estimates what a width adds to the outputs' error from gradients, as `qjax.ranges.fisher` explains.

    It follows HAWQ-V3 (Yao et al. 2021, arXiv 2011.10680). `Budgeted` has the other options.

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


# Against the logarithm of the loss, this holds the cost within a few per cent of the budget.
_PENALTY = 50.0


class LearnedWidths(Budgeted):
    """Gives each tensor a real-valued width b, and descends on `log(loss) + penalty for the excess cost`.

    Each step quantizes all tensors at once, each at one of the two widths around its b, drawn at random. The
    gradient is that of a rounding error which halves with each bit. Unlike a sensitivity, this sees how
    errors interact. It follows Uhlich et al. 2020 (arXiv 1905.11452). `Budgeted` has the other options.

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
        ) -> tuple[Array, None]:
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
            return jnp.log(error) + _PENALTY * jnp.square(jnp.maximum(excess, 0)), None

        descent = Descent(loss, optimizer, lambda p: Point(p.variables.clip(widths[0], widths[-1]), p.state))
        even = np.linspace(self.widths[0], self.widths[-1], 64)
        affordable = even[problem.cost(dict.fromkeys(names, even)) <= problem.budget]
        start = descent.start(jnp.full(len(names), affordable[-1], jnp.float32))
        batches = random_batches(task, self.batch_size, self.steps, "Learning widths")
        end = descent.run(start, ((task.model, problem.candidates, *batch) for batch in batches))
        return dict(zip(names, end.variables.tolist(), strict=True))
