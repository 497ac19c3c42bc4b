"""A grid that is finer than its scheme's, while a schedule of widths is on its way down."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from qjax.schemes.params import QuantParams, grid_of


def finer(params: QuantParams, x: Array, steps: Array, bits: Any) -> Array:
    """The steps on a grid of the same range with `bits` bits, where that is more than the scheme has."""
    scheme = params.scheme
    scale, zero_point = grid_of(params, x.shape)
    lowest, highest = (bound - zero_point for bound in scheme.format.value_range)
    unit = (highest - lowest) / (scheme.qmax - scheme.qmin) * 2.0 ** (scheme.bits - bits)
    fine = (
        lowest + jnp.round((jnp.clip(lax.stop_gradient(x) / scale, lowest, highest) - lowest) / unit) * unit
    )
    fine = jnp.minimum(fine, highest)
    return jnp.where(bits > scheme.bits, fine + zero_point if scheme.offset else fine, steps)
