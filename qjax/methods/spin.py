"""Rotations that are learned."""

from collections.abc import Mapping
from functools import partial
from itertools import islice
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from pydantic import PositiveFloat, PositiveInt

from qjax.errors import QjaxError
from qjax.graph.graph import Node
from qjax.graph.interpreter import interpret
from qjax.kernels.dot import matmul
from qjax.methods.rotate import Rotate
from qjax.methods.spaces import rotated, streams, value_heads
from qjax.progress import track
from qjax.ranges.task import Task
from qjax.readings.model import Model, constant_values, is_float
from qjax.readings.plan import Plan
from qjax.readings.reading import Tensors, compute, over_batch
from qjax.schemes.params import fake_quantize
from qjax.training.descent import Descent, Point
from qjax.training.losses import divergence, relative_error


class Spin(Rotate):
    """`Rotate`, and then gradient descent on the rotations that are fused into the weights.

    Each is followed by `(I - A)⁻¹ (I + A)` for a skew-symmetric A, which is orthogonal whatever A is. The
    loss is the distance of the outputs from float's, with each tensor rounded within its own extremes. It
    holds the whole model in memory.

    It follows SpinQuant (Liu et al. 2024, arXiv 2405.16406).

    Attributes:
        steps: The number of steps.
        batch_size: The number of examples in each step.
        learning_rate: About the angle, in radians, by which a step turns a vector.
    """

    name = "spin"

    steps: PositiveInt = 100
    batch_size: PositiveInt = 1
    learning_rate: PositiveFloat = 0.01

    def rewrite(self, task: Task) -> Model:
        model = super().rewrite(task)
        if not (spaces := [*streams(model), *value_heads(model)]):
            raise QjaxError("spin finds no residual stream under RMS norms and no attention. Use rotate.")
        graph, names = model.graph, model.graph.results

        def turned(model: Model, generators: list[Array]) -> Model:
            turns = (partial(matmul, b=_orthogonal(generator)) for generator in generators)
            return rotated(model, list(zip(spaces, turns, strict=True)))

        def loss(generators: list[Array], weights: Tensors, inputs: Tensors) -> Any:
            model = Model(graph, weights)
            ours = over_batch(graph, partial(_rounded, task.plan, turned(model, generators)), inputs, names)
            total = sum(
                divergence(a, b, 1) if "logits" in (name, graph.kind_of(name)) else relative_error(a, b)
                for name, a, b in zip(names, ours, compute(model, inputs, names), strict=True)
                if is_float(a)
            )
            return total, total

        def check(step: int, point: Point) -> None:
            if not np.isfinite(point.found):
                raise QjaxError(f"spin diverged at step {step}. Lower its learning_rate.")

        descent = Descent(loss, optax.adam(optax.cosine_decay_schedule(self.learning_rate, self.steps)))
        batches = islice(task.data.shuffled(self.batch_size, task.seed), self.steps)
        start = descent.start([jnp.zeros((space.width,) * 2, jnp.float32) for space in spaces])
        steps = ((model.params, batch.inputs) for batch in track(batches, "Learning rotations", self.steps))
        return turned(model, descent.run(start, steps, check).variables)


def _orthogonal(generator: Array) -> Array:
    """Cayley's transform. Adam moves every entry about alike, so they are scaled by their number."""
    skew = (generator - generator.T) * (0.25 * len(generator) ** -0.5)
    one = jnp.eye(len(generator), dtype=jnp.float32)
    return jnp.linalg.solve(one - skew, one + skew)


def _rounded(plan: Plan, model: Model, inputs: Tensors) -> Tensors:
    def rounded(name: str, x: Array) -> Array:
        if (scheme := plan.schemes.get(name)) is None:
            return x
        return fake_quantize(scheme.params(*scheme.observe(lax.stop_gradient(x))), x)

    def apply(node: Node, tensors: Mapping[str, Array]) -> Array:
        read = {name: tensors[name] for name in node.reads}
        if rounding := plan.by_token.get(node.name):
            read[node.inputs[0]] = rounding.rounded(read[node.inputs[0]])
        return rounded(node.output, node.apply(read))

    given = {name: rounded(name, x) for name, x in (constant_values(model) | inputs).items()}
    return interpret(model.graph.live_nodes, given, apply)
