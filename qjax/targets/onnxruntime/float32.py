"""Float32 arithmetic with each rounding written out.

XLA fuses a multiplication with an addition wherever it likes, and ONNX Runtime only where its kernels say
so. Values are therefore held in float64, where the product of two float32 values is exact, and `single` marks
each place where the runtime rounds. Everything here runs where 64-bit types are enabled.
"""

from collections.abc import Sequence
from functools import reduce

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from qjax.graph.target import Constants, Rescaling
from qjax.promotion import lifted, same_rank
from qjax.schemes.rounding import Rounding, divide, round_values

# Beyond any code, and small enough for any integer type to add a zero point to.
_SATURATED = 2.0**17


def wide(x: ArrayLike) -> Array:
    return jnp.asarray(x).astype(jnp.float64)


def single(x: ArrayLike) -> Array:
    """The nearest float32 value, as a float64. Unlike a cast, no compiler can leave it out."""
    return lax.reduce_precision(wide(x), exponent_bits=8, mantissa_bits=23)


def times(a: ArrayLike, b: ArrayLike) -> Array:
    return single(jnp.multiply(*same_rank(wide(a), wide(b))))


def over(a: ArrayLike, b: ArrayLike) -> Array:
    return single(divide(wide(a), wide(b)))


def fused_multiply_add(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Array:
    x, y, z = same_rank(wide(a), wide(b), wide(c))
    return single(x * y + z)


def nearest(x: Array) -> Array:
    """The nearest int32, ties to even."""
    return round_values(jnp.clip(x, -_SATURATED, _SATURATED), "half_even").astype(jnp.int32)


def ratio(scales: Sequence[Array], output_scale: Array) -> Array:
    """`(sx * sw) / sy` as a float32."""
    return over(reduce(times, scales), output_scale).astype(jnp.float32)


class FloatMultiplier:
    """`round(float32(accumulator) * ((sx * sw) / sy))`, as in QLinearConv, QGemm and QLinearMatMul."""

    def prepare(self, scales: Sequence[Array], output_scale: Array) -> Constants:
        return {"multiplier": ratio(scales, output_scale)}

    def apply(self, accumulator: Array, constants: Constants, rounding: Rounding) -> Array:
        # A product that goes straight into a rounding has nothing to be fused with.
        return nearest(accumulator.astype(jnp.float32) * lifted(constants["multiplier"], accumulator.ndim))

    def as_data(self, constants: Constants, rounding: Rounding) -> Rescaling:
        return Rescaling("float32", constants["multiplier"])
