"""Inference batch normalization that was not folded into a weight."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from qjax.graph.op import NormalizingOp, Role
from qjax.graph.target import Codes, Constants, Operand, Site, with_zero_point
from qjax.kernels import affine
from qjax.promotion import same_rank
from qjax.schemes import QuantParams


@dataclass(frozen=True)
class BatchNorm(NormalizingOp):
    """`(x - mean) * gamma / sqrt(variance + epsilon) + beta` along the last axis.

    Inputs: `x, gamma, beta, mean, variance`. In integers it is a multiplier and an offset per channel.
    """

    kind = "batch_norm"
    takes_clip = True
    roles = (Role.ACTIVATION, Role.PARAMETER, Role.PARAMETER, Role.PARAMETER, Role.PARAMETER)

    epsilon: float = 1e-5

    def factor(self, gamma: Array, variance: Array) -> Array:
        return gamma * lax.rsqrt(variance + self.epsilon)

    def apply(self, x: Array, gamma: Array, beta: Array, mean: Array, variance: Array) -> Array:
        x, gamma, beta, mean, variance = same_rank(x, gamma, beta, mean, variance)
        return (x - mean) * self.factor(gamma, variance) + beta

    def prepare(self, site: Site, operands: Sequence[Operand], output: QuantParams) -> Constants:
        gamma, beta, mean, variance = (operand.real_values.astype(jnp.float64) for operand in operands[1:])
        factor = self.factor(gamma, variance)
        slope = factor * operands[0].params.scale.astype(jnp.float64)
        return affine.prepare(slope, beta - mean * factor, output.scale)

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        return with_zero_point(affine.apply(inputs[0].steps, constants, site.rounding), constants)
