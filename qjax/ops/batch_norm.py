"""Inference batch normalization that was not folded into a weight."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from qjax.graph.derive import parameter_values
from qjax.graph.op import DEFAULT_RANGE, Op, Range, Role
from qjax.kernels import fixed_point
from qjax.schemes import QuantParams
from qjax.schemes.rounding import divide, round_values
from qjax.targets.target import Codes, Constants, Operand, Site


@dataclass(frozen=True)
class BatchNorm(Op):
    """`(x - mean) * gamma / sqrt(variance + epsilon) + beta` along the last axis.

    Inputs: `x, gamma, beta, mean, variance`. In integers it is a multiplier and an offset per channel.
    """

    kind = "batch_norm"
    roles = (Role.ACTIVATION, Role.PARAMETER, Role.PARAMETER, Role.PARAMETER, Role.PARAMETER)

    epsilon: float = 1e-5

    def factor(self, gamma: Array, variance: Array) -> Array:
        return gamma * lax.rsqrt(variance + self.epsilon)

    def apply(self, x: Array, gamma: Array, beta: Array, mean: Array, variance: Array) -> Array:
        return (x - mean) * self.factor(gamma, variance) + beta

    def static_range(self, *inputs: Range) -> Range:
        return DEFAULT_RANGE

    def supports(self, site: Site) -> bool:
        return site.output is not None and all(site.constant[1:])

    def prepare(self, site: Site, operands: Sequence[Operand], output: QuantParams) -> Constants:
        gamma, beta, mean, variance = (
            parameter_values(operand).astype(jnp.float64) for operand in operands[1:]
        )
        factor = self.factor(gamma, variance)
        # Computed in float64 and rounded to float32, these do not depend on how XLA fuses them.
        slope, offset = (
            divide(real.astype(jnp.float32), output.scale).astype(jnp.float64)
            for real in (factor * operands[0].params.scale, beta - mean * factor)
        )
        multiplier, shift = fixed_point.to_fixed_point(
            slope, jnp.maximum(jnp.abs(slope), jnp.abs(offset) * 2.0**-24)
        )
        offset = jnp.clip(round_values(offset * fixed_point.exp2(shift), "half_even"), -(2.0**60), 2.0**60)
        return {
            "multiplier": multiplier,
            "shift": shift,
            "offset": fixed_point.split_words(offset.astype(jnp.int64)),
        }

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        total = inputs[0].steps * constants["multiplier"].astype(jnp.int64) + fixed_point.join_words(
            constants["offset"]
        )
        return fixed_point.shift_right(total, constants["shift"], site.rounding) + constants["zero_point"]
