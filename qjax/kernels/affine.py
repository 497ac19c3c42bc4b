"""`slope * steps + offset` for each channel in fixed point, with one rounding."""

import jax.numpy as jnp
from jax import Array

from qjax.kernels import fixed_point
from qjax.promotion import lifted
from qjax.schemes.rounding import Rounding, divide, round_values, to_float32


def prepare(slope: Array, offset: Array, output_scale: Array) -> dict[str, Array]:
    """The constants for a float64 slope per input step and offset, both in real units."""
    # Computed in float64 and rounded to float32, these do not depend on how XLA fuses them.
    slope, offset = (divide(to_float32(real), output_scale).astype(jnp.float64) for real in (slope, offset))
    multiplier, shift = fixed_point.to_fixed_point(
        slope, jnp.maximum(jnp.abs(slope), jnp.abs(offset) * 2.0**-24)
    )
    offset = jnp.clip(round_values(offset * fixed_point.exp2(shift), "half_even"), -(2.0**60), 2.0**60)
    return {
        "multiplier": multiplier,
        "shift": shift,
        "offset": fixed_point.split_words(offset.astype(jnp.int64)),
    }


def apply(steps: Array, constants: dict[str, Array], rounding: Rounding) -> Array:
    """Output steps as int64, for input steps of at most 2^31."""
    multiplier, offset = (
        constants["multiplier"].astype(jnp.int64),
        fixed_point.join_words(constants["offset"]),
    )
    total = steps.astype(jnp.int64) * lifted(multiplier, steps.ndim) + lifted(offset, steps.ndim)
    return fixed_point.shift_right(total, constants["shift"], rounding)
