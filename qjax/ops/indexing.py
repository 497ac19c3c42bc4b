"""Ops that make indices, or select single values by them."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from qjax.errors import QjaxError
from qjax.graph.axes import Axes, aligned, with_axis
from qjax.graph.op import FloatOp, ForwardingOp, RankingOp
from qjax.graph.size import Shape, Size, largest, smallest


@dataclass(frozen=True)
class Arange(FloatOp):
    """The int32 values of `range(start, stop, step)`, for bounds that follow the inputs' shapes.

    If these are the positions of a text, `tokens` is its length, and more tokens than positions are refused.
    """

    kind = "arange"

    start: int | Size
    stop: int | Size
    step: int = 1
    tokens: int | Size = 0

    def apply(self) -> Array:
        if self.tokens and self.tokens > self.stop:  # type: ignore[operator]
            raise QjaxError(
                f"The input has {self.tokens} tokens, more than the model's window of {self.stop}. "
                "Truncate it, or cut it into windows."
            )
        steps = range(self.start, self.stop, self.step)  # type: ignore[arg-type]
        # Not from a list, so that the shape is known, and held to the limits, before anything is allocated.
        return steps.start + steps.step * jnp.arange(len(steps), dtype=jnp.int32)

    def result_axes(self) -> Axes:
        return [largest(-((self.start - self.stop) // self.step), 0)]


@dataclass(frozen=True)
class CumulativeSum(FloatOp):
    kind = "cumulative_sum"
    along_axis = True

    axis: int = -1

    def apply(self, x: Array) -> Array:
        return jnp.cumsum(x, self.axis, x.dtype)


@dataclass(frozen=True)
class TopIndices(RankingOp):
    """The int32 indices of the `count` largest, or smallest, values. Equals keep their order."""

    kind = "top_indices"

    count: int | Size
    axis: int = -1
    largest: bool = True

    def apply(self, x: Array) -> Array:
        order = jnp.argsort(x, self.axis, stable=True, descending=self.largest).astype(jnp.int32)
        return order[(*(slice(None),) * (self.axis % x.ndim), slice(self.count))]

    def result_axes(self, x: Shape) -> Axes:
        return with_axis(aligned(x), self.axis, smallest(self.count, x[self.axis]))


@dataclass(frozen=True)
class GatherElements(ForwardingOp):
    """`take_along_axis(x, indices, axis)`. Indices are treated as in `Gather`."""

    kind = "gather_elements"

    axis: int = 0

    def apply(self, x: Array, indices: Array) -> Array:
        indices = jnp.where(indices < 0, jnp.maximum(indices + x.shape[self.axis], 0), indices)
        return jnp.take_along_axis(x, indices, self.axis, mode="clip")

    def result_axes(self, x: Shape, indices: Shape) -> Axes:
        return with_axis(aligned(x, indices), self.axis, indices[self.axis])
