"""Straight-through estimators: the gradients that stand in for those of rounding."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Rounded(NamedTuple):
    """One application of a quantizer, as an estimator of your own is given it.

    An estimator returns an array in the shape of `value`, whose derivatives stand in for those of rounding.
    Its own value is not used. Only the first three attributes carry gradients.

    Attributes:
        value: The tensor x.
        scale: The scale s, which broadcasts against x.
        zero_point: The zero point z, likewise.
        scaled: `x / s`.
        steps: `code - z`, so that the quantized value is `steps * s`.
        inside: Whether `x / s + z` lies within the grid, ends included.
    """

    value: Array
    scale: Array
    zero_point: Array
    scaled: Array
    steps: Array
    inside: Array


# Returns a surrogate whose derivatives are used for the quantized value. Its own value is discarded.
Estimator = Callable[[Rounded], Array]


def lsq(rounded: Rounded) -> Array:
    """LSQ+ (Esser et al. 2020, arXiv 1902.08153; Bhalgat et al. 2020, arXiv 2004.09576).

    Inside the grid:  d/dx = 1,  d/ds = round(x/s) - x/s,  d/dz = 0.
    Outside:          d/dx = 0,  d/ds = qmin - z or qmax - z,  d/dz = -s.

    The papers' offset is β = -z·s. Their 1/sqrt(n·qmax) factor is left to the optimizer.
    """
    value, scale, zero_point, scaled, steps, inside = rounded
    by_scale = steps - jnp.where(inside, scaled, 0)
    by_zero_point = jnp.where(inside, 0, -jax.lax.stop_gradient(scale))
    return jnp.where(inside, value, 0) + by_scale * scale + by_zero_point * zero_point


@jax.custom_jvp
def straight_through(exact: Array, surrogate: Array) -> Array:
    """The value of `exact` with the derivatives of `surrogate`.

    Unlike `surrogate + stop_gradient(exact - surrogate)` it changes no bit, and under `jit` the value of
    the surrogate is never computed.
    """
    return exact


@straight_through.defjvp
def _straight_through_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return straight_through(*primals), jnp.broadcast_to(tangents[1], primals[0].shape)
