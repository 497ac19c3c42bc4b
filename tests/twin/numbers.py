"""Rounding and fixed point, on integers that cannot overflow."""

import numpy as np


def whole(x):
    """Python integers, which cannot overflow."""
    return np.asarray(x).astype(np.int64).astype(object)


def rounded(floor, rest, half, rounding):
    """`floor + rest / (2 * half)` rounded, for `0 <= rest < 2 * half`."""
    tie = {"half_even": floor % 2 == 1, "half_away": floor >= 0, "half_up": True}
    if rounding == "floor":
        return floor
    if rounding == "toward_zero":
        return floor + ((floor < 0) & (rest > 0))
    return floor + ((rest > half) | ((rest == half) & tie.get(rounding, tie["half_even"])))


def round_float(x, rounding):
    x = np.clip(np.asarray(x, np.float64), -(2.0**60), 2.0**60)
    return whole(rounded(np.floor(x), x - np.floor(x), 0.5, rounding))


def round_fraction(numerator, denominator, rounding):
    return rounded(numerator // denominator, 2 * (numerator % denominator), denominator, rounding)


def fixed_point(real, largest=None):
    """Multipliers, and the powers of two that they are divided by."""
    shift = np.clip(31 - np.frexp(np.abs(real) if largest is None else largest)[1], 1, 62)
    return np.clip(round_float(np.ldexp(real, shift), "half_away"), 1 - 2**31, 2**31 - 1), 2 ** whole(shift)
