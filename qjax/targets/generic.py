"""The `generic` target: integer arithmetic only, with one rounding per result."""

from collections.abc import Sequence

from jax import Array

from qjax.graph.target import Constants, Rescaling, Target, scale_ratio
from qjax.kernels import fixed_point
from qjax.schemes import Scheme
from qjax.schemes.rounding import Rounding


class FixedPoint:
    """`round(accumulator * multiplier / 2^shift)` with a 31-bit multiplier, by the output scheme's rule."""

    def prepare(self, scales: Sequence[Array], output_scale: Array) -> Constants:
        multiplier, shift = fixed_point.to_fixed_point(scale_ratio(scales, output_scale))
        return {"multiplier": multiplier, "shift": shift}

    def apply(self, accumulator: Array, constants: Constants, rounding: Rounding) -> Array:
        return fixed_point.multiply(accumulator, constants["multiplier"], constants["shift"], rounding)

    def as_data(self, constants: Constants, rounding: Rounding) -> Rescaling:
        return Rescaling(rounding, constants["multiplier"], constants["shift"])


GENERIC = Target(
    "generic",
    weights=Scheme.parse("int8"),
    activations=Scheme.parse("uint8"),
    rescaler=FixedPoint(),
    unrestricted=True,
)
