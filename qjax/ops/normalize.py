"""Normalizations of `[batch, *spatial, channels]` that have no integer form."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from qjax.graph.axes import Axes, aligned, with_axis
from qjax.graph.op import FloatOp, Role
from qjax.graph.size import Shape
from qjax.promotion import same_rank


@dataclass(frozen=True)
class InstanceNorm(FloatOp):
    """`(x - mean) / sqrt(variance + epsilon) * gamma + beta`, over the pixels of each sample and channel.

    Inputs: `x, gamma [channels], beta [channels]` (Ulyanov et al. 2016, arXiv 1607.08022).
    """

    kind = "instance_norm"
    roles = (Role.ACTIVATION, Role.PARAMETER, Role.PARAMETER)

    epsilon: float = 1e-5

    def apply(self, x: Array, gamma: Array, beta: Array) -> Array:
        x, gamma, beta = same_rank(x, gamma, beta)
        spatial = tuple(range(1, x.ndim - 1))
        centred = x - x.mean(spatial, keepdims=True)
        variance = jnp.square(centred).mean(spatial, keepdims=True)
        return centred * lax.rsqrt(variance + self.epsilon) * gamma + beta

    def result_axes(self, x: Shape, *vectors: Shape) -> Axes:
        return [aligned(x)[0], *x[1:]]


@dataclass(frozen=True)
class LocalResponseNorm(FloatOp):
    """`x / (bias + alpha * sum(x^2)) ^ beta`, summed over `size` channels (Krizhevsky et al. 2012).

    An even window reaches one channel further up than down. ONNX's `alpha` is `size` times this one.
    """

    kind = "local_response_norm"

    size: int
    alpha: float
    beta: float
    bias: float = 1.0

    def apply(self, x: Array) -> Array:
        ones = (1,) * (x.ndim - 1)
        padding = [*((0, 0) for _ in ones), ((self.size - 1) // 2, self.size // 2)]
        energy = lax.reduce_window(jnp.square(x), 0.0, lax.add, (*ones, self.size), (*ones, 1), padding)
        return x * (self.bias + self.alpha * energy) ** -self.beta

    def result_axes(self, x: Shape) -> Axes:
        return with_axis(aligned(x), -1, x[-1])
