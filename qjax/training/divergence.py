"""Notices that a run has diverged, and takes its last steps again to see where."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array

from qjax import sharding
from qjax.errors import QjaxError
from qjax.graph.weights import sources
from qjax.programs import SMALL, program
from qjax.readings.simulated import SimulatedModel
from qjax.training.descent import Descent, Point
from qjax.training.variables import Offsets, moved

# Looking at the results waits for the device, so it is not done at every step.
_CHECK_EVERY = 25
_ADVICE = "Check the data, or lower the learning rates."


class Guard:
    """Keeps the last point that was sound, and the arguments of the steps since.

    `loss` is the descent's, and its first two arguments are the offsets and the starting model. With
    `thorough=True`, what it finds has `sound`: a flag for each tensor that it computes, by description.
    """

    def __init__(
        self, loss: Callable[..., Any], descent: Descent, point: Point, start: SimulatedModel
    ) -> None:
        self._loss, self._descent, self._start = loss, descent, start
        self._good = _inspect(start, point.variables, point.state)[1]
        self._steps: list[tuple[int, Sequence[Any]]] = []
        self._flags: list[Any] = []

    def after(self, index: int, arguments: Sequence[Any], point: Point, is_last: bool) -> None:
        self._steps.append((index, arguments))
        self._flags.append(point.found.sound)
        if index % _CHECK_EVERY and not is_last:
            return
        is_finite, copy = _inspect(self._start, point.variables, point.state)
        if not all(sharding.gather([is_finite, *self._flags])):
            self._replay()
        self._good, self._steps, self._flags = copy, [], []

    def _replay(self) -> NoReturn:
        point, graph = self._good, self._start.graph
        probe = jax.jit(jax.grad(lambda *given: self._loss(*given, thorough=True), has_aux=True))
        order = [*graph.input_names]
        for node in graph.live_nodes:
            order += [*sorted(sources(graph, node.inputs)), *node.inputs, node.output]
        for index, arguments in self._steps:
            gradients, found = probe(point.variables, *arguments)
            point = self._descent.run(point, [arguments])
            ranges = {
                name: (x, gradients["zero_points"].get(name)) for name, x in gradients["scales"].items()
            }
            backward = _by_tensor(order[::-1], gradients["weights"], ranges)
            flags = [
                *found.sound.items(),
                *((f"the gradient of {what}", is_finite) for what, is_finite in backward),
                *_by_tensor(order, **moved(self._start, point.variables).params),
            ]
            if what := next((what for what, is_finite in flags if not sharding.gather(is_finite)), None):
                raise QjaxError(f"Training diverged at step {index}: {what} is not finite. {_ADVICE}")
        # An accelerator need not repeat itself.
        raise QjaxError(f"Training diverged by step {self._steps[-1][0]}. {_ADVICE}")


def _by_tensor(order: Sequence[str], weights: Any, ranges: Any) -> list[tuple[str, Array]]:
    return [
        (f"the {kind} {name!r}", _is_finite(own[name]))
        for name in dict.fromkeys(order)
        for kind, own in (("weight", weights), ("range of", ranges))
        if name in own
    ]


@program
def _is_finite(tree: Any) -> Array:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)], bool).all()


@program(shared=True, quick=SMALL)
def _inspect(start: SimulatedModel, offsets: Offsets, state: Any) -> tuple[Array, Point]:
    """Whether the parameters are finite, and a copy of the point, since the next step uses it up."""
    return _is_finite(moved(start, offsets).params), jax.tree.map(jnp.copy, Point(offsets, state))
