"""TFLite Micro's sigmoid, tanh and inverse root, which are in fixed point where LiteRT's are float tables.

The steps are those of its integer_ops/logistic.h, integer_ops/tanh.h and elementwise.cc. Each function maps
int64 distances from the input's zero point to those from the output's.
"""

from functools import cache

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax.kernels.fixed_point import exp2, exponent, shift_right
from qjax.schemes.rounding import divide_wide
from qjax.targets.litert import gemmlowp
from qjax.targets.litert.rescalers import multiply, quantize_multiplier

# The 16-bit kernels interpolate between the knots round(2^16 * sigmoid(i / 24)). These have one more.
_RAISED_KNOTS = "088bde5f75de6203a00022040900880001000000000000000000000000000001"
_ROOT_BITS = 20


def s_curve_grid(is_tanh: bool, wide: bool) -> tuple[float, int]:
    """The scale and zero point that the kernel's result has."""
    return (2.0**-15, 0) if wide else (2.0**-7, 0) if is_tanh else (2.0**-8, -128)


def s_curve_8(steps: Array, scale: Array, is_tanh: bool) -> Array:
    """The input goes to Q4, and counts as infinite from a little below 15."""
    real = scale.astype(jnp.float64) * 2.0**27
    radius = jnp.floor(15 * exp2(27 - exponent(real))).astype(jnp.int64)
    x = multiply(jnp.where(jnp.abs(steps) < radius, steps, 0), quantize_multiplier(real))
    # Read as Q5, the same bits are twice the value, as tanh needs.
    power = gemmlowp.exp(-jnp.abs(x), 5 if is_tanh else 4)
    reciprocal = gemmlowp.reciprocal((power + gemmlowp.ONE + 1) >> 1)
    if is_tanh:
        result = jnp.sign(x) * jnp.minimum((reciprocal - gemmlowp.fixed(1, 2)) << 2, gemmlowp.ONE)
    else:
        upper = jnp.minimum(reciprocal << 1, gemmlowp.ONE)
        result = jnp.where(x == 0, 2**30, jnp.where(x > 0, upper, gemmlowp.ONE - upper))
    result = shift_right(result, 24 if is_tanh else 23, "half_away")
    return jnp.where(steps <= -radius, -256, jnp.where(steps >= radius, 256, result))


def s_curve_16(steps: Array, scale: Array, is_tanh: bool) -> Array:
    """The input goes to units of 1 / (3 * 4096), by a 15-bit multiplier that is rounded down."""
    real = scale.astype(jnp.float64) * 3 * 4096
    shift = 15 - exponent(real)
    shift = jnp.clip(shift - (real * exp2(shift - 1) > 32767 / 2).astype(jnp.int64), 0, 31)
    x = (steps * jnp.floor(real * exp2(shift)).astype(jnp.int64) + ((1 << shift) >> 1)) >> shift
    for exact in (3, 6) if is_tanh else (3,):  # a scale that is nearly 2^-12 or 2^-11 counts as that
        x = jnp.where((real > exact * 2**-0.001) & (real < exact * 2**0.001), steps * exact, x)
    bits = 8 if is_tanh else 9
    knot, share = jnp.abs(x) >> bits, jnp.abs(x) & (2**bits - 1)
    before, after = (jnp.take(_knots(), knot + i, mode="clip").astype(jnp.int64) for i in (0, 1))
    result = jnp.where(knot < 255, (before << bits) + share * (after - before), (65534 + is_tanh) << bits)
    if is_tanh:
        return shift_right(jnp.where(x >= 0, result - 2**23, 2**23 - result - 1), 8, "half_up")
    return shift_right(jnp.where(x >= 0, result, 2**25 - result - 1), 10, "half_up")


@cache
def _knots() -> np.ndarray:
    raised = np.unpackbits(np.frombuffer(bytes.fromhex(_RAISED_KNOTS), np.uint8))
    return np.round(2**16 / (1 + np.exp(-np.arange(256) / 24))).astype(np.int32) + raised


def inverse_root(steps: Array, scale: Array, output_scale: Array) -> Array:
    """Five steps of Newton's method in Q3, on the input shifted by whole pairs of bits. 0 saturates."""
    pairs = (lax.clz(jnp.maximum(steps, 1)) - 33) // 2 - 1
    half_input = shift_right((steps << 2 * pairs) >> 1, 1, "half_away")
    x = jnp.full_like(steps, gemmlowp.fixed(1, 3))
    for _ in range(5):
        cube = gemmlowp.times(gemmlowp.times(x, x), x) << 6
        x = (gemmlowp.times(x, gemmlowp.fixed(1.5, 3)) - gemmlowp.times(half_input, cube)) << 3
    x = gemmlowp.times(x, gemmlowp.fixed(0.5**0.5)) << jnp.maximum(pairs - 11, 0)
    roots = {
        "multiplier": jnp.where(steps > 1, x, gemmlowp.ONE),
        "shift": 31 - _ROOT_BITS + jnp.maximum(11 - pairs, 0),
    }
    unit = jnp.sqrt(scale.astype(jnp.float64)) * output_scale.astype(jnp.float64)
    rescaling = quantize_multiplier(divide_wide(jnp.float64(2.0**-_ROOT_BITS), unit))
    return jnp.where(steps == 0, 2**17, multiply(multiply(jnp.ones_like(steps), roots), rescaling))
