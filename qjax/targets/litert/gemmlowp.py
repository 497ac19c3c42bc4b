"""The parts of gemmlowp's fixedpoint.h that the 8-bit kernels use.

`Qm` is an int32 with m integer bits, held here in an int64.
"""

import math

import jax.numpy as jnp
from jax import Array

from qjax.kernels.fixed_point import shift_right

ONE = 2**31 - 1  # in Q0


def times(a: Array, b: Array | int) -> Array:
    """`Qm * Qn` as a `Q(m + n)`."""
    return shift_right(a * b, 31, "half_up")


def fixed(real: float, integer_bits: int = 0) -> int:
    return round(real * 2 ** (31 - integer_bits))


def exp(a: Array, integer_bits: int) -> Array:
    """In Q0, for a <= 0: a Taylor series about -1/8, times a constant for each bit above 1/4."""
    quarter = fixed(1 / 4, integer_bits)
    fraction = (a & (quarter - 1)) - quarter
    x = (fraction << integer_bits) + fixed(1 / 8)
    square = times(x, x)
    higher = shift_right(times(square, square), 2, "half_away") + times(square, x)
    series = x + shift_right(times(higher, fixed(1 / 3)) + square, 1, "half_away")
    result = fixed(math.exp(-1 / 8)) + times(series, fixed(math.exp(-1 / 8)))
    for bit in range(-2, integer_bits):
        is_set = ((fraction - a) >> (31 - integer_bits + bit)) & 1 == 1
        result = jnp.where(is_set, times(result, fixed(math.exp(-(2.0**bit)))), result)
    return jnp.where(a == 0, ONE, result)


def reciprocal(x: Array) -> Array:
    """From Q0 in [1/2, 1) to Q2, by three steps of Newton's method."""
    result = fixed(48 / 17, 2) + times(x, fixed(-32 / 17, 2))
    for _ in range(3):
        result += times(result, fixed(1, 2) - times(x, result)) << 2
    return result
