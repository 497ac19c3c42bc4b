"""LiteRT's three ways from an accumulator to an output's scale (tflite/kernels/internal/common.cc)."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from qjax.graph.target import Constants, Rescaler, Rescaling, Site, scale_ratio
from qjax.kernels import fixed_point
from qjax.promotion import lifted
from qjax.schemes.rounding import Rounding, round_values
from qjax.targets.litert.constraints import is_16_bit

# Where a sum outgrows the kernels' int32, a mean keeps this many bits of fraction, and a sum drops this many.
MEAN_FRACTION_BITS = 14
SUM_DROPPED_BITS = 16


def quantize_multiplier(real: Array) -> Constants:
    """`real ≈ multiplier / 2^shift`. A multiplier that rounds up to 2^31 is halved, and a tiny one is 0."""
    shift = 31 - fixed_point.exponent(jnp.abs(real))
    bounded = jnp.clip(shift, 1, fixed_point.MAX_SHIFT)
    multiplier = round_values(real * fixed_point.exp2(bounded), "half_away")
    carried = (multiplier == 2.0**31) & (bounded > 1)
    multiplier = jnp.where(carried, 2.0**30, jnp.where(shift > bounded, 0, multiplier))
    return {
        "multiplier": jnp.clip(multiplier, -(2**31), 2**31 - 1).astype(jnp.int32),
        "shift": (bounded - carried.astype(bounded.dtype)).astype(jnp.int8),
    }


def multiply(x: Array, constants: Constants, index: int | tuple[()] = ()) -> Array:
    """gemmlowp's product with a multiplier, or with one of a stack of them."""
    return fixed_point.multiply_rounding_twice(x, constants["multiplier"][index], constants["shift"][index])


class RoundingTwice:
    """The default: the high word of a 31-bit product, rounded, and then a rounding shift."""

    def prepare(self, scales: Sequence[Array], output_scale: Array) -> Constants:
        return quantize_multiplier(scale_ratio(scales, output_scale))

    def apply(self, accumulator: Array, constants: Constants, rounding: Rounding) -> Array:
        return multiply(accumulator, constants)

    def as_data(self, constants: Constants, rounding: Rounding) -> Rescaling:
        return Rescaling("twice", constants["multiplier"], constants["shift"])


class ShortMultiplier(RoundingTwice):
    """For 48-bit accumulators: the multiplier is cut to 15 bits, and the product is rounded once, half up."""

    def apply(self, accumulator: Array, constants: Constants, rounding: Rounding) -> Array:
        product = accumulator.astype(jnp.int64) * lifted(shorten(constants["multiplier"]), accumulator.ndim)
        return fixed_point.shift_right(product, jnp.maximum(constants["shift"] - 16, 1), "half_up")


class OfAnySum(RoundingTwice):
    """A sum that is too large for the kernel's int32 is rescaled from its upper bits."""

    def apply(self, accumulator: Array, constants: Constants, rounding: Rounding) -> Array:
        result = multiply(accumulator, constants)
        if accumulator.dtype != jnp.int64:
            return result
        return unless_wrapped(
            accumulator, result, accumulator >> SUM_DROPPED_BITS, -SUM_DROPPED_BITS, constants
        )


def unless_wrapped(total: Array, result: Array, fallback: Array, bits: int, constants: Constants) -> Array:
    """`result` where the total fits an int32, and else `fallback / 2^bits`, rescaled."""
    shift = jnp.clip(constants["shift"].astype(jnp.int64) + bits, 1, fixed_point.MAX_SHIFT)
    return jnp.where(jnp.abs(total) < 2**31, result, multiply(fallback, constants | {"shift": shift}))


class InFloat64:
    """FULLY_CONNECTED multiplies in float64 and rounds once."""

    def prepare(self, scales: Sequence[Array], output_scale: Array) -> Constants:
        return {"ratio": lax.bitcast_convert_type(scale_ratio(scales, output_scale), jnp.int32)}

    def apply(self, accumulator: Array, constants: Constants, rounding: Rounding) -> Array:
        ratio = lax.bitcast_convert_type(constants["ratio"], jnp.float64)
        product = accumulator.astype(jnp.float64) * lifted(ratio, accumulator.ndim)
        return jnp.clip(round_values(product, "half_away"), -(2**30), 2**30).astype(jnp.int32)

    def as_data(self, constants: Constants, rounding: Rounding) -> Rescaling:
        return Rescaling("float64", constants["ratio"])


TWICE = RoundingTwice()


def by_width(site: Site) -> Rescaler:
    return ShortMultiplier() if is_16_bit(site) else TWICE


def shorten(multiplier: Array) -> Array:
    """A 31-bit multiplier rounded to 15 bits, as int64."""
    return jnp.minimum(fixed_point.shift_right(multiplier.astype(jnp.int64), 16, "half_up"), 2**15 - 1)
