"""Multiplication by a real number in integer arithmetic (Jacob et al. 2018, arXiv 1712.05877).

Everything here runs where 64-bit types are enabled.
"""

import jax.numpy as jnp
from jax import Array, lax

from qjax.promotion import same_rank
from qjax.schemes.rounding import Rounding, deterministic, round_values

MAX_SHIFT = 62
# After this shift, a 31-bit multiplier times 2^31 is still 2^17: beyond any code, so it may saturate.
_SATURATING_SHIFT = 44


def exponent(real: Array) -> Array:
    """The int64 `e` with `real = f * 2^e` and f in [0.5, 1), for positive float64 values."""
    return (lax.bitcast_convert_type(real, jnp.int64) >> 52) - 1022


def exp2(power: Array) -> Array:
    """Exactly `2^power` in float64, for whole powers."""
    return lax.bitcast_convert_type((power.astype(jnp.int64) + 1023) << 52, jnp.float64)


def to_fixed_point(real: Array, largest: Array | None = None) -> tuple[Array, Array]:
    """An int32 multiplier and an int8 shift in 1..62, with `real ≈ multiplier / 2^shift`.

    The shift is the one that gives `largest` (by default `|real|` itself) a 31-bit multiplier.
    """
    shift = jnp.clip(31 - exponent(jnp.abs(real) if largest is None else largest), 1, MAX_SHIFT)
    multiplier = jnp.clip(round_values(real * exp2(shift), "half_away"), 1 - 2**31, 2**31 - 1)
    return multiplier.astype(jnp.int32), shift.astype(jnp.int8)


def shift_right(x: Array, shift: Array | int, rounding: Rounding) -> Array:
    """`round(x / 2^shift)` for shifts of at least 1."""
    x, shift = same_rank(x, jnp.asarray(shift).astype(x.dtype))
    half = jnp.ones_like(shift) << (shift - 1)
    match deterministic(rounding):
        case "half_even":
            nudge = half - 1 + ((x >> shift) & 1)
        case "half_away":
            nudge = half - (x < 0).astype(x.dtype)
        case "half_up":
            nudge = half
        case "toward_zero":
            nudge = jnp.where(x < 0, 2 * half - 1, 0)
        case _:
            return x >> shift
    return (x + nudge) >> shift


def round_to_odd(quotient: Array, remainder: Array) -> Array:
    """Marks a floored quotient as inexact in its last bit, so that a later rounding sees no false tie."""
    return quotient | (remainder != 0).astype(quotient.dtype)


def multiply(accumulator: Array, multiplier: Array, shift: Array, rounding: Rounding) -> Array:
    """`round(accumulator * multiplier / 2^shift)` with a single rounding, as int64.

    An int64 accumulator would overflow the product, so its low bits are multiplied separately. The result
    is exact up to ±2^17 and saturates beyond.
    """
    accumulator, multiplier, shift = same_rank(
        accumulator, multiplier.astype(jnp.int64), shift.astype(jnp.int64)
    )
    if accumulator.dtype != jnp.int64:
        return shift_right(accumulator.astype(jnp.int64) * multiplier, shift, rounding)
    early = jnp.maximum(shift - _SATURATING_SHIFT, 0)
    low_bits = (jnp.ones_like(early) << early) - 1
    # A multiplier below 2^30 only occurs at the largest shift, where it leaves room for more of the sum.
    limit = (1 << 62) // jnp.maximum(multiplier, 1) >> 1
    high = jnp.clip(accumulator >> early, -limit, limit) * multiplier
    low = (accumulator & low_bits) * multiplier
    return shift_right(round_to_odd(high + (low >> early), low & low_bits), shift - early, rounding)


def multiply_rounding_twice(accumulator: Array, multiplier: Array, shift: Array) -> Array:
    """gemmlowp's rescale: the product's high word rounded half up, then a shift rounded half away."""
    accumulator, multiplier, shift = same_rank(accumulator, multiplier, shift.astype(jnp.int64))
    product = accumulator.astype(jnp.int64) * multiplier.astype(jnp.int64)
    high = shift_right(product, jnp.minimum(shift, 31), "half_up")
    return jnp.where(shift > 31, shift_right(high, jnp.maximum(shift - 31, 1), "half_away"), high)


def split_words(x: Array) -> Array:
    """An int64 array as int32 `[..., 2]`, since JAX narrows int64 arguments unless told otherwise."""
    return lax.bitcast_convert_type(x, jnp.int32)


def join_words(words: Array) -> Array:
    """The inverse of `split_words`."""
    return lax.bitcast_convert_type(words, jnp.int64)
