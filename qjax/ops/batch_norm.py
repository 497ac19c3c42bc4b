"""Inference batch normalization that was not folded into a weight."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from qjax.graph.derive import parameter_values
from qjax.graph.op import NormalizingOp, Role
from qjax.kernels import affine
from qjax.schemes import QuantParams
from qjax.targets.target import Codes, Constants, Operand, Site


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
        return (x - mean) * self.factor(gamma, variance) + beta

    def prepare(self, site: Site, operands: Sequence[Operand], output: QuantParams) -> Constants:
        gamma, beta, mean, variance = (
            parameter_values(operand).astype(jnp.float64) for operand in operands[1:]
        )
        factor = self.factor(gamma, variance)
        return affine.prepare(factor * operands[0].params.scale, beta - mean * factor, output.scale)

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        return affine.apply(inputs[0].steps, constants, site.rounding) + constants["zero_point"]
