"""The one optimizer loop: for ranges and weights, roundings, widths and float models."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import optax

from qjax.promotion import standard_promotion


class Point(NamedTuple):
    """How far a descent has come."""

    variables: Any
    state: Any  # the optimizer's
    found: Any = None  # what the loss gave beside its value, before the last step


class Descent:
    """Minimizes `loss(variables, *arguments)`, which returns its value and anything else that it found.

    Models should be among the arguments, since as constants they would be compiled into the program.
    `settle` amends each new point inside that program. `compiler` turns `step` into that program.
    """

    def __init__(
        self,
        loss: Callable[..., tuple[Any, Any]],
        optimizer: optax.GradientTransformation,
        settle: Callable[[Point], Point] = lambda point: point,
        compiler: Callable[[Any], Callable[..., Point]] = jax.jit,
    ) -> None:
        def step(variables: Any, state: Any, *arguments: Any) -> Point:
            gradients, found = jax.grad(loss, has_aux=True)(variables, *arguments)
            with standard_promotion():
                updates, state = optimizer.update(gradients, state, variables)
            return settle(Point(optax.apply_updates(variables, updates), state, found))

        self._optimizer, self.step, self._compiled = optimizer, step, compiler(step)

    def start(self, variables: Any) -> Point:
        return Point(variables, self._optimizer.init(variables))

    def run(
        self, point: Point, steps: Iterable[Sequence[Any]], after: Callable[[int, Point], None] | None = None
    ) -> Point:
        """Takes a step for each sequence of arguments, and calls `after` with its index and result."""
        for index, arguments in enumerate(steps):
            point = self._compiled(point.variables, point.state, *arguments)
            if after:
                after(index, point)
        return point
