"""The `generic` target: integer arithmetic only, with one rounding per result."""

from collections.abc import Sequence
from functools import reduce
from operator import mul

import jax.numpy as jnp
from jax import Array

from qjax.kernels import fixed_point
from qjax.schemes import Scheme
from qjax.schemes.rounding import Rounding, divide_wide
from qjax.targets.target import Constants, Target


def scale_ratio(scales: Sequence[Array], output_scale: Array) -> Array:
    """`prod(scales) / output_scale` in float64, where the product of two float32 scales is exact."""
    return divide_wide(reduce(mul, (scale.astype(jnp.float64) for scale in scales)), output_scale)


class FixedPoint:
    """`round(accumulator * multiplier / 2^shift)` with a 31-bit multiplier, by the output scheme's rule."""

    def prepare(self, scales: Sequence[Array], output_scale: Array) -> Constants:
        multiplier, shift = fixed_point.to_fixed_point(scale_ratio(scales, output_scale))
        return {"multiplier": multiplier, "shift": shift}

    def apply(self, accumulator: Array, constants: Constants, rounding: Rounding) -> Array:
        return fixed_point.multiply(accumulator, constants["multiplier"], constants["shift"], rounding)


GENERIC = Target(
    "generic",
    weights=Scheme.parse("int8"),
    activations=Scheme.parse("uint8"),
    rescaler=FixedPoint(),
    unrestricted=True,
)
