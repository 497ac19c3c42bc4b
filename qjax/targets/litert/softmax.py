"""LiteRT's softmax: gemmlowp's fixed point for 8 bits, and two interpolated tables for 16.

The steps are those of tflite/kernels/internal/reference/softmax.h. See `gemmlowp` for `Qm`.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax.graph.target import Codes, Constants, IntegerForm, Operand, Site, with_zero_point
from qjax.kernels.fixed_point import shift_right
from qjax.schemes import QuantParams, Scheme
from qjax.targets.litert import gemmlowp
from qjax.targets.litert.constraints import is_16_bit, is_whole_byte
from qjax.targets.litert.rescalers import TWICE, multiply, quantize_multiplier

_SUM_BITS = 12  # the integer bits of the sum of the powers
_EXP_SPAN = 10.0  # the 16-bit table has exp on [-10, 0]


def kernel_grid(wide: bool) -> tuple[float, int]:
    """The scale and zero point of the int16 or the int8 kernel's result."""
    return (2.0**-15, 0) if wide else (2.0**-8, -128)


class Softmax(IntegerForm):
    """The kernels count in 1/256 or 1/32768. Any other output grid is reached by rescaling from there."""

    table_type: type = np.float64  # in which the runtime computes the 16-bit tables

    def supports(self, site: Site) -> bool:
        return site.output is not None and len(site.inputs) == 1

    def fixed_output(self, op: Any, scheme: Scheme) -> tuple[float, int] | None:
        if is_whole_byte(scheme):
            return kernel_grid(wide=False)[0], scheme.qmin
        return kernel_grid(wide=True) if scheme.qmax == 2**15 - 1 and scheme.symmetric else None

    def prepare(self, site: Site, operands: Sequence[Operand], output: QuantParams) -> Constants:
        scale, wide = operands[0].params.scale.astype(jnp.float64), is_16_bit(site)
        rescaling = TWICE.prepare([jnp.float32(kernel_grid(wide)[0])], output.scale)
        if not wide:
            return rescaling | {"table": _powers(scale)}
        to_table = TWICE.prepare([scale], jnp.float64(_EXP_SPAN / 65535))
        return rescaling | {f"input_{name}": value for name, value in to_table.items()}

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        x, axis = inputs[0].values.astype(jnp.int32), site.op.axis
        distances = x.max(axis, keepdims=True) - x
        if is_16_bit(site):
            to_table = {name: constants[f"input_{name}"] for name in ("multiplier", "shift")}
            shares = _shares_16(multiply(-distances, to_table), axis, self.table_type)
        else:
            shares = _shares_8(jnp.take(constants["table"], distances, mode="clip").astype(jnp.int64), axis)
        return with_zero_point(multiply(shares, constants), constants)


def _powers(scale: Array) -> Array:
    """`exp(-distance * scale)` in Q0 for each distance from the row's maximum; 0 where Q5 would overflow."""
    distances = lax.iota(jnp.int64, 256)
    constants = quantize_multiplier(jnp.minimum(scale * 2.0**26, gemmlowp.ONE))
    left = 31 - constants["shift"].astype(jnp.int64)
    inside = (distances << jnp.maximum(left, 0)) <= 31 << 26
    powers = gemmlowp.exp(multiply(jnp.where(inside, -distances, 0), constants), 5)
    return jnp.where(inside, powers, 0).astype(jnp.int32)


def _shares_8(powers: Array, axis: int) -> Array:
    total = shift_right(powers, _SUM_BITS, "half_away").sum(axis, keepdims=True)
    bits = 64 - lax.clz(total)
    half = (total << 31) >> bits  # the sum, scaled into [1/2, 1) in Q0
    shares = gemmlowp.times(powers, jnp.minimum(gemmlowp.reciprocal(half) << 1, gemmlowp.ONE))
    return jnp.minimum(shift_right(shares, bits + _SUM_BITS - 9, "half_away"), 255)


def _shares_16(exponents: Array, axis: int, real: type) -> Array:
    powers = _interpolate(_table(np.exp, -_EXP_SPAN, 0.0, real), exponents + 32767)
    total = powers.sum(axis, keepdims=True)
    bits = 64 - lax.clz(total)
    mantissa = shift_right((total << 31) >> bits, 14, "half_up")  # in [2^16, 2^17]
    reciprocal = _interpolate(_table(np.reciprocal, 1.0, 2.0, real), mantissa - 3 * 2**15)
    return jnp.clip(shift_right(powers * reciprocal, bits - 1, "half_up"), 0, 32767)


@cache
def _table(function: Callable[[np.ndarray], np.ndarray], start: float, stop: float, real: type) -> np.ndarray:
    """513 knots in units of 2^-15, each moved by half of the error that a chord has at its middle."""

    def nearest(x: np.ndarray) -> np.ndarray:
        return np.trunc(x + np.copysign(0.5, x))

    values: np.ndarray = function(np.linspace(start, stop, 1025)).astype(real) * 2**15
    knots = nearest(values[::2])
    error = nearest((values[2::2] + knots[:-1]) / 2) - nearest(values[1::2])
    return np.minimum(knots - np.append(nearest(error / 2), 0), 32767).astype(np.int32)


def _interpolate(table: np.ndarray, x: Array) -> Array:
    """The table at int16 positions, saturating beyond them."""
    x = jnp.clip(x, -32768, 32767).astype(jnp.int32)
    before, after = (jnp.take(table, (x >> 7) + 256 + step, mode="clip") for step in (0, 1))
    return (before + shift_right((after - before) * (x & 127), 7, "half_up")).astype(jnp.int64)
